//! Passes a cursor on from a watch that has ended to the one that its client opens next.
//!
//! A refresh or a hidden bookmark moves our cursor past the last version that the client has seen.
//! The client watches again from that older one, which a restarted apiserver refuses. But we know
//! that nothing happened in between, so the new watch can start at our cursor.

use std::num::NonZeroU64;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use http::Uri;
use tokio::time::Instant;

use super::Watch;
use crate::kube::query;
use crate::kube::watch::{BOOKMARKS, is_about_start};

/// What the watches that lately ended on one connection have proven.
#[derive(Debug, Default)]
pub struct QuietSpans(Vec<QuietSpan>);

/// Some objects had no change after one version, up to another.
#[derive(Debug)]
struct QuietSpan {
    objects: Objects,
    after: NonZeroU64,
    until: NonZeroU64,
    epoch: u32,
    expires: Instant,
}

/// A digest of all that a URL says about which objects it watches.
type Objects = [u8; 32];

impl QuietSpans {
    /// The watch of `uri` is over. `epoch` is the fleet's, or `None` while no backend serves.
    pub fn record(&mut self, uri: &Uri, watch: &Watch, epoch: Option<u32>, now: Instant) {
        self.forget_old(epoch, now);
        let (Some((after, until)), Some(epoch)) = (watch.quiet_span(), epoch) else { return };
        let objects = objects(uri);
        self.0.retain(|span| span.objects != objects || span.after != after || span.until > until);
        if self.0.len() == MAX_SPANS {
            self.0.remove(0);
        }
        self.0.push(QuietSpan { objects, after, until, epoch, expires: now + LIFETIME });
    }

    /// Moves the cursor of a new watch of `uri`, if a span begins where it does. The span stays,
    /// since that watch may be refused and asked for again.
    pub fn apply(&mut self, uri: &Uri, watch: &mut Watch, epoch: Option<u32>, now: Instant) {
        self.forget_old(epoch, now);
        let start = watch.version();
        let mut spans = self.0.iter().filter(|span| Some(span.after) == start).peekable();
        let wanted = spans.peek().map(|_| objects(uri));
        if let Some(span) = spans.find(|span| Some(span.objects) == wanted) {
            watch.cursor.skip_quiet_span(span.after, span.until);
        }
    }

    /// After an outage or a start, etcd may have been restored, and its versions mean other things.
    fn forget_old(&mut self, epoch: Option<u32>, now: Instant) {
        self.0.retain(|span| Some(span.epoch) == epoch && now < span.expires);
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
    }
}

fn objects(uri: &Uri) -> Objects {
    let selectors = query::filtered(uri.query().unwrap_or_default(), |key| {
        !is_about_start(key) && !matches!(key, "timeout" | "timeoutSeconds" | BOOKMARKS)
    });
    let digest = digest(&SHA256, format!("{}?{selectors}", uri.path()).as_bytes());
    digest.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

/// Twice the longest pause of a reflector.
const LIFETIME: Duration = Duration::from_secs(120);
/// More than a controller-manager has informers.
const MAX_SPANS: usize = 256;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kube::event::Event;
    use crate::policy::ids::BackendId;
    use crate::testing::version;

    const WEB: &str = "/api/v1/pods?labelSelector=web&resourceVersion=5&timeoutSeconds=300";

    fn watch(url: &str, now: Instant) -> (Uri, Watch) {
        let uri = Uri::try_from(url).unwrap();
        let watch = Watch::new(uri.query().unwrap(), "", false, now);
        (uri, watch)
    }

    /// Where a watch of `next` starts, `pause` after one of `first` has ended with these events.
    fn start(first: &str, events: &[Event], pause: Duration, next: &str) -> Option<String> {
        let (mut spans, now) = (QuietSpans::default(), Instant::now());
        let (uri, mut ended) = watch(first, now);
        ended.on_open(BackendId::all(1).next().unwrap(), now);
        events.iter().for_each(|&event| _ = ended.on_event(event, || now));
        spans.record(&uri, &ended, Some(1), now);
        let (uri, mut new) = watch(next, now + pause);
        spans.apply(&uri, &mut new, Some(1), now + pause);
        query::value(&new.first_query(uri.query().unwrap()), "resourceVersion").map(Into::into)
    }

    fn bookmark(revision: u64) -> Event {
        Event::Bookmark { version: version(revision), ends_snapshot: false }
    }

    #[test]
    fn only_a_watch_of_the_same_objects_from_the_same_version_starts_later() {
        for (next, expected) in [
            ("/api/v1/pods?labelSelector=web&resourceVersion=5&timeoutSeconds=412", "9"),
            ("/api/v1/pods?labelSelector=web&resourceVersion=4", "4"),
            ("/api/v1/pods?labelSelector=web&resourceVersion=5&sendInitialEvents=true", "5"),
            ("/api/v1/pods?labelSelector=web&resourceVersion=5&unknownSelector=1", "5"),
            ("/api/v1/pods?labelSelector=db&resourceVersion=5", "5"),
            ("/api/v1/nodes?labelSelector=web&resourceVersion=5", "5"),
        ] {
            assert_eq!(
                start(WEB, &[bookmark(9)], Duration::ZERO, next).unwrap(),
                expected,
                "{next}"
            );
        }
        assert_eq!(start(WEB, &[bookmark(9)], LIFETIME, WEB).unwrap(), "5");
    }

    #[test]
    fn a_client_that_did_not_read_the_last_event_gets_it_again() {
        let events = [Event::Modified(version(7)), bookmark(9)];
        assert_eq!(start(WEB, &events, Duration::ZERO, WEB).unwrap(), "5");
        assert_eq!(start(WEB, &events, Duration::ZERO, &WEB.replace("=5", "=7")).unwrap(), "9");
    }

    #[test]
    fn the_last_object_of_a_snapshot_begins_no_span() {
        let events = [Event::Added(version(8)), Event::Added(version(5)), bookmark(9)];
        let first = "/api/v1/pods?labelSelector=web";
        assert_eq!(start(first, &events, Duration::ZERO, WEB).unwrap(), "5");
    }
}
