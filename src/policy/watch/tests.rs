//! Single stories. The simulation runs the same machine through random ones.

use http::StatusCode;

use super::refresh::{Reason, Refresh, Step};
use super::*;
use crate::kube::readyz::Readyz;
use crate::policy::fleet::Observation;
use crate::policy::health::Unreachable;
use crate::policy::settings::Settings;
use crate::testing::version;

/// A watch that the first of three ready backends has answered.
struct Story {
    watch: Watch,
    query: &'static str,
    fleet: Fleet,
    ids: Vec<BackendId>,
    now: Instant,
}

impl Story {
    fn new(query: &'static str) -> Self {
        Self::of(false, "application/json", query)
    }

    fn of(expires: bool, accept: &str, query: &'static str) -> Self {
        let (now, ids) = (Instant::now(), Vec::from_iter(BackendId::all(3)));
        let mut fleet = Fleet::new(Settings::default(), 1, now);
        for &id in &ids {
            fleet.admit(id);
            fleet.observe(id, Observation::Probed(Some(Readyz::Pass)), now);
        }
        let mut watch = Watch::new(query, accept, expires, now);
        watch.on_open(ids[0], now);
        Self { watch, query, fleet, ids, now }
    }

    fn after(&self, seconds: u64) -> Instant {
        self.watch.opened + Duration::from_secs(seconds)
    }

    fn next(&self, seconds: u64) -> Option<String> {
        Some(self.watch.next_options(self.after(seconds))?.apply_to(self.query))
    }

    fn next_param(&self, name: &str) -> Option<String> {
        Some(query::value(&self.next(0)?, name)?.into_owned())
    }

    fn handle(&mut self, event: Event) -> Handling {
        self.watch.on_event(event, || self.now)
    }

    fn poll(&mut self) -> Action {
        self.watch.poll(&self.fleet, &Constraints::default(), || 0.0, self.now)
    }

    /// Lets time pass, and gives each request for a new stream these answers, until the watch
    /// switches or ends, or a minute is over.
    fn run(&mut self, answers: impl Fn(BackendId) -> Vec<CandidateNews>) -> Option<Action> {
        while self.now < self.after(60) {
            let news = match self.poll() {
                Action::Wait(until) => {
                    self.now = until?;
                    continue;
                }
                Action::Queue => vec![CandidateNews::Turn],
                Action::Open { excluded, .. } => answers(
                    self.fleet.pick(&Constraints { excluded, ..Constraints::default() }).unwrap(),
                ),
                Action::Cancel | Action::Refresh(_) => continue,
                last => return Some(last),
            };
            for news in news {
                self.watch.on_candidate(news, self.now);
            }
        }
        None
    }

    fn take_over(&mut self, options: WatchOptions) {
        assert!(self.watch.cursor.continue_from(options.start));
    }
}

fn bookmark(revision: u64, ends_snapshot: bool) -> Event {
    Event::Bookmark { version: version(revision), ends_snapshot }
}

fn accepts(id: BackendId) -> Vec<CandidateNews> {
    vec![CandidateNews::Opened(id)]
}

fn says_410(id: BackendId) -> Vec<CandidateNews> {
    vec![CandidateNews::Opened(id), CandidateNews::Error { code: 410 }]
}

fn ends_with_error(action: Option<Action>) -> bool {
    let Some(Action::End { with_held_error, .. }) = action else { panic!("{action:?}") };
    with_held_error
}

const STREAMING_LIST: &str = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan\
    &resourceVersion=3&allowWatchBookmarks=true";
const INFORMER: &str = "watch=1&resourceVersion=5&allowWatchBookmarks=true";
const PLAIN: &str = "watch=1&resourceVersion=5";

#[test]
fn continues_from_the_last_event_within_the_clients_deadline() {
    let mut story = Story::new("watch=1&labelSelector=a%3Db&resourceVersion=5&timeoutSeconds=300");
    assert_eq!(story.handle(Event::Deleted(version(9))), Handling::Deliver);
    let expected =
        "watch=1&labelSelector=a%3Db&resourceVersion=9&timeoutSeconds=200&allowWatchBookmarks=true";
    assert_eq!(story.next(100).as_deref(), Some(expected));
    assert_eq!(story.next(300), None);
}

