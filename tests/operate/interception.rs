//! `install --intercept`, on a runtime that refuses BPF. `tests/nodes` has one that allows it.

use serde_json::{Value, json};

use crate::doctor::{expect, findings, installed};
use crate::node::{INSTALL, Node};

const CONFIG: &str = "apilane/config.toml";

fn capabilities(node: &Node) -> Value {
    let pod: Value = serde_saphyr::from_str(&node.read("manifests/apilane.yaml")).unwrap();
    pod["spec"]["containers"][0]["securityContext"]["capabilities"].clone()
}

#[tokio::test]
async fn it_is_opt_in_and_a_refusal_is_explained_and_harms_nothing() {
    let node = installed().await;
    let before = [CONFIG, "manifests/apilane.yaml"].map(|name| node.read(name));
    assert_eq!(capabilities(&node), json!({"drop": ["ALL"]}));
    assert!(node.status().await["intercept"].is_null());

    let output = node.run(&["install", "--intercept"]).await;
    let why = "not intercepting: the BPF program cannot be loaded";
    assert!(output.contains(why) && output.contains("--requestheader-uid-headers"), "{output}");
    assert_eq!(capabilities(&node), json!({"drop": ["ALL"], "add": ["BPF", "NET_ADMIN"]}));
    node.expect_components_on(node.listener);
    assert!(node.run(&["status"]).await.contains(why));
    expect(&node, &[("fault intercept", why)]).await;
    assert!(node.run(INSTALL).await.contains("already installed"));
    node.fail(&["install", "--mode", "tcp"], "--no-intercept").await;

    let sized = "[intercept]\nnodes = 900 # soon\npublish=false";
    node.write(CONFIG, &node.read(CONFIG).replace("[intercept]", sized));
    let output = node.run(&["install", "--no-intercept"]).await;
    assert!(output.contains("with it nodes = 900, publish = false:"), "{output}");
    assert_eq!([CONFIG, "manifests/apilane.yaml"].map(|name| node.read(name)), before);
    assert_eq!(findings(&node).await, [""; 0]);
}

#[tokio::test]
async fn it_follows_the_apiservers_address_and_refuses_what_it_would_break() {
    let node = Node::start().await;
    node.write_apiserver(&["--bind-address=127.0.0.1"]);
    let config = node.run(&["manifest", "--config", "--intercept"]).await;
    assert!(config.contains("[intercept]\nbind_address = \"127.0.0.1\""), "{config}");

    let install = [INSTALL, &["--intercept"]].concat();
    node.write(CONFIG, &config.replace("bind_address = \"127.0.0.1", "bind_address = \"127.0.0.2"));
    node.fail(&install, "would intercept on 127.0.0.2, but the apiserver binds 127.0.0.1").await;
    node.write(CONFIG, &config);
    node.write_apiserver(&[
        "--bind-address=127.0.0.1",
        "--tls-sni-cert-key=a.crt,a.key:a.example,192.0.2.9",
    ]);
    node.fail(&install, "has a certificate for 192.0.2.9").await;
}

#[tokio::test]
async fn the_pods_requests_follow_the_size_of_the_cluster() {
    let node = Node::start().await;
    let config = node.run(&["manifest", "--config", "--intercept"]).await;
    for (line, flag, requests) in [
        ("", "--intercept", "{cpu: 115m, memory: 44Mi}"),
        ("nodes = 1000", "--intercept", "{cpu: 250m, memory: 157Mi}"),
        ("nodes = 5000", "--intercept", "{cpu: 850m, memory: 657Mi}"),
        ("nodes = 5000", "--no-intercept", "{cpu: 100m, memory: 32Mi}"),
    ] {
        node.write(CONFIG, &config.replace("[intercept]", &format!("[intercept]\n{line}")));
        let pod = node.run(&["manifest", flag]).await;
        assert!(pod.contains(requests), "{pod}");
    }
    for wrong in ["'5k'", "0", "50000"] {
        node.write(
            CONFIG,
            &config.replace("[intercept]", &format!("[intercept]\nnodes = {wrong}")),
        );
        node.fail(&["manifest"], "write a whole number from 1 to 20000").await;
    }
}

#[tokio::test]
async fn a_unit_gets_the_capabilities_and_system_calls_only_if_it_intercepts() {
    let node = Node::start().await;
    let lines = ["CapabilityBoundingSet=CAP_BPF CAP_NET_ADMIN\n", "=@system-service bpf seccomp\n"];
    for (flag, has_them) in [("--intercept", true), ("--no-intercept", false)] {
        let unit = node.run(&["manifest", "--kubelet", flag]).await;
        assert_eq!(lines.map(|line| unit.contains(line)), [has_them; 2], "{unit}");
    }
}
