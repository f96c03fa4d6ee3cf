//! The origin's one changing object, and the watches on it.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::payload;

pub struct Feed(Mutex<State>);

impl Feed {
    pub fn new() -> Self {
        let watches = Vec::new();
        Self(Mutex::new(State { version: 1000, watches }))
    }

    pub fn version(&self) -> u64 {
        self.0.lock().unwrap().version
    }

    /// Changes the object, and returns the event that every watch gets.
    pub fn publish(&self) -> Bytes {
        let mut state = self.0.lock().unwrap();
        state.version += 1;
        let event = payload::modified_event(state.version);
        state.watches.retain(|watch| watch.send(event.clone()).is_ok());
        event
    }

    /// Every event after `version`, past and future.
    pub fn watch(&self, version: u64, with_bookmark: bool) -> Events {
        let mut state = self.0.lock().unwrap();
        let (sender, receiver) = unbounded_channel();
        let past = (version + 1..=state.version).map(payload::modified_event);
        let bookmark = with_bookmark.then(|| payload::bookmark_event(state.version));
        past.chain(bookmark).for_each(|event| sender.send(event).unwrap());
        state.watches.push(sender);
        Events(receiver)
    }
}

/// The body of a watch.
pub struct Events(UnboundedReceiver<Bytes>);

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let next = self.0.poll_recv(context);
        next.map(|event| event.map(Frame::data).map(Ok))
    }
}

struct State {
    version: u64,
    watches: Vec<UnboundedSender<Bytes>>,
}
