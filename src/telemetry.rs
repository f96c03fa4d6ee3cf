//! Logs and metrics. Handles are made once, so that counting costs one atomic addition.

use metrics::{Counter, counter, describe_counter, describe_gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tracing::Level;

use crate::config::{Log, LogFormat, LogLevel};
use crate::kube::request::Kind;
use crate::kube::status::Reason;

pub fn start(log: &Log) -> PrometheusHandle {
    let level = match log.level {
        LogLevel::Info => Level::INFO,
        LogLevel::Warn => Level::WARN,
        LogLevel::Error => Level::ERROR,
    };
    let logger = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        // Otherwise a closed standard error is reported on standard error, which panics.
        .log_internal_errors(false);
    match log.format {
        LogFormat::Text => logger.init(),
        LogFormat::Json => logger.json().flatten_event(true).init(),
    }
    let handle =
        PrometheusBuilder::new().install_recorder().expect("no other recorder is installed");
    describe();
    handle
}

pub struct Counters {
    pub tcp_connections: Counter,
    pub http_connections: Counter,
    requests: [Counter; 4],
    errors: [Counter; 5],
    pub resent: Counter,
    pub replayed: Counter,
    pub hedged: Counter,
    pub aggregated: Counter,
    pub watches_resumed: Counter,
    pub watches_ended: Counter,
    pub cursors_refreshed: Counter,
}

impl Counters {
    pub fn new() -> Self {
        let retries = |reason| counter!("apilane_retries_total", "reason" => reason);
        Self {
            tcp_connections: counter!("apilane_connections_total", "mode" => "tcp"),
            http_connections: counter!("apilane_connections_total", "mode" => "http"),
            requests: ["read", "write", "watch", "upgrade"]
                .map(|kind| counter!("apilane_requests_total", "kind" => kind)),
            errors: ["no_backend", "upstream", "unknown_outcome", "unauthorized", "bad_request"]
                .map(|reason| counter!("apilane_errors_total", "reason" => reason)),
            resent: retries("unsent"),
            replayed: retries("replay"),
            hedged: retries("hedge"),
            aggregated: retries("aggregated"),
            watches_resumed: counter!("apilane_watches_resumed_total"),
            watches_ended: counter!("apilane_watches_ended_total"),
            cursors_refreshed: counter!("apilane_watch_cursors_refreshed_total"),
        }
    }

    pub fn requests(&self, kind: Kind) -> &Counter {
        let [read, write, watch, upgrade] = &self.requests;
        match kind {
            Kind::Read => read,
            Kind::Write => write,
            Kind::Watch { .. } => watch,
            Kind::Upgrade { .. } => upgrade,
        }
    }

    pub fn errors(&self, reason: Reason) -> &Counter {
        let [no_backend, upstream, unknown_outcome, unauthorized, bad_request] = &self.errors;
        match reason {
            Reason::NoBackend | Reason::WatchLater => no_backend,
            Reason::Upstream => upstream,
            Reason::UnknownOutcome => unknown_outcome,
            Reason::Unauthorized => unauthorized,
            Reason::BadRequest => bad_request,
        }
    }
}

fn describe() {
    for (name, help) in [
        ("apilane_backend_state", "1 for the backend's current state."),
        ("apilane_backend_check_failing", "1 while this check of the backend's /readyz fails."),
        ("apilane_backend_local", "1 for the local backend."),
        ("apilane_backend_minor_version", "The backend's Kubernetes minor version; 0 if unknown."),
        ("apilane_backend_front_proxy_accepted", "1 while the backend takes certificate traffic."),
        ("apilane_backend_connections", "Open connections that carry clients' traffic."),
        ("apilane_backend_active", "Requests, watches, tunnels and tcp connections in progress."),
    ] {
        describe_gauge!(name, help);
    }
    for (name, help) in [
        ("apilane_backend_transitions_total", "Changes of a backend into this state."),
        ("apilane_connections_total", "Client connections accepted."),
        ("apilane_requests_total", "Requests from clients."),
        ("apilane_retries_total", "Requests sent again."),
        ("apilane_errors_total", "Errors that apilane itself answered."),
        ("apilane_watches_resumed_total", "Watches continued on another upstream stream."),
        ("apilane_watches_ended_total", "Watches that apilane had to end early."),
        (
            "apilane_watch_cursors_refreshed_total",
            "Quiet watches whose position was brought up to date.",
        ),
    ] {
        describe_counter!(name, help);
    }
}
