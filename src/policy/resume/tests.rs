use super::*;
use crate::testing::version;

struct Watch {
    resume: Resume,
    query: &'static str,
    start: Instant,
}

impl Watch {
    fn new(query: &'static str) -> Self {
        Self::of(false, "application/json", query)
    }

    fn of(expires: bool, accept: &str, query: &'static str) -> Self {
        let start = Instant::now();
        Self { resume: Resume::new(query, accept, expires, start), query, start }
    }

    fn after(&self, seconds: u64) -> Instant {
        self.start + Duration::from_secs(seconds)
    }

    fn next(&self, seconds: u64) -> Option<String> {
        self.resume.next_query(self.query, self.after(seconds))
    }

    fn next_param(&self, name: &str) -> Option<String> {
        Some(query::value(&self.next(0)?, name)?.into_owned())
    }
}

fn bookmark(revision: u64, ends_snapshot: bool) -> Event {
    Event::Bookmark { version: version(revision), ends_snapshot }
}

#[test]
fn continues_from_the_last_event_within_the_clients_deadline() {
    let mut watch = Watch::new("watch=1&labelSelector=a%3Db&resourceVersion=5&timeoutSeconds=300");
    assert_eq!(watch.resume.handle(Event::Deleted(version(9))), Handling::Deliver);
    let expected =
        "watch=1&labelSelector=a%3Db&resourceVersion=9&timeoutSeconds=200&allowWatchBookmarks=true";
    assert_eq!(watch.next(100).as_deref(), Some(expected));
    assert_eq!(watch.next(300), None);
}

#[test]
fn never_resumes_inside_a_snapshot() {
    for query in ["watch=1", "watch=1&resourceVersion=0"] {
        let mut watch = Watch::new(query);
        assert_eq!(watch.next(0), Some(format!("{query}&allowWatchBookmarks=true")));
        watch.resume.handle(Event::Added(version(7)));
        assert_eq!(watch.next(0), None);
        watch.resume.handle(Event::Modified(version(9)));
        assert_eq!(watch.next_param("resourceVersion").as_deref(), Some("9"));
    }
}

#[test]
fn a_streaming_list_resumes_only_after_its_marker_and_as_a_plain_watch() {
    let mut watch = Watch::new(
        "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&resourceVersion=3&allowWatchBookmarks=true",
    );
    assert_eq!(watch.next_param("sendInitialEvents").as_deref(), Some("true"));
    for event in [Event::Added(version(2)), bookmark(8, false)] {
        assert_eq!(watch.resume.handle(event), Handling::Deliver);
        assert_eq!(watch.next(0), None);
    }
    assert_eq!(watch.resume.handle(bookmark(9, true)), Handling::Deliver);
    assert_eq!(
        watch.next(0).as_deref(),
        Some("watch=1&resourceVersion=9&allowWatchBookmarks=true")
    );
}

#[test]
fn from_now_on_has_no_cursor_until_something_arrives() {
    let mut watch = Watch::new("watch=1&sendInitialEvents=false&resourceVersionMatch=NotOlderThan");
    assert_eq!(watch.next(0), None);
    watch.resume.handle(Event::Added(version(4)));
    assert_eq!(watch.resume.cursor(), Some(version(4)));
}

#[test]
fn bookmarks_that_we_added_are_hidden_but_move_the_cursor() {
    let mut watch = Watch::new("watch=1&resourceVersion=5&allowWatchBookmarks=false");
    let first = watch.resume.first_query(watch.query);
    assert_eq!(first, "watch=1&resourceVersion=5&allowWatchBookmarks=true");
    assert_eq!(watch.resume.handle(bookmark(8, false)), Handling::Hide);
    assert_eq!(watch.resume.cursor(), Some(version(8)));
}

#[test]
fn a_table_gets_bookmarks_only_after_its_columns() {
    let mut watch = Watch::of(false, "application/json;as=Table", "watch=1&resourceVersion=5");
    assert_eq!(watch.resume.first_query(watch.query), watch.query);
    assert_eq!(watch.next_param(BOOKMARKS).as_deref(), Some("false"));
    watch.resume.handle(Event::Added(version(6)));
    assert_eq!(watch.next_param(BOOKMARKS).as_deref(), Some("true"));
}

#[test]
fn a_410_is_tried_elsewhere_from_the_same_place() {
    let backend = BackendId::all(1).next().unwrap();
    let mut watch = Watch::new("watch=1&resourceVersion=5");
    assert_eq!(watch.resume.handle(Event::Error { code: 410 }), Handling::TryElsewhere);
    watch.resume.refused_by(backend);
    assert!(watch.resume.refused().contains(backend));
    assert_eq!(watch.resume.cursor(), Some(version(5)));
    assert_eq!(watch.resume.handle(Event::Error { code: 403 }), Handling::Deliver);
    assert_eq!(watch.next(0), None);
}

#[test]
fn a_refresh_applies_only_to_the_cursor_that_it_started_from() {
    let mut watch = Watch::new("watch=1&resourceVersion=5");
    assert!(!watch.resume.refresh(version(4), version(20)));
    assert!(watch.resume.refresh(version(5), version(20)));
    watch.resume.handle(bookmark(12, false));
    assert_eq!(watch.resume.cursor(), Some(version(20)));
}

#[test]
fn what_the_old_stream_delivered_during_a_move_is_not_repeated() {
    let mut watch = Watch::new("watch=1&resourceVersion=5&allowWatchBookmarks=true");
    let events = [Event::Added(version(6)), bookmark(7, false), Event::Deleted(version(8))];
    assert_eq!(events.map(|event| watch.resume.handle(event)), [Handling::Deliver; 3]);
    watch.resume.continued();
    assert_eq!(events.map(|event| watch.resume.handle(event)), [Handling::Hide; 3]);
    assert_eq!(watch.resume.handle(Event::Added(version(9))), Handling::Deliver);
}

#[test]
fn a_cut_among_deletions_of_one_version_loses_and_repeats_none() {
    let mut watch = Watch::of(true, "", "watch=1&resourceVersion=5");
    let expiry = Event::Deleted(version(9));
    assert_eq!([(); 2].map(|()| watch.resume.handle(expiry)), [Handling::Deliver; 2]);
    assert!(!watch.resume.refresh(version(9), version(20)));
    assert_eq!(watch.next_param("resourceVersion").as_deref(), Some("8"));
    watch.resume.continued();
    let handled = [(); 3].map(|()| watch.resume.handle(expiry));
    assert_eq!(handled, [Handling::Hide, Handling::Hide, Handling::Deliver]);
}

#[test]
fn the_apiservers_timeout_is_final_and_so_are_many_quick_ends() {
    let mut watch = Watch::new("watch=1&resourceVersion=5&timeoutSeconds=60");
    let survived = [(); 6].map(|()| watch.resume.survives_end(true, watch.after(10)));
    assert_eq!(survived, [true, true, true, true, true, false]);
    assert!(watch.resume.survives_end(true, watch.after(20)));
    assert!(!watch.resume.survives_end(true, watch.after(59)));
}
