//! Each apiserver in turn is restarted, then crashed, then frozen. One pass serves every client,
//! because the pass is what takes time: components on all three routes, and watches of each form.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use apilane_kit::client::{Client, Protocol};
use apilane_kit::process::{Process, Signal};
use apilane_kit::real::audit::{self, AuditCursor};
use apilane_kit::real::{Cluster, NODES};
use apilane_kit::wait;
use serde_json::json;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::support::api::{Api, custom_object, named, text};
use crate::support::components::{Components, START_LIMIT, Workload};
use crate::support::front::{Front, LOCAL, Route};
use crate::support::kubectl::{Kubectl, wait_for_output};
use crate::support::watcher::{PROTOBUF, Watcher};

/// A leader tries for 10 s to renew its lease, and may begin 2 s into the freeze.
const FREEZE: Duration = Duration::from_secs(13);
/// What a kubelet allows between SIGTERM and SIGKILL, shortened.
const GRACE: Duration = Duration::from_secs(3);
/// From one apiserver's return to the next fault. A rollout does not wait for apilane's opinion.
const PAUSE: Duration = Duration::from_secs(4);

const MAPS: &str = "/api/v1/namespaces/rolling/configmaps";
const SECRETS: &str = "/api/v1/namespaces/rolling/secrets";
const WIDGETS: &str = "/apis/example.com/v1/namespaces/rolling/widgets";

pub async fn leases_and_watches_outlive_restarts_crashes_and_freezes(cluster: &mut Cluster) {
    let api = Api::of(cluster, LOCAL);
    api.define_resource("Widget", "widgets").await;
    let workload = Workload::create(&api, "rolling-web").await;
    let fronts = Front::all(cluster).await;
    let http = &fronts[2];
    // First, since a custom resource's first watch takes two seconds to become able to move.
    let watches = Watches::open(cluster, http).await;
    let mut pairs = Vec::new();
    for front in &fronts {
        pairs.push(ComponentPair::start(cluster, front).await);
    }
    workload.wait_for_bound_pods(&api, 1, START_LIMIT).await;
    let writer = Writer::start(cluster.client(http.address()));

    let cursor = AuditCursor::now(cluster);
    for fault in [Fault::Restart, Fault::Crash, Fault::Freeze] {
        let resumed = || http.proxy().metric("apilane_watches_resumed_total", &[]);
        let before = resumed().await;
        for node in NODES {
            fault.inject(cluster, node).await;
            sleep(PAUSE).await;
            let step = format!("{fault:?} of {node}");
            for pair in &mut pairs {
                pair.check_processes(cluster, &step);
            }
            watches.assert_open(&step);
        }
        let moved = resumed().await - before;
        println!("     {fault:?} of each apiserver: {moved} watches resumed");
        assert!(moved > 0.0);
    }

    let api = Api::of(cluster, LOCAL);
    writer.stop(&api).await;
    watches.assert_exact(&api).await;
    workload.scale(&api, 3).await;
    workload.wait_for_bound_pods(&api, 3, wait::DEADLINE).await;
    for pair in &pairs {
        pair.assert_outcome(cluster, &cursor).await;
    }
}

/// A way to take one apiserver out of service.
#[derive(Clone, Copy, Debug)]
enum Fault {
    Restart,
    Crash,
    Freeze,
}

impl Fault {
    async fn inject(self, cluster: &mut Cluster, node: usize) {
        let apiserver = &mut cluster.apiservers[node];
        match self {
            Self::Restart => {
                apiserver.signal(Signal::TERM);
                let _ = timeout(GRACE, apiserver.exited(wait::DEADLINE)).await;
                cluster.restart(node, audit::FLAGS).await;
            }
            Self::Crash => cluster.restart(node, audit::FLAGS).await,
            Self::Freeze => {
                apiserver.signal(Signal::STOP);
                sleep(FREEZE).await;
                apiserver.signal(Signal::CONT);
                cluster.wait_ready(node).await;
            }
        }
    }
}

/// A scheduler and a controller-manager, and what has become of them.
struct ComponentPair {
    route: Route,
    components: Components,
    leaders: Vec<String>,
    exits: usize,
}

