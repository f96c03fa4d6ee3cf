//! Learns the names for which the apiservers have a certificate of their own, from
//! `--tls-sni-cert-key`. We lack those keys, so such connections cannot be terminated here.
//!
//! It asks an apiserver, because the flag names files, and the names in those can change at any time.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use rustls::pki_types::{CertificateDer, ServerName};
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::config::Mode;
use crate::config::keys::ListenerIdentity;
use crate::policy::fleet::balance::Constraints;
use crate::policy::ids::{BackendId, BackendSet};
use crate::tls::client::BackendTrust;
use crate::upstream::cluster::Cluster;
use crate::upstream::dialer::{Dialer, Purpose};

/// What is known of the names that clients have lately used.
#[derive(Default)]
pub struct NamedCertificates {
    /// Each answer, and until when it holds.
    names: RefCell<HashMap<String, (bool, Instant)>>,
    /// Until then, no guess may let a client hide its address behind a name that it has made up.
    has_found_any: Cell<bool>,
    /// One question at a time, since each costs an apiserver a handshake.
    asking: Mutex<()>,
}

impl NamedCertificates {
    pub async fn has(&self, cluster: &Cluster, name: &str) -> bool {
        let known = self.names.borrow().get(name).copied();
        if let Some((has, _)) = known.filter(|&(_, until)| Instant::now() < until) {
            return has;
        }
        let config = cluster.config();
        let (ListenerIdentity::FrontProxy(keys), Ok(server_name)) =
            (config.keys.listener_identity(Mode::Http), ServerName::try_from(name.to_owned()))
        else {
            return false;
        };
        let ours = &keys.serving.cert[0];
        let asked = async {
            let _turn = self.asking.lock().await;
            ask_any(cluster, BackendSet::default(), &server_name, ours).await
        };
        let guess = || self.has_found_any.get() && !is_valid_for(ours, &server_name);
        let (has, holds) = match timeout(TIME_LIMIT, asked).await {
            Ok(Some(has)) => (has, ANSWER_HOLDS),
            // With no better knowledge, a client that we would fail may as well try the apiserver.
            _ => (known.map_or_else(guess, |it| it.0), GUESS_HOLDS),
        };
        self.has_found_any.update(|found| found || has);
        let mut names = self.names.borrow_mut();
        if names.len() >= MAX_NAMES {
            names.clear();
        }
        names.insert(name.to_owned(), (has, Instant::now() + holds));
        has
    }
}

/// An apiserver may have failed since its last probe, so the next is asked too if one fails or is slow.
async fn ask_any(
    cluster: &Cluster,
    mut asked: BackendSet,
    name: &ServerName<'static>,
    ours: &CertificateDer<'_>,
) -> Option<bool> {
    let id = cluster.fleet().pick(&Constraints { excluded: asked, ..Constraints::default() })?;
    asked.insert(id);
    let mut first = pin!(ask(cluster, id, name, ours));
    let others = || Box::pin(ask_any(cluster, asked, name, ours));
    match timeout(HEDGE_AFTER, &mut first).await {
        Ok(Some(has)) => Some(has),
        Ok(None) => others().await,
        Err(_) => tokio::select! {
            Some(has) = first => Some(has),
            Some(has) = others() => Some(has),
            else => None,
        },
    }
}

async fn ask(
    cluster: &Cluster,
    id: BackendId,
    name: &ServerName<'static>,
    ours: &CertificateDer<'_>,
) -> Option<bool> {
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
    Some(shown != *ours && shown != shown_for(cluster.config().keys.backends.name()).await?)
}

fn is_valid_for(leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    webpki::EndEntityCert::try_from(leaf)
        .is_ok_and(|it| it.verify_is_valid_for_subject_name(name).is_ok())
}

const TIME_LIMIT: Duration = Duration::from_secs(1);
const HEDGE_AFTER: Duration = Duration::from_millis(250);
const ANSWER_HOLDS: Duration = Duration::from_secs(60);
const GUESS_HOLDS: Duration = Duration::from_secs(5);
const MAX_NAMES: usize = 1024;
