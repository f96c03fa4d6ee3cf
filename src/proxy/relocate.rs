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

/// Why no backend will.
#[derive(Debug, thiserror::Error)]
pub enum Stranded {
    #[error("it has no exact position to continue from, or no time left")]
    Unresumable,
    #[error("its stream kept breaking")]
    Unstable,
    #[error("no backend is available")]
    NoBackend,
    #[error("the other backends were too busy to take it")]
    Busy,
    #[error("its client is no longer allowed to watch, or the resource has changed")]
    Denied,
    /// With the last ERROR event, which is for the client.
    #[error("every backend refused its position")]
    Refused(Option<Bytes>),
}

pub async fn relocate(
    subscription: &Subscription,
    format: Option<Format>,
    mut refusal: Option<Bytes>,
) -> Result<Stream, Stranded> {
    let (client, resume) = (&*subscription.client, &subscription.resume);
    let (gateway, cluster) = (client.gateway, client.cluster());
    let next_query = || {
        resume
            .borrow()
            .next_query(subscription.query(), Instant::now())
            .ok_or(Stranded::Unresumable)
    };
    // Those whose cache is cold, or that shed load: worth asking again, unlike one that said 410.
    let mut busy = BackendSet::default();
    let mut rounds = 0;
    loop {
        next_query()?;
        // Before a permit is taken, which watches that do have a backend may need.
        gateway.proxy.queue.wait(|| subscription.need(), None).await.ok_or(Stranded::NoBackend)?;
        let pace = gateway.moves.acquire().await;
        let declined = resume.borrow().refused().union(busy);
        let excluded = declined.union(cluster.fleet().shunned_by(&subscription.need()));
        let none_left =
            || cluster.fleet().pick(&Need { excluded, ..subscription.need() }).is_none();
        if !declined.is_empty() && none_left() {
            // A suspect may be the only one old enough. The one that it is leaving has had its time.
            let excluded = declined.union(subscription.backend.get().into_iter().collect());
            let has_hope = !busy.is_empty()
                || cluster.fleet().has_suspect_for(&Need { excluded, ..subscription.need() });
            if !has_hope || rounds == MOST_ROUNDS {
                let refused = busy.is_empty().then_some(Stranded::Refused(refusal));
                return Err(refused.unwrap_or(Stranded::Busy));
            }
            drop(pace);
            (busy, rounds) = (BackendSet::default(), rounds + 1);
            sleep(BUSY_PAUSE).await;
            continue;
        }

        let cursor = resume.borrow().cursor();
        let outbound = subscription.request(next_query()?).ok_or(Stranded::Denied)?;
        let mut exchange = Exchange::new(client, &outbound, Body::default());
        exchange.longest_wait = Some(Duration::ZERO);
        if !declined.is_empty() {
            (exchange.excluded, exchange.leads_client) = (excluded, false);
        }
        let answer = match timeout(OPEN_TIMEOUT, exchange.fetch()).await {
            Ok(Ok(answer)) => answer,
            // The last backend went away just now.
            Ok(Err(_)) if cluster.fleet().pick(&exchange.need()).is_none() => continue,
            _ => return Err(Stranded::Busy),
        };
        drop(pace);
        let (id, status) = (answer.origin.backend(), answer.head.status);
        if matches!(status.as_u16(), 410 | 429 | 500..) {
            busy.insert(id);
            continue;
        }
        let mut stream = Stream::of(answer);
        // Say, an expired token. The client will come back with a new one.
        if status != StatusCode::OK || stream.format() != format {
            return Err(Stranded::Denied);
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
        // The old stream, which may have been read meanwhile, can have turned unreadable.
        return if resume.borrow().is_lost() { Err(Stranded::Unresumable) } else { Ok(stream) };
    }
}

const PROBATION: Duration = Duration::from_millis(100);
/// Each of these two waits stays under 2 s, since the client's cache may stand still meanwhile.
const OPEN_TIMEOUT: Duration = Duration::from_millis(1800);
const BUSY_PAUSE: Duration = Duration::from_millis(300);
const MOST_ROUNDS: u32 = 4;
