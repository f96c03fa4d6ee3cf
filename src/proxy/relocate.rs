//! Finds a backend that will continue a watch from exactly where it stands.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::StatusCode;
use tokio::time::{sleep, timeout};

use super::body::Body;
use super::exchange::Exchange;
use super::stream::{Item, Stream};
use super::subscription::Subscription;
use crate::kube::event::{Event, Format};
use crate::policy::balance::Need;
use crate::policy::ids::BackendSet;

/// No backend will. `refusal` is the last ERROR event that one gave as its reason.
#[derive(Default)]
pub struct Stranded {
    pub refusal: Option<Bytes>,
}

pub async fn relocate(
    subscription: &Subscription,
    format: Option<Format>,
    mut refusal: Option<Bytes>,
) -> Result<Stream, Stranded> {
    let (client, resume) = (&*subscription.client, &subscription.resume);
    // Those whose cache is cold, or that shed load: worth asking again, unlike one that said 410.
    let mut busy = BackendSet::default();
    let mut rounds = 0;
    loop {
        let next_query = || {
            resume
                .borrow()
                .next_query(subscription.query(), Instant::now())
        };
        next_query().ok_or_else(Stranded::default)?;
        // Before a permit is taken, which watches that do have a backend may need.
        let queue = &client.gateway.proxy.queue;
        queue
            .wait(|| subscription.need(), None)
            .await
            .ok_or_else(Stranded::default)?;
        let pace = client.gateway.moves.acquire().await;
        let declined = resume.borrow().refused().union(busy);
        let excluded = declined.union(client.cluster().fleet().shunned_by(&subscription.need()));
        if !declined.is_empty()
            && client
                .cluster()
                .fleet()
                .pick(&Need {
                    excluded,
                    ..subscription.need()
                })
                .is_none()
        {
            if busy.is_empty() || rounds == MOST_ROUNDS {
                // A busy backend may yet take it, so the client is not told to list again.
                return Err(Stranded {
                    refusal: refusal.filter(|_| busy.is_empty()),
                });
            }
            drop(pace);
            (busy, rounds) = (BackendSet::default(), rounds + 1);
            sleep(BUSY_PAUSE).await;
            continue;
        }

        let cursor = resume.borrow().cursor();
        let outbound = next_query()
            .and_then(|query| subscription.request(query))
            .ok_or_else(Stranded::default)?;
        let mut exchange = Exchange::new(client, &outbound, Body::default());
        exchange.longest_wait = Some(Duration::ZERO);
        if !declined.is_empty() {
            (exchange.excluded, exchange.leads_client) = (excluded, false);
        }
        let answer = match timeout(OPEN_TIMEOUT, exchange.fetch()).await {
            Ok(Ok(answer)) => answer,
            // The last backend went away just now.
            Ok(Err(_)) if client.cluster().fleet().pick(&exchange.need()).is_none() => continue,
            _ => return Err(Stranded::default()),
        };
        drop(pace);
        let (id, status) = (answer.origin.backend(), answer.head.status);
        if status == StatusCode::TOO_MANY_REQUESTS
            || status == StatusCode::GONE
            || status.is_server_error()
        {
            busy.insert(id);
            continue;
        }
        let mut stream = Stream::of(answer);
        // Say, an expired token. The client will come back with a new one.
        if status != StatusCode::OK || stream.format() != format {
            return Err(Stranded::default());
        }

        // A cursor that is too old gets a 200 first, and the 410 as an event just after.
        match timeout(PROBATION, stream.next()).await {
            Ok(Item::Event(Event::Error { code }, frame)) if resume.borrow().is_refusal(code) => {
                if resume.borrow().cursor() == cursor {
                    resume.borrow_mut().refused_by(id);
                }
                refusal = Some(frame);
                continue;
            }
            Ok(item) => stream.put_back(item),
            Err(_quiet) => {}
        }
        return Ok(stream);
    }
}

const PROBATION: Duration = Duration::from_millis(100);
/// Each of these two waits stays under 2 s, since the client's cache may stand still meanwhile.
const OPEN_TIMEOUT: Duration = Duration::from_millis(1800);
const BUSY_PAUSE: Duration = Duration::from_millis(300);
const MOST_ROUNDS: u32 = 4;
