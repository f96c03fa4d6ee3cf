//! The node's running programs, from `/proc`.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

use super::command_line::CommandLine;
use crate::net::tcp_table;

/// A running program.
pub struct Process {
    pub pid: Pid,
    pub command: CommandLine,
    folder: PathBuf,
}

impl Process {
    /// Only those in our own network: a cluster in containers on this host has the same programs.
    pub fn named(program: &str) -> Vec<Self> {
        let network = |folder: &Path| fs::read_link(folder.join("ns/net")).ok();
        let ours = network(Path::new("/proc/self"));
        let all = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let command = CommandLine(read_list(&entry.path().join("cmdline")));
            Some(Self { pid, command, folder: entry.path() })
        });
        all.filter(|it| it.command.program() == Some(program) && network(&it.folder) == ours)
            .collect()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let all = read_list(&self.folder.join("environ"));
        all.iter().find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }

    /// A path that it names, from its own root.
    pub fn absolute(&self, path: &str) -> PathBuf {
        fs::read_link(self.folder.join("cwd")).unwrap_or_default().join(path)
    }

    /// Where we can read a file that it names, even if it is in a container.
    pub fn view(&self, path: &str) -> PathBuf {
        let start = if path.starts_with('/') { "root" } else { "cwd" };
        self.folder.join(start).join(path.trim_start_matches('/'))
    }

    /// The far end of each connection that it has opened.
    pub fn peers(&self) -> Vec<SocketAddr> {
        let links = fs::read_dir(self.folder.join("fd")).into_iter().flatten().flatten();
        let sockets: Vec<_> = links.filter_map(|link| fs::read_link(link.path()).ok()).collect();
        let rows: Vec<_> = tcp_table::read(&self.folder)
            .filter(|row| sockets.contains(&format!("socket:[{}]", row.inode).into()))
            .collect();
        let listens = |port| rows.iter().any(|row| row.is_listening && row.local.port() == port);
        let dialed = rows.iter().filter(|row| row.is_established && !listens(row.local.port()));
        dialed.map(|row| row.remote).collect()
    }
}

fn read_list(path: &Path) -> Vec<String> {
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
}
