//! Keeps quiet watches able to move.
//!
//! An apiserver refuses a cursor that is older than its own cache, and a watch with no events keeps
//! its old cursor for up to a minute. So whenever a backend has started, for each watched resource
//! we (1) have the other backends serve it once, which builds their caches, (2) list it, which gives
//! a *floor* that all of them accept, and (3) for each watch still below that, open a short second
//! watch from its cursor. A bookmark on that one, with no event before it, is an exact new cursor.
//!
//! The requests are made as the watching client, so they can see nothing that it cannot.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU64;
use std::rc::{Rc, Weak};
use std::time::Duration;

use http::{HeaderValue, StatusCode, header};
use tokio::sync::OnceCell;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::attempt::Answer;
use super::body::Body;
use super::exchange::Exchange;
use super::outbound::Outbound;
use super::stream::{Item, Stream};
use super::subscription::Subscription;
use crate::kube::event::Event;
use crate::kube::groups::Server;
use crate::kube::request::{Kind, Resource};
use crate::kube::version::json_resource_version;
use crate::kube::{OWN_USER_AGENT, query};
use crate::policy::ids::BackendId;
use crate::policy::resume::watch_query;

/// Has the watch's cursor brought up to date, in its turn.
pub fn enqueue(subscription: &Rc<Subscription>) {
    REFRESHER.with(|refresher| refresher.enqueue(subscription));
}

thread_local! {
    /// Every watch lives on the data thread.
    static REFRESHER: &'static Refresher = Box::leak(Box::default());
}

#[derive(Default)]
struct Refresher {
    queue: RefCell<VecDeque<Weak<Subscription>>>,
    workers: Cell<usize>,
    /// For the fleet's epoch in `floors_epoch`.
    floors: RefCell<HashMap<Resource, Rc<OnceCell<NonZeroU64>>>>,
    floors_epoch: Cell<u32>,
}

impl Refresher {
    fn enqueue(&'static self, subscription: &Rc<Subscription>) {
        let nowhere_to_move = subscription.client.cluster().fleet().ids().count() < 2;
        let mut queue = self.queue.borrow_mut();
        if nowhere_to_move
            || queue.len() >= LONGEST_QUEUE
            || subscription.awaits_refresh.replace(true)
        {
            return;
        }
        queue.push_back(Rc::downgrade(subscription));
        if self.workers.get() < MOST_WORKERS {
            self.workers.update(|workers| workers + 1);
            spawn_local(self.work());
        }
    }

    async fn work(&self) {
        while let Some(next) = { self.queue.borrow_mut().pop_front() } {
            if let Some(subscription) = next.upgrade() {
                subscription.awaits_refresh.set(false);
                let _ = timeout(LONGEST_REFRESH, self.refresh(&subscription)).await;
            }
        }
        self.workers.update(|workers| workers - 1);
    }

    async fn refresh(&self, subscription: &Subscription) -> Option<()> {
        let floor = self.floor_of(subscription)?;
        let floor = *floor
            .get_or_try_init(|| async { self.find_floor(subscription).await.ok_or(()) })
            .await
            .ok()?;
        for _ in 0..MOST_TRIES {
            let cursor = subscription.resume.borrow().cursor();
            match cursor {
                Some(cursor) if cursor >= floor => break,
                Some(cursor) => advance(subscription, cursor, floor).await?,
                // Its snapshot is still arriving.
                None => sleep(PAUSE).await,
            }
        }
        Some(())
    }

    fn floor_of(&self, subscription: &Subscription) -> Option<Rc<OnceCell<NonZeroU64>>> {
        let key = Resource::of(&subscription.uri);
        // Events have no cache: any apiserver takes an old cursor, and none sends bookmarks.
        if subscription.resume.borrow().is_lost() || key.is_events() {
            return None;
        }
        let (mut floors, epoch) =
            (self.floors.borrow_mut(), subscription.client.cluster().fleet().epoch());
        if self.floors_epoch.replace(epoch) != epoch || floors.len() >= MOST_RESOURCES {
            floors.clear();
        }
        Some(floors.entry(key).or_default().clone())
    }

