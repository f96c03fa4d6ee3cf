//! A client's watch: one downstream stream, fed by as many upstream ones as it takes.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{StatusCode, header};
use tokio::time::{sleep, sleep_until, timeout};

use super::body::Body;
use super::client::Client;
use super::exchange::Exchange;
use super::outbound::Outbound;
use super::relocate::{Stranded, relocate};
use super::reply::{Gone, Reply, Sink};
use super::request;
use super::stream::{self, Item, Stream};
use super::subscription::Subscription;
use crate::kube::event::Format;
use crate::kube::groups::Server;
use crate::kube::request::Resource;
use crate::policy::fleet::{Fleet, Pressure};
use crate::policy::resume::Handling;

struct Watch {
    subscription: Rc<Subscription>,
    sink: Sink,
    stream: Option<Stream>,
    format: Option<Format>,
    /// The pressure at which it next tries to leave its backend.
    leaves_at: Pressure,
    /// The fleet's, when its cursor was last seen to.
    epoch: u32,
}

/// Why events have stopped flowing.
enum Pause {
    Ended {
        clean: bool,
    },
    /// With the ERROR event that says why.
    Refused(Bytes),
    Pressed,
    Stopping,
}

/// Thousands of these sit idle, so all but the relaying is boxed.
pub async fn serve(client: Rc<Client>, outbound: Box<Outbound>, reply: Reply) {
    let Some(mut watch) = Box::pin(open(client, outbound, reply)).await else {
        return;
    };
    while let Ok(pause) = watch.relay().await
        && Box::pin(watch.recover(pause)).await
    {}
}

async fn open(client: Rc<Client>, mut outbound: Box<Outbound>, mut reply: Reply) -> Option<Watch> {
    let opened = pin!(async {
        if outbound.class.server == Server::Unknown {
            // It may be a custom resource that has only just been defined.
            let cluster = client.cluster();
            let _ = timeout(NEW_WATCH_WAIT, cluster.groups_read.notified()).await;
            outbound.class.server = cluster
                .groups
                .borrow()
                .server(&Resource::of(&outbound.uri).group);
        }
        let subscription = Subscription::new(client.clone(), &mut outbound);
        let mut exchange = Exchange::new(&client, &outbound, Body::default());
        exchange.longest_wait = Some(NEW_WATCH_WAIT);
        exchange.fetch().await.map(|answer| (subscription, answer))
    });
    let (subscription, mut answer) = match reply.unless_gone(opened).await.ok()? {
        Ok((subscription, answer)) if answer.head.status == StatusCode::OK => {
            (subscription, answer)
        }
        Ok((_, answer)) => {
            request::relay(answer, reply).await;
            return None;
        }
        Err(refusal) => {
            request::refuse(&client, &http::Method::GET, &refusal, reply);
            return None;
        }
    };

    let format = stream::format(&answer.head).filter(|_| !subscription.resume.borrow().is_lost());
    if format.is_none() {
        subscription.resume.borrow_mut().give_up();
    }
    // A stream that ended at once has one, but ours may go on.
    answer.head.headers.remove(header::CONTENT_LENGTH);
    subscription.backend.set(Some(answer.origin.backend()));
    Some(Watch {
        subscription: Rc::new(subscription),
        sink: reply.start(answer.head, false).ok()?,
        stream: Some(Stream::new(answer.body, answer.origin, format)),
        format,
        leaves_at: Pressure::Move,
        epoch: 0,
    })
}

impl Watch {
    async fn relay(&mut self) -> Result<Pause, Gone> {
        let Self {
            subscription,
            sink,
            stream: Some(stream),
            leaves_at,
            epoch,
            ..
        } = self
        else {
            return Err(Gone);
        };
        let (subscription, cluster, id) = (
            &*subscription,
            subscription.client.cluster(),
            stream.backend(),
        );
        let mut interrupted = pin!(cluster.when(move |fleet: &Fleet| {
            if std::mem::replace(epoch, fleet.epoch()) != fleet.epoch() {
                subscription.client.gateway.refresher.enqueue(subscription);
            }
            match fleet.pressure_on(id, &subscription.need()) {
                _ if cluster.is_stopping() => return Some(Pause::Stopping),
                Pressure::None => *leaves_at = Pressure::Move,
                pressure if pressure >= *leaves_at => return Some(Pause::Pressed),
                _ => {}
            }
            None
        }));
        poll_fn(|cx| match poll_events(subscription, stream, sink, cx) {
            Poll::Pending => interrupted.as_mut().poll(cx).map(Ok),
            paused => paused,
        })
        .await
    }

