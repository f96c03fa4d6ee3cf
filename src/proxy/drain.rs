//! Counts the client connections that a shutdown waits for.

use std::cell::Cell;

use tokio::sync::Notify;

#[derive(Default)]
pub struct Drain {
    open: Cell<usize>,
    closed: Notify,
}

pub struct Open<'a>(&'a Drain);

impl Drain {
    pub fn hold(&self) -> Open<'_> {
        self.open.update(|open| open + 1);
        Open(self)
    }

    pub fn open(&self) -> usize {
        self.open.get()
    }

    pub async fn emptied(&self) {
        while self.open() > 0 {
            self.closed.notified().await;
        }
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.open.update(|open| open - 1);
        self.0.closed.notify_waiters();
    }
}
