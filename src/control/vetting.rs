//! Learns the front-proxy header names, and checks that a backend really takes our word for who a
//! client is. Until it does, it gets no requests that were made with a certificate.

use std::rc::Rc;
use std::time::Duration;

use http::{HeaderValue, Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::line::{Line, OWN_USER, READ_TIMEOUT};
use crate::kube::front_proxy::{CONFIG_MAP_PATH, CREDENTIAL_ID, FrontProxy, HeaderNames};
use crate::kube::review::{REVIEW, REVIEW_PATH};
use crate::policy::fleet::Observation;
use crate::policy::health::Trust;
use crate::policy::ids::BackendId;
use crate::upstream::cluster::Cluster;
use crate::upstream::dial::Purpose;

/// `definite` if the backend said no, and not just nothing.
pub struct Problem {
    definite: bool,
    pub message: String,
}

pub async fn vet(cluster: &'static Cluster, id: BackendId) {
    let (config, backend) = (cluster.config(), cluster.backend(id));
    let (mut last_life, mut pause) = (0, FIRST_PAUSE);
    // Kept between rounds, since a handshake holds up the data thread.
    let mut line = Line::new(cluster, id, Purpose::Own);
    while config.keys.http.is_some() {
        let life =
            cluster.when(|fleet| fleet.standing(id).rank.map(|_| fleet.standing(id).life)).await;
        if life != std::mem::replace(&mut last_life, life) {
            (pause, line) = (FIRST_PAUSE, Line::new(cluster, id, Purpose::Own));
        }
        line.adopt_config();
        let outcome = async {
            learn_names(cluster, &mut line, &config.header_names).await?;
            review(&mut line).await
        };
        let outcome = outcome.await;
        let (address, trusted) = (backend.address.to_string(), cluster.fleet().health(id).trust);
        let trust = match outcome {
            Ok(()) => {
                if trusted == Trust::Rejected {
                    tracing::info!(backend = address, "front-proxy identity accepted");
                }
                backend.distrust.replace("it has not been checked since it started".to_owned());
                Trust::Accepted
            }
            Err(Problem { definite: false, .. }) if trusted == Trust::Accepted => trusted,
            Err(Problem { definite, message }) => {
                if backend.distrust.replace(message.clone()) != message {
                    tracing::warn!(
                        backend = address,
                        why = message,
                        "holding back requests made with a certificate"
                    );
                }
                if definite { Trust::Rejected } else { trusted }
            }
        };
        cluster.observe(id, Observation::Trust { trust, life });

        // Soon at first even after a success: an apiserver publishes its names as it starts.
        let _ = timeout(pause, cluster.until(|fleet| fleet.standing(id).life != life)).await;
        pause = match trust {
            Trust::Accepted => (pause * 8).min(Duration::from_secs(60)),
            _ => (pause * 2).min(Duration::from_secs(5)),
        };
    }
}

/// Even with names in the configuration: a header that only the cluster lists must be removed too.
async fn learn_names(
    cluster: &Cluster,
    line: &mut Line,
    configured: &HeaderNames,
) -> Result<(), Problem> {
    let front_proxy = &cluster.front_proxy;
    // From the cache, which answers even while etcd does not.
    let read = line.read(&format!("{CONFIG_MAP_PATH}?resourceVersion=0")).await;
    let absent = read.as_ref().is_ok_and(|answer| answer.status == StatusCode::NOT_FOUND);
    let (definite, cause) = match read {
        Ok(answer) if answer.status == StatusCode::OK => match HeaderNames::published(&answer.body)
        {
            Ok(published) if published.can_assert() => {
                front_proxy.replace_with(|earlier| {
                    Rc::new(FrontProxy::new(configured, &published).also_removing(earlier))
                });
                return Ok(());
            }
            Ok(_) => (
                true,
                "it lists none, so the apiserver may lack its --requestheader-* flags".to_owned(),
            ),
            Err(error) => (true, error.to_string()),
        },
        Ok(answer) => (matches!(answer.status.as_u16(), 401 | 403), answer.summary()),
        Err(error) => (false, error.to_string()),
    };
    // A read that failed for the moment may be hiding a name.
    if (definite || absent) && front_proxy.borrow().is_known() {
        return Ok(());
    }
    let message = format!(
        "the front-proxy header names could not be read from the extension-apiserver-authentication \
         ConfigMap ({cause}). {CHECK_FLAGS}; if the names are not the usual ones, set \
         identity.username_headers and identity.group_headers, or give --kubeconfig"
    );
    Err(Problem { definite, message })
}

/// Asks the backend who it takes us to be. If it ignored the headers, clients could end up running
/// as the front-proxy certificate's own name.
pub async fn review(line: &mut Line) -> Result<(), Problem> {
    line.use_first_credential();
    line.user.groups = vec![HeaderValue::from_static(MARKER)];
    line.user.credential_id = Some(HeaderValue::from_static(MARKER));
    let unclear = |cause| Problem {
        definite: false,
        message: format!("the front-proxy identity could not be checked: {cause}"),
    };
    let answer = line
        .send(Method::POST, REVIEW_PATH, REVIEW, READ_TIMEOUT)
        .await
        .map_err(|error| unclear(error.to_string()))?;
    let rejection = match answer.status.as_u16() {
        200 | 201 => {
            let review: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
            let user = &review["status"]["userInfo"];
            let lists_marker =
                |list: &Value| list.as_array().is_some_and(|list| list.contains(&json!(MARKER)));
            let extras_arrive =
                lists_marker(&user["extra"][CREDENTIAL_ID]) || !line.header_names().writes_extras();
            if user["username"] == OWN_USER && lists_marker(&user["groups"]) && extras_arrive {
                return Ok(());
            }
            format!("it took us for {user}")
        }
        401 => answer.summary(),
        // It recognised someone, but will not say whom. Only a refusal names the user.
        403 if answer.summary().contains(OWN_USER) => return Ok(()),
        403 => answer.summary(),
        404 => return Ok(()),
        _ => return Err(unclear(answer.summary())),
    };
    let message = format!(
        "it rejects our front-proxy identity ({rejection}). {CHECK_FLAGS}, and that the names in \
         [identity] are those of its other --requestheader-* flags"
    );
    Err(Problem { definite: true, message })
}

const CHECK_FLAGS: &str = "Check that the apiserver's --requestheader-client-ca-file and \
    --requestheader-allowed-names admit the front-proxy certificate";
const MARKER: &str = "apilane:check";
const FIRST_PAUSE: Duration = Duration::from_millis(500);
