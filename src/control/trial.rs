//! Tries new keys on the backends before any client depends on them.

use std::rc::Rc;

use http::Method;

use super::line::{Line, READ_TIMEOUT};
use super::vetting;
use crate::config::Config;
use crate::policy::fleet::Observation;
use crate::policy::health::Trust;
use crate::policy::ids::BackendId;
use crate::upstream::backend::Backend;
use crate::upstream::cluster::Cluster;

/// The backends that take a new front-proxy identity, each in the life in which it did. `None` if
/// the identity is the same as before.
pub struct Passed(Option<Vec<(BackendId, u32, Rc<Backend>)>>);

/// Fails if `candidate` would take away backends that serve now.
pub async fn try_out(cluster: &'static Cluster, candidate: &Config) -> Result<Passed, String> {
    let running = cluster.config();
    let staying = |id: &BackendId| {
        // A backend on its way out has no say: the reload may be a move to another cluster's keys.
        let address = &cluster.backend(*id).address;
        candidate.backends.contains(address) || !running.backends.contains(address)
    };
    let healthy = cluster.fleet().ids().filter(|&id| cluster.fleet().health(id).is_healthy());
    let lines = healthy.filter(staying).map(|id| Line::trial(cluster, id, candidate));
    let mut lines: Vec<_> = lines.collect();

    if candidate.keys != running.keys {
        any_answers(&mut lines).await?;
    }
    if candidate.keys.front_proxy_chain() == running.keys.front_proxy_chain()
        && candidate.header_names == running.header_names
    {
        return Ok(Passed(None));
    }
    let mut passed = Vec::new();
    for mut line in lines.into_iter().filter(|_| candidate.keys.http.is_some()) {
        let (id, backend) = (line.backend(), cluster.backend(line.backend()));
        let life = cluster.fleet().standing(id).life;
        if cluster.fleet().health(id).trust == Trust::Accepted {
            vetting::review(&mut line).await.map_err(|problem| {
                format!(
                    "with the new front-proxy settings, {}: {}",
                    backend.address, problem.message
                )
            })?;
            passed.push((id, life, backend));
        }
    }
    Ok(Passed(Some(passed)))
}

impl Passed {
    /// Holds back certificate traffic from the other backends, until they have been vetted again.
    pub fn distrust_the_rest(self, cluster: &Cluster) {
        let (Some(passed), ids) = (self.0, cluster.fleet().ids()) else { return };
        for id in ids {
            let life = cluster.fleet().standing(id).life;
            if passed.iter().all(|&(other, its_life, _)| (other, its_life) != (id, life)) {
                cluster.observe(id, Observation::Trust { trust: Trust::Pending, life });
            }
        }
    }
}

/// One is enough: an operator who withdraws a CA may mean to cut off the backends that still use it.
async fn any_answers(lines: &mut [Line]) -> Result<(), String> {
    let mut outcome = Ok(());
    for line in lines {
        match line.send(Method::GET, "/version", "", READ_TIMEOUT).await {
            Ok(_) => return Ok(()),
            Err(error) => outcome = Err(format!("no backend answers with the new keys: {error}")),
        }
    }
    outcome
}
