//! What apilane asks the apiservers on its own behalf, and what it tells operators.

pub mod admin;
mod api_groups;
mod line;
mod probe;
mod vetting;

use tokio::task::JoinSet;

use self::line::Caller;
use crate::config::Config;
use crate::upstream::cluster::Cluster;

/// Starts the tasks that keep the cluster's picture current. None of them ever ends.
pub fn start(cluster: &'static Cluster, config: &'static Config, tasks: &mut JoinSet<()>) {
    let caller: &Caller = Box::leak(Box::new(Caller::new(cluster, config)));
    let terminates = config.keys.http.is_some();
    let ids = cluster.fleet().ids();
    for id in ids {
        cluster.place(id, &[]);
        tasks.spawn_local(probe::probe(caller, id, &config.ignore_checks));
        tasks.spawn_local(probe::canary(caller, id));
        if terminates {
            tasks.spawn_local(vetting::vet(caller, id, &config.header_names));
        }
    }
    if terminates {
        tasks.spawn_local(api_groups::follow(caller));
    }
    tasks.spawn_local(cluster.keep_time());
}
