//! A client's watch: one downstream stream, fed by as many upstream ones as it takes.
//!
//! `policy::watch` makes every decision. This module moves the bytes, tells the policy what it
//! sees, and carries out its actions.

mod candidate;
mod refresh;
mod request;
mod stream;
mod token_check;

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{StatusCode, header};
use tokio::time::{Instant, sleep_until};

use self::candidate::Candidate;
pub use self::refresh::Refresher;
use self::request::WatchRequest;
use self::stream::{Item, Stream};
use super::admission::Admission;
use super::client::Client;
use super::debug_log;
use super::exchange::Exchange;
use super::outbound::Outbound;
use super::request_log::RequestLog;
use super::responder::{BodySender, ReceiverClosed, Responder};
use super::response;
use crate::kube::event::Format;
use crate::kube::groups::ServedBy;
use crate::kube::request::Resource;
use crate::policy::ids::BackendId;
use crate::policy::incidents::Effect;
use crate::policy::watch::{Action, EndCause, Handling};
use crate::telemetry::callers::OpenWatch;
use crate::upstream::cluster::Interest;

/// What a watch needs only until it has been answered.
pub struct Opening {
    pub client: Rc<Client>,
    pub outbound: Outbound,
    pub responder: Responder,
    pub request_log: RequestLog,
}

/// The streams of a watch that has been answered. Thousands sit idle, so what only a move needs is
/// boxed.
struct Relay {
    request: Rc<WatchRequest>,
    sender: BodySender,
    caller: OpenWatch,
    stream: Option<Stream>,
    /// That of the last stream.
    backend: BackendId,
    format: Option<Format>,
    candidate: Option<Box<Candidate>>,
    /// The ERROR event that the client gets if no backend takes the watch.
    held_error: Option<Box<Bytes>>,
}

pub async fn serve(opening: Box<Opening>, _admission: Admission) {
    let Some(mut relay) = Box::pin(open(opening)).await else {
        return;
    };
    loop {
        match relay.next_action() {
            Action::Wait(until) => {
                if relay.wait(until).await.is_err() {
                    return;
                }
            }
            Action::Refresh(reason) => refresh::enqueue(&relay.request, reason),
            Action::Queue => {
                relay.log_search();
                relay.candidate = Some(Candidate::queue(&relay.request).into());
            }
            Action::Open { options, excluded } => {
                if let Some(candidate) = &mut relay.candidate {
                    candidate.open(&relay.request, options, excluded);
                }
            }
            Action::Cancel => relay.candidate = None,
            Action::Switch => relay.switch(),
            Action::End { at, with_held_error, cause } => {
                return Box::pin(relay.end(at, with_held_error, cause)).await;
            }
        }
    }
}

async fn open(opening: Box<Opening>) -> Option<Relay> {
    let Opening { client, mut outbound, mut responder, request_log } = *opening;
    let opened = {
        let open = pin!(async {
            if outbound.class.server == ServedBy::Unknown {
                let group = Resource::of(&outbound.uri).group;
                outbound.class.server =
                    Box::pin(client.cluster().api_groups().served_by(&group)).await;
            }
            token_check::check_token(&client, &outbound).await;
            let request = WatchRequest::new(client.clone(), &mut outbound);
            let exchange = Exchange::for_new_watch(&client, &outbound).logged(&request_log);
            exchange.fetch().await.map(|answer| (request, answer))
        });
        responder.unless_closed(open).await.ok()?
    };
    let (mut request, mut answer) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            response::refuse(&client, &http::Method::GET, &error, responder, Some(request_log));
            return None;
        }
    };
    outbound.unauthenticated = None;
    let usage = request_log.answered(
        answer.head.status,
        &answer.head.headers,
        Some(answer.guard.backend()),
    );
    if answer.head.status != StatusCode::OK {
        response::relay(&client, answer, responder, usage).await;
        return None;
    }

    let watch = request.watch.get_mut();
    let format = stream::format(&answer.head).filter(|_| !watch.is_unresumable());
    if format.is_none() {
        watch.make_unresumable();
    }
    watch.on_open(answer.guard.backend(), Instant::now());
    // A stream that ended at once has one, but ours may go on.
    answer.head.headers.remove(header::CONTENT_LENGTH);
    Some(Relay {
        request: Rc::new(request),
        backend: answer.guard.backend(),
        sender: responder.start(answer.head, false).ok()?,
        stream: Some(Stream::new(answer.body, answer.guard, format)),
        format,
        caller: OpenWatch::new(usage),
        candidate: None,
        held_error: None,
    })
}

impl Relay {
    fn next_action(&self) -> Action {
        let (cluster, mut watch) = (self.request.client.cluster(), self.request.watch.borrow_mut());
        if cluster.is_stopping() {
            watch.on_stop();
        }
        watch.poll(&cluster.fleet(), &self.request.constraints(), fastrand::f32, Instant::now())
    }

