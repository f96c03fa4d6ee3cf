//! `cargo bench --bench order`: rewrites `packaging/functions.order`, the list of the functions that
//! a healthy proxy runs, for `build.rs`. It needs valgrind. A stale list costs only resident memory.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use apilane_kit::client::Client;
use apilane_kit::pki::Pki;
use apilane_kit::process::Signal;
use apilane_kit::proxy::Proxy;
use apilane_kit::standin::{StandIn, Store};
use apilane_kit::wait;
use apilane_kit::watch::Watch;
use serde_json::json;
use tempfile::TempDir;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if !env::args().any(|word| word == "--bench") {
        return;
    }
    // It takes the place of the one that cargo has just built.
    let with_symbols = "rustc --release --bin apilane -- -C strip=none";
    let program = env::var("APILANE").unwrap_or_else(|_| {
        assert!(
            Command::new(env!("CARGO")).args(with_symbols.split(' ')).status().unwrap().success()
        );
        env!("CARGO_BIN_EXE_apilane").to_owned()
    });
    let dir = TempDir::new().unwrap();
    let (traced, profile) = (dir.path().join("traced"), dir.path().join("profile"));
    let valgrind =
        format!("valgrind -q --tool=callgrind --demangle=no --callgrind-out-file={profile:?}");
    fs::write(&traced, format!("#!/bin/sh\nexec {valgrind} {program:?} \"$@\"\n")).unwrap();
    fs::set_permissions(&traced, fs::Permissions::from_mode(0o755)).unwrap();
    exercise(&traced).await;

    let profile = fs::read_to_string(profile).unwrap();
    let names: BTreeSet<_> = profile.lines().filter_map(pattern).collect();
    assert!(names.len() > 500, "{program} has no symbols");
    let lines: String = names.iter().map(|name| format!("{name}\n")).collect();
    let order = Path::new(env!("CARGO_MANIFEST_DIR")).join("packaging/functions.order");
    fs::write(order, format!("# Made by `cargo bench --bench order`.\n{lines}")).unwrap();
    println!("{} patterns", names.len());
}

async fn exercise(program: &Path) {
    let (pki, store) = (Pki::like_kubeadm(), Store::default());
    let servers = [(); 2].map(|()| StandIn::start(&pki, &store));
    let backends = servers.each_ref().map(|server| server.address().to_string());
    let config = format!(
        "backends = {backends:?}\ntls.pki_dir = {:?}\nhealth.patience = '1m'\n\
         [[listener]]\naddress = '127.0.0.1:0'\nmode = 'http'\n[[listener]]\naddress = '127.0.0.1:0'",
        pki.dir()
    );
    let mut proxy = Proxy::start(program, &config, &[]).await;
    proxy.wait_for_front_proxy(&backends[0]).await;

    let pods = "/api/v1/pods";
    for &listener in &proxy.listeners {
        let anonymous = Client::new(listener, &pki);
        for client in
            [anonymous.clone().token("token-u"), anonymous.certificate(&pki.ca.client("u", &[]))]
        {
            let path = format!("{pods}?watch=true&resourceVersion={}", store.revision());
            let mut watch = Watch::open(&client, &path).await;
            let pod = json!({"metadata": {"generateName": "p"}, "data": "x".repeat(200_000)});
            let created = client.post(pods, &pod).await.unwrap().json();
            watch.event().await;
            assert_eq!(client.put(&format!("{pods}/p"), &created).await.unwrap().status, 200);
            assert_eq!(client.get(pods).await.unwrap().status, 200);
        }
    }
    proxy.admin_get("/readyz").await;
    // For what runs only now and then.
    tokio::time::sleep(Duration::from_secs(11)).await;
    proxy.process.signal(Signal::TERM);
    assert!(proxy.process.exited(wait::DEADLINE).await.success());
}

/// From a line such as `fn=(7) _ZN2h25frame4load17h0123456789abcdefE'2`. The hash changes with each
/// build.
fn pattern(line: &str) -> Option<String> {
    let (_, name) = line.trim_start_matches('c').strip_prefix("fn=")?.split_once(' ')?;
    let name = name.split('\'').next()?;
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_$.".contains(c));
    match name.rsplit_once("17h") {
        _ if !is_plain || name.starts_with("0x") => None,
        Some((path, _)) if name.starts_with("_ZN") => Some(format!("{path:.90}*")),
        _ => Some(name.to_owned()),
    }
}
