//! What a stand-in received, and faults that strike single requests.

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use rustls::pki_types::CertificateDer;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::{Answer, Shared, StandIn, User};

/// A request as it arrived.
#[derive(Debug)]
pub struct Seen {
    pub at: Instant,
    pub head: Parts,
    pub body: Bytes,
    /// `None` if authentication failed.
    pub user: Option<User>,
    /// The same for all requests on one connection.
    pub connection: usize,
    /// The common name in that connection's certificate.
    pub peer: Option<String>,
    pub certificate: Option<CertificateDer<'static>>,
}

impl Seen {
    /// Such as `GET /version?timeout=5s`.
    pub fn line(&self) -> String {
        format!("{} {}", self.head.method, self.head.uri.path_and_query().unwrap())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    /// The first value of a parameter, not decoded.
    pub fn query(&self, name: &str) -> Option<&str> {
        self.query_values(name).next()
    }

    /// Whether apilane sent this for itself.
    pub fn is_own(&self) -> bool {
        self.header("user-agent").is_some_and(|agent| agent.starts_with("apilane/"))
    }

    pub(super) fn query_values(&self, name: &str) -> impl Iterator<Item = &str> {
        let pairs = self.head.uri.query().unwrap_or_default().split('&');
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.filter(move |(key, _)| *key == name).map(|(_, value)| value)
    }

    /// The apiserver reads any value but these two as true.
    pub(super) fn flag(&self, name: &str) -> bool {
        self.query(name).is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }
}

/// What a stand-in does with one request, in place of the usual.
pub enum Fault {
    /// Gives this answer, and runs nothing.
    Answer(Answer),
    /// Runs the request only when the sender fires or is dropped.
    Hold(oneshot::Receiver<()>),
    /// Never answers.
    Hang,
    /// The whole HTTP/2 connection falls silent, as when a firewall forgets it.
    HangConnection,
    /// RST_STREAM with REFUSED_STREAM, and runs nothing.
    Refuse,
    /// GOAWAY with a last id below the request's, and runs nothing.
    GoAwayWithoutRunning,
    /// Runs it, answers it, and sends GOAWAY, as `--goaway-chance` does.
    RunAndGoAway,
    /// Runs it, sends GOAWAY with the request's own id, and closes with no answer.
    RunThenGoAwayAndClose,
    /// Runs it, then RST_STREAM with INTERNAL_ERROR.
    RunThenReset,
    /// Runs it, then closes the connection with no answer.
    RunThenClose,
}

impl StandIn {
    /// Strikes the next client's request whose [line](Seen::line) contains `fragment`.
    pub fn once(&self, fragment: &str, fault: Fault) {
        let (fragment, mut fault) = (fragment.to_owned(), Some(fault));
        self.script(move |seen| fault.take_if(|_| is_clients(seen, &fragment)));
    }

    /// Strikes every such request.
    pub fn always(&self, fragment: &str, fault: impl Fn() -> Fault + Send + 'static) {
        let fragment = fragment.to_owned();
        self.script(move |seen| is_clients(seen, &fragment).then(&fault));
    }

    /// Offers every request to `rule`, apilane's own too, unless an earlier rule strikes it.
    pub fn script(&self, rule: impl FnMut(&Seen) -> Option<Fault> + Send + 'static) {
        self.shared.script.lock().unwrap().push(Box::new(rule));
    }

    pub fn clear_script(&self) {
        self.shared.script.lock().unwrap().clear();
    }

    /// Clients' requests whose [line](Seen::line) contains `fragment`, over all of its incarnations.
    pub fn seen(&self, fragment: &str) -> Vec<Arc<Seen>> {
        self.seen_where(|seen| is_clients(seen, fragment))
    }

    /// The same for the requests that apilane sent for itself.
    pub fn seen_own(&self, fragment: &str) -> Vec<Arc<Seen>> {
        self.seen_where(|seen| seen.is_own() && seen.line().contains(fragment))
    }

    fn seen_where(&self, wanted: impl Fn(&Seen) -> bool) -> Vec<Arc<Seen>> {
        let all = self.shared.seen.lock().unwrap();
        all.iter().filter(|seen| wanted(seen)).cloned().collect()
    }
}

/// A function that says which fault strikes a request, if any.
pub(super) type Rule = Box<dyn FnMut(&Seen) -> Option<Fault> + Send>;

impl Shared {
    pub(super) fn record(&self, seen: &Arc<Seen>) -> Option<Fault> {
        let fault = self.script.lock().unwrap().iter_mut().find_map(|rule| rule(seen));
        self.seen.lock().unwrap().push(seen.clone());
        fault
    }
}

fn is_clients(seen: &Seen, fragment: &str) -> bool {
    !seen.is_own() && seen.line().contains(fragment)
}
