//! An upgraded connection: exec, attach, port-forward or a watch, over WebSocket or SPDY alike.

use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;

use super::attempt::UpstreamResponse;
use super::client::Client;
use super::outbound::Outbound;
use super::responder::Responder;
use super::response::refuse;
use crate::kube::request::Kind;
use crate::kube::status::Reason;
use crate::kube::watch;
use crate::net::relay::{Side, Stream, Until, relay};
use crate::policy::fleet::EvictionLevel;
use crate::policy::incidents::Effect;
use crate::telemetry::callers::{OpenWatch, Usage};

/// `answer` is the backend's own 101. Without one, raw bytes from a client would be read as
/// requests on a connection that is authenticated as the front proxy.
pub async fn serve(
    client: &Client,
    outbound: Outbound,
    answer: UpstreamResponse,
    responder: Responder,
    downstream: Option<OnUpgrade>,
    usage: Usage,
) {
    let UpstreamResponse { mut head, mut guard, .. } = answer;
    let Some((downstream, upstream)) = downstream.zip(head.extensions.remove::<OnUpgrade>()) else {
        let error = Reason::BadRequest.because("an upgrade needs HTTP/1.1 and an Upgrade header");
        return refuse(client, &outbound.method, &error, responder, None);
    };
    let _permit = client.permit.upgrade();
    drop(responder.start(head, true));
    let Ok((downstream, upstream)) = tokio::try_join!(downstream, upstream) else {
        return;
    };

    let (cluster, id) = (client.cluster(), guard.backend());
    let is_watch = outbound.class.kind == Kind::Upgrade { watch: true };
    let _open = is_watch.then(|| OpenWatch::new(usage.clone()));
    let is_informer = is_watch && watch::is_informer(outbound.uri.query().unwrap_or_default());
    let constraints = || client.constraints(outbound.floor, outbound.credential.auth_kind());
    // Only an informer is sure to come back. Others last as long as a direct connection would.
    let evicted = cluster.until(|| {
        is_informer && cluster.fleet().eviction_for(id, &constraints()) == EvictionLevel::End
            || is_watch && cluster.is_stopping()
    });
    let (mut downstream, mut upstream) = (TokioIo::new(downstream), TokioIo::new(upstream));
    let mut has_closed = false;
    let saw = |side, length| {
        if side == Side::Backend {
            guard.progressed();
            usage.count_bytes(length);
            // Only TLS's own notice of a close reads as 0.
            has_closed = length == 0;
        }
    };
    let is_lost = tokio::select! {
        relayed = relay(&mut downstream, &mut upstream, Until::BackendEnds, saw) => {
            relayed != Err(Side::Client)
        }
        () = evicted => !cluster.is_stopping(),
    };
    if is_lost && !has_closed {
        cluster.count(Some(id), if is_watch { Effect::WatchEnded } else { Effect::RequestFailed });
    }
}

impl Stream for TokioIo<Upgraded> {}
