//! Turns interception on, and keeps it on for as long as clients are better off with it.
//!
//! The worker asks, and the supervisor renews the program's deadline. So the port goes back to the
//! apiserver if either of them, or one of the worker's threads, stops running.

use std::cell::{Cell, RefCell};
use std::io;
use std::time::Duration;

use rustix::io::Errno;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::App;
use super::accept::accept;
use super::critical::spawn_critical;
use crate::monitor::publisher::Publisher;
use crate::net::network::Socket;
use crate::net::sk_lookup::Target;
use crate::policy::intercept::{Obstacle, local_backend};
use crate::proxy::intercept::InterceptedPort;
use crate::proxy::listener::InterceptListener;
use crate::supervisor::link::{Link, Message};
use crate::upstream::cluster::Cluster;
use crate::{sandbox, status};

/// All that belongs to interception. It exists, unused, even when the config does not ask for that.
pub struct Interception {
    port: &'static InterceptedPort,
    publisher: Publisher,
    /// Why the program is not attached.
    detached: RefCell<Option<String>>,
    /// Another worker will take the port over from this one.
    has_successor: Cell<bool>,
    /// The tasks that a stop waits for.
    tasks: RefCell<Vec<JoinHandle<()>>>,
}

impl Interception {
    pub fn new(cluster: &'static Cluster, port: &'static InterceptedPort) -> Self {
        Self {
            port,
            publisher: Publisher::new(cluster, port),
            detached: Some(status::NEEDS_RESTART.to_owned()).into(),
            has_successor: Cell::new(false),
            tasks: RefCell::default(),
        }
    }

    /// To be called before a stop.
    pub fn leave_to_successor(&self) {
        self.has_successor.set(true);
    }

    /// Resolves once the port is closed and, unless it stays, this node has left the EndpointSlice.
    pub async fn stopped(&self) {
        for task in self.tasks.take() {
            let _ = task.await;
        }
    }
}

impl App {
    /// To be called after the other ports are bound, since the supervisor then drops its capabilities.
    pub(super) fn start_interception(&'static self) {
        let Interception { publisher, detached, has_successor, tasks, .. } = &self.interception;
        let port = || self.intercept_target().ok().map(|target| target.port);
        tasks.borrow_mut().push(spawn_critical(publisher.run(port, has_successor)));
        if self.cluster.config().intercept.is_none() {
            return;
        }
        let link =
            self.supervisor.ok_or_else(|| "it needs a supervisor: add --supervise".to_owned());
        match link.and_then(|link| Ok((link, attach(link).map_err(|error| explain(&error))?))) {
            Ok((link, socket)) => {
                detached.take();
                self.shards.is_intercepting.set(true);
                if let Err(error) = sandbox::restrict_system_calls() {
                    tracing::warn!(
                        why = error.to_string(),
                        "cannot restrict the worker's system calls"
                    );
                }
                spawn_critical(self.keep_renewing(link));
                tasks.borrow_mut().push(spawn_critical(self.accept_intercepted(socket)));
            }
            Err(why) => {
                tracing::warn!(why, "not intercepting");
                detached.replace(Some(why));
            }
        }
    }

    pub(super) fn intercept_status(&self) -> Option<status::Intercept> {
        let config = self.cluster.config().intercept?;
        let (Interception { port, publisher, .. }, target) =
            (&self.interception, self.intercept_target());
        Some(status::Intercept {
            active: target.is_ok(),
            why_not: target.err(),
            port: config.port.map(u16::from).or_else(|| self.local_port()),
            bind_address: config.bind_address,
            connections: port.connections.count(),
            connection_limit: self.ports.connection_limit.get(),
            passed_through: port.totals.tcp_clients.count(),
            sources: port.sources(),
            direct_connections: 0,
            published: publisher.is_listed.get(),
            publish_problem: publisher.problem.borrow().clone(),
        })
    }

