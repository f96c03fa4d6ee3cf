//! Intercepted clients of a name for which the apiservers have a certificate of its own.

use std::time::Duration;

use apilane_kit::client::Client;
use apilane_kit::cluster::{Mode, served_by};
use apilane_kit::pki::Authority;
use apilane_kit::standin::StandIn;
use serde_json::json;
use tokio::time::sleep;

use super::intercept::INTERCEPT;
use super::{Cluster, paused};

/// Gives the apiservers a certificate for `name`. The client trusts no other.
fn client_of_name(cluster: &Cluster, client: &Client, name: &str) -> Client {
    let public = Authority::root("public");
    let certificate = public.server(&[name]);
    cluster.all().into_iter().for_each(|server| server.add_certificate(name, &certificate));
    client.reconnected().server_name(name, &public)
}

#[test]
fn a_new_name_keeps_its_certificate_when_apiservers_have_just_failed() {
    let faults: [fn(&mut StandIn); 3] = [StandIn::kill, |it| it.freeze(), |it| it.vanish()];
    for fault in faults {
        paused(async {
            let (mut cluster, _proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
            let named = client_of_name(&cluster, &client, "api.example.com");
            fault(&mut cluster.a);
            fault(&mut cluster.b);
            assert_eq!(served_by(&named).await, cluster.c.address());
        });
    }
}

#[test]
fn a_slow_answer_counts_although_others_were_asked_meanwhile() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        let named = client_of_name(&cluster, &client, "api.example.com");
        cluster.all().into_iter().for_each(StandIn::freeze);
        let thaw = async {
            sleep(Duration::from_millis(900)).await;
            cluster.a.thaw();
        };
        assert_eq!(tokio::join!(served_by(&named), thaw).0, cluster.a.address());
    });
}

#[test]
fn the_answer_of_a_node_with_other_flags_soon_gives_way_to_the_local_one() {
    paused(async {
        let (cluster, _proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        let (name, public) = ("api.example.com", Authority::root("public"));
        cluster.a.add_certificate(name, &public.server(&[name]));
        let named = client.server_name(name, &public);
        cluster.a.freeze();
        named.dial().await.unwrap_err();
        cluster.a.thaw();
        sleep(Duration::from_secs(5)).await;
        assert_eq!(served_by(&named).await, cluster.a.address());
    });
}

#[test]
fn a_name_that_one_thread_has_learned_is_known_to_the_other_in_an_outage() {
    paused(async {
        let config = [INTERCEPT, &[("threads", "2")]].concat();
        let (mut cluster, proxy, client) = Cluster::behind(Mode::Http, &config).await;
        let first = client_of_name(&cluster, &client, "kubernetes.default.svc");
        served_by(&first).await;
        cluster.kill_all();
        let [one, two] = [(); 2].map(|()| first.reconnected());
        let recover = async {
            sleep(Duration::from_secs(2)).await;
            assert_eq!(proxy.status().await["thread_connections"], json!([1, 1]));
            cluster.a.restart();
        };
        tokio::join!(served_by(&one), served_by(&two), recover);
    });
}

#[test]
fn a_name_keeps_its_certificate_as_soon_as_an_apiserver_is_back() {
    paused(async {
        let (mut cluster, _proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        let named = client_of_name(&cluster, &client, "api.example.com");
        cluster.kill_all();
        named.dial().await.unwrap_err();
        cluster.a.restart();
        served_by(&client).await;
        served_by(&named).await;
    });
}

#[test]
fn a_made_up_name_is_not_passed_through_while_no_apiserver_can_be_asked() {
    paused(async {
        let (cluster, proxy, client) = Cluster::behind(Mode::Http, INTERCEPT).await;
        cluster.all().into_iter().for_each(StandIn::freeze);
        let error = client.server_name("made.up", &cluster.pki.ca).dial().await.unwrap_err();
        assert!(error.to_string().contains("not valid for name"), "{error}");
        assert_eq!(proxy.metric("apilane_connections_total", &[("mode", "tcp")]).await, 0.0);
    });
}
