//! Counts requests by user and User-Agent, in a table of fixed size. Clients choose these names, so
//! they never become a metric's labels.
//!
//! A row outlasts its caller's connection. Rows therefore share blocks of memory: allocated one by one,
//! each would keep a page of that connection's memory from going back to the system.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use bytes::{Bytes, BytesMut};

use crate::status::Time;
use crate::status::top::{Caller, Top};

/// The table.
#[derive(Default)]
pub struct Callers {
    hasher: RandomState,
    /// By a keyed digest of the names, so that finding a row allocates nothing.
    rows: HashMap<u64, Row>,
    evicted: u64,
    /// The counts that were last given out.
    newest: Option<Usage>,
    room_for_names: BytesMut,
}

/// A handle to one caller's counts. An answer holds it for as long as it lasts, and so needs no more
/// lookups.
#[derive(Clone, Default)]
pub struct Usage {
    block: Rc<[Counts; ROWS_IN_BLOCK]>,
    index: usize,
}

/// What one caller has asked for.
#[derive(Default)]
struct Counts {
    requests: Cell<u64>,
    errors: Cell<u64>,
    bytes: Cell<u64>,
    lists: Cell<u64>,
    watches: Cell<u64>,
}

/// A guard that counts a watch as open.
pub struct OpenWatch(pub Usage);

/// One caller.
struct Row {
    user: Bytes,
    user_agent: Bytes,
    usage: Usage,
    /// Its requests when room was last made.
    earlier_requests: u64,
    /// How many rows were made before it.
    number: u64,
}

impl Callers {
    pub fn usage(&mut self, user: &[u8], user_agent: &[u8]) -> Usage {
        let names = [user, user_agent].map(|name| &name[..name.len().min(MAX_NAME)]);
        let key = self.hasher.hash_one(names);
        if let Some(row) = self.rows.get(&key) {
            return row.usage.clone();
        }
        if self.rows.len() >= MAX_ROWS {
            self.make_room();
        }
        let [user, user_agent] = names.map(|name| self.keep_name(name));
        let number = self.evicted + self.rows.len() as u64;
        let row = Row { user, user_agent, usage: self.new_usage(), earlier_requests: 0, number };
        self.rows.entry(key).or_insert(row).usage.clone()
    }

    pub fn top(&self) -> Top {
        let callers = self.rows.values().map(|row| {
            let counts = row.usage.counts();
            Caller {
                user: String::from_utf8_lossy(&row.user).into(),
                user_agent: String::from_utf8_lossy(&row.user_agent).into(),
                requests: counts.requests.get(),
                errors: counts.errors.get(),
                bytes: counts.bytes.get(),
                lists: counts.lists.get(),
                watches: counts.watches.get(),
            }
        });
        Top { taken: Time::now(), evicted: self.evicted, callers: callers.collect() }
    }

    fn keep_name(&mut self, name: &[u8]) -> Bytes {
        if self.room_for_names.capacity() < name.len() {
            self.room_for_names = BytesMut::with_capacity(NAME_BLOCK);
        }
        self.room_for_names.extend_from_slice(name);
        self.room_for_names.split().freeze()
    }

    fn new_usage(&mut self) -> Usage {
        let next = self.newest.take().map(|last| Usage { index: last.index + 1, ..last });
        self.newest.insert(next.filter(|it| it.index < ROWS_IN_BLOCK).unwrap_or_default()).clone()
    }

    /// Drops the quietest quarter at once, so that a flood of new names costs little for each. Of
    /// equally quiet rows the oldest go, which frees whole blocks.
    fn make_room(&mut self) {
        let activity = |(&key, row): (&u64, &mut Row)| {
            let counts = row.usage.counts();
            let (requests, watches) = (counts.requests.get(), counts.watches.get());
            (
                requests - std::mem::replace(&mut row.earlier_requests, requests) + watches,
                row.number,
                key,
            )
        };
        let mut ranked = Vec::from_iter(self.rows.iter_mut().map(activity));
        for (.., key) in &*ranked.select_nth_unstable(MAX_ROWS / 4).0 {
            self.rows.remove(key);
            self.evicted += 1;
        }
    }
}

impl Usage {
    pub fn count_request(&self, is_list: bool, is_error: bool) {
        let counts = self.counts();
        counts.requests.update(|count| count + 1);
        counts.lists.update(|count| count + u64::from(is_list));
        counts.errors.update(|count| count + u64::from(is_error));
    }

    pub fn count_bytes(&self, length: usize) {
        self.counts().bytes.update(|count| count + length as u64);
    }

    fn counts(&self) -> &Counts {
        &self.block[self.index]
    }
}

impl OpenWatch {
    pub fn new(usage: Usage) -> Self {
        usage.counts().watches.update(|count| count + 1);
        Self(usage)
    }
}

impl Drop for OpenWatch {
    fn drop(&mut self) {
        self.0.counts().watches.update(|count| count - 1);
    }
}

/// Room for each kubelet of the largest supported cluster, and for its controllers.
const MAX_ROWS: usize = 8192;
const MAX_NAME: usize = 160;
const ROWS_IN_BLOCK: usize = 32;
const NAME_BLOCK: usize = 2048;

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn callers_that_share_blocks_keep_their_own_names_and_counts() {
        let mut callers = Callers::default();
        for number in 0..500 {
            callers.usage(format!("user {number}").as_bytes(), b"agent").count_bytes(number);
        }
        let rows = callers.top().callers;
        assert_eq!(rows.len(), 500);
        for row in rows {
            assert_eq!((row.user, &*row.user_agent), (format!("user {}", row.bytes), "agent"));
        }
    }

    #[test]
    fn a_flood_of_names_is_bounded_and_displaces_no_busy_caller_or_watcher() {
        let mut callers = Callers::default();
        let _watches = [(); 2].map(|()| OpenWatch::new(callers.usage(b"watcher", b"")));
        for number in 0..4 * MAX_ROWS {
            let agent = format!("{number:<1000}");
            callers.usage(b"anonymous", agent.as_bytes()).count_request(false, true);
            if number % 512 == 0 {
                callers.usage(b"busy", b"").count_request(true, false);
            }
        }
        let top = callers.top();
        let find = |user| top.callers.iter().find(|caller| caller.user == user).unwrap();
        assert_eq!((find("watcher").watches, find("busy").lists), (2, 64));
        assert_eq!(find("anonymous").user_agent.len(), MAX_NAME);
        assert!(top.callers.len() <= MAX_ROWS);
        let blocks = callers.rows.values().map(|row| Rc::as_ptr(&row.usage.block));
        assert!(HashSet::<_>::from_iter(blocks).len() <= MAX_ROWS / ROWS_IN_BLOCK + 4);
        assert_eq!(top.evicted as usize + top.callers.len(), 4 * MAX_ROWS + 2);
    }
}
