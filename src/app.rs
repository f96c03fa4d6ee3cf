//! Puts the parts together: the threads, and the order of a start and of a stop.

mod accept;
mod client_ca;
mod critical;
mod interception;
mod ports;
mod reload;
mod threads;

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, LocalOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::critical::spawn_critical;
use self::interception::Interception;
use self::ports::Ports;
use crate::admin::Admin;
use crate::config::error::ConfigError;
use crate::config::files::Snapshot;
use crate::config::mounts::Mounts;
use crate::config::{Config, Flags};
use crate::leak::leak;
use crate::monitor::discovery::Discovery;
use crate::net::network::Network;
use crate::proxy::shard::Shards;
use crate::status::top::Top;
use crate::status::{self, Restarts, Status, Time};
use crate::supervisor::link::{HEARTBEAT_INTERVAL, Handover, Link, Message};
use crate::telemetry::Metrics;
use crate::telemetry::log::Logger;
use crate::upstream::cluster::Cluster;
use crate::{monitor, sandbox, supervisor};

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    flags: Flags,
    /// Keep the ports in a small parent, which restarts the proxy if it dies or hangs
    #[arg(long)]
    supervise: bool,
    /// A name by which /status tells apart supervised instances that share their ports
    #[arg(long, value_name = "NAME")]
    instance: Option<String>,
    /// The supervisor adds this.
    #[arg(long, hide = true, requires = "supervise")]
    worker: bool,
}

/// Why the proxy could not start or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot start: {0}")]
    Io(#[from] io::Error),
}

/// The running proxy's long-lived parts.
struct App {
    options: Options,
    cluster: &'static Cluster,
    shards: &'static Shards,
    /// Those of all shards.
    runtimes: Vec<Handle>,
    discovery: &'static Discovery,
    ports: Ports,
    interception: Interception,
    logger: Logger,
    supervisor: Option<&'static Link>,
    restarts: Option<Restarts>,
    started: Time,
    config_status: RefCell<status::Config>,
    first_mounts: Mounts,
    /// The files of the config whose mounts no longer show what the host has.
    replaced: RefCell<Vec<PathBuf>>,
}

/// Serves until SIGTERM or SIGINT. The calling thread becomes the main thread.
pub fn run(options: Options) -> Result<ExitCode, Error> {
    if options.supervise && !options.worker {
        return Ok(supervisor::run()?);
    }
    let (link, handover) = options.worker.then(Link::open).transpose()?.unzip();
    let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default())?;
    let served = runtime.block_on(serve(options, link.map(leak), handover.unwrap_or_default()));
    // Without waiting for a name lookup that may be hanging.
    runtime.shutdown_background();
    served.map(|()| ExitCode::SUCCESS)
}

async fn serve(
    options: Options,
    supervisor: Option<&'static Link>,
    handover: Handover,
) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hang_up = signal(SignalKind::hangup())?;
    // What the last worker ran with is known to work. The disk gets its turn as a reload.
    let (config, files) = Config::load_from(&options.flags, handover.last_good.unwrap_or_default());
    let config = config?;
    #[cfg(target_env = "gnu")]
    crate::net::heap::configure();
    if config.intercept.is_some() && supervisor.is_some() {
        // While this is the only thread.
        sandbox::drop_capabilities()?;
    }

    let logger = Logger::start(&config.log);
    if let Some((cause, end)) = handover.predecessor {
        tracing::warn!(cause, end, "restarting the worker");
    }
    let admin = leak(Admin::new(Metrics::start()));
    let cluster = leak(Cluster::new(config, Network::Host));
    let (shards, others) = Shards::new(cluster, cluster.config().threads);
    let (shards, others) = (leak(shards), others.into_iter().enumerate().map(threads::start_shard));
    let runtimes = others.chain([Ok(Handle::current())]).collect::<io::Result<_>>()?;
    let admin_runtime = threads::start_admin(admin)?;
    let ports = Ports::new(shards, (admin, admin_runtime.clone()), supervisor);
    let bound = ports.bind(&cluster.config())?;
    let path = options.flags.config.clone();
    let app = leak(App {
        discovery: leak(Discovery::new(cluster)),
        restarts: supervisor.map(|_| handover.restarts),
        started: Time::now(),
        config_status: status::Config { path, loaded: Time::now(), error: None }.into(),
        first_mounts: handover.mounts.or_else(Mounts::read).unwrap_or_default(),
        replaced: RefCell::default(),
        interception: Interception::new(cluster, shards.main.interceptor.port),
        options,
        cluster,
        shards,
        runtimes,
        ports,
        logger,
        supervisor,
    });
    // Before any client is let in: the last worker's files may be out of date.
    app.check_mounts(&files).await;
    app.follow_client_ca(&reload::read_again(&files).await);
    cluster.incidents().resume(cluster.config().state_dir.as_deref()).await;
    spawn_critical(cluster.incidents().run(cluster));
    spawn_critical(monitor::run(cluster, app.discovery));
    spawn_critical(admin.status.publish(async || {
        app.until_all_threads_run().await;
        app.status()
    }));
    spawn_critical(admin.incidents.publish(async || cluster.incidents().document()));
    spawn_critical(admin.top.publish(async || app.top().await));
    #[cfg(target_env = "gnu")]
    spawn_critical(crate::net::heap::keep_trimmed([&app.runtimes[..], &[admin_runtime]].concat()));
    app.ports.open(&cluster.config(), bound);
    app.start_interception();
    app.announce(&files);

    let orphaned = async {
        match supervisor {
            Some(link) => drop(spawn_critical(app.send_heartbeats(link)).await),
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = orphaned => tracing::warn!("the supervisor is gone"),
        () = app.follow_files(files, hang_up) => {}
    }
    app.stop().await;
    Ok(())
}

