//! A client's watch, checked against the changes that really happened.

use std::collections::VecDeque;

use super::shell::Shell;
use super::world::{Condition, Tick, ticks};
use crate::kube::event::Event;
use crate::kube::query;
use crate::policy::balance::Need;
use crate::policy::fleet::Pressure;
use crate::policy::ids::BackendId;
use crate::policy::resume::{Handling, Resume};
use crate::testing::version;

#[derive(Default)]
pub struct Watcher {
    watch: Option<Watch>,
    pub ended: u32,
    pub resumed: u32,
}

struct Watch {
    query: String,
    resume: Resume,
    stream: Option<Stream>,
    /// What the client has yet to get of its snapshot; `None` before any of it has come.
    snapshot: Option<VecDeque<u64>>,
    /// The client has every change up to here.
    seen: u64,
    left_behind: Tick,
}

struct Stream {
    id: BackendId,
    process: u32,
    /// The whole of it, and how much has been sent.
    snapshot: (Vec<u64>, usize),
    /// Whether a bookmark is yet to mark the snapshot's end.
    marks: bool,
    after: u64,
    bookmarks: bool,
    expired: bool,
}

impl Watcher {
    pub fn step(&mut self, shell: &mut Shell) {
        let watch = self.watch.get_or_insert_with(|| Watch::new(shell));
        if watch.step(shell, &mut self.resumed).is_none() {
            self.watch = None;
            self.ended += 1;
        }
    }
}

impl Watch {
    fn new(shell: &mut Shell) -> Self {
        let revision = shell.world.revision;
        let (query, snapshot) = match shell.world.rng.u8(..3) {
            0 => (format!("watch=1&resourceVersion={revision}"), Some(VecDeque::new())),
            1 => ("watch=1".to_owned(), None),
            _ => (
                format!(
                    "watch=1&sendInitialEvents=true&allowWatchBookmarks=true&resourceVersion={revision}"
                ),
                None,
            ),
        };
        let resume = Resume::new(&query, "", false, shell.now);
        Self { query, resume, stream: None, snapshot, seen: revision, left_behind: 0 }
    }

    /// `None` when it ends.
    fn step(&mut self, shell: &mut Shell, resumed: &mut u32) -> Option<()> {
        if self
            .stream
            .take_if(|stream| shell.world.server(stream.id).process != stream.process)
            .is_some()
        {
            self.resume.survives_end(false, shell.now).then_some(())?;
        }
        let pressure =
            self.stream.as_ref().map(|stream| shell.fleet.pressure_on(stream.id, &shell.need));
        if pressure == Some(Pressure::Expel) {
            self.stream = None;
        }
        if pressure.is_none_or(|pressure| pressure >= Pressure::Move) {
            match self.open(shell) {
                Ok(stream) => {
                    *resumed += u32::from(stream.is_some() && self.resume.cursor().is_some());
                    self.stream = stream.or(self.stream.take());
                }
                Err(()) => drop(self.stream.as_ref()?),
            }
        }
        self.check_it_follows_requests(shell);
        self.read(shell);
        Some(())
    }

    /// `Ok(None)` while it has to wait.
    fn open(&mut self, shell: &mut Shell) -> Result<Option<Stream>, ()> {
        let query = self.resume.next_query(&self.query, shell.now).ok_or(())?;
        let excluded = self.resume.refused().union(shell.fleet.shunned_by(&shell.need));
        let Some(id) = shell.fleet.pick(&Need { excluded, ..shell.need }) else {
            let hopeless =
                !self.resume.refused().is_empty() || shell.fleet.outage_left(&shell.need).is_zero();
            return if hopeless { Err(()) } else { Ok(None) };
        };
        let server = shell.world.server(id);
        if !shell.fleet.standing(id).confirmed
            || matches!(server.condition, Condition::Gone | Condition::Stopping)
        {
            return Ok(None);
        }
        shell.check_destination(id);
        self.resume.continued();
        let bookmarks = query::flag(&query, "allowWatchBookmarks") == Some(true);
        let from = query::value(&query, "resourceVersion")
            .filter(|_| query::flag(&query, "sendInitialEvents").is_none());
        let from: Option<u64> = from.map(|from| from.parse().unwrap());
        let (process, expired) = (server.process, from.is_some_and(|from| from < server.floor));
        // Sorted by name, which says nothing of versions. Long, so that faults fall inside it.
        let revision = shell.world.revision;
        let objects =
            (0..if from.is_none() { 20 } else { 0 }).map(|_| shell.world.rng.u64(1..=revision));
        let (snapshot, marks) = ((objects.collect(), 0), from.is_none() && bookmarks);
        Ok(Some(Stream {
            id,
            process,
            snapshot,
            marks,
            after: from.unwrap_or(revision),
            bookmarks,
            expired,
        }))
    }

    fn check_it_follows_requests(&mut self, shell: &Shell) {
        let behind = self.stream.as_ref().zip(shell.fleet.pick(&shell.need)).is_some_and(
            |(stream, requests)| {
                let kept_alive = shell.world.server(requests).condition == Condition::Up
                    && !shell.world.etcd_stall.contains(&shell.world.tick)
                    && shell.fleet.health(requests).is_healthy();
                kept_alive && !shell.fleet.health(stream.id).is_healthy()
            },
        );
        self.left_behind = if behind { self.left_behind + 1 } else { 0 };
        assert!(
            self.left_behind <= ticks(2000),
            "a watch stayed on a backend that its client's requests had left"
        );
    }

    fn read(&mut self, shell: &mut Shell) {
        let Some(stream) = self.stream.as_mut().filter(|stream| shell.world.works(stream.id))
        else {
            return;
        };
        let (objects, sent) = &mut stream.snapshot;
        let first = shell.world.changes.partition_point(|&change| change <= stream.after);
        let event = match (objects.get(*sent), shell.world.changes.get(first)) {
            _ if stream.expired => Event::Error { code: 410 },
            (Some(&object), _) => {
                *sent += 1;
                Event::Added(version(object))
            }
            _ if std::mem::take(&mut stream.marks) => {
                Event::Bookmark { version: version(stream.after), ends_snapshot: true }
            }
            (None, Some(&change)) => {
                stream.after = change;
                Event::Modified(version(change))
            }
            _ if stream.bookmarks && shell.world.rng.u8(..20) == 0 => {
                Event::Bookmark { version: version(shell.world.revision), ends_snapshot: false }
            }
            _ => return,
        };
        match (self.resume.handle(event), event) {
            (Handling::TryElsewhere, _) => {
                self.resume.refused_by(stream.id);
                self.stream = None;
            }
            (Handling::Deliver, Event::Bookmark { .. }) => {
                assert!(self.query.contains("Bookmarks"), "a bookmark leaked")
            }
            (Handling::Deliver, Event::Added(object)) => {
                let expected = self.snapshot.get_or_insert_with(|| {
                    self.seen = stream.after;
                    stream.snapshot.0.iter().copied().collect()
                });
                assert_eq!(expected.pop_front(), Some(object.get()), "a snapshot was spliced");
            }
            (Handling::Deliver, Event::Modified(change)) => {
                assert!(
                    self.snapshot.as_ref().is_some_and(VecDeque::is_empty),
                    "a snapshot was cut short"
                );
                let next = shell.world.changes.iter().find(|&&change| change > self.seen);
                assert_eq!(Some(&change.get()), next, "an event was lost or repeated");
                self.seen = change.get();
            }
            (handling, _) => {
                assert!(handling == Handling::Hide && matches!(event, Event::Bookmark { .. }))
            }
        }
    }
}
