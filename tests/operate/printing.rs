//! The commands that only print.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use apilane_kit::wait;
use serde_json::Value;

use crate::node::{INSTALL, Node, PROGRAM};

#[tokio::test]
async fn a_dry_run_shows_the_change_without_secrets_and_the_printers_agree_with_install() {
    let node = Node::start().await;
    // On one line, so that a diff of lines would show the key.
    let kubeconfig: Value = serde_saphyr::from_str(&node.read("scheduler.conf")).unwrap();
    node.write("scheduler.conf", &kubeconfig.to_string());
    let key = kubeconfig["users"][0]["user"]["client-key-data"].as_str().unwrap();
    let (files, config) = (node.files(), node.read("apilane/config.toml"));

    let diff = node.run(&[INSTALL, &["--dry-run"]].concat()).await;
    let added = [
        &format!("+    server: https://{}", node.listener),
        "+  hostNetwork: true",
        "+mode = \"http\"",
    ];
    assert!(added.iter().all(|line| diff.contains(line)) && !diff.contains(&key[60..]), "{diff}");
    let printed = [
        node.run(&["manifest", INSTALL[1], INSTALL[2]]).await,
        node.run(&["manifest", "--config"]).await,
        node.run(&["kubeconfig", node.path("scheduler.conf").to_str().unwrap()]).await,
    ];
    assert!(node.files() == files && node.read("apilane/config.toml") == config);

    node.run(INSTALL).await;
    assert_eq!(
        printed,
        ["manifests/apilane.yaml", "apilane/config.toml", "scheduler.conf"].map(|it| node.read(it))
    );
    let files = node.files();
    let diff = node.run(&["uninstall", "--dry-run"]).await;
    assert!(
        diff.contains("-  hostNetwork: true")
            && !diff.contains(&key[60..])
            && node.files() == files
    );
}

#[tokio::test]
async fn a_config_saved_on_windows_keeps_its_comments_and_line_ends() {
    let node = Node::start().await;
    let mine = node.read("apilane/config.toml").replace("admin", "mode = 'tcp' # for now\nadmin");
    node.write("apilane/config.toml", &format!("\u{feff}{}", mine.replace('\n', "\r\n")));
    let config = node.run(&["manifest", "--config", "--mode", "http"]).await;
    assert!(config.starts_with("\u{feff}mode = \"http\" # for now\r\n"), "{config}");
    assert!(
        config.contains("serving_key") && !config.replace("\r\n", "").contains('\n'),
        "{config}"
    );
}

#[tokio::test]
async fn a_listener_that_faces_the_network_is_never_made_http_unasked() {
    let node = Node::start().await;
    let outside = "[[listener]]\naddress = '0.0.0.0:7443'\n";
    node.write("apilane/config.toml", &(node.read("apilane/config.toml") + outside));
    let config: toml::Table = node.run(&["manifest", "--config"]).await.parse().unwrap();
    let listeners = &config["listener"];
    let modes = [config.get("mode"), listeners[0].get("mode"), listeners[1].get("mode")];
    assert_eq!(modes, [None, Some(&"http".into()), None]);

    node.write("apilane/config.toml", outside);
    assert!(node.run(&["manifest", "--config"]).await.contains("mode = \"tcp\""));
}

#[tokio::test]
async fn with_discovery_off_every_apiserver_is_listed() {
    let node = Node::start().await;
    let other = node.apiservers[1].address().to_string();
    assert!(!node.run(&["manifest", "--config"]).await.contains(&other));
    node.edit("apilane/config.toml", "admin", "discovery = { endpoints = false, dns = [] }\nadmin");
    assert!(node.run(&["manifest", "--config"]).await.contains(&other));
}

#[tokio::test]
async fn a_config_with_a_mistake_is_not_printed() {
    let node = Node::start().await;
    for line in ["mode = 'htp'", "tls = 1", "listener = 3"] {
        node.write("apilane/config.toml", &format!("# Mine.\n{line}\n"));
        node.fail(&["manifest", "--config"], "config.toml:2: ").await;
    }
}

#[tokio::test]
async fn manifest_works_before_kubeadm_has_run() {
    let node = Node::worker();
    ["pki", "kubelet.conf"].iter().for_each(|name| std::fs::remove_file(node.path(name)).unwrap());
    node.fail(&["manifest", "--image", "i"], "name each with --backend").await;
    let manifest = node.run(&["manifest", "--image", "i", "--backend", "192.0.2.11"]).await;
    assert!(manifest.contains("pki/front-proxy-client.key"), "{manifest}");
    node.fail(&["manifest", "--image", "i\nhostPID: true"], "write an image's name").await;
}

#[tokio::test]
async fn status_shows_each_backend_and_what_happened_to_it() {
    let mut node = Node::start().await;
    node.fail(&["status"], "is apilane running?").await;
    node.run(INSTALL).await;
    let mut watch =
        node.command(&["status", "--watch", "-o", "json"]).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut states = lines.map(|line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["backends"][1]["state"].take()
    });
    assert_eq!(states.next().unwrap(), "ready");

    node.apiservers[1].kill();
    assert!(states.take(wait::DEADLINE.as_secs() as usize).any(|state| state == "down"));
    assert!(watch.wait().unwrap().success(), "it ends when nobody reads");
    let page = node.run(&["status"]).await;
    let row = |start: String| {
        page.lines()
            .find(|line| line.starts_with(&start))
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
    };
    let [local, other] = node.apiservers.each_ref().map(|server| row(server.address().to_string()));
    assert_eq!(
        [local[1], local[2], local[4], local[6]],
        ["(local)", "ready", "1.34", "ms"],
        "{page}"
    );
    assert!(other[1] == "down" && other.ends_with(&["connection", "refused"]), "{page}");
    assert!(page.contains("ready -> down"), "{page}");
}

#[test]
fn completions_know_the_commands() {
    let output = Command::new(PROGRAM).args(["completions", "bash"]).output().unwrap();
    let script = String::from_utf8(output.stdout).unwrap();
    let ask =
        "COMP_WORDS=(apilane unin); COMP_CWORD=1; _apilane apilane unin apilane; echo $COMPREPLY";
    let reply = Command::new("bash").args(["-c", &format!("{script}\n{ask}")]).output().unwrap();
    assert_eq!(reply.stdout, b"uninstall\n");
}
