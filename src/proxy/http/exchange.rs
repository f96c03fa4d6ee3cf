//! Gets one answer for a request: picks a backend, and resends or hedges as the policy allows.

use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::attempt::{Attempt, Upload, UpstreamResponse};
use super::body::Body;
use super::client::Client;
use super::debug_log;
use super::outbound::Outbound;
use super::request_log::RequestLog;
use crate::kube::request::{self, Replay};
use crate::kube::scope::Scope;
use crate::kube::status::{LifecycleSignal, LocalError, Reason};
use crate::policy::fleet::Observation;
use crate::policy::fleet::balance::Constraints;
use crate::policy::ids::{BackendId, BackendSet};
use crate::policy::incidents::Effect;
use crate::policy::retry::{Attempts, Next};
use crate::telemetry::counters::Counters;
use crate::upstream::failure::Failure;

/// One request's search for an answer, over as many attempts as the policy allows.
pub struct Exchange<'a> {
    client: &'a Client,
    outbound: &'a Outbound,
    upload: Upload,
    /// Backends that must not get this request.
    excluded: BackendSet,
    /// Whether the client's later requests go where this one does.
    updates_affinity: bool,
    /// The longest wait for a backend, if less than the outage allows.
    max_wait: Option<Duration>,
    /// Only if the client itself waits for the answer.
    request_log: Option<&'a RequestLog>,
}

/// What has happened to the request so far.
struct Progress {
    attempts: Attempts,
    /// Backends that answered with an error which another might not give, and the last such answer.
    erring: BackendSet,
    error_answer: Option<Box<UpstreamResponse>>,
    last_cause: String,
    first_wait: Option<Instant>,
}

/// What has just happened to an exchange.
enum Step {
    Ended(BackendId, Result<UpstreamResponse, Failure>),
    Send(BackendId),
    /// One copy of an update was refused, and the other is taking too long to explain why.
    Undecided,
}

impl<'a> Exchange<'a> {
    /// For a client's own request.
    pub fn new(client: &'a Client, outbound: &'a Outbound, body: Body) -> Self {
        let is_about_local = matches!(outbound.scope, Scope::Server | Scope::ServerHealth);
        Self {
            client,
            outbound,
            upload: body.into(),
            excluded: if is_about_local {
                client.cluster().fleet().all_but_local()
            } else {
                BackendSet::default()
            },
            updates_affinity: !is_about_local,
            max_wait: (is_about_local || client.is_pinned()).then_some(PINNED_WAIT),
            request_log: None,
        }
    }

    pub fn logged(self, request_log: &'a RequestLog) -> Self {
        Self { request_log: Some(request_log), ..self }
    }

    /// For a watch's first stream. It waits only briefly for a backend: a 429 costs an informer
    /// nothing, and it then waits by itself.
    pub fn for_new_watch(client: &'a Client, outbound: &'a Outbound) -> Self {
        Self { max_wait: Some(NEW_WATCH_WAIT), ..Self::new(client, outbound, Body::default()) }
    }

    /// For a watch that moves. Its client follows, unless some backend has refused the watch.
    pub fn for_moving_watch(
        client: &'a Client,
        outbound: &'a Outbound,
        excluded: BackendSet,
    ) -> Self {
        let (updates_affinity, max_wait) = (excluded.is_empty(), Some(Duration::ZERO));
        Self {
            excluded,
            updates_affinity,
            max_wait,
            ..Self::new(client, outbound, Body::default())
        }
    }

    /// For a read that we make in the client's name, of one backend and no other.
    pub fn for_one_backend(
        client: &'a Client,
        outbound: &'a Outbound,
        id: BackendId,
        max_wait: Duration,
    ) -> Self {
        let excluded = client.cluster().fleet().ids().filter(|&other| other != id).collect();
        let usual = Self::new(client, outbound, Body::default());
        Self { excluded, updates_affinity: false, max_wait: Some(max_wait), ..usual }
    }