#[test]
fn a_watch_with_no_version_never_starts_over_even_if_its_snapshot_was_empty() {
    for query in ["watch=1", "watch=1&resourceVersion=0", "watch=1&allowWatchBookmarks=true"] {
        let mut story = Story::new(query);
        assert_eq!(story.next(0), None);
        story.handle(Event::Added(version(7)));
        assert_eq!(story.next(0), None);
        story.handle(Event::Modified(version(9)));
        assert_eq!(story.next_param("resourceVersion").as_deref(), Some("9"));
    }
}

#[test]
fn a_streaming_list_resumes_only_after_its_marker_and_as_a_plain_watch() {
    let mut story = Story::new(STREAMING_LIST);
    assert_eq!(story.next_param("sendInitialEvents").as_deref(), Some("true"));
    for event in [Event::Added(version(2)), bookmark(8, false)] {
        assert_eq!(story.handle(event), Handling::Deliver);
        assert_eq!(story.next(0), None);
    }
    assert_eq!(story.handle(bookmark(9, true)), Handling::Deliver);
    assert_eq!(
        story.next(0).as_deref(),
        Some("watch=1&resourceVersion=9&allowWatchBookmarks=true")
    );
}

#[test]
fn from_now_on_has_no_cursor_until_something_arrives() {
    let mut story = Story::new("watch=1&sendInitialEvents=false&resourceVersionMatch=NotOlderThan");
    assert_eq!(story.next(0), None);
    story.handle(Event::Added(version(4)));
    assert_eq!(story.watch.version(), Some(version(4)));
}

#[test]
fn bookmarks_that_we_added_are_hidden_but_move_the_cursor() {
    let mut story = Story::new("watch=1&resourceVersion=5&allowWatchBookmarks=false");
    assert_eq!(story.watch.first_query(story.query), INFORMER);
    assert_eq!(story.handle(bookmark(8, false)), Handling::Hide);
    assert_eq!(story.watch.version(), Some(version(8)));
}

#[test]
fn an_error_that_our_bookmarks_caused_makes_the_watch_start_without_them() {
    let mut story = Story::new("watch=1");
    assert_eq!(story.handle(Event::Error { code: 500 }), Handling::Hold);
    assert_eq!(story.next(0).as_deref(), Some("watch=1&allowWatchBookmarks=false"));
    assert_eq!(story.run(accepts), Some(Action::Switch));
    assert_eq!(story.handle(Event::Error { code: 500 }), Handling::Deliver);
}

#[test]
fn a_table_gets_bookmarks_only_after_its_columns_and_is_refreshed_until_then() {
    let mut story = Story::of(false, "application/json;as=Table", PLAIN);
    assert_eq!(story.watch.first_query(story.query), story.query);
    assert_eq!(story.next_param(BOOKMARKS).as_deref(), Some("false"));
    assert_eq!(story.poll(), Action::Refresh(Reason::BackendStarted));
    story.now = story.after(44);
    assert_eq!(story.poll(), Action::Wait(Some(story.after(45))));
    story.now = story.after(45);
    assert_eq!(story.poll(), Action::Refresh(Reason::NoBookmarks));

    story.handle(Event::Added(version(6)));
    assert_eq!(story.next_param(BOOKMARKS).as_deref(), Some("true"));
}

#[test]
fn the_clients_own_error_is_delivered_unless_another_backend_takes_the_watch() {
    let refused = |answers: &dyn Fn(BackendId) -> Vec<CandidateNews>| {
        let mut story = Story::new(PLAIN);
        assert_eq!(story.handle(Event::Error { code: 410 }), Handling::Hold);
        let last = story.run(answers);
        assert!(story.now <= story.after(2));
        last
    };
    assert_eq!(refused(&accepts), Some(Action::Switch));
    assert!(ends_with_error(refused(&says_410)));
    assert!(ends_with_error(refused(&|_| vec![])));
    for news in [CandidateNews::Unanswered, CandidateNews::Unauthenticated] {
        assert!(ends_with_error(refused(&|_| vec![news])), "{news:?}");
    }
    for code in [401, 404, 429, 503] {
        let status = StatusCode::from_u16(code).unwrap();
        assert!(ends_with_error(refused(&|id| vec![CandidateNews::Declined(id, status)])));
    }
}