    /// Finds the watch another stream, or ends it. Returns whether it goes on.
    async fn recover(&mut self, pause: Pause) -> bool {
        let subscription = self.subscription.clone();
        let (cluster, counters) = (
            subscription.client.cluster(),
            &subscription.client.gateway.proxy.counters,
        );
        let Some(id) = subscription.backend.get() else {
            return false;
        };
        let mut refusal = None;
        match pause {
            Pause::Stopping => return self.end(None).await,
            Pause::Ended { clean }
                if !subscription
                    .resume
                    .borrow_mut()
                    .survives_end(clean, Instant::now()) =>
            {
                counters.watches_ended.increment((!clean).into());
                return self.end(None).await;
            }
            Pause::Ended { .. } => self.stream = None,
            Pause::Refused(event) => {
                subscription.resume.borrow_mut().refused_by(id);
                (self.stream, refusal) = (None, Some(event));
            }
            Pause::Pressed => subscription.resume.borrow_mut().forget_refusals(),
        }

        // The old stream goes on meanwhile, until it must go. With no cursor it has to wait, since
        // the new one will start from the beginning.
        let overlaps = subscription.resume.borrow().cursor().is_some();
        let turn = if self.stream.is_some() {
            cluster.fleet().time_to_leave(id).mul_f32(fastrand::f32())
        } else {
            Duration::ZERO
        };
        let format = self.format;
        let mut relocation = pin!(async {
            sleep(turn).await;
            relocate(&subscription, format, refusal).await
        });
        let outcome = loop {
            let expelled = cluster
                .until(|fleet| fleet.pressure_on(id, &subscription.need()) == Pressure::Expel);
            tokio::select! {
                biased;
                () = expelled, if self.stream.is_some() => self.stream = None,
                outcome = &mut relocation => break outcome,
                paused = poll_fn(|cx| match &mut self.stream {
                    Some(old) if overlaps => poll_events(&subscription, old, &mut self.sink, cx),
                    _ => self.sink.poll_gone(cx).map(Err),
                }) => match paused {
                    Ok(_) => self.stream = None,
                    Err(Gone) => return false,
                },
                () = cluster.until(|_| cluster.is_stopping()) => return self.end(None).await,
            }
        };
        let is_lost = subscription.resume.borrow().is_lost();
        match outcome.and_then(|stream| {
            if is_lost {
                Err(Stranded::default())
            } else {
                Ok(stream)
            }
        }) {
            Ok(stream) => {
                counters.watches_resumed.increment(1);
                subscription.resume.borrow_mut().continued();
                subscription.backend.set(Some(stream.backend()));
                (self.stream, self.leaves_at, self.epoch) = (Some(stream), Pressure::Move, 0);
            }
            Err(_) if self.stream.is_some() => self.leaves_at = Pressure::Expel,
            Err(Stranded { refusal }) => {
                counters.watches_ended.increment(1);
                return self.end(refusal).await;
            }
        }
        true
    }

    /// A clean end, after which client-go watches again. After a reset it would list again.
    async fn end(&mut self, last_event: Option<Bytes>) -> bool {
        self.stream = None;
        self.subscription.backend.set(None);
        if last_event.is_none() {
            let earliest = self.subscription.resume.borrow().earliest_end();
            sleep_until(earliest.into()).await;
        }
        let _ = self.sink.send(last_event.unwrap_or_default(), true);
        false
    }
}

fn poll_events(
    subscription: &Subscription,
    stream: &mut Stream,
    sink: &mut Sink,
    cx: &mut Context<'_>,
) -> Poll<Result<Pause, Gone>> {
    loop {
        ready!(sink.poll_room(cx))?;
        let Poll::Ready(item) = stream.poll_next(cx) else {
            return sink.poll_gone(cx).map(Err);
        };
        let mut resume = subscription.resume.borrow_mut();
        match item {
            Item::Event(event, frame) => match resume.handle(event) {
                Handling::Deliver => sink.send(frame, false)?,
                Handling::Hide => {}
                Handling::TryElsewhere => return Poll::Ready(Ok(Pause::Refused(frame))),
            },
            Item::Raw(bytes) => {
                resume.give_up();
                sink.send(bytes, false)?;
            }
            Item::End { clean } => return Poll::Ready(Ok(Pause::Ended { clean })),
        }
    }
}

/// Only briefly: a 429 costs an informer nothing, and it then waits by itself.
const NEW_WATCH_WAIT: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_watch_keeps_little() {
        fn size_of_future<A, B, C, F>(_: fn(A, B, C) -> F) -> usize {
            size_of::<F>()
        }
        let size = size_of_future(serve) + size_of::<Subscription>();
        assert!(size <= 1024, "{size} bytes");
    }
}
