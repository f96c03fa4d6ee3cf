//! Counts requests by user and User-Agent, in a table of fixed size. Clients choose these names, so
//! they never become a metric's labels.
//!
//! A row outlasts its caller's connection. The table is therefore a few arrays: allocated one by one,
//! each row would keep a page of that connection's memory from going back to the system.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;

use crate::status::Time;
use crate::status::top::{Caller, Top};

/// The table.
#[derive(Default)]
pub struct Callers {
    hasher: RandomState,
    /// By a keyed digest of the names, so that finding a row allocates nothing.
    indexes: HashMap<u64, u32>,
    rows: Rc<RefCell<Vec<Row>>>,
    /// The indexes of the rows whose callers were evicted.
    vacant: Vec<u32>,
    /// Each row's user and User-Agent, end to end.
    names: Vec<u8>,
    evicted: u64,
}

/// A handle to one caller's counts. An answer holds it for as long as it lasts, and so needs no more
/// lookups. It counts nothing once that caller is evicted.
#[derive(Clone)]
pub struct Usage {
    rows: Rc<RefCell<Vec<Row>>>,
    index: u32,
    generation: u32,
}

/// A guard that counts a watch as open.
pub struct OpenWatch(pub Usage);

/// One caller, and what it has asked for.
#[derive(Default)]
struct Row {
    /// How many callers have been evicted from this row.
    generation: u32,
    names_start: u32,
    name_lengths: [u8; 2],
    requests: u64,
    /// Its requests when room was last made.
    earlier_requests: u64,
    errors: u64,
    bytes: u64,
    lists: u64,
    watches: u32,
}

impl Callers {
    pub fn usage(&mut self, user: &[u8], user_agent: &[u8]) -> Usage {
        let names = [user, user_agent].map(|name| &name[..name.len().min(MAX_NAME.into())]);
        let key = self.hasher.hash_one(names);
        let index = self.indexes.get(&key).copied().unwrap_or_else(|| self.insert(key, names));
        let generation = self.rows.borrow()[index as usize].generation;
        Usage { rows: self.rows.clone(), index, generation }
    }

    pub fn top(&self) -> Top {
        let rows = self.rows.borrow();
        let callers = self.indexes.values().map(|&index| {
            let row @ &Row { requests, errors, bytes, lists, watches, .. } = &rows[index as usize];
            let [user, user_agent] =
                row.names(&self.names).map(|name| String::from_utf8_lossy(name).into());
            Caller { user, user_agent, requests, errors, bytes, lists, watches: watches.into() }
        });
        Top { taken: Time::now(), evicted: self.evicted, callers: callers.collect() }
    }

    fn insert(&mut self, key: u64, names: [&[u8]; 2]) -> u32 {
        if self.indexes.len() >= MAX_ROWS {
            self.make_room();
        }
        let mut rows = self.rows.borrow_mut();
        let index = self.vacant.pop().unwrap_or_else(|| {
            rows.push(Row::default());
            rows.len() as u32 - 1
        });
        rows[index as usize].keep_names(names, &mut self.names);
        self.indexes.insert(key, index);
        index
    }

    /// Drops the quietest quarter at once, so that a flood of new names costs little for each.
    fn make_room(&mut self) {
        let mut rows = self.rows.borrow_mut();
        let mut ranked = Vec::from_iter(self.indexes.iter().map(|(&key, &index)| {
            let row = &mut rows[index as usize];
            let recent = row.requests - std::mem::replace(&mut row.earlier_requests, row.requests);
            (recent + u64::from(row.watches), key, index)
        }));
        for &(_, key, index) in &*ranked.select_nth_unstable(MAX_ROWS / 4).0 {
            let row = &mut rows[index as usize];
            *row = Row { generation: row.generation.wrapping_add(1), ..Row::default() };
            self.indexes.remove(&key);
            self.vacant.push(index);
            self.evicted += 1;
        }
        let old_names = std::mem::take(&mut self.names);
        for row in &mut *rows {
            row.keep_names(row.names(&old_names), &mut self.names);
        }
    }
}

impl Usage {
    pub fn count_request(&self, is_list: bool, is_error: bool) {
        self.update(|row| {
            row.requests += 1;
            row.lists += u64::from(is_list);
            row.errors += u64::from(is_error);
        });
    }

    pub fn count_bytes(&self, length: usize) {
        self.update(|row| row.bytes += length as u64);
    }

    fn update(&self, change: impl FnOnce(&mut Row)) {
        let row = &mut self.rows.borrow_mut()[self.index as usize];
        if row.generation == self.generation {
            change(row);
        }
    }
}

impl OpenWatch {
    pub fn new(usage: Usage) -> Self {
        usage.update(|row| row.watches += 1);
        Self(usage)
    }
}

impl Drop for OpenWatch {
    fn drop(&mut self) {
        self.0.update(|row| row.watches -= 1);
    }
}

impl Row {
    fn names<'a>(&self, all: &'a [u8]) -> [&'a [u8]; 2] {
        let [user, user_agent] = self.name_lengths.map(usize::from);
        all[self.names_start as usize..][..user + user_agent].split_at(user).into()
    }

    fn keep_names(&mut self, names: [&[u8]; 2], all: &mut Vec<u8>) {
        self.names_start = all.len() as u32;
        self.name_lengths = names.map(|name| name.len() as u8);
        names.iter().for_each(|name| all.extend_from_slice(name));
    }
}

/// Room for each kubelet of the largest supported cluster, and for its controllers.
const MAX_ROWS: usize = 8192;
const MAX_NAME: u8 = 160;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_keep_their_own_names_and_counts() {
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
        assert_eq!(find("anonymous").user_agent.len(), usize::from(MAX_NAME));
        assert!(top.callers.len() <= MAX_ROWS);
        assert_eq!(callers.rows.borrow().len(), MAX_ROWS);
        assert!(callers.names.len() <= MAX_ROWS * ("anonymous".len() + usize::from(MAX_NAME)));
        assert_eq!(top.evicted as usize + top.callers.len(), 4 * MAX_ROWS + 2);
    }

    #[test]
    fn an_evicted_callers_watch_counts_nothing_for_the_next_in_its_row() {
        let mut callers = Callers::default();
        let watch = OpenWatch::new(callers.usage(b"quiet", b""));
        for number in 0..MAX_ROWS + MAX_ROWS / 4 - 1 {
            let usage = callers.usage(number.to_string().as_bytes(), b"agent");
            (0..2).for_each(|_| usage.count_request(false, false));
            usage.count_bytes(number);
        }
        watch.0.count_bytes(1);
        drop(watch);

        let rows = callers.top().callers;
        assert_eq!(rows.len(), MAX_ROWS);
        for row in rows {
            assert_eq!((row.user, &*row.user_agent), (row.bytes.to_string(), "agent"));
            assert_eq!((row.requests, row.watches), (2, 0));
        }
    }
}
