//! The shell around the pure [`IncidentRecord`]: gives it the time, logs each incident, and keeps
//! the [`file`] up to date.

pub mod file;

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout_at};

use super::cluster::Cluster;
use crate::lock::lock;
use crate::policy::incidents::{Effect, IncidentRecord, MARGIN, Now};
use crate::status::Time;
use crate::status::incident::{Incident, Incidents};

/// The incidents of this process and of those before it.
#[derive(Default)]
pub struct IncidentLog {
    record: Mutex<IncidentRecord>,
    changed: Notify,
    /// The lock keeps an older record from overtaking a newer.
    file: tokio::sync::Mutex<FileState>,
}

/// What is known of the file.
#[derive(Default)]
struct FileState {
    /// A process with nothing to add writes nothing, since an upgrade has two share the file.
    content: String,
    is_failing: bool,
}

impl IncidentLog {
    /// To be called before any backend is added.
    pub async fn resume(&self, state_dir: Option<&Path>) {
        let saved = state_dir.and_then(read_or_set_aside).unwrap_or_default();
        self.file.lock().await.content = file::text(&saved);
        *lock(&self.record) = IncidentRecord::resume(saved.incidents, now());
    }

    pub fn document(&self) -> Incidents {
        Incidents { incidents: lock(&self.record).incidents(), ..Incidents::default() }
    }

    /// It never ends.
    pub async fn run(&self, cluster: &Cluster) {
        loop {
            let next_close = lock(&self.record).next_close();
            match next_close {
                Some(at) => drop(timeout_at(at, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
            self.flush(cluster, Instant::now()).await;
            sleep(SAVE_INTERVAL).await;
        }
    }

    /// For a stop, after which no margin can be waited for.
    pub async fn finish(&self, cluster: &Cluster) {
        self.flush(cluster, Instant::now() + MARGIN).await;
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut IncidentRecord, Now)) {
        change(&mut lock(&self.record), now());
        self.changed.notify_one();
    }

    pub(super) fn count(&self, backend: Option<&str>, effect: Effect) {
        if lock(&self.record).count(backend, effect, Instant::now()) {
            self.changed.notify_one();
        }
    }

    async fn flush(&self, cluster: &Cluster, due: Instant) {
        let closed = lock(&self.record).close(due);
        closed.iter().for_each(log);
        let Some(folder) = cluster.config().state_dir.clone() else { return };
        let (mut state, text) = (self.file.lock().await, file::text(&self.document()));
        if text == state.content {
            return;
        }
        let write = move || file::write(&folder, &text).map(|()| text);
        match spawn_blocking(write).await.unwrap_or_else(|panicked| Err(panicked.to_string())) {
            Ok(content) => *state = FileState { content, is_failing: false },
            Err(why) if !state.is_failing => {
                state.is_failing = true;
                tracing::warn!(why, "cannot save the incidents");
            }
            Err(_) => {}
        }
    }
}

fn read_or_set_aside(folder: &Path) -> Option<Incidents> {
    file::read(folder).unwrap_or_else(|why| {
        let kept_as = file::set_aside(folder).ok().map(|path| path.display().to_string());
        tracing::warn!(why, kept_as, "ignoring the saved incidents");
        None
    })
}

fn now() -> Now {
    Now(Instant::now(), Time::now())
}

fn log(incident: &Incident) {
    let Incident { backend, seconds, cause, why, drained, interrupted, counts, .. } = incident;
    macro_rules! line {
        ($level:ident) => {
            tracing::$level!(
                backend,
                began = String::from(incident.began),
                seconds,
                outcome = serde_json::json!(incident.outcome).as_str(),
                cause,
                why,
                drained,
                interrupted,
                requests_retried = counts.requests_retried,
                requests_failed = counts.requests_failed,
                requests_unknown_outcome = counts.requests_unknown_outcome,
                watches_moved = counts.watches_moved,
                watches_ended = counts.watches_ended,
                connections_broken = counts.connections_broken,
                "incident"
            )
        };
    }
    if counts.were_noticed() { line!(warn) } else { line!(info) }
}

/// The file is often on etcd's disk, which may be what is in trouble.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