impl ComponentPair {
    /// Returns once every informer has made its first list, so that any other is a re-list.
    async fn start(cluster: &Cluster, front: &Front) -> Self {
        let cursor = AuditCursor::now(cluster);
        let components = Components::start(cluster, front, "rolling").await;
        components.wait_for_informers().await;
        let requests = cursor.requests_since(cluster);
        let mut lists = requests.iter().filter(|request| components.listed(request));
        let counts_custom_resources = lists.any(|list| list.uri.contains("/widgets?"));
        assert!(counts_custom_resources, "{:?}", front.route);
        Self {
            route: front.route,
            leaders: components.leaders(&Api::of(cluster, LOCAL)).await,
            components,
            exits: 0,
        }
    }

    fn check_processes(&mut self, cluster: &Cluster, after: &str) {
        if self.route == Route::Direct {
            self.exits += self.components.restart_exited(cluster);
            return;
        }
        for process in &mut self.components.processes {
            assert_eq!(process.exit_status(), None, "{:?}: {after}", self.route);
        }
    }

    async fn assert_outcome(&self, cluster: &Cluster, cursor: &AuditCursor) {
        let (route, api) = (self.route, Api::of(cluster, LOCAL));
        if route != Route::Direct {
            self.components.wait_for_renewals(&api).await;
            assert_eq!(self.components.leaders(&api).await, self.leaders, "{route:?}");
        }
        let requests = cursor.requests_since(cluster);
        let relists = requests.iter().filter(|request| self.components.listed(request));
        let relists: Vec<_> = relists.map(|list| (&list.user.username, &list.uri)).collect();
        let (name, exits) = (route.name(), self.exits);
        println!("     {name}: {exits} exits, {} re-lists", relists.len());
        match route {
            Route::Direct => assert!(exits >= 2 && !relists.is_empty(), "the control was spared"),
            // It cannot move a watch, so a quiet one meets a restarted apiserver's 410.
            Route::Tcp => {}
            Route::Http => assert!(relists.is_empty(), "{relists:#?}"),
        }
    }
}

/// A set of watches through `http` mode that nothing reopens.
struct Watches {
    /// Of the ConfigMaps that the [`Writer`] makes: each one's form and its objects' kind.
    busy: Vec<(&'static str, &'static str, Watcher)>,
    streaming_list: Watcher,
    table: Process,
    /// Nothing happens to these until the end, so only apilane can keep their cursors fresh.
    quiet_built_in: Watcher,
    quiet_custom: Watcher,
}

impl Watches {
    async fn open(cluster: &Cluster, front: &Front) -> Self {
        let client = cluster.client(front.address());
        let api = Api(client.clone());
        api.namespace("rolling").await;
        // The controller-manager publishes a ConfigMap in each namespace.
        let ours = "labelSelector=written";
        let path = format!("{}&{ours}", api.watch_from_now(MAPS).await);
        api.create(MAPS, written("first", 0)).await;

        let accepting = |form: &str| client.reconnected().header("accept", form);
        let metadata = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
        let (whole, partial) = ("ConfigMap", "PartialObjectMetadata");
        let mut busy = Vec::new();
        for (form, kind, client) in [
            ("JSON", whole, client.clone()),
            ("protobuf", whole, accepting(PROTOBUF)),
            ("JSON metadata", partial, accepting(&format!("application/json{metadata}"))),
            ("protobuf metadata", partial, accepting(&format!("{PROTOBUF}{metadata}"))),
            ("HTTP/1.1", whole, client.clone().protocol(Protocol::Http1)),
        ] {
            busy.push((form, kind, Watcher::open(&client, &path).await));
        }
        let streaming_list = format!(
            "{MAPS}?watch=true&{ours}&sendInitialEvents=true\
             &resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
        );
        let kubectl = Kubectl::admin(cluster, front.address());
        let table = kubectl.spawn("get configmaps -n rolling -l written --watch");
        wait_for_output(&table, "first").await;
        Self {
            busy,
            streaming_list: Watcher::open(&client, &streaming_list).await,
            table,
            quiet_built_in: Watcher::open(&client, &api.watch_from_now(SECRETS).await).await,
            quiet_custom: Watcher::open(&client, &api.watch_from_now(WIDGETS).await).await,
        }
    }

    fn assert_open(&self, after: &str) {
        let busy = self.busy.iter().map(|(form, _, watcher)| (*form, watcher));
        for (form, watcher) in busy.chain([
            ("streaming list", &self.streaming_list),
            ("quiet built-in", &self.quiet_built_in),
            ("quiet custom", &self.quiet_custom),
        ]) {
            let events = watcher.events();
            let last = &events[events.len().saturating_sub(2)..];
            assert!(!watcher.has_ended(), "{form} watch, {after}: {last:?}");
        }
    }

