//! The kernel's table of TCP sockets, from `/proc`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

/// One socket.
#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub is_established: bool,
    pub is_listening: bool,
    pub uid: u32,
    /// 0 until a process has accepted it.
    pub inode: u64,
}

/// Of the network namespace of a process, such as `/proc/self`. A row at a time, since the table of
/// a busy node takes megabytes.
pub fn read(process: &Path) -> impl Iterator<Item = Row> + use<> {
    let tables = ["net/tcp", "net/tcp6"].map(|name| File::open(process.join(name)));
    let lines = |table| BufReader::new(table).lines().map_while(Result::ok);
    tables.into_iter().flatten().flat_map(lines).filter_map(|line| parse(&line))
}

/// The user who has opened a connection, if that was in our own network namespace.
pub fn owner(local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let ends = [local, remote].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
    // One that its process has closed is shown as root's.
    let is_it = |row: &Row| [row.local, row.remote] == ends && row.is_established && row.inode != 0;
    // A read can skip a row while other sockets come and go.
    (0..3).find_map(|_| read("/proc/self".as_ref()).find(is_it)).map(|row| row.uid)
}

fn parse(line: &str) -> Option<Row> {
    let mut fields = line.split_whitespace().skip(1);
    let (local, remote, state) =
        (address(fields.next()?)?, address(fields.next()?)?, fields.next()?);
    let (uid, inode) = (fields.nth(3)?.parse().ok()?, fields.nth(1)?.parse().ok()?);
    Some(Row {
        local,
        remote,
        is_established: state == "01",
        is_listening: state == "0A",
        uid,
        inode,
    })
}

/// Each four bytes of the address are printed as a number of this machine.
fn address(field: &str) -> Option<SocketAddr> {
    let (ip, port) = field.split_once(':')?;
    let words = hex::decode(ip).ok()?;
    let bytes = words.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes());
    let bytes = Vec::from_iter(bytes);
    let ip = <[u8; 4]>::try_from(&*bytes)
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    Some((ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_ends_of_a_connection_are_found() {
        let listener = TcpListener::bind("127.0.0.9:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = TcpStream::connect(server).unwrap();
        let (_accepted, client) = (listener.accept().unwrap(), stream.local_addr().unwrap());
        // A read of the table can skip a row while other sockets come and go.
        let has = |wanted: &dyn Fn(&Row) -> bool| {
            (0..20).any(|_| read("/proc/self".as_ref()).any(|row| wanted(&row)))
        };
        assert!(has(&|row| row.local == server && row.is_listening));
        for ends in [(server, client), (client, server)] {
            assert!(has(&|row| (row.local, row.remote) == ends
                && row.is_established
                && row.inode > 0));
        }
        assert_eq!(owner(client, server), Some(rustix::process::geteuid().as_raw()));
        drop(stream);
        assert_eq!(owner(client, server), None);
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn ipv6_and_mapped_addresses_are_read() {
        let read = |field| address(field).unwrap().to_string();
        assert_eq!(read("B80D0120000000000000000011000000:192B"), "[2001:db8::11]:6443");
        assert_eq!(read("0000000000000000FFFF00000B0200C0:192B"), "192.0.2.11:6443");
    }
}