    /// Relays events until the policy has something new to consider.
    async fn wait(&mut self, until: Option<Instant>) -> Result<(), ReceiverClosed> {
        let staying_on = self.request.watch.borrow().staying_on();
        let interest = staying_on.map_or(Interest::AnyChange, Interest::WorkOn);
        let client = self.request.client.clone();
        let mut changed = pin!(client.cluster().changed(interest));
        // It stays on a sick backend only for as long as its client's requests do.
        let is_kept = staying_on.is_some_and(|id| client.cluster().fleet().routing(id).keeps_work);
        let mut moved = is_kept.then(|| Box::pin(client.moved.notified()));
        let mut timer = until.map(|until| Box::pin(sleep_until(until)));
        poll_fn(|cx| {
            let Poll::Pending = self.poll_events(cx)? else { return Poll::Ready(Ok(())) };
            let news = self.poll_candidate(cx).is_ready()
                || timer.as_mut().is_some_and(|timer| timer.as_mut().poll(cx).is_ready())
                || moved.as_mut().is_some_and(|moved| moved.as_mut().poll(cx).is_ready())
                || changed.as_mut().poll(cx).is_ready();
            if news { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Ready when the stream is over.
    fn poll_events(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), ReceiverClosed>> {
        let Self { request, sender, caller, stream: Some(stream), .. } = self else {
            return self.sender.poll_closed(cx).map(Err);
        };
        loop {
            ready!(sender.poll_room(cx))?;
            let Poll::Ready(item) = stream.poll_next(&request.client, cx) else {
                return sender.poll_closed(cx).map(Err);
            };
            let mut watch = request.watch.borrow_mut();
            let mut send = |bytes: Bytes| {
                caller.0.count_bytes(bytes.len());
                sender.send(bytes, false)
            };
            match item {
                Item::Event(event, frame) => match watch.on_event(event, Instant::now) {
                    Handling::Deliver => send(frame)?,
                    Handling::Hide => {}
                    Handling::Hold => {
                        log_end(request, stream, "it sent an ERROR event");
                        self.held_error = Some(frame.into());
                        break;
                    }
                },
                Item::Unparsed(bytes) => match watch.on_unparsed() {
                    true => send(bytes)?,
                    false => break,
                },
                Item::End { clean } => {
                    watch.on_end(clean, Instant::now());
                    if watch.needs_stream() {
                        log_end(
                            request,
                            stream,
                            if clean { "it ended the stream early" } else { "the stream broke" },
                        );
                    }
                    break;
                }
            }
        }
        self.stream = None;
        Poll::Ready(Ok(()))
    }

    fn poll_candidate(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(candidate) = &mut self.candidate else { return Poll::Pending };
        if let Some(error) = ready!(candidate.poll(&self.request, self.format, cx)) {
            self.held_error = Some(error.into());
        }
        Poll::Ready(())
    }

    fn switch(&mut self) {
        let shared = self.request.client.http_proxy.shared;
        shared.counters.watches_resumed.increment(1);
        shared.cluster.count(Some(self.backend), Effect::WatchMoved);
        self.stream = self.candidate.take().and_then(|next| next.into_stream());
        self.backend = self.stream.as_ref().map_or(self.backend, Stream::backend);
    }

    async fn end(&mut self, at: Instant, with_held_error: bool, cause: Option<EndCause>) {
        (self.stream, self.candidate) = (None, None);
        if let Some(cause) = cause {
            self.report_end(cause);
        }
        // A watch with no cursor cannot tell a shutdown from its own timeout.
        let cluster = self.request.client.cluster();
        if cause.is_some() || !cluster.fleet().health(self.backend).is_healthy() {
            cluster.count(Some(self.backend), Effect::WatchEnded);
        }
        sleep_until(at).await;
        let last_event = self.held_error.take().filter(|_| with_held_error).unwrap_or_default();
        let _ = self.sender.send(*last_event, true);
    }

    fn log_search(&self) {
        let (WatchRequest { client, uri, .. }, watch) =
            (&*self.request, self.request.watch.borrow());
        match watch.backend() {
            Some(backend) if watch.is_rebalancing() => {
                debug_log::decision(
                    client,
                    uri,
                    MOVING,
                    backend,
                    "another backend should have its load",
                );
            }
            Some(backend) => debug_log::leaving(client, uri, MOVING, backend),
            None => {}
        }
    }

    fn report_end(&self, cause: EndCause) {
        let http_proxy = self.request.client.http_proxy;
        http_proxy.shared.counters.watches_ended.increment(1);
        // They end by the hundred, or at any client's wish.
        if http_proxy.ended_watches.pass(Duration::from_secs(5)).is_some() {
            let (path, why) = (self.request.uri.path(), cause.to_string());
            tracing::info!(path, why, "a watch could not be continued");
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let WatchRequest { client, uri, watch, .. } = &*self.request;
        let epoch = client.cluster().fleet().serving_epoch();
        client.quiet_spans.borrow_mut().record(uri, &watch.borrow(), epoch, Instant::now());
    }
}

fn log_end(request: &WatchRequest, stream: &Stream, why: &str) {
    debug_log::decision(&request.client, &request.uri, MOVING, stream.backend(), why);
}

const MOVING: &str = "trying to move a watch";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_watch_keeps_little() {
        fn size_of_future<A, B, F>(_: fn(A, B) -> F) -> usize {
            size_of::<F>()
        }
        let size = size_of_future(serve) + size_of::<WatchRequest>();
        assert!(size <= 1024, "{size} bytes");
    }
}