    pub async fn fetch(&self) -> Result<UpstreamResponse, LocalError> {
        let counters = &self.client.http_proxy.shared.counters;
        let mut progress = Progress {
            attempts: Attempts::new(self.outbound.class.replay),
            erring: BackendSet::default(),
            error_answer: None,
            last_cause: String::new(),
            first_wait: None,
        };
        let mut copies = [None, None];
        loop {
            let step = match copies {
                [None, None] => match self.choose(&mut progress).await {
                    Some(id) => Step::Send(id),
                    None => return self.give_up(progress),
                },
                _ => tokio::select! {
                    biased;
                    (id, outcome) = first_ended(&mut copies) => Step::Ended(id, outcome),
                    step = self.hedge_or_timeout(&progress) => step,
                },
            };
            let next = match step {
                Step::Send(id) => {
                    if self.updates_affinity && progress.erring.is_empty() {
                        self.move_client(id);
                    }
                    // A second copy's fate is the fault of the backend that had the first.
                    if let Some(request_log) = self.request_log
                        && progress.attempts.waiting.is_empty()
                        && !progress.attempts.in_doubt()
                    {
                        request_log.backend.set(Some(id));
                    }
                    progress.attempts.started(id);
                    copies[usize::from(copies[0].is_some())] =
                        Some((id, Box::pin(self.attempt(id).run())));
                    continue;
                }
                Step::Undecided => Next::Fail,
                Step::Ended(id, Err(failure)) => self.lost(id, failure, &mut progress),
                Step::Ended(id, Ok(answer)) => match self.signal(&answer) {
                    Some(LifecycleSignal::ShuttingDown | LifecycleSignal::Starting)
                        if self.outbound.class.server.is_apiserver() =>
                    {
                        self.lost(id, Failure::unsent(answer.head.status), &mut progress)
                    }
                    Some(_) if self.may_try_others(id, &mut progress) => {
                        counters.aggregated.increment(1);
                        self.log(RETRYING, id, "it cannot reach the aggregated API");
                        progress.keep_error(id, answer)
                    }
                    None if self.outbound.scope == Scope::ClusterHealth
                        && answer.head.status.is_server_error()
                        && self.may_try_others(id, &mut progress) =>
                    {
                        counters.replayed.increment(1);
                        self.log(RETRYING, id, "it fails a health check of the cluster");
                        progress.keep_error(id, answer)
                    }
                    _ => match progress.attempts.answered(id, answer.head.status) {
                        Next::Deliver => return Ok(answer),
                        next => {
                            progress.last_cause =
                                format!("a second copy was answered with {}", answer.head.status);
                            next
                        }
                    },
                },
            };
            match next {
                Next::Fail => return self.give_up(progress),
                Next::Resend { after } if !after.is_zero() => Box::pin(sleep(after)).await,
                _ => {}
            }
        }
    }

    pub fn constraints(&self) -> Constraints {
        self.outbound.constraints(self.client, self.excluded)
    }

    fn move_client(&self, to: BackendId) {
        if let Some(from) = self.client.backend.replace(Some(to)).filter(|&from| from != to) {
            debug_log::leaving(self.client, &self.outbound.uri, "moving a client", from);
            self.client.moved.notify_waiters();
        }
    }

    fn log(&self, what: &str, backend: BackendId, why: &str) {
        debug_log::decision(self.client, &self.outbound.uri, what, backend, why);
    }

    fn count_retry(&self, backend: BackendId) {
        if self.request_log.is_some() {
            self.client.cluster().count(Some(backend), Effect::RequestRetried);
        }
    }

