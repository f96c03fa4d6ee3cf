//! `apilane status`.

use std::fmt::Write as _;
use std::time::Duration;

use super::admin::{self, AdminOptions};
pub use super::table::span;
use super::table::table;
use super::{Format, Outcome, interception};
use crate::status::{Backend, Status, Time};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    admin: AdminOptions,
    /// Show it again every second; in JSON, on one line each time
    #[arg(long, short)]
    watch: bool,
    /// The form of the report
    #[arg(long, short, value_enum, default_value_t)]
    output: Format,
}

pub async fn status(Options { admin, watch, output }: Options) -> Outcome {
    let fetch = async || {
        let fetched = admin.get("/status", "backends").await;
        fetched.map_err(|error| format!("{error}: is apilane running? Try `apilane doctor`"))
    };
    let period = watch.then_some(Duration::from_secs(1));
    admin::show(output, period, fetch, |document| Ok(render(&admin::parse(document)?))).await
}

fn render(status: &Status) -> String {
    let Status { version, taken, .. } = status;
    let ready = if status.ready { "ready" } else { "NOT READY" };
    let mut page = format!("apilane {version} is {ready}, up {}\n", span(status.started, *taken));
    for at in &status.listeners {
        let _ = writeln!(
            page,
            "listening on {} ({}), {} connections",
            at.address, at.mode, at.connections
        );
    }
    if !status.thread_connections.is_empty() {
        let counts = Vec::from_iter(status.thread_connections.iter().map(usize::to_string));
        let (threads, counts) = (counts.len(), counts.join(" + "));
        let _ = writeln!(page, "{threads} threads beside the main one, {counts} connections");
    }
    if let Some(intercept) = status.intercept.as_ref().filter(|it| it.active) {
        let _ = writeln!(page, "{}", interception::describe(intercept));
    }
    for problem in problems(status) {
        let _ = writeln!(page, "! {problem}");
    }
    let heading =
        ["BACKEND", "STATE", "SINCE", "VERSION", "LATENCY", "CONNECTIONS", "WATCHES", "WHY"];
    let rows = status.backends.iter().map(|backend| row(backend, *taken));
    page += &table(heading, rows);

    let last = status.transitions.iter().rev().take(TRANSITIONS_SHOWN).rev().map(|it| {
        [
            format!("{} ago", span(it.at, *taken)),
            it.backend.to_string(),
            format!("{} -> {}", it.from, it.to),
            it.why.to_string(),
        ]
    });
    page + &table(["WHEN", "BACKEND", "CHANGE", "WHY"], last)
}

fn problems(status: &Status) -> Vec<String> {
    let stuck =
        Time::now().0.duration_since(status.taken.0).is_ok_and(|age| age > Duration::from_secs(1));
    let stuck = stuck.then(|| {
        format!("a data thread is stuck, so this is {} old", span(status.taken, Time::now()))
    });
    let config =
        status.config.error.as_ref().map(|why| format!("the old config still runs: {why}"));
    let threads = status.pending_threads;
    let threads =
        threads.map(|count| format!("the number of threads changes to {count} only at a restart"));
    let restarts = status.worker_restarts.filter(|it| it.exited + it.stuck > 0);
    let restarts =
        restarts.map(|it| format!("workers replaced: {} exited, {} stuck", it.exited, it.stuck));
    let discovery = status
        .discovery
        .iter()
        .filter_map(|it| Some(format!("discovery ({}): {}", it.source, it.error.as_ref()?)));
    let client_cas = status.backends.iter().flat_map(|backend| {
        let warnings = backend.front_proxy.iter().flat_map(|it| &it.warnings);
        warnings.map(|why| format!("{}: {why}", backend.address))
    });
    let intercept = status.intercept.as_ref().and_then(|it| match &it.why_not {
        Some(why) => Some(format!("not intercepting: {why}")),
        None => Some(format!("EndpointSlice: {}", it.publish_problem.as_ref()?)),
    });
    let drains = status.drains_error.as_ref().map(|why| format!("drains are not followed: {why}"));
    let own = [stuck, config, threads, restarts, intercept, drains].into_iter().flatten();
    own.chain(discovery).chain(client_cas).collect()
}

fn row(backend: &Backend, now: Time) -> [String; 8] {
    let unlisted = matches!(&*backend.source, "unlisted" | "removed").then_some(&*backend.source);
    let mark = backend.local.then_some("local").or(unlisted).map(|mark| format!(" ({mark})"));
    let front_proxy_error = backend.front_proxy.as_ref().and_then(|trust| trust.why_not.as_ref());
    [
        format!("{}{}", backend.address, mark.unwrap_or_default()),
        match &backend.drain {
            None => backend.state.clone(),
            Some(drain) if drain.in_force => {
                format!("{}, drained ({} left)", backend.state, span(now, drain.until))
            }
            Some(_) => format!("{}, drain ignored (no other is ready)", backend.state),
        },
        span(backend.since, now),
        backend.version.clone().unwrap_or("-".to_owned()),
        backend.latency_ms.map_or("-".to_owned(), |ms| format!("{ms:.1} ms")),
        backend.connections.to_string(),
        backend.watches.to_string(),
        match front_proxy_error.filter(|_| backend.state == "ready") {
            Some(why) => format!("takes no client certificates: {why}"),
            None => backend.why.clone(),
        },
    ]
}

const TRANSITIONS_SHOWN: usize = 10;
