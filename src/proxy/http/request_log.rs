//! Accounts for one request: in the metrics, the table of callers, an incident and the access log.

use std::cell::Cell;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, StatusCode, header};
use tokio::time::Instant;

use super::HttpProxy;
use super::client::{Client, Credential};
use crate::kube::request::{Class, Kind};
use crate::kube::scope::Scope;
use crate::kube::status::Reason;
use crate::policy::ids::BackendId;
use crate::policy::incidents::Effect;
use crate::proxy::access_log::{RequestEnd, RequestLine};
use crate::telemetry::callers::Usage;

/// What is known of a request until its answer begins. If it is dropped before that, the client
/// has left.
pub struct RequestLog {
    http_proxy: &'static HttpProxy,
    began: Instant,
    class: Class,
    scope: Scope,
    pub credential: Credential,
    user_agent: Option<HeaderValue>,
    /// The backend that answers for what becomes of it.
    pub backend: Cell<Option<BackendId>>,
    line: Option<Box<RequestLine>>,
    is_answered: bool,
}

impl RequestLog {
    pub fn new(
        client: &Client,
        head: &mut http::request::Parts,
        class: Class,
        scope: Scope,
    ) -> Self {
        client.http_proxy.shared.counters.requests(class.kind).0.increment(1);
        let line =
            || Box::new(RequestLine::new((client.address, client.port).into(), head, class.kind));
        Self {
            line: client.cluster().config().log.access.then(line),
            http_proxy: client.http_proxy,
            began: Instant::now(),
            class,
            scope,
            credential: Credential::Nothing,
            user_agent: head.headers.get(header::USER_AGENT).cloned(),
            backend: Cell::new(None),
            is_answered: false,
        }
    }

    /// A backend's answer begins. Its bytes are to be counted in what this returns.
    pub fn answered(
        mut self,
        status: StatusCode,
        headers: &HeaderMap,
        backend: Option<BackendId>,
    ) -> Usage {
        self.backend.set(backend);
        if let Some(line) = &mut self.line {
            line.on_answer(headers);
        }
        if status.is_server_error() && self.class.server.is_apiserver() {
            self.count_failure(status != StatusCode::SERVICE_UNAVAILABLE);
        }
        self.finish(Some(status))
    }

    /// We answer it ourselves.
    pub fn refused(mut self, reason: Reason, status: StatusCode) {
        match reason {
            Reason::UnknownOutcome => self.count(Effect::UnknownOutcome),
            Reason::NoBackend | Reason::WatchLater | Reason::Upstream => self.count_failure(false),
            Reason::Overloaded if self.backend.get().is_some() => self.count_failure(false),
            Reason::Overloaded | Reason::Unauthorized | Reason::BadRequest => {}
        }
        self.finish(Some(status));
    }

    fn finish(&mut self, status: Option<StatusCode>) -> Usage {
        let (proxy, tokens) = (self.http_proxy.shared, self.http_proxy.tokens.borrow());
        self.is_answered = status.is_some();
        if self.is_answered {
            proxy.counters.requests(self.class.kind).1.record(self.began.elapsed());
        }
        let user = match &self.credential {
            Credential::Certificate(user) => user.name.as_bytes(),
            Credential::Asserted(user) => user.as_bytes(),
            Credential::Token(id) => {
                id.and_then(|id| tokens.name(id)).unwrap_or("token").as_bytes()
            }
            Credential::Nothing => b"anonymous",
        };
        let user_agent = self.user_agent.as_ref().map_or(&b""[..], HeaderValue::as_bytes);
        let (status, backend, began) =
            (status.map_or(0, u16::from), self.backend.get(), self.began);
        if let Some(line) = &self.line {
            line.log(proxy.cluster, &RequestEnd { user, user_agent, status, backend, began });
        }
        let usage = self.http_proxy.callers.borrow_mut().usage(user, user_agent);
        usage.count_request(self.class.is_list, status >= 400);
        usage
    }

    fn count_failure(&self, may_have_run: bool) {
        let is_unknown = may_have_run && self.class.kind == Kind::Write;
        self.count(if is_unknown { Effect::UnknownOutcome } else { Effect::RequestFailed });
    }

    fn count(&self, effect: Effect) {
        // A request about one apiserver, such as the kubelet's check, is meant to fail with it.
        if !matches!(self.scope, Scope::Server | Scope::ServerHealth) {
            self.http_proxy.shared.cluster.count(self.backend.get(), effect);
        }
    }
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        if !self.is_answered {
            if self.began.elapsed() >= SHORTEST_TIMEOUT {
                self.count_failure(self.backend.get().is_some());
            }
            self.finish(None);
        }
    }
}

/// A client that leaves sooner has changed its mind, and has not given up on us.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(900);
