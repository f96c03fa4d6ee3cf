//! Where a watch stands, and whether it can go on from there exactly.

use std::fmt::Write;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use super::ids::{BackendId, BackendSet};
use crate::kube::event::Event;
use crate::kube::query;
use crate::kube::version::resource_version;

/// What to do with an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handling {
    Deliver,
    Hide,
    /// This backend cannot serve the watch from here. The event is for the client if none can.
    TryElsewhere,
}

#[derive(Debug)]
pub struct Resume {
    position: Position,
    bookmarks: Bookmarks,
    /// Its objects expire in batches, whose deletions share one resourceVersion.
    expires: bool,
    /// The deletions delivered at the cursor's version, and how many a new stream has yet to repeat.
    batch: u32,
    to_skip: u32,
    /// Where the cursor was when the present stream took over. It was asked for a little earlier.
    taken_over_at: Option<NonZeroU64>,
    opened: Instant,
    timeout: Option<Duration>,
    /// The backends that have turned down the present position.
    refused: BackendSet,
    /// When a stream last broke off, and how many did so in quick succession.
    breaks: (Instant, u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Position {
    /// A snapshot comes first. Until some of it is `delivered`, the request can be repeated; after
    /// that nothing is a cursor until it ends, since it is sorted by name and not by version.
    Snapshot {
        marked: bool,
        delivered: bool,
    },
    /// "From now on", which means something else each time it is asked.
    Now,
    At(NonZeroU64),
    /// The stream is not one that we can follow, or it is over.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Bookmarks {
    /// The client asked for them.
    Wanted,
    /// We ask for them, to keep the cursor fresh, and hide them.
    Added,
    /// A Table has its column definitions in a stream's first event, which must not be hidden.
    AddedAfterFirstEvent,
    Off,
}

impl Resume {
    /// `query` and `accept` are the client's.
    pub fn new(query: &str, accept: &str, expires: bool, now: Instant) -> Self {
        let version = query::value(query, "resourceVersion").unwrap_or_default();
        let cursor = resource_version(version.as_bytes());
        let position = match (query::flag(query, "sendInitialEvents"), cursor) {
            (Some(true), _) => Position::Snapshot { marked: true, delivered: false },
            (_, Some(cursor)) => Position::At(cursor),
            _ if !matches!(&*version, "" | "0") => Position::Lost,
            (Some(false), None) => Position::Now,
            (None, None) => Position::Snapshot { marked: false, delivered: false },
        };
        let bookmarks = match query::flag(query, "allowWatchBookmarks") {
            Some(true) => Bookmarks::Wanted,
            // The answer might come in a form in which we cannot find them again.
            _ if accept.contains("cbor") || accept.contains("yaml") => Bookmarks::Off,
            _ if accept.contains("as=Table") => Bookmarks::AddedAfterFirstEvent,
            _ => Bookmarks::Added,
        };
        let seconds = query::value(query, "timeoutSeconds").and_then(|s| s.parse::<u32>().ok());
        Self {
            position,
            bookmarks,
            expires,
            batch: 0,
            to_skip: 0,
            taken_over_at: None,
            opened: now,
            timeout: seconds.filter(|&s| s > 0).map(|s| Duration::from_secs(s.into())),
            refused: BackendSet::default(),
            breaks: (now, 0),
        }
    }

    /// From here on, the stream is relayed as it is and never resumed.
    pub fn give_up(&mut self) {
        self.position = Position::Lost;
    }

    pub fn is_lost(&self) -> bool {
        self.position == Position::Lost
    }

    pub fn cursor(&self) -> Option<NonZeroU64> {
        match self.position {
            Position::At(version) => Some(version),
            _ => None,
        }
    }

    pub fn refused(&self) -> BackendSet {
        self.refused
    }

    /// The query for the first upstream stream.
    pub fn first_query(&self, original: &str) -> String {
        match self.bookmarks {
            Bookmarks::Added if !self.is_lost() => {
                query::filtered(original, |key| key != BOOKMARKS) + BOOKMARKS + "=true"
            }
            _ => original.to_owned(),
        }
    }

    /// The query that continues the watch, if one does so exactly and within the client's deadline.
    pub fn next_query(&self, original: &str, now: Instant) -> Option<String> {
        let left = self.timeout.unwrap_or(LONGEST_WATCH).checked_sub(now - self.opened)?;
        // Never 0, which means "no limit".
        let seconds = Some((left + Duration::from_millis(500)).as_secs()).filter(|&s| s > 0)?;
        let from = match self.position {
            Position::Snapshot { delivered: false, .. } => None,
            Position::At(version) => Some(version.get() - u64::from(self.batch > 0)),
            _ => return None,
        };
        let bookmarks = matches!(self.bookmarks, Bookmarks::Wanted | Bookmarks::Added);
        Some(watch_query(original, from, self.timeout.map(|_| seconds), bookmarks))
    }

    /// A stream opened with [`Self::next_query`] takes over. If there was a cursor, the old stream
    /// may have been read on meanwhile, and what it delivered is not delivered again.
    pub fn continued(&mut self) {
        (self.taken_over_at, self.to_skip) = (self.cursor(), self.batch);
    }

    /// Whether the watch goes on after its stream ended. A `clean` end is the apiserver's timeout
    /// if it is about time for that, and otherwise a shutdown or a reset cache.
    pub fn survives_end(&mut self, clean: bool, now: Instant) -> bool {
        let (last, count) = self.breaks;
        self.breaks = (now, if now - last < BREAK_MEMORY { count.saturating_add(1) } else { 1 });
        let due = self.timeout.unwrap_or(LONGEST_WATCH / 2).saturating_sub(Duration::from_secs(1));
        self.breaks.1 <= MOST_BREAKS && !(clean && now - self.opened >= due)
    }

    /// Until when an early end should be put off: client-go lists again after a watch that gave it
    /// nothing and ended within a second.
    pub fn earliest_end(&self) -> Instant {
        self.opened + Duration::from_millis(1100)
    }

    /// Whether an ERROR event with this code is about the backend rather than the request.
    pub fn is_refusal(&self, code: u16) -> bool {
        let repeatable =
            matches!(self.position, Position::At(_) | Position::Snapshot { delivered: false, .. });
        repeatable && matches!(code, 410 | 429 | 500..)
    }

    pub fn refused_by(&mut self, backend: BackendId) {
        match (self.position, self.bookmarks) {
            // An etcd too old to report progress cannot mark the end of a snapshot.
            (Position::Snapshot { .. }, Bookmarks::Added) => self.bookmarks = Bookmarks::Off,
            _ => self.refused.insert(backend),
        }
    }

    /// Lets the backends be asked again, as when their refusals may have been for the moment.
    pub fn forget_refusals(&mut self) {
        self.refused = BackendSet::default();
    }

    /// Takes the next event of the current stream. One that is to be delivered counts as
    /// delivered: it goes to the client before anything else does.
    pub fn handle(&mut self, event: Event) -> Handling {
        let version = match event {
            Event::Error { code } if self.is_refusal(code) => return Handling::TryElsewhere,
            Event::Error { .. } => {
                self.give_up();
                return Handling::Deliver;
            }
            Event::Added(version) | Event::Modified(version) | Event::Deleted(version) => version,
            Event::Bookmark { version, .. } => version,
        };
        let is_bookmark = matches!(event, Event::Bookmark { .. });
        if !is_bookmark && self.is_repeat(version) {
            return Handling::Hide;
        }

        match (self.position, event) {
            (Position::Lost, _) => {}
            (
                Position::Snapshot { marked: true, .. },
                Event::Bookmark { ends_snapshot: true, .. },
            ) => {
                self.move_to(version, false);
            }
            (Position::Snapshot { marked: marked @ true, .. }, _)
            | (Position::Snapshot { marked, .. }, Event::Added(_)) => {
                self.position = Position::Snapshot { marked, delivered: true };
            }
            // After a refresh or a move, the cursor may be ahead of this stream.
            (Position::At(cursor), Event::Bookmark { .. }) if version < cursor => {
                return Handling::Hide;
            }
            (Position::At(cursor), Event::Bookmark { .. }) if version == cursor => {}
            _ => self.move_to(version, self.expires && matches!(event, Event::Deleted(_))),
        }

        match self.bookmarks {
            Bookmarks::Wanted => {}
            _ if is_bookmark => return Handling::Hide,
            Bookmarks::AddedAfterFirstEvent => self.bookmarks = Bookmarks::Added,
            _ => {}
        }
        Handling::Deliver
    }

    /// A second watch from `from` has shown that nothing happened up to `to`.
    pub fn refresh(&mut self, from: NonZeroU64, to: NonZeroU64) -> bool {
        let applies = self.cursor() == Some(from) && to > from && self.batch == 0;
        if applies {
            self.move_to(to, false);
        }
        applies
    }

    fn is_repeat(&mut self, version: NonZeroU64) -> bool {
        if self.batch == 0 || self.cursor() != Some(version) {
            return Some(version) <= self.taken_over_at;
        }
        let repeat = self.to_skip > 0;
        self.to_skip -= u32::from(repeat);
        repeat
    }

    fn move_to(&mut self, version: NonZeroU64, in_batch: bool) {
        let earlier = if self.cursor() == Some(version) { self.batch } else { 0 };
        (self.batch, self.to_skip) = (if in_batch { earlier + 1 } else { 0 }, 0);
        self.position = Position::At(version);
        self.forget_refusals();
    }
}

/// The client's query with another start, time limit and choice of bookmarks.
pub fn watch_query(
    original: &str,
    from: Option<u64>,
    seconds: Option<u64>,
    bookmarks: bool,
) -> String {
    let mut query = query::filtered(original, |key| match key {
        "resourceVersion" | "resourceVersionMatch" | "sendInitialEvents" => from.is_none(),
        "timeoutSeconds" | BOOKMARKS => false,
        _ => true,
    });
    for (key, value) in [("resourceVersion", from), ("timeoutSeconds", seconds)] {
        if let Some(value) = value {
            let _ = write!(query, "{key}={value}&");
        }
    }
    query + BOOKMARKS + if bookmarks { "=true" } else { "=false" }
}

const BOOKMARKS: &str = "allowWatchBookmarks";
/// An apiserver ends a watch with no timeout after half to all of this, and so has its client
/// authorized again.
const LONGEST_WATCH: Duration = Duration::from_secs(3600);
const BREAK_MEMORY: Duration = Duration::from_secs(1);
const MOST_BREAKS: u8 = 5;

#[cfg(test)]
mod tests;
