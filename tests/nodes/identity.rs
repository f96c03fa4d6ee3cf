//! Whom the apiserver sees behind an intercepted connection, and which certificate its client sees.

use apilane_kit::client::Client;
use apilane_kit::cluster::get;
use apilane_kit::pki::Authority;
use apilane_kit::process::Signal;
use apilane_kit::real::audit::{self, AuditCursor};
use apilane_kit::real::hosts::{OUTSIDE, POD, ipv6_of};
use apilane_kit::real::{APISERVERS, Cluster, NODES};
use apilane_kit::watch::Watch;
use serde_json::{Value, json};

use crate::support::{CONFIG_MAPS, Interceptor, is_intercepted, pod_at, read, watch_from_now};

pub async fn users_and_addresses_are_audited_as_on_a_direct_connection(cluster: &mut Cluster) {
    let (pod, outside) = (pod_at(cluster, 0), Client::new(APISERVERS[0], &cluster.pki));
    let front_proxy = cluster.pki.front_proxy_ca.client("front-proxy-client", &[]);
    let cases = [
        (pod.clone(), POD),
        (pod.clone().header("x-remote-user", "root"), POD),
        (pod.clone().header("x-forwarded-for", "10.9.9.9"), POD),
        (pod.clone().header("x-real-ip", "10.9.9.9"), POD),
        (pod.clone().also_offering("apilane-direct"), POD),
        (outside.clone().certificate(&cluster.pki.ca.client("alice", &["team"])), OUTSIDE),
        (outside.certificate(&front_proxy).header("x-remote-user", "bob"), OUTSIDE),
        (cluster.client((ipv6_of(APISERVERS[0].ip()), 6443).into()), ipv6_of(OUTSIDE)),
    ];
    let mut direct = Vec::new();
    for (client, _) in &cases {
        direct.push(as_seen(cluster, client).await);
    }
    let _proxy = Interceptor::start(cluster, 0, "").await;
    for ((client, address), (user, sources)) in cases.iter().zip(direct) {
        assert_eq!(sources.last(), Some(&address.to_string()));
        let with_hop = [sources, vec!["127.0.0.1".to_owned()]].concat();
        assert_eq!(as_seen(cluster, client).await, (user, with_hop));
    }
}

/// The user, and the addresses in the audit log.
async fn as_seen(cluster: &Cluster, client: &Client) -> (Value, Vec<String>) {
    let (client, cursor) =
        (client.reconnected().header("user-agent", "seen"), AuditCursor::now(cluster));
    let reviews = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
    let review = client.post(reviews, &json!({})).await.unwrap().success().unwrap();
    get(&client, CONFIG_MAPS).await;
    let event = cursor.requests_since(cluster).into_iter().find(|it| it.user_agent == "seen");
    (review.json()["status"]["userInfo"].take(), event.unwrap().source_ips)
}

pub async fn bad_tokens_cost_only_their_sender(cluster: &mut Cluster) {
    let proxy = Interceptor::start(cluster, 0, "").await;
    let (good, bad) = (pod_at(cluster, 0), Client::new(APISERVERS[0], &cluster.pki).token("bad"));
    let (path, mut watches) = (watch_from_now(&good).await, Vec::new());
    for _ in 0..60 {
        watches.push(Watch::open(&good, &path).await);
        assert_eq!(get(&bad.reconnected(), &path).await.status, 401);
    }
    let upstream = proxy.metric("apilane_backend_connections", &[]).await;
    assert!(upstream < 15.0, "{upstream} connections");
    assert_eq!(good.dials(), 1);
}

pub async fn a_name_with_a_certificate_of_its_own_keeps_it(cluster: &mut Cluster) {
    const NAME: &str = "api.example.com";
    let public = Authority::root("public");
    let (certificate, key) = cluster.pki.write("public", &public.server(&[NAME]));
    let flag = format!("--tls-sni-cert-key={},{}:{NAME}", certificate.display(), key.display());
    let flags = [audit::FLAGS, &[&flag]].concat();
    NODES.into_iter().for_each(|node| cluster.respawn(node, &flags));
    for node in NODES {
        cluster.wait_ready(node).await;
    }
    let proxies = Interceptor::everywhere(cluster, "").await;
    let usual = cluster.client(APISERVERS[0]);
    let named = usual.clone().server_name(NAME, &public);
    assert!(is_intercepted(&usual.server_name("kubernetes.default.svc", &cluster.pki.ca)).await);

    // No probe has found this hang yet, so the first question about the name gets no answer.
    cluster.apiservers[0].signal(Signal::STOP);
    read(&named, "/api").await;

    // Each is now relayed to another node, whose apilane must not relay it again.
    cluster.apiservers[0].kill();
    cluster.apiservers[1].kill();
    for _ in 0..20 {
        read(&named.reconnected(), "/api").await;
    }
    for proxy in &proxies {
        let open = proxy.metric("apilane_intercept_connections", &[]).await;
        assert!(open < 40.0, "{open} connections");
    }
}
