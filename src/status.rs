//! What a running apilane says of itself: the body of `/status`, and the source of its gauges.
//!
//! Field names are a stable interface. Reading is lenient, since an upgrade has two versions talk.

pub mod incident;
pub mod top;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use crate::kube::time::Time;

/// The document that `/status` serves.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    /// From `--instance`. It tells apart two that share their ports.
    pub instance: String,
    /// The worker's, in its own namespace.
    pub pid: u32,
    pub started: Time,
    /// When the main thread wrote this. It lags only if a data thread is stuck.
    pub taken: Time,
    /// Some backend can take work.
    pub ready: bool,
    /// `None` without `--supervise`.
    pub worker_restarts: Option<Restarts>,
    pub config: Config,
    pub listeners: Vec<Listener>,
    /// `None` unless the config has `[intercept]`.
    pub intercept: Option<Intercept>,
    pub certificates: Vec<Certificate>,
    pub discovery: Vec<Discovery>,
    /// Why the drains cannot be read, with the remedy.
    pub drains_error: Option<String>,
    pub backends: Vec<Backend>,
    /// Oldest first.
    pub transitions: Vec<Transition>,
    pub tasks: usize,
    /// The client connections of each data thread beside the main one. Empty with `threads = 1`.
    pub thread_connections: Vec<usize>,
    /// The config's `threads`, if that is not the number that runs.
    pub pending_threads: Option<usize>,
}

/// How often the supervisor has replaced the worker.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default)]
pub struct Restarts {
    pub exited: u64,
    pub stuck: u64,
}

/// The config in force.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Config {
    pub path: Option<PathBuf>,
    pub loaded: Time,
    /// Why what is on disk is not what runs.
    pub error: Option<String>,
}

/// One port for clients.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Listener {
    pub address: SocketAddr,
    /// `tcp` or `http`.
    pub mode: String,
    pub connections: usize,
    pub connection_limit: usize,
}

/// The interception of the local apiserver's port.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Intercept {
    /// New connections come to apilane.
    pub active: bool,
    /// With the remedy.
    pub why_not: Option<String>,
    pub port: Option<u16>,
    pub bind_address: Option<IpAddr>,
    pub connections: usize,
    pub connection_limit: usize,
    /// Those of the connections whose TLS passes through, such as other apilanes'.
    pub passed_through: usize,
    /// The addresses that the connections come from.
    pub sources: usize,
    /// Connections that go straight to the apiserver, because they were not intercepted when they began.
    pub direct_connections: usize,
    /// This node is in apilane's EndpointSlice.
    pub published: bool,
    /// With the remedy.
    pub publish_problem: Option<String>,
}

/// An [`Intercept::why_not`], which `install` acts on.
pub const NEEDS_RESTART: &str =
    "apilane started without [intercept]: run `apilane install`, or restart it";

/// One loaded certificate.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default)]
pub struct Certificate {
    /// `ca`, `client_ca`, `serving`, `front_proxy` or `kubeconfig`.
    pub role: String,
    /// The PEM file, or the kubeconfig that embeds it.
    pub path: PathBuf,
    pub subject: String,
    pub not_after: Time,
    /// In hex, of the DER of all the file's certificates, one after another.
    pub sha256: String,
}

/// One source of backends.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Discovery {
    /// `endpoints`, `dns`, or `saved` for the file in `state_dir`.
    pub source: String,
    pub last_success: Option<Time>,
    pub error: Option<String>,
}

/// One backend's health and work.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Backend {
    pub address: String,
    /// `configured`, `discovered`, `unlisted` (discovered, but no longer listed) or `removed`.
    pub source: String,
    pub local: bool,
    /// `starting`, `ready`, `suspect`, `degraded`, `draining` or `down`.
    pub state: String,
    pub why: String,
    pub since: Time,
    /// `None` unless an operator has drained it.
    pub drain: Option<Drain>,
    /// False while it refuses our probes, so that `ready` is only a guess.
    pub judged: bool,
    pub failing_checks: Vec<String>,
    /// Such as `1.34`.
    pub version: Option<String>,
    /// How long its last answered probe took.
    pub latency_ms: Option<f64>,
    pub connections: u32,
    /// Requests, watches, tunnels and `tcp` connections.
    pub active: u32,
    pub watches: u32,
    /// `None` without an `http` listener.
    pub front_proxy: Option<FrontProxy>,
    /// How often it has entered each state.
    pub entered: BTreeMap<String, u64>,
    /// How often it has stopped being ready, by cause.
    pub ejections: BTreeMap<String, u64>,
}

/// An operator's drain of one backend.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Drain {
    /// The one that the apiserver advertises, which the backend's own may differ from.
    pub address: Option<SocketAddr>,
    pub until: Time,
    /// False while it is ignored, because no other backend is ready.
    pub in_force: bool,
}

/// Whether one backend believes the identities that we assert.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct FrontProxy {
    pub accepted: bool,
    /// With the remedy.
    pub why_not: Option<String>,
    /// How its client CAs differ from `tls.client_ca`, or seem to, each with the remedy.
    pub warnings: Vec<String>,
}

/// One change of a backend's state.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Transition {
    pub at: Time,
    // A transition outlasts the load under which it was written, and each copy of a text would hold
    // a page of that load's memory.
    pub backend: Arc<str>,
    pub from: Cow<'static, str>,
    pub to: Cow<'static, str>,
    pub why: Cow<'static, str>,
}