impl App {
    /// Once a config runs.
    fn announce(&self, files: &Snapshot) {
        if !self.cluster.config().keys.verifies_backends {
            tracing::warn!(
                "no CA is set, so probes do not verify the apiservers and carry no credentials: give --pki-dir, or a --kubeconfig that has a CA"
            );
        }
        if let Some(link) = self.supervisor {
            link.send(&Message::Loaded(files.clone()));
        }
    }

    async fn stop(&self) {
        let mut limit = self.cluster.config().shutdown_timeout;
        if self.has_successor().await {
            limit = limit.min(MAX_STOP_BEFORE_SUCCESSOR);
            self.interception.leave_to_successor();
        }
        let clients = self
            .shards
            .main
            .http_proxies()
            .map(|it| [&it.shared.totals.tcp_clients, &it.shared.totals.http_clients]);
        let open = || clients.as_flattened().iter().map(|it| it.count()).sum::<usize>();
        tracing::info!(connections = open(), limit = format!("{limit:?}"), "shutting down");
        self.ports.close().await;
        self.cluster.stop();
        let deadline = Instant::now() + limit;
        self.interception.stopped().await;
        let emptied = async {
            for clients in clients.as_flattened() {
                clients.emptied().await;
            }
        };
        if timeout_at(deadline, emptied).await.is_err() {
            tracing::info!(connections = open(), "closing what is still open");
        }
        let _ = timeout(LAST_SAVE, self.cluster.incidents().finish(self.cluster)).await;
    }

    /// Whether this worker alone was told to stop.
    async fn has_successor(&self) -> bool {
        let is_supervised = || self.supervisor.is_some_and(Link::is_open);
        if is_supervised() {
            sleep(SIGNAL_LAG).await;
        }
        is_supervised()
    }

    /// Shows that every thread runs. Resolves when the supervisor is gone.
    async fn send_heartbeats(&self, link: &Link) {
        while link.try_send(&Message::Alive) {
            sleep(HEARTBEAT_INTERVAL).await;
            self.until_all_threads_run().await;
        }
    }

    async fn until_all_threads_run(&self) {
        self.shards.ask(|_| ()).await;
    }

    async fn top(&self) -> Top {
        let tables =
            self.shards.ask(|shard| shard.http_proxies().map(|it| it.callers.borrow().top()));
        Top::merge(tables.await.into_iter().flatten())
    }

    fn status(&self) -> Status {
        let (fleet, mut config) = (self.cluster.fleet(), self.config_status.borrow().clone());
        config.error =
            self.mount_problem().into_iter().chain(config.error).reduce(|a, b| a + "; " + &b);
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            instance: self.options.instance.clone().unwrap_or_default(),
            pid: std::process::id(),
            started: self.started,
            taken: Time::now(),
            ready: !self.cluster.is_stopping()
                && fleet.ids().any(|id| fleet.routing(id).takes_work()),
            worker_restarts: self.restarts,
            config,
            listeners: self.ports.statuses(),
            intercept: self.intercept_status(),
            certificates: self.cluster.config().keys.certificates.clone(),
            discovery: self.discovery.reports(),
            drains_error: self.discovery.drains.error.borrow().clone(),
            backends: self.cluster.backend_statuses(),
            transitions: self.cluster.transitions(),
            tasks: self.runtimes.iter().map(|it| it.metrics().num_alive_tasks()).sum(),
            thread_connections: self.shards.connections(),
            pending_threads: self.pending_threads(&self.cluster.config()),
        }
    }

    fn pending_threads(&self, config: &Config) -> Option<usize> {
        let running = self.shards.connections().len().max(1);
        (config.threads != running).then_some(config.threads)
    }
}

/// New connections wait in the backlog meanwhile, and interception must not lapse.
const MAX_STOP_BEFORE_SUCCESSOR: Duration = Duration::from_millis(500);
/// A signal to both processes, as from Ctrl-C, may reach the worker first.
const SIGNAL_LAG: Duration = Duration::from_millis(100);
/// A disk that hangs must not hold up a stop.
const LAST_SAVE: Duration = Duration::from_secs(1);
