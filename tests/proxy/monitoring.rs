//! The manual's pages on monitoring match what is shipped.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::{Cluster, Mode, served_by};

#[tokio::test]
async fn the_manual_lists_exactly_the_metrics_and_labels_that_are_served() {
    let (cluster, proxy, client) = Cluster::behind(Mode::Http, &[]).await;
    served_by(&client).await;
    cluster.b.set(|b| b.failing = vec!["etcd"]);
    proxy.wait_for_state(cluster.b.address(), "degraded").await;
    apilane_kit::wait::until("discovery has reported", async || {
        proxy.admin_get("/metrics").await.text().contains("apilane_discovery_failing")
    })
    .await;

    let page = proxy.admin_get("/metrics").await;
    let (mut served, mut family) = (BTreeMap::<_, BTreeSet<_>>::new(), "");
    for line in page.text().lines() {
        if let Some(declared) = line.strip_prefix("# TYPE ") {
            family = declared.split(' ').next().unwrap();
        } else if !line.is_empty() && !line.starts_with('#') {
            let labels = line.split(['{', ',']).filter_map(|pair| Some(pair.split_once('=')?.0));
            served.entry(family).or_default().extend(labels.filter(|&label| label != "le"));
        }
    }

    let (_, manual) = include_str!("../../docs/metrics.md").split_once("| Metric |").unwrap();
    let rows = manual.lines().skip(2).take_while(|row| row.starts_with('|'));
    let listed = rows.flat_map(|row| {
        let cells: Vec<_> = row.split('|').collect();
        quoted(cells[1]).into_iter().map(move |name| (name, quoted(cells[2])))
    });
    assert_eq!(served, listed.collect());
}

#[test]
fn each_alert_has_a_section_in_the_runbook_and_a_test() {
    let alerts = after("- alert: ", include_str!("../../config/monitoring/alerts.yaml"));
    assert!(!alerts.is_empty());
    assert_eq!(alerts, after("### ", include_str!("../../docs/runbook.md")));
    assert_eq!(alerts, after("alertname=\"", include_str!("../monitoring/alerts.yaml")));
}

fn quoted(cell: &str) -> BTreeSet<&str> {
    cell.split('`').skip(1).step_by(2).collect()
}

/// The word that follows each `marker` in `text`.
fn after<'a>(marker: &str, text: &'a str) -> BTreeSet<&'a str> {
    text.split(marker).skip(1).filter_map(|rest| rest.split(['"', '\n']).next()).collect()
}
