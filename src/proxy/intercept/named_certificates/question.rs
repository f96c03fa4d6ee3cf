//! Asks the apiservers which certificate they show for a name.

use std::pin::pin;
use std::time::Duration;

use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::policy::fleet::balance::Constraints;
use crate::policy::ids::{BackendId, BackendSet};
use crate::tls::client::BackendTrust;
use crate::upstream::cluster::Cluster;
use crate::upstream::dialer::{Dialer, Purpose};

/// Whether a name has a certificate of its own, and for how long to believe that.
pub struct Answer {
    pub has: bool,
    pub holds: Duration,
}

/// An apiserver may have failed since its last probe, so the next is asked too if one fails or is slow.
pub async fn ask_any(
    cluster: &Cluster,
    mut asked: BackendSet,
    name: &ServerName<'static>,
    ours: &CertificateDer<'_>,
) -> Option<Answer> {
    let id = cluster.fleet().pick(&Constraints { excluded: asked, ..Constraints::default() })?;
    asked.insert(id);
    let mut first = pin!(ask(cluster, id, name, ours));
    let others = || Box::pin(ask_any(cluster, asked, name, ours));
    match timeout(HEDGE_AFTER, &mut first).await {
        Ok(Some(answer)) => Some(answer),
        Ok(None) => others().await,
        Err(_) => tokio::select! {
            Some(answer) = first => Some(answer),
            Some(answer) = others() => Some(answer),
            else => None,
        },
    }
}

async fn ask(
    cluster: &Cluster,
    id: BackendId,
    name: &ServerName<'static>,
    ours: &CertificateDer<'_>,
) -> Option<Answer> {
    let shown_for = async |name: &ServerName<'static>| {
        // The certificate may be any CA's, and nothing is sent.
        let mut trust = BackendTrust::new(None, name.clone());
        trust.is_direct = true;
        let connector = trust.connector(None, "http/1.1");
        let mut tls =
            Dialer::new(cluster, id, Purpose::Preflight).connect_tls(&connector).await.ok()?;
        let _ = tls.shutdown().await;
        tls.get_ref().1.peer_certificates()?.first().cloned()
    };
    let shown = shown_for(name).await?;
    // Another node's usual certificate is not ours either.
    let has = shown != *ours && shown != shown_for(cluster.config().keys.backends.name()).await?;
    let is_local = cluster.fleet().local() == Some(id);
    Some(Answer { has, holds: if is_local { LOCAL_ANSWER_HOLDS } else { REMOTE_ANSWER_HOLDS } })
}

const HEDGE_AFTER: Duration = Duration::from_millis(250);
const LOCAL_ANSWER_HOLDS: Duration = Duration::from_secs(60);
/// Another node's flags may differ, and a direct connection would have reached this node.
const REMOTE_ANSWER_HOLDS: Duration = Duration::from_secs(5);
