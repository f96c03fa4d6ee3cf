//! What a worker and its supervisor say to each other, in lines of JSON on the worker's standard
//! input. Both are always the same program, so none of this is an interface.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::cmsg_space;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};

use crate::config::files::Snapshot;
use crate::config::mounts::Mounts;
use crate::net::sk_lookup::Target;
use crate::status::Restarts;

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// Long enough for a worker's restart. It is also how long a frozen apilane keeps the port.
pub const INTERCEPT_PERIOD: Duration = Duration::from_millis(1500);

/// The supervisor's first and only line.
#[derive(Default, Deserialize, Serialize)]
pub struct Handover {
    pub restarts: Restarts,
    /// Why the last worker was replaced, and how it ended.
    pub predecessor: Option<(String, String)>,
    pub last_good: Option<Snapshot>,
    /// As they were when the container started.
    pub mounts: Option<Mounts>,
}

/// What a worker tells its supervisor.
#[derive(Deserialize, Serialize)]
pub enum Message {
    Alive,
    /// Answered with an error number, and the socket if that is 0.
    Listen(Port),
    /// Close the others.
    Keep(Vec<Port>),
    Loaded(Snapshot),
    /// Answered as `Listen` is, with the socket that gets the intercepted connections.
    Attach,
    /// Keep intercepting this for [`INTERCEPT_PERIOD`].
    Intercept(Target),
}

/// The name of a listening socket through reloads and restarts, even one for port 0.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Serialize)]
pub struct Port {
    pub address: SocketAddr,
    pub role: Role,
}

/// What a listening socket is for.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Serialize)]
pub enum Role {
    Admin,
    Metrics,
    /// Counts the earlier listeners with the same address.
    Clients(usize),
}

/// The worker's end.
pub struct Link(UnixStream);

impl Link {
    pub fn open() -> io::Result<(Self, Handover)> {
        // Or `ps` would show it as "exe".
        let _ = std::fs::write("/proc/self/comm", "apilane");
        let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut line = String::new();
        BufReader::new(&channel).read_line(&mut line)?;
        Ok((Self(channel), serde_json::from_str(&line)?))
    }

    /// If this fails, so does the next heartbeat.
    pub fn send(&self, message: &Message) {
        let _ = (&self.0).write_all(&encode(message));
    }

    /// Never waits, even for a supervisor that is frozen. Returns false if it is gone.
    pub fn try_send(&self, message: &Message) -> bool {
        let sent =
            rustix::net::send(&self.0, &encode(message), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        !matches!(sent, Err(Errno::PIPE | Errno::CONNRESET))
    }

    /// False once the supervisor is stopping or gone, so that no worker will follow this one.
    pub fn is_open(&self) -> bool {
        let peeked = rustix::net::recv(&self.0, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        peeked == Err(Errno::AGAIN)
    }

    /// For a message that is answered with a socket.
    pub fn ask(&self, message: &Message) -> io::Result<TcpListener> {
        self.send(message);
        let (mut code, mut space) = ([0; 4], [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        retry_on_intr(|| {
            recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut code)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        let socket = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        });
        socket.map(TcpListener::from).ok_or_else(|| match i32::from_ne_bytes(code) {
            0 => io::Error::other("no socket came from the supervisor"),
            code => io::Error::from_raw_os_error(code),
        })
    }
}

pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("these types have no maps or paths");
    line.push(b'\n');
    line
}

pub(super) fn send_socket(channel: impl AsFd, socket: io::Result<&TcpListener>) -> io::Result<()> {
    let code = socket.as_ref().err().map_or(0, |error| error.raw_os_error().unwrap_or(0));
    let sockets = Vec::from_iter(socket.ok().map(AsFd::as_fd));
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(channel, &[IoSlice::new(&code.to_ne_bytes())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}