    fn attempt(&self, backend: BackendId) -> Attempt<'_> {
        let Self { client, outbound, ref upload, excluded, .. } = *self;
        let is_from_client = self.request_log.is_some();
        Attempt { client, outbound, upload, backend, excluded, is_from_client }
    }

    fn constraints_after(&self, progress: &Progress) -> Constraints {
        Constraints {
            excluded: self.excluded.union(progress.erring),
            avoided: progress.attempts.failed,
            ..self.constraints()
        }
    }

    async fn choose(&self, progress: &mut Progress) -> Option<BackendId> {
        let constraints = self.constraints_after(progress);
        let deadline = || {
            // A little early, so that the client hears why before it gives up by itself.
            let own = request::timeout(&self.outbound.uri).map(|timeout| timeout - timeout / 10);
            let longest =
                [own, self.max_wait, progress.error_answer.as_ref().map(|_| Duration::ZERO)];
            progress
                .first_wait
                .get_or_insert_with(Instant::now)
                .checked_add(longest.into_iter().flatten().min()?)
        };
        // The client's other requests may find a backend first, and this one should follow them.
        let constraints = || Constraints { current: self.client.backend.get(), ..constraints };
        self.client
            .http_proxy
            .shared
            .queue
            .backend(constraints, self.outbound.class.lease, deadline)
            .await
    }

    /// Resolves when there is a better thing to do than to wait for the copies in flight.
    async fn hedge_or_timeout(&self, progress: &Progress) -> Step {
        let (http_proxy, attempts) = (self.client.http_proxy, &progress.attempts);
        if attempts.hedge_conflicted {
            Box::pin(sleep(UNDECIDED_AFTER)).await;
            return Step::Undecided;
        }
        if !attempts.can_hedge() {
            return pending().await;
        }
        loop {
            let cluster = self.client.cluster();
            let target = cluster.when(move || {
                let sick = cluster.fleet().sick_among(attempts.waiting)?;
                let constraints = self.constraints_after(progress);
                cluster.fleet().hedge_target(sick, attempts.waiting, &constraints)
            });
            let id = target.await;
            // A leader cannot wait for its turn.
            if self.outbound.class.lease
                || http_proxy.hedge_budget.borrow_mut().take(Instant::now())
            {
                http_proxy.shared.counters.hedged.increment(1);
                let fleet = cluster.fleet();
                for slow in fleet.ids().filter(|&it| attempts.waiting.contains(it)) {
                    debug_log::leaving(self.client, &self.outbound.uri, "hedging a request", slow);
                    self.count_retry(slow);
                }
                return Step::Send(id);
            }
            Box::pin(sleep(BUDGET_RETRY)).await;
        }
    }

    /// Also tells the fleet what a backend has said of itself.
    fn signal(&self, answer: &UpstreamResponse) -> Option<LifecycleSignal> {
        if !LifecycleSignal::is_possible(answer.head.status) {
            return None;
        }
        let signal = LifecycleSignal::recognise(&answer.head, &answer.body.buffered)?;
        let observation = match signal {
            _ if !self.outbound.class.server.is_apiserver() => None,
            LifecycleSignal::ShuttingDown => Some(Observation::SaidStopping),
            LifecycleSignal::Starting => Some(Observation::SaidStarting),
            LifecycleSignal::AggregatedUnreachable => None,
        };
        if let Some(observation) = observation {
            self.client.cluster().observe(answer.guard.backend(), observation);
        }
        Some(signal)
    }

    /// For a failed health check, or an error that came through the aggregation layer and so may be
    /// anyone's.
    fn may_try_others(&self, id: BackendId, progress: &mut Progress) -> bool {
        let group = request::Resource::of(&self.outbound.uri).group;
        let (mut dead_groups, now) =
            (self.client.http_proxy.dead_groups.borrow_mut(), Instant::now());
        if self.outbound.class.replay != Replay::Safe || dead_groups.contains(&group, now) {
            return false;
        }
        progress.erring.insert(id);
        let fleet = self.client.cluster().fleet();
        let another = fleet
            .pick(&self.constraints_after(progress))
            .is_some_and(|other| fleet.health(other).is_healthy());
        if !another {
            dead_groups.insert(group, now);
        }
        another
    }

    fn lost(&self, id: BackendId, failure: Failure, progress: &mut Progress) -> Next {
        let http_proxy = self.client.http_proxy;
        let cluster = self.client.cluster();
        let (backend, fleet) = (cluster.backend(id), cluster.fleet());
        // If we closed the connection ourselves, h2's "broken pipe" would mislead.
        let cause = if fleet.routing(id).gone { &*fleet.health(id).why } else { &failure.cause };
        progress.last_cause = format!("{}: {cause}", backend.address);
        let is_first_loss = !progress.attempts.failed.contains(id);
        let next = progress.attempts.lost(
            id,
            failure.loss,
            &mut http_proxy.replay_budget.borrow_mut(),
            Instant::now(),
        );
        match next {
            Next::Resend { .. } if !self.upload.is_spent() => {
                self.log(RETRYING, id, cause);
                let Counters { replayed, resent, .. } = &http_proxy.shared.counters;
                if failure.loss.may_have_run() { replayed } else { resent }.increment(1);
                if is_first_loss {
                    self.count_retry(id);
                }
                next
            }
            Next::Resend { .. } | Next::Fail => {
                self.log("not retrying a request", id, cause);
                Next::Fail
            }
            Next::Wait | Next::Deliver => next,
        }
    }

    fn give_up(&self, progress: Progress) -> Result<UpstreamResponse, LocalError> {
        let class = self.outbound.class;
        let cause = &progress.last_cause;
        if progress.attempts.in_doubt() && class.replay != Replay::Safe {
            let message = format!(
                "the outcome is unknown: the request may or may not have been applied ({cause})"
            );
            return Err(Reason::UnknownOutcome.because(message));
        }
        let cluster = self.client.cluster();
        let constraints = self.constraints_after(&progress);
        if let Some(answer) = progress.error_answer {
            return Ok(*answer);
        }
        let (reason, message) = match cluster.fleet().pick(&constraints) {
            None => (
                Reason::NoBackend,
                format!("no apiserver is available: {}", cluster.explain(&constraints)),
            ),
            Some(_) if progress.attempts.in_doubt() => {
                (Reason::Upstream, format!("the request broke off ({cause})"))
            }
            // We no longer have its body, but its client can send it again.
            Some(_) if self.upload.is_spent() => (
                Reason::Overloaded,
                format!("the request did not run, and was too large to keep ({cause})"),
            ),
            Some(_) => (
                Reason::NoBackend,
                format!("no apiserver took the request, so it did not run ({cause})"),
            ),
        };
        Err(if class.kind.is_watch() { Reason::WatchLater } else { reason }.because(message))
    }
}

impl Progress {
    /// Keeps an answer for the client, in case no other backend does better.
    fn keep_error(&mut self, id: BackendId, answer: UpstreamResponse) -> Next {
        self.attempts.answered(id, answer.head.status);
        self.error_answer = Some(Box::new(answer));
        Next::Wait
    }
}

async fn first_ended<F: Future + Unpin>(
    copies: &mut [Option<(BackendId, F)>; 2],
) -> (BackendId, F::Output) {
    poll_fn(|cx| {
        for copy in copies.iter_mut() {
            if let Some((id, attempt)) = copy
                && let Poll::Ready(outcome) = Pin::new(attempt).poll(cx)
            {
                let id = *id;
                *copy = None;
                return Poll::Ready((id, outcome));
            }
        }
        Poll::Pending
    })
    .await
}

const RETRYING: &str = "retrying a request";
/// Well within the 5 s that a leader gives each attempt to renew its lease.
const UNDECIDED_AFTER: Duration = Duration::from_secs(1);
const NEW_WATCH_WAIT: Duration = Duration::from_secs(1);
/// A direct connection would be refused at once. This only spans the check that follows a start.
const PINNED_WAIT: Duration = Duration::from_millis(250);
const BUDGET_RETRY: Duration = Duration::from_millis(100);
