//! Large buffers that a connection borrows only while it has bytes in hand, so that an idle one
//! holds none and busy ones share memory that is already in the cache.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub const CAPACITY: usize = 64 << 10;

thread_local! {
    static SPARE: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

/// A queue of at most [`CAPACITY`] bytes.
#[derive(Debug, Default)]
pub struct Buffer {
    storage: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub fn unread(&self) -> &[u8] {
        &self.storage[self.start..self.end]
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    pub fn is_full(&self) -> bool {
        self.end == CAPACITY
    }

    /// The room at the end. Follow with [`Self::filled`].
    pub fn room(&mut self) -> &mut [u8] {
        if self.storage.is_empty() {
            self.storage =
                SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; CAPACITY].into());
        }
        &mut self.storage[self.end..]
    }

    pub fn filled(&mut self, count: usize) {
        self.end += count;
        self.release_if_empty();
    }

    pub fn consumed(&mut self, count: usize) {
        self.start += count;
        self.release_if_empty();
    }

    /// Reads once. The count is 0 at the end of the stream.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        io: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<usize>> {
        let mut room = ReadBuf::new(self.room());
        let polled = Pin::new(io).poll_read(cx, &mut room);
        let count = room.filled().len();
        self.filled(count);
        polled.map_ok(|()| count)
    }

    /// Writes until nothing is left.
    pub fn poll_drain(
        &mut self,
        cx: &mut Context<'_>,
        io: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        while !self.is_empty() {
            match ready!(Pin::new(&mut *io).poll_write(cx, self.unread()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.consumed(written),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn release_if_empty(&mut self) {
        if self.is_empty() && !self.storage.is_empty() {
            let storage = std::mem::take(self).storage;
            SPARE.with_borrow_mut(|spare| {
                spare.extend((spare.len() < MAX_SPARE).then_some(storage))
            });
        }
    }
}

/// Frees those of this thread, which would otherwise keep as many as its busiest moment needed.
pub fn free_spares() {
    SPARE.take();
}

const MAX_SPARE: usize = 8;

#[cfg(test)]
pub fn spares() -> usize {
    SPARE.with_borrow(Vec::len)
}
