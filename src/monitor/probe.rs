//! Sends the probes and canaries that the fleet asks for, and reports how they went.

use std::pin::pin;
use std::time::Duration;

use http::Method;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::api_client::{ApiClient, ApiError, READ_TIMEOUT};
use crate::kube::front_proxy::CONFIG_MAP_PATH;
use crate::kube::readyz::{self, Readyz};
use crate::kube::version::Minor;
use crate::policy::fleet::Observation;
use crate::policy::health::Trust;
use crate::policy::ids::BackendId;
use crate::upstream::backend::Backend;
use crate::upstream::cluster::Cluster;
use crate::upstream::dialer::Purpose;

pub async fn probe(cluster: &'static Cluster, id: BackendId) {
    let (backend, mut client) = (cluster.backend(id), ApiClient::new(cluster, id, Purpose::Probe));
    let mut version_due: Option<Instant> = None;
    let mut reported_unknown = false;
    loop {
        tokio::select! {
            biased;
            () = client.lost() => {
                cluster.observe(id, Observation::ProbeConnectionLost);
                continue;
            }
            () = backend.probe_due.notified() => {}
        }
        let outcome = async {
            client.adopt_config();
            let (ignored, began) = (&cluster.config().ignore_checks, Instant::now());
            let answer = client.get(&readyz::path(ignored), PROBE_TIMEOUT).await?;
            backend.probe_took.store(Some(began.elapsed()));
            let readyz = Readyz::parse(answer.status, &answer.body, ignored);
            // Before the verdict is out, so that no request goes by the version before its restart.
            if cluster.fleet().may_have_restarted(id)
                || version_due.is_some_and(|at| at <= Instant::now())
            {
                let version = version(&mut client, &backend).await?;
                if let Some(version) = version {
                    cluster.observe(id, Observation::Version(version));
                }
                version_due = match version {
                    Some(Some(_)) => None,
                    Some(None) => Some(Instant::now() + VERSION_RETRY),
                    None => Some(Instant::now() + READ_TIMEOUT),
                };
                if version == Some(None)
                    && readyz == Readyz::Pass
                    && !std::mem::replace(&mut reported_unknown, true)
                {
                    let backend = backend.address.to_string();
                    tracing::warn!(
                        backend,
                        "version unknown, so skew is not checked: allow requests to /version"
                    );
                }
            }
            Ok(readyz)
        };
        let outcome: Result<_, ApiError> = outcome.await;
        if let Err(ApiError::Lost(_)) = outcome {
            cluster.observe(id, Observation::ProbeConnectionLost);
        }
        cluster.observe(id, Observation::Probed(outcome.ok()));
    }
}

/// The canary is a request that priority and fairness never queues. Where we can be exempt from
/// that, it is a read that needs etcd. Elsewhere it only shows that handlers run.
pub async fn canary(cluster: &'static Cluster, id: BackendId) {
    let (backend, mut client) = (cluster.backend(id), ApiClient::new(cluster, id, Purpose::Own));
    let read_is_late = Notify::new();
    let canaries = async {
        loop {
            backend.canary_due.notified().await;
            client.adopt_config();
            let answered = match is_exempt(cluster, id) {
                true => reads_from_etcd(&mut client, &read_is_late).await,
                false => runs_handlers(&mut client).await,
            };
            cluster.observe(id, Observation::Canary { answered });
        }
    };
    // A backend that only waits for etcd must not pass for a silent one.
    let signs_of_life = async {
        loop {
            read_is_late.notified().await;
            let mut client = ApiClient::new(cluster, id, Purpose::Own);
            loop {
                client.adopt_config();
                if Box::pin(runs_handlers(&mut client)).await {
                    cluster.fleet().traffic(id).heard.set();
                }
                if timeout(SIGN_OF_LIFE_IDLE, read_is_late.notified()).await.is_err() {
                    break;
                }
            }
        }
    };
    tokio::join!(canaries, signs_of_life);
}

/// Nothing tells us how a kubeconfig's user, or any other group, is classified.
fn is_exempt(cluster: &Cluster, id: BackendId) -> bool {
    let config = cluster.config();
    config.keys.is_front_proxy()
        && config.own_group == EXEMPT_GROUP
        && cluster.fleet().health(id).trust != Trust::Rejected
}

async fn reads_from_etcd(client: &mut ApiClient, is_late: &Notify) -> bool {
    client.use_first_credential();
    let mut read = pin!(client.send(Method::GET, CONFIG_MAP_PATH, "", PROBE_TIMEOUT));
    loop {
        match timeout(LATE_READ, &mut read).await {
            Ok(answer) => return answer.is_ok_and(|answer| !answer.status.is_server_error()),
            Err(_) => is_late.notify_one(),
        }
    }
}

/// A refusal shows that as well as a pass does.
async fn runs_handlers(client: &mut ApiClient) -> bool {
    client.get(LIVENESS_PATH, PROBE_TIMEOUT).await.is_ok()
}

/// `None` if it cannot say just now, which is no reason to forget what it said before.
async fn version(
    client: &mut ApiClient,
    backend: &Backend,
) -> Result<Option<Option<Minor>>, ApiError> {
    match client.send(Method::GET, "/version", "", READ_TIMEOUT).await {
        Ok(answer) => Ok(match answer.status.as_u16() {
            200 => {
                backend.binary_version.store(Minor::of_binary(&answer.body));
                Some(Minor::of_server(&answer.body))
            }
            429 | 500.. => None,
            _ => Some(None),
        }),
        Err(ApiError::TimedOut) => Ok(None),
        Err(error) => Err(error),
    }
}

const EXEMPT_GROUP: &str = "system:masters";
/// Exempt for every user, which `/livez/ping` and `/version` are not.
const LIVENESS_PATH: &str = "/livez?exclude=etcd";
/// When etcd hangs, `/readyz` takes 4 s to say so. The canary waits as long: giving up closes its
/// connection, and a starved apiserver can least afford another handshake.
const PROBE_TIMEOUT: Duration = Duration::from_secs(6);
const LATE_READ: Duration = Duration::from_millis(250);
/// That connection is seldom needed, so it is kept only until the trouble is well over.
const SIGN_OF_LIFE_IDLE: Duration = Duration::from_secs(60);
const VERSION_RETRY: Duration = Duration::from_secs(30);
