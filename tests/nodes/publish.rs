//! apilane's own EndpointSlice.

use std::fs;
use std::process::Command;
use std::time::Duration;

use apilane_kit::cluster::get;
use apilane_kit::process::Signal;
use apilane_kit::real::{APISERVERS, Cluster, program};
use apilane_kit::wait;

use crate::support::{Interceptor, PROGRAM};

const SLICE: &str =
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes-apilane";
/// The longest that a node may stay listed after it has ceased to intercept.
const PROMISED: Duration = Duration::from_secs(30);

pub async fn the_slice_lists_only_nodes_that_intercept_and_are_checked(cluster: &mut Cluster) {
    let mut kubectl = program("kubectl");
    kubectl.arg("--kubeconfig").arg(cluster.kubeconfig(APISERVERS[0], &cluster.admin));
    kubectl.args(["create", "--validate=false", "--cache-dir"]).arg(cluster.scratch("cache"));
    let applied =
        kubectl.args(["-f", concat!(env!("CARGO_MANIFEST_DIR"), "/config/rbac.yaml")]).output();
    assert!(applied.as_ref().unwrap().status.success(), "{applied:?}");

    let [first, mut killed, stopped] =
        Interceptor::everywhere(cluster, "identity.group = 'apilane'").await;
    await_listed(cluster, &[0, 1, 2]).await;
    first.crash_worker().await;
    first.wait_for_metric("apilane_intercept_published", &[], 1.0).await;
    let changes = first.logged("entry in the EndpointSlice changed");
    assert!(
        changes.iter().all(|line| line["published"] == true),
        "a new worker withdrew: {changes:?}"
    );
    first.signal_worker(Signal::TERM).await;
    wait::until("a third worker starts", async || first.logged("restarting the worker").len() == 2)
        .await;
    assert_eq!(listed(cluster).await, Some(vec![0, 1, 2]));
    killed.kill().await;
    await_listed(cluster, &[0, 2]).await;
    drop(stopped);
    assert_eq!(listed(cluster).await, Some(vec![0]));
    wait::some("the slice is deleted", PROMISED, async || {
        listed(cluster).await.is_none().then_some(())
    })
    .await;
    let problem = first.status().await["intercept"]["publish_problem"].take();
    assert!(problem.as_str().unwrap().contains("no other control-plane node checks"), "{problem}");
}

pub async fn doctor_finds_a_leftover_and_uninstall_clears_it(cluster: &mut Cluster) {
    let [mut first, mut second] =
        [Interceptor::start(cluster, 0, "").await, Interceptor::start(cluster, 1, "").await];
    await_listed(cluster, &[0, 1]).await;
    let folders = [0, 1].map(|_| cluster.scratch("kubernetes"));
    for (folder, proxy) in folders.iter().zip([&first, &second]) {
        fs::create_dir_all(folder.join("apilane")).unwrap();
        let config = fs::read_to_string(&proxy.config_file).unwrap();
        let config = format!("admin = '{}'\n{config}", proxy.admin);
        fs::write(folder.join("apilane/config.toml"), config).unwrap();
        fs::write(folder.join("apilane/installed.json"), r#"{"format": 1}"#).unwrap();
    }
    let run = |node: usize, name| {
        let (mut command, folder) = (Command::new(PROGRAM), &folders[node]);
        command.arg(name).arg("--kubernetes-dir").arg(folder).arg("--systemd-dir").arg(folder);
        cluster.hosts().control_plane[node].enter(&mut command);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    let report = run(0, "doctor");
    assert!(
        report.contains("intercepting port 6443") && !report.contains("EndpointSlice"),
        "{report}"
    );

    first.kill().await;
    second.kill().await;
    let report = run(0, "doctor");
    for node in [0, 1] {
        let leftover = format!("lists {}, where no apilane intercepts", APISERVERS[node].ip());
        assert!(report.contains(&leftover), "{report}");
    }
    for (node, left) in [(0, Some(vec![1])), (1, None)] {
        let output = run(node, "uninstall");
        assert_eq!(listed(cluster).await, left, "{output}");
    }
}

async fn await_listed(cluster: &Cluster, nodes: &[usize]) {
    let is_so = async || (listed(cluster).await? == nodes).then_some(());
    wait::some(&format!("the slice lists {nodes:?}"), PROMISED, is_so).await;
}

/// `None` if there is no slice.
async fn listed(cluster: &Cluster) -> Option<Vec<usize>> {
    let slice = Some(get(&cluster.direct(2), SLICE).await).filter(|it| it.status != 404)?.json();
    let nodes = slice["endpoints"].as_array().into_iter().flatten().map(|endpoint| {
        assert_eq!(endpoint["conditions"]["ready"], true);
        APISERVERS.iter().position(|it| endpoint["addresses"][0] == it.ip().to_string()).unwrap()
    });
    Some(nodes.collect())
}