    async fn find_floor(&self, subscription: &Subscription) -> Option<NonZeroU64> {
        let warms_custom = subscription.client.cluster().config().warm_custom_resources;
        if warms_custom || subscription.class.server != Server::Custom {
            let ids = subscription.client.cluster().fleet().ids();
            for id in ids.filter(|&id| subscription.backend.get() != Some(id)) {
                let _ = timeout(LONGEST_WARM_UP, warm(subscription, id)).await;
            }
        }
        // The field selector stays, since it can be what authorizes the client.
        let query = query::filtered(subscription.query(), |key| key == "fieldSelector") + "limit=1";
        let mut list = subscription.request(query)?;
        list.class.kind = Kind::Read;
        list.headers.insert(header::ACCEPT, HeaderValue::from_static(METADATA_ONLY));
        // A consistent list also brings that backend's cache, and so its bookmarks, up to date.
        let mut answer = ask(subscription, list, subscription.backend.get()?).await?;
        answer.body.gather(|_, total| total <= LARGEST_LIST).await.ok()?;
        json_resource_version(&answer.body.gathered)
    }
}

/// Returns once a backend's cache of the resource is built, which a 429 says that it is not.
async fn warm(subscription: &Subscription, id: BackendId) -> Option<()> {
    loop {
        let from = subscription.resume.borrow().cursor().unwrap_or(NonZeroU64::MIN);
        let trial = subscription.request(watch_query(
            subscription.query(),
            Some(from.get()),
            Some(1),
            false,
        ))?;
        if ask(subscription, trial, id).await?.head.status != StatusCode::TOO_MANY_REQUESTS {
            return Some(());
        }
        sleep(PAUSE).await;
    }
}

async fn advance(
    subscription: &Subscription,
    mut cursor: NonZeroU64,
    floor: NonZeroU64,
) -> Option<()> {
    // An apiserver sends a bookmark 2 s before a watch times out, if the watch lasts 3 s or more.
    let request = subscription.request(watch_query(
        subscription.query(),
        Some(cursor.get()),
        Some(3),
        true,
    ))?;
    let answer = ask(subscription, request, subscription.backend.get()?).await?;
    let mut stream = (answer.head.status == StatusCode::OK).then(|| Stream::of(answer))?;
    while cursor < floor {
        match stream.next().await {
            Item::Event(Event::Bookmark { version, .. }, _) => {
                if subscription.resume.borrow_mut().refresh(cursor, version) {
                    subscription.client.gateway.proxy.counters.cursors_refreshed.increment(1);
                }
                cursor = cursor.max(version);
            }
            Item::Event(Event::Error { .. }, _) | Item::Raw(_) => return None,
            // The watch's own stream is about to bring the same event.
            Item::Event(..) => {
                sleep(PAUSE).await;
                break;
            }
            Item::End { .. } => break,
        }
    }
    Some(())
}

async fn ask(subscription: &Subscription, mut outbound: Outbound, id: BackendId) -> Option<Answer> {
    let cluster = subscription.client.cluster();
    // A backend that has just started is still being vetted, for some milliseconds.
    let wait = cluster.fleet().health(id).is_healthy().then_some(PAUSE * 8);
    outbound.headers.insert(header::USER_AGENT, HeaderValue::from_static(OWN_USER_AGENT));
    let mut exchange = Exchange::new(&subscription.client, &outbound, Body::default());
    exchange.excluded = cluster.fleet().ids().filter(|&other| other != id).collect();
    (exchange.leads_client, exchange.longest_wait) = (false, Some(wait.unwrap_or_default()));
    exchange.fetch().await.ok()
}

const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const MOST_WORKERS: usize = 64;
const LONGEST_QUEUE: usize = 100_000;
const MOST_RESOURCES: usize = 4096;
const MOST_TRIES: u32 = 4;
const PAUSE: Duration = Duration::from_millis(250);
const LONGEST_WARM_UP: Duration = Duration::from_secs(10);
const LONGEST_REFRESH: Duration = Duration::from_secs(40);
const LARGEST_LIST: usize = 1 << 20;