#[test]
fn an_error_about_the_request_is_delivered_at_once() {
    let mut story = Story::new(PLAIN);
    assert_eq!(story.handle(Event::Error { code: 403 }), Handling::Deliver);
    assert_eq!(story.next(0), None);
}

#[test]
fn a_broken_watch_gets_another_backends_410_only_if_none_could_take_it() {
    for some_are_busy in [false, true] {
        let mut story = Story::new(INFORMER);
        story.watch.on_end(false, story.now);
        let busy = story.ids[2];
        let last = story.run(|id| match some_are_busy && id == busy {
            true => vec![CandidateNews::Declined(id, StatusCode::TOO_MANY_REQUESTS)],
            false => says_410(id),
        });
        assert_eq!(ends_with_error(last), !some_are_busy);
    }
}

#[test]
fn only_an_informer_is_ended_while_its_stream_is_open() {
    for (query, ends) in [(INFORMER, true), (PLAIN, false)] {
        let mut story = Story::new(query);
        story.fleet.observe(story.ids[0], Observation::SaidStarting, story.now);
        assert_eq!(story.run(says_410).is_some(), ends, "{query}");
        assert_eq!(story.handle(Event::Added(version(6))) == Handling::Deliver, !ends);
    }
}

#[test]
fn only_an_informer_on_a_hung_backend_is_ended_while_it_waits_for_its_turn() {
    let lasts = |story: &mut Story| {
        let began = story.now;
        loop {
            match story.poll() {
                Action::Wait(until) => story.now = until?,
                Action::End { .. } => return Some((story.now - began).as_millis()),
                action => assert_eq!(action, Action::Queue),
            }
        }
    };
    for (query, when_hung) in [(INFORMER, Some(1350)), (PLAIN, None)] {
        let mut story = Story::new(query);
        story.fleet.observe(story.ids[0], Observation::Unreachable(Unreachable::Silent), story.now);
        assert_eq!(lasts(&mut story), when_hung, "{query}");

        let mut story = Story::new(query);
        story.fleet.observe(story.ids[0], Observation::SaidStopping, story.now);
        assert_eq!(lasts(&mut story), None, "{query}");
        story.watch.on_end(false, story.now);
        story.fleet.observe(story.ids[0], Observation::SaidStarting, story.now);
        assert_eq!(lasts(&mut story), None, "{query}");
    }
}

#[test]
fn an_informer_whose_turn_comes_late_ends_with_those_that_still_wait() {
    for (wait, ends) in [(0, 1850), (200, 1650), (1000, 1350)] {
        let mut story = Story::new(INFORMER);
        let began = story.now;
        story.fleet.observe(story.ids[0], Observation::Unreachable(Unreachable::Silent), began);
        assert_eq!(story.poll(), Action::Queue);
        story.now += Duration::from_millis(wait);
        story.watch.on_candidate(CandidateNews::Turn, story.now);
        assert!(matches!(story.run(|_| Vec::new()), Some(Action::End { .. })));
        assert_eq!((story.now - began).as_millis(), ends);
    }
}

#[test]
fn a_second_wait_for_a_turn_does_not_end_an_informer_any_sooner() {
    let mut story = Story::new(INFORMER);
    let began = story.now;
    story.fleet.observe(story.ids[0], Observation::Unreachable(Unreachable::Silent), began);
    assert_eq!(story.poll(), Action::Queue);
    story.now += Duration::from_millis(500);
    story.watch.on_candidate(CandidateNews::Turn, story.now);
    assert!(matches!(story.poll(), Action::Open { .. }));
    let busy = CandidateNews::Declined(story.ids[1], StatusCode::TOO_MANY_REQUESTS);
    story.watch.on_candidate(busy, story.now);
    assert_eq!(story.poll(), Action::Queue);
    assert_eq!(story.poll(), Action::Wait(Some(began + Duration::from_millis(1350))));
}

