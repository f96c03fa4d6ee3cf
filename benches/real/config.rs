//! apilane's config, for the parts that choose its backends.

use std::net::SocketAddr;

use apilane_kit::real::Cluster;
use serde_json::json;

pub fn http(cluster: &Cluster, backends: &[SocketAddr]) -> String {
    let (backends, keys) = (json!(backends), json!(cluster.node_dir(0)));
    format!("mode = 'http'\nbackends = {backends}\ntls.pki_dir = {keys}\n")
}
