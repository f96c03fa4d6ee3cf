//! Answers that may come from behind the apiserver, and so prove nothing about it.

use apilane_kit::standin::{Answer, Fault};

use crate::cluster::{Cluster, Mode, PODS, get, more_probes, named, served_by};

const METRICS: &str = "/apis/metrics.k8s.io/v1beta1/nodes";

fn unavailable() -> Fault {
    Fault::Answer(Answer::service_unavailable())
}

#[tokio::test]
async fn an_api_that_two_apiservers_cannot_reach_is_served_by_the_third() {
    let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    cluster.a.always(METRICS, unavailable);
    let unreachable = "error trying to reach service: dial tcp: i/o timeout";
    cluster.b.always(METRICS, || Fault::Answer(Answer::text(503, unreachable)));

    assert_eq!(get(&client, METRICS).await.status, 200);
    assert_eq!(cluster.a.seen(METRICS).len(), 1);
    assert_eq!(served_by(&client).await, cluster.a.address());
}

#[tokio::test]
async fn an_api_that_is_dead_everywhere_ejects_nobody_and_does_not_multiply_the_load() {
    const REQUESTS: usize = 300;
    let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    for server in cluster.all() {
        server.always(METRICS, unavailable);
    }
    let first = get(&client, METRICS).await;
    assert_eq!((first.status.as_u16(), first.text()), (503, "service unavailable\n"));
    assert_eq!(cluster.all().map(|server| server.seen(METRICS).len()), [1; 3]);

    for _ in 1..REQUESTS {
        assert_eq!(get(&client, METRICS).await.status, 503);
    }
    let load = cluster.seen(METRICS).len();
    assert!(load < 2 * REQUESTS, "{REQUESTS} requests became {load}");
    more_probes(&cluster.a, 2).await;
    let changes = proxy.logged("backend state changed");
    assert!(changes.iter().all(|line| line["from"] != "ready"), "{changes:?}");
}

#[tokio::test]
async fn a_write_that_got_a_503_is_not_sent_again() {
    let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    cluster.a.always(METRICS, unavailable);
    assert_eq!(client.post(METRICS, &named("node")).await.unwrap().status, 503);
    assert_eq!(cluster.seen(METRICS).len(), 1);
}

#[tokio::test]
async fn a_shutdown_answer_from_behind_the_apiserver_is_not_believed() {
    let (cluster, _proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    for path in [METRICS, &format!("{PODS}/web/proxy/pay")] {
        for (answer, code) in
            [(Answer::shutting_down_503(), 503), (Answer::shutting_down_429(), 429)]
        {
            let before = cluster.seen(path).len();
            cluster.a.once(path, Fault::Answer(answer));
            assert_eq!(client.post(path, &named("node")).await.unwrap().status, code);
            assert_eq!(cluster.seen(path).len(), before + 1);
            assert_eq!(served_by(&client).await, cluster.a.address());
        }
    }
}
