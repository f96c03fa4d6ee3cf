//! The parent under `--supervise`. It owns the listening sockets, so that connections wait in their
//! backlog while it replaces a worker, and for the same reason the program that intercepts. It does
//! nothing else, so that it has no reason to fail.

pub mod link;

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::runtime::Builder;
use tokio::signal::unix::{self, SignalKind, signal};
use tokio::time::sleep;

use self::link::{HEARTBEAT_INTERVAL, Handover, INTERCEPT_PERIOD, Message, Port};
use crate::config::mounts::Mounts;
use crate::net::sk_lookup::SkLookup;
use crate::net::socket;
use crate::sandbox;

/// The parent process's state.
struct Supervisor {
    sockets: Vec<(Port, TcpListener)>,
    /// `None` until a worker asks for it. There is only one try, since the capabilities go with it.
    sk_lookup: Option<Result<SkLookup, Errno>>,
    handover: Handover,
    terminate: unix::Signal,
    interrupt: unix::Signal,
    hang_up: unix::Signal,
    stopping: bool,
    /// Killed, but perhaps stuck in the kernel, so not waited for.
    dying: Vec<Child>,
}

/// How a worker came to an end.
#[derive(PartialEq, Eq)]
enum End {
    Exited,
    Stuck,
}

pub fn run() -> io::Result<ExitCode> {
    Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut supervisor = Supervisor {
            sockets: Vec::new(),
            sk_lookup: None,
            handover: Handover { mounts: Mounts::read(), ..Handover::default() },
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
            stopping: false,
            dying: Vec::new(),
        };
        supervisor.run().await
    })
}

impl Supervisor {
    async fn run(&mut self) -> io::Result<ExitCode> {
        let mut pause = Duration::ZERO;
        loop {
            let began = Instant::now();
            let served = self.run_worker().await;
            match served {
                _ if self.stopping => return Ok(ExitCode::SUCCESS),
                // The first worker has said why it could not start.
                Ok(Some(1)) if self.handover.last_good.is_none() => {
                    return Ok(ExitCode::FAILURE);
                }
                _ if self.handover.last_good.is_none() => {
                    served?;
                    let (_, end) = self.handover.predecessor.take().unwrap_or_default();
                    return Err(io::Error::other(format!("the first worker ended ({end})")));
                }
                Err(error) => {
                    drop(writeln!(io::stderr(), "apilane: cannot start a worker: {error}"))
                }
                Ok(_) => {}
            }
            if began.elapsed() > MAX_PAUSE {
                pause = Duration::ZERO;
            }
            tokio::select! {
                () = sleep(pause) => pause = (pause * 2).clamp(FIRST_PAUSE, MAX_PAUSE),
                _ = self.terminate.recv() => return Ok(ExitCode::SUCCESS),
                _ = self.interrupt.recv() => return Ok(ExitCode::SUCCESS),
            }
        }
    }

    /// Returns its exit code, if it has one.
    async fn run_worker(&mut self) -> io::Result<Option<i32>> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let channel = UnixStream::from_std(ours)?;
        let mut worker = spawn(theirs.into())?;
        let end = self.watch_worker(&worker, channel).await;

        // Also one that has only closed its end. One that is exiting keeps its own status.
        let _ = worker.kill();
        let Handover { restarts, predecessor, .. } = &mut self.handover;
        if end == End::Stuck {
            (restarts.stuck, *predecessor) =
                (restarts.stuck + 1, Some(("stuck".into(), "killed".into())));
            self.dying.push(worker);
            return Ok(None);
        }
        let status = worker.wait()?;
        (restarts.exited, *predecessor) =
            (restarts.exited + 1, Some(("exited".into(), status.to_string())));
        Ok(status.code())
    }

    async fn watch_worker(&mut self, worker: &Child, channel: UnixStream) -> End {
        let mut lines = BufReader::new(channel).lines();
        let greeting = link::encode(&self.handover);
        if lines.get_mut().write_all(&greeting).await.is_err() {
            return End::Exited;
        }
        // Counted in our own wake-ups, so that a pause of the whole machine is not the worker's.
        let mut heartbeats_left = MAX_MISSED_AT_START;
        // Until then it has no handler, and SIGHUP would kill it.
        let mut has_loaded = false;
        loop {
            self.dying.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
            let forward = tokio::select! {
                biased;
                _ = self.terminate.recv() => Signal::TERM,
                _ = self.interrupt.recv() => Signal::TERM,
                _ = self.hang_up.recv(), if has_loaded => Signal::HUP,
                line = lines.next_line() => {
                    match line.ok().flatten().and_then(|line| serde_json::from_str(&line).ok()) {
                        Some(Message::Alive) => heartbeats_left = MAX_MISSED_HEARTBEATS,
                        Some(Message::Listen(port)) => {
                            let _ = link::send_socket(lines.get_ref().get_ref(), self.socket(port));
                        }
                        Some(Message::Attach) => {
                            let _ = link::send_socket(lines.get_ref().get_ref(), self.attach());
                        }
                        Some(Message::Intercept(target)) => {
                            self.sk_lookup.iter().flatten().for_each(|it| it.renew(target, INTERCEPT_PERIOD));
                        }
                        Some(Message::Keep(ports)) => self.sockets.retain(|(port, _)| ports.contains(port)),
                        Some(Message::Loaded(files)) => (self.handover.last_good, has_loaded) = (Some(files), true),
                        None => return End::Exited,
                    }
                    continue;
                }
                () = sleep(HEARTBEAT_INTERVAL) => {
                    heartbeats_left -= 1;
                    if heartbeats_left == 0 {
                        return End::Stuck;
                    }
                    continue;
                }
            };
            if forward == Signal::TERM {
                // First, so that the worker's close is the last and no connection is left waiting.
                self.sk_lookup = Some(Err(Errno::CANCELED));
                self.sockets.clear();
                self.stopping = true;
                // So the worker knows that no other will follow it.
                let _ = lines.get_mut().shutdown().await;
            }
            let _ = kill_process(Pid::from_child(worker), forward);
        }
    }

    fn attach(&mut self) -> io::Result<&TcpListener> {
        let attached = self.sk_lookup.get_or_insert_with(|| {
            let attached = SkLookup::attach();
            let confined = sandbox::drop_capabilities().and(attached);
            confined.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
        });
        Ok(&attached.as_ref().map_err(|errno| *errno)?.listener)
    }

    fn socket(&mut self, port: Port) -> io::Result<&TcpListener> {
        let index = match self.sockets.iter().position(|(held, _)| *held == port) {
            Some(index) => index,
            None => {
                self.sockets.push((port, socket::listen(port.address, true)?));
                self.sockets.len() - 1
            }
        };
        Ok(&self.sockets[index].1)
    }
}

fn spawn(channel: OwnedFd) -> io::Result<Child> {
    let mut arguments = std::env::args_os();
    let name = arguments.next().unwrap_or_default();
    // This very program, even if its file has been replaced since. A bare root has no /proc.
    let own = Path::new("/proc/self/exe");
    Command::new(if own.exists() { own.as_os_str() } else { &name })
        .arg0(&name)
        .args(arguments)
        .arg("--worker")
        .stdin(channel)
        .spawn()
}

const MAX_MISSED_HEARTBEATS: u32 = 4;
/// Loading the config may wait for DNS.
const MAX_MISSED_AT_START: u32 = 30;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_secs(1);
