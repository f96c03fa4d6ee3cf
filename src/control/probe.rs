//! Sends the probes and canaries that the fleet asks for, and reports how they went.

use std::time::{Duration, Instant};

use http::Method;

use super::line::{Line, LineError, READ_TIMEOUT};
use crate::kube::front_proxy::CONFIG_MAP_PATH;
use crate::kube::readyz::{self, Readyz};
use crate::kube::version::Minor;
use crate::policy::fleet::Observation;
use crate::policy::ids::BackendId;
use crate::upstream::cluster::Cluster;
use crate::upstream::dial::Purpose;

pub async fn probe(cluster: &'static Cluster, id: BackendId) {
    let (backend, mut line) = (cluster.backend(id), Line::new(cluster, id, Purpose::Probe));
    let mut version_due: Option<Instant> = None;
    let mut reported_unknown = false;
    loop {
        tokio::select! {
            biased;
            () = line.lost() => {
                cluster.observe(id, Observation::ProbeConnectionLost);
                continue;
            }
            () = backend.probe_due.notified() => {}
        }
        let outcome = async {
            line.adopt_config();
            let (ignored, began) = (&cluster.config().ignore_checks, Instant::now());
            let answer = line.get(&readyz::path(ignored), PROBE_TIMEOUT).await?;
            backend.probe_took.set(Some(began.elapsed()));
            let readyz = Readyz::parse(answer.status, &answer.body, ignored);
            // Before the verdict is out, so that no request goes by the version of its last life.
            if cluster.fleet().may_have_restarted(id)
                || version_due.is_some_and(|at| at <= Instant::now())
            {
                let version = version(&mut line).await?;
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
        let outcome: Result<_, LineError> = outcome.await;
        if let Err(LineError::Lost(_)) = outcome {
            cluster.observe(id, Observation::ProbeConnectionLost);
        }
        cluster.observe(id, Observation::Probed(outcome.ok()));
    }
}

/// With credentials, the canary is a read that needs etcd. Without, it shows that handlers run.
pub async fn canary(cluster: &'static Cluster, id: BackendId) {
    let (backend, mut line) = (cluster.backend(id), Line::new(cluster, id, Purpose::Own));
    loop {
        backend.canary_due.notified().await;
        line.adopt_config();
        let path = if line.is_anonymous() { "/version" } else { CONFIG_MAP_PATH };
        let answer = line.get(path, CANARY_TIMEOUT).await;
        let answered = answer.is_ok_and(|answer| !answer.status.is_server_error());
        cluster.observe(id, Observation::Canary { answered });
    }
}

/// `None` if it cannot say just now, which is no reason to forget what it said before.
async fn version(line: &mut Line) -> Result<Option<Option<Minor>>, LineError> {
    match line.send(Method::GET, "/version", "", READ_TIMEOUT).await {
        Ok(answer) => Ok(match answer.status.as_u16() {
            200 => Some(Minor::of_server(&answer.body)),
            429 | 500.. => None,
            _ => Some(None),
        }),
        Err(LineError::TimedOut) => Ok(None),
        Err(error) => Err(error),
    }
}

/// When etcd hangs, `/readyz` takes 4 s to say so.
const PROBE_TIMEOUT: Duration = Duration::from_secs(6);
/// Short enough that reconnecting shows a sign of life before a backend counts as silent.
const CANARY_TIMEOUT: Duration = Duration::from_millis(1500);
const VERSION_RETRY: Duration = Duration::from_secs(30);