    /// What to intercept at this moment, or why nothing.
    fn intercept_target(&self) -> Result<Target, String> {
        let config = self.cluster.config().intercept.ok_or("the config has no [intercept]")?;
        let stopping = self.cluster.is_stopping().then(|| "apilane is stopping".to_owned());
        let Interception { port, detached, .. } = &self.interception;
        let overloaded = port.is_overloaded().then(|| OVERLOADED.to_owned());
        let obstacle = detached.borrow().clone().or(stopping).or(overloaded);
        // An old certificate would fail the whole cluster on the day that it expires.
        if let Some(why) = obstacle.or_else(|| self.mount_problem()) {
            return Err(why);
        }
        let fleet = self.cluster.fleet();
        let local = local_backend(&fleet).map_err(|obstacle| match obstacle {
            Obstacle::NoLocalBackend => NO_LOCAL_BACKEND.to_owned(),
            Obstacle::CannotConnect(id) => {
                format!("cannot connect to the local apiserver: {}", fleet.health(id).why)
            }
            Obstacle::RejectsFrontProxy(id) => {
                let backend = self.cluster.backend(id);
                format!(
                    "the local apiserver takes no client certificates: {}",
                    backend.front_proxy_error.load()
                )
            }
        })?;
        let local = self.cluster.backend(local);
        let is_elsewhere = |ip| local.location().is_some_and(|at| at.ip() != ip);
        match config.bind_address {
            Some(ip) if ip.is_loopback() => Err(ONLY_LOOPBACK.to_owned()),
            Some(ip) if is_elsewhere(ip) => Err(format!(
                "intercept.bind_address is {ip}, but the local backend is {}: correct one of them",
                local.address
            )),
            address => {
                Ok(Target { port: config.port.map_or(local.address.port(), u16::from), address })
            }
        }
    }

    fn local_port(&self) -> Option<u16> {
        Some(self.cluster.backend(self.cluster.fleet().local()?).address.port())
    }

    /// To stop renewing lets go of the port only a little later, which rides out a passing error.
    async fn keep_renewing(&self, link: &Link) {
        let _ = tokio::time::timeout(
            RENEW_INTERVAL,
            self.cluster.until(|| self.cluster.fleet().local().is_some()),
        )
        .await;
        let mut logged = None;
        while !self.cluster.is_stopping() {
            let target = self.intercept_target();
            if let Ok(target) = target {
                link.try_send(&Message::Intercept(target));
            }
            if logged.replace(target.clone()).as_ref() != Some(&target) {
                match target {
                    Ok(Target { port, .. }) => tracing::info!(port, "intercepting"),
                    Err(why) if self.cluster.config().intercept.is_none() => {
                        tracing::info!(why, "not intercepting")
                    }
                    Err(why) => tracing::warn!(why, "not intercepting"),
                }
            }
            sleep(RENEW_INTERVAL).await;
            self.until_all_threads_run().await;
        }
    }

    async fn accept_intercepted(&self, socket: TcpListener) {
        let listener = InterceptListener::new(self.shards);
        let admit = |stream: TcpStream, source: std::net::SocketAddr| {
            if let Ok(dialed) = stream.local_addr() {
                let limit = self.ports.connection_limit.get();
                listener.admit(Socket::Tcp(stream), source, dialed.ip(), limit);
            }
        };
        let closed = async {
            self.cluster.until(|| self.cluster.is_stopping()).await;
            sleep(LAST_ARRIVALS).await;
        };
        // Clients dial again as soon as their watches end. A second watch that ended at once would
        // make an informer list, so they are better off in the backlog.
        let is_handing_over =
            || self.cluster.is_stopping() && self.interception.has_successor.get();
        tokio::select! {
            biased;
            () = self.cluster.until(is_handing_over) => {}
            () = accept(self.cluster, &socket, admit, closed) => {}
        }
    }
}

fn attach(link: &Link) -> io::Result<TcpListener> {
    TcpListener::from_std(link.ask(&Message::Attach)?)
}

fn explain(error: &io::Error) -> String {
    let remedy = match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::ACCESS) => {
            "it needs CAP_BPF and CAP_NET_ADMIN, which `apilane install --intercept` grants, and a \
             seccomp profile and security policy that allow the bpf system call"
        }
        _ => "it needs Linux 5.9 or later, with BPF",
    };
    format!("the BPF program cannot be loaded ({error}): {remedy}")
}

const NO_LOCAL_BACKEND: &str =
    "no backend has an address of this host: add the local apiserver to `backends`";
const ONLY_LOOPBACK: &str =
    "intercept.bind_address is a loopback address, and those are never intercepted: turn it off";
const OVERLOADED: &str =
    "it has had to turn clients away: find the flood, or raise limits.connections";
const RENEW_INTERVAL: Duration = Duration::from_millis(250);
/// The supervisor has let go of the port, but TCP handshakes that had begun still end at our socket.
const LAST_ARRIVALS: Duration = Duration::from_millis(100);
