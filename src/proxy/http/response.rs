//! The two ways in which a request ends: with an error of ours, or with a backend's answer.

use std::sync::Arc;

use bytes::Bytes;
use http::Method;
use tokio::time::Instant;

use super::attempt::UpstreamResponse;
use super::client::Client;
use super::request_log::RequestLog;
use super::responder::{Responder, holding};
use crate::kube::status::{LocalError, Reason};
use crate::policy::incidents::Effect;
use crate::telemetry::callers::Usage;

pub fn refuse(
    client: &Client,
    method: &Method,
    error: &LocalError,
    responder: Responder,
    request_log: Option<RequestLog>,
) {
    client.http_proxy.shared.counters.errors(error.reason).increment(1);
    if let Some(connection) =
        client.intercepted.as_ref().filter(|_| error.reason == Reason::Unauthorized)
    {
        connection.watchdog().retire(Instant::now());
    }
    let mut response = error.response();
    if let Some(request_log) = request_log {
        request_log.refused(error.reason, response.status());
    }
    if method == Method::HEAD {
        response.body_mut().clear();
    }
    if let Some(connection) = &client.intercepted {
        // No limit on requests counts these, so past a few unread ones the status must do.
        let unread = &connection.unread_errors;
        response = response.map(|body| match Arc::strong_count(unread) > MAX_UNREAD_ERRORS {
            true => Bytes::new(),
            false => holding(unread.clone(), body),
        });
    }
    let _ = responder.send(response);
}

/// Passes an answer on as it is.
pub async fn relay(client: &Client, answer: UpstreamResponse, responder: Responder, usage: Usage) {
    let UpstreamResponse { head, body, mut guard } = answer;
    if body.rest.is_none() {
        usage.count_bytes(body.buffered.len());
        let response = http::Response::from_parts(head, body.buffered);
        drop(guard);
        let _ = match client.intercepted {
            // So that the request counts against its source until the answer has left our memory.
            Some(_) => Box::pin(responder.send_and_wait(response)).await,
            None => responder.send(response),
        };
    } else if let Ok(sender) = responder.start(head, false) {
        let pump = body.pump(sender, guard.burst(), |length| {
            guard.progressed();
            usage.count_bytes(length);
        });
        if pump.await.is_err() {
            client.cluster().count(Some(guard.backend()), Effect::RequestFailed);
        }
    }
}

const MAX_UNREAD_ERRORS: usize = 32;