#[test]
fn an_outage_starts_an_informers_wait_for_its_turn_anew() {
    let mut story = Story::new(INFORMER);
    let silent = Observation::Unreachable(Unreachable::Silent);
    story.fleet.observe(story.ids[0], silent.clone(), story.now);
    assert_eq!(story.poll(), Action::Queue);
    story.now += Duration::from_millis(500);
    story.watch.on_candidate(CandidateNews::Turn, story.now);
    for &id in &story.ids[1..] {
        story.fleet.observe(id, silent.clone(), story.now);
    }
    assert_eq!(story.poll(), Action::Cancel);
    story.fleet.observe(story.ids[1], Observation::Probed(Some(Readyz::Pass)), story.now);
    assert_eq!(story.poll(), Action::Queue);
    assert_eq!(story.poll(), Action::Wait(Some(story.now + Duration::from_millis(1350))));
}

#[test]
fn a_refresh_applies_only_to_the_cursor_that_it_started_from() {
    for (is_overtaken, expected) in [(false, 20), (true, 7)] {
        let (mut story, mut refresh) = (Story::new(PLAIN), Refresh::new(version(15)));
        assert!(matches!(refresh.next(&story.watch), Step::Watch(_)));
        if is_overtaken {
            story.handle(Event::Added(version(7)));
        }
        assert_eq!(refresh.on_event(&mut story.watch, bookmark(20, false)), !is_overtaken);
        story.handle(bookmark(6, false));
        assert_eq!(story.watch.version(), Some(version(expected)));
    }
}

#[test]
fn a_bookmark_after_an_event_on_the_second_watch_proves_nothing() {
    let (mut story, mut refresh) = (Story::new(PLAIN), Refresh::new(version(15)));
    refresh.next(&story.watch);
    refresh.on_event(&mut story.watch, Event::Added(version(7)));
    assert!(!refresh.wants_events() && !refresh.on_event(&mut story.watch, bookmark(20, false)));
}

#[test]
fn what_the_old_stream_delivered_during_a_move_is_not_repeated() {
    let mut story = Story::new(INFORMER);
    let options = story.watch.next_options(story.now).unwrap();
    let events = [Event::Added(version(6)), bookmark(7, false), Event::Deleted(version(8))];
    assert_eq!(events.map(|event| story.handle(event)), [Handling::Deliver; 3]);
    story.take_over(options);
    assert_eq!(events.map(|event| story.handle(event)), [Handling::Hide; 3]);
    assert_eq!(story.handle(Event::Added(version(9))), Handling::Deliver);
}

#[test]
fn an_unparsed_event_costs_the_cursor_and_is_never_delivered_twice() {
    let mut story = Story::new(PLAIN);
    let options = story.watch.next_options(story.now).unwrap();
    assert!(story.watch.on_unparsed());
    assert_eq!(story.next(0), None);
    story.handle(Event::Added(version(7)));
    story.take_over(options);
    assert!(!story.watch.on_unparsed());
}

#[test]
fn a_cut_among_deletions_of_one_version_loses_and_repeats_none() {
    let mut story = Story::of(true, "", PLAIN);
    let expiry = Event::Deleted(version(9));
    assert_eq!([(); 2].map(|()| story.handle(expiry)), [Handling::Deliver; 2]);
    assert!(!story.watch.cursor.skip_quiet_span(version(9), version(20)));
    assert_eq!(story.next_param("resourceVersion").as_deref(), Some("8"));
    story.take_over(story.watch.next_options(story.now).unwrap());
    let handled = [(); 3].map(|()| story.handle(expiry));
    assert_eq!(handled, [Handling::Hide, Handling::Hide, Handling::Deliver]);
}

#[test]
fn the_apiservers_timeout_is_final_and_so_are_many_quick_ends() {
    let survives = |story: &mut Story| {
        story.watch.on_end(true, story.now);
        story.run(accepts) == Some(Action::Switch)
    };
    let query = "watch=1&resourceVersion=5&timeoutSeconds=60";
    let mut story = Story::new(query);
    assert_eq!([(); 6].map(|()| survives(&mut story)), [true, true, true, true, true, false]);

    let mut story = Story::new(query);
    story.now = story.after(59);
    assert!(!survives(&mut story));
}