    /// Each has delivered what etcd holds, in order, once, and no bookmark unless it asked.
    async fn assert_exact(&self, api: &Api) {
        api.create(MAPS, written("last", 0)).await;
        api.create(SECRETS, named("last")).await;
        api.create(WIDGETS, custom_object("Widget", "last", 1)).await;
        let mut stored = api.items(&format!("{MAPS}?labelSelector=written")).await;
        stored.sort_by_key(|map| text(&map["metadata"]["resourceVersion"]).parse::<u64>().unwrap());
        let names: Vec<_> = stored.iter().map(|map| text(&map["metadata"]["name"])).collect();
        let added = |kind: &str| -> Vec<_> {
            names.iter().map(|name| format!("ADDED {kind} {name}")).collect()
        };

        for (form, kind, watcher) in &self.busy {
            assert_same(form, &watcher.events_until("last").await, &added(kind));
        }

        let mut events = self.streaming_list.events_until("last").await;
        events.retain(|event| event != "BOOKMARK ConfigMap ");
        let mut expected = added("ConfigMap");
        expected.insert(1, "BOOKMARK ConfigMap end".to_owned());
        assert_same("streaming list", &events, &expected);

        wait_for_output(&self.table, "last").await;
        let table = self.table.log();
        let column: Vec<_> = table.lines().filter_map(|row| row.split(' ').next()).collect();
        assert_same("Table", &column, &[&["NAME"], &names[..]].concat());

        let built_in = self.quiet_built_in.events_until("last").await;
        assert_eq!(built_in, ["ADDED Secret last"]);
        let custom = self.quiet_custom.events_until("last").await;
        assert_eq!(custom, ["ADDED Widget last"]);
    }
}

fn assert_same<T: PartialEq + std::fmt::Debug>(form: &str, seen: &[T], stored: &[T]) {
    for at in 0..seen.len().max(stored.len()) {
        assert_eq!(seen.get(at), stored.get(at), "{form} watch, event {at}");
    }
}

/// A task that creates ConfigMaps under generated names, so that a write that ran twice leaves two.
struct Writer {
    stopping: Arc<AtomicBool>,
    /// Whether each write was acknowledged.
    outcomes: JoinHandle<Vec<bool>>,
}

impl Writer {
    fn start(client: Client) -> Self {
        let stopping = Arc::new(AtomicBool::new(false));
        let stop = stopping.clone();
        let outcomes = tokio::spawn(async move {
            let mut outcomes = Vec::new();
            while !stop.load(Ordering::Relaxed) {
                let number = outcomes.len();
                // Some events span several frames, so that a fault can fall inside one.
                let mut map = written("", if number % 10 == 0 { 40_000 } else { 0 });
                map["metadata"]["generateName"] = format!("write-{number}-").into();
                let answer = timeout(Duration::from_secs(2), client.post(MAPS, &map)).await;
                outcomes.push(matches!(answer, Ok(Ok(answer)) if answer.status == 201));
                sleep(Duration::from_millis(100)).await;
            }
            outcomes
        });
        Self { stopping, outcomes }
    }

    async fn stop(self, api: &Api) {
        self.stopping.store(true, Ordering::Relaxed);
        let outcomes = self.outcomes.await.unwrap();
        let stored = api.items(MAPS).await;
        for (number, &acknowledged) in outcomes.iter().enumerate() {
            let prefix = format!("write-{number}-");
            let copies = stored.iter().filter(|map| map["metadata"]["generateName"] == prefix);
            let allowed = usize::from(acknowledged)..=1;
            assert!(allowed.contains(&copies.count()), "{prefix} is lost or doubled");
        }
        let failed = outcomes.iter().filter(|acknowledged| !**acknowledged).count();
        println!("     {failed} of {} writes failed", outcomes.len());
        // Only a write that is in flight when an apiserver crashes or freezes may fail.
        assert!(failed <= 2 * NODES.len());
    }
}

fn written(name: &str, bytes: usize) -> serde_json::Value {
    json!({
        "metadata": {"name": name, "labels": {"written": "yes"}},
        "data": {"padding": "x".repeat(bytes)},
    })
}
