//! Puts the parts together: listeners, the two threads, and the order of a shutdown.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::runtime::{Builder, LocalOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::timeout;

use crate::config::error::{ConfigError, Setting};
use crate::config::{Config, Mode};
use crate::control::admin::Admin;
use crate::net::socket;
use crate::proxy::gateway::Gateway;
use crate::proxy::{Proxy, tcp};
use crate::upstream::cluster::Cluster;
use crate::upstream::report::SharedStatus;
use crate::{control, telemetry};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("cannot start: {0}")]
    Io(#[from] io::Error),
    #[error("an essential task panicked; this is a bug")]
    TaskLost,
}

/// Serves until SIGTERM or SIGINT. The calling thread becomes the data thread.
pub fn run(config: Config) -> Result<(), Error> {
    // What lasts as long as the process is leaked, which spares each request its reference counts.
    let config: &Config = Box::leak(Box::new(config));
    let bound =
        config.listeners.iter().map(|listener| Ok((bind(&listener.address)?, listener.mode)));
    let listeners = bound.collect::<Result<Vec<_>, ConfigError>>()?;
    let admin_listener = bind(&config.admin)?;
    let admin = Admin { status: SharedStatus::default(), metrics: telemetry::start(&config.log) };
    if !config.keys.verifies_backends {
        tracing::warn!(
            "no CA is set, so probes do not verify the apiservers and carry no credentials: give --pki-dir, or a --kubeconfig that has a CA"
        );
    }

    let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default())?;
    let served = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let cluster: &Cluster = Box::leak(Box::new(Cluster::new(config, admin.status.clone())));
        let proxy: &Proxy = Box::leak(Box::new(Proxy::new(cluster)));
        let gateway = config
            .keys
            .http
            .as_ref()
            .map(|keys| &*Box::leak(Box::new(Gateway::new(proxy, config, keys))));
        let (mut controlling, mut accepting) = (JoinSet::new(), JoinSet::new());
        control::start(cluster, config, &mut controlling);
        start_admin(admin, admin_listener)?;
        for (listener, mode) in listeners {
            tracing::info!(
                address = listener.local_addr()?.to_string(),
                mode = mode.name(),
                "listening"
            );
            let gateway = gateway.filter(|_| mode == Mode::Http);
            accepting.spawn_local(accept(TcpListener::from_std(listener)?, proxy, gateway));
        }

        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            // A panic in a request costs only that request. Without these, we had better restart.
            _ = controlling.join_next() => return Err(Error::TaskLost),
            _ = accepting.join_next() => return Err(Error::TaskLost),
        }
        tracing::info!(connections = proxy.drain.open(), "shutting down");
        accepting.shutdown().await;
        cluster.stop();
        if timeout(config.shutdown_timeout, proxy.drain.emptied()).await.is_err() {
            tracing::info!(connections = proxy.drain.open(), "closing what is still open");
        }
        Ok(())
    });
    // Without waiting for a name lookup that may be hanging.
    runtime.shutdown_background();
    served
}

fn bind(address: &Setting<SocketAddr>) -> Result<std::net::TcpListener, ConfigError> {
    socket::listen(address.value).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse => "stop the program that has this port, or choose another",
            io::ErrorKind::AddrNotAvailable => "choose an address of this host",
            _ => "choose another address, with a port above 1023",
        };
        address.error(format!("cannot listen on {}: {error}: {remedy}", address.value))
    })
}

fn start_admin(admin: Admin, listener: std::net::TcpListener) -> io::Result<()> {
    tracing::info!(address = listener.local_addr()?.to_string(), mode = "admin", "listening");
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener)?
    };
    let thread = std::thread::Builder::new().name("control".to_owned());
    thread.spawn(move || runtime.block_on(admin.serve(listener))).map(drop)
}

async fn accept(listener: TcpListener, proxy: &'static Proxy, gateway: Option<&'static Gateway>) {
    // Otherwise the first clients would go to whichever backend happened to answer first.
    let probed =
        proxy.cluster.until(|fleet| fleet.local().is_none_or(|id| fleet.standing(id).confirmed));
    let _ = timeout(FIRST_PROBE_WAIT, probed).await;
    loop {
        let (socket, peer) = socket::accept(&listener).await;
        match gateway {
            Some(gateway) => spawn_local(gateway.serve(socket, peer)),
            None => spawn_local(tcp::serve(proxy, socket)),
        };
    }
}

const FIRST_PROBE_WAIT: Duration = Duration::from_millis(250);
