//! The crowd on the origin, behind each front in turn.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{iter, process};

use apilane_kit::Error;
use apilane_kit::namespace::Namespace;
use apilane_kit::pki::Pki;
use apilane_kit::proxy::Proxy;
use http::Method;
use rustix::process::{Resource, getrlimit};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::task::spawn_blocking;
use tokio::time::{interval, sleep};

use crate::common::client::{Connection, User};
use crate::common::front::{self, Front, Mode, Role, RunningFront};
use crate::common::markdown::{rounded, table, verdict};
use crate::common::meter::Meter;
use crate::common::node::NODE;
use crate::common::open_loop::open_loop_over;
use crate::common::origin::{Origin, Threads};
use crate::common::payload::{LEASE, OBJECT};
use crate::crowd::Crowd;
use crate::link::{Link, Shared};
use crate::mix::{self, Member};
use crate::threads;

const LOCAL_BACKEND: SocketAddr = SocketAddr::new(IpAddr::V4(NODE), 6443);
/// Long enough for any front to have given back what it needed only for the start.
const SETTLING: Duration = Duration::from_secs(11);
const SERIAL_CONNECTIONS: usize = 250;
const RENEWALS_PER_SECOND: f64 = 200.0;
/// nginx needs a connection for each watch, and its config allows this many.
const NGINX_CONNECTIONS: usize = 12_000;

/// What is asked of one row's figure for apilane.
#[derive(Clone, Copy)]
enum Target {
    None,
    TimesBestPeer(f64),
    AtMost(f64),
}

/// Each row's label, and its targets in `http` and `tcp` mode.
const ROWS: [(&str, [Target; 2]); 9] = {
    use Target::{AtMost, None, TimesBestPeer};
    [
        ("CPU for the steady crowd (% of a core)", [TimesBestPeer(0.6), TimesBestPeer(1.1)]),
        ("Memory for the steady crowd (MiB)", [TimesBestPeer(0.3), None]),
        ("Memory at rest (MiB)", [TimesBestPeer(1.0); 2]),
        ("CPU for a new connection with a certificate (µs)", [TimesBestPeer(0.9), None]),
        ("Until all are served when they connect at once (s)", [None; 2]),
        ("Their failed tries", [AtMost(0.0), None]),
        ("Rise of a component's lease's p99 meanwhile (ms)", [AtMost(20.0), None]),
        ("Rise of a kubelet's lease's p99 meanwhile (ms)", [AtMost(20.0), None]),
        ("Failed requests after that", [AtMost(0.0); 2]),
    ]
};

/// What one front gave, for each of [`ROWS`].
struct Column {
    front: Front,
    threads: usize,
    figures: [f64; 9],
}

/// apilane sets two descriptors aside for each connection, on each of its two ports.
pub fn most_clients() -> usize {
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) as usize;
    descriptors.saturating_sub(2000) / 4
}

/// The origin, and the keys of the largest crowd.
pub struct Testbed {
    pki: Pki,
    origin: Origin,
    users: Vec<User>,
}

impl Testbed {
    pub fn start(size: usize) -> Self {
        Namespace::current().run("ip route add local 10.128.0.0/16 dev lo");
        let pki = Pki::like_kubeadm();
        let users = Member::all(size).zip(1..).map(|(member, number): (_, u16)| {
            let user = match member {
                Member::Kubelet { node } => {
                    User::showing(&pki, &mix::kubelet_certificate(&pki, node))
                }
                Member::Pod { .. } => User::with_token(&pki),
            };
            let [high, low] = number.to_be_bytes();
            user.agent(member.user_agent()).dialing_from([10, 128, high, low].into())
        });
        Self {
            users: users.collect(),
            origin: Origin::start_at(&pki, Threads::One, LOCAL_BACKEND),
            pki,
        }
    }

    pub async fn measure(&self, fronts: &[Front], sizes: &[usize], steady: Duration) -> String {
        let mut text = format!("{}. Lower is better.\n", Front::versions(fronts).join("; "));
        for &size in sizes {
            let watches = mix::watches(size);
            let fits =
                |front: &Front| *front != Front::NginxL7 || size + watches < NGINX_CONNECTIONS;
            for mode in [Mode::Http, Mode::Tcp] {
                let fronts =
                    fronts.iter().copied().filter(|it| it.mode() == Some(mode)).filter(fits);
                let with_two =
                    fronts.clone().filter(|&it| it == Front::ApilaneHttp).map(|it| (it, 2));
                let mut columns = Vec::new();
                for (front, threads) in fronts.map(|it| (it, 1)).chain(with_two) {
                    eprintln!("{size} clients through {front}, on {threads} threads");
                    let figures = self.run(front, threads, size, steady).await.unwrap();
                    eprintln!("  {:?}", figures.map(rounded));
                    columns.push(Column { front, threads, figures });
                }
                if !columns.is_empty() {
                    text += &report(&format!("{size} clients, {watches} watches"), mode, &columns);
                }
            }
        }
        text
    }

    /// An apilane that serves a few clients on its listener.
    pub async fn with_clients(&self, threads: usize) -> (Proxy, Vec<Connection>) {
        let proxy = self.start_apilane(front::apilane(), &format!("threads = {threads}")).await;
        let user = User::with_certificate(&self.pki);
        let connections = user.connect_many(proxy.address(), threads::CONNECTIONS).await.unwrap();
        (proxy, connections)
    }

    /// The figures of [`ROWS`].
    async fn run(
        &self,
        front: Front,
        threads: usize,
        size: usize,
        steady: Duration,
    ) -> Result<[f64; 9], Error> {
        until_idle().await;
        let (running, address) = self.start_front(front, threads).await;
        let (component, kubelet) = (User::with_certificate(&self.pki), self.users[0].clone());
        let leaders = [(component, running.address()), (kubelet, address)]
            .map(|(user, address)| (user, Arc::new(Shared::dialing(&[address]))));
        // A front may open its upstream connections only now.
        lease_p99s(&leaders, sleep(Duration::from_secs(1))).await?;
        let quiet = lease_p99s(&leaders, sleep(Duration::from_secs(2))).await?;
        let meter = Meter::new(running.process().expect("it is a proxy").id());
        let (at_rest, stopwatch) = (meter.proportional_kib(), meter.stopwatch());
        sleep(Duration::from_secs(1)).await;
        let resting_load = stopwatch.read().load();

        let (stopwatch, mut connections) = (meter.stopwatch(), Vec::new());
        for kubelet in self.users.iter().step_by(2).cycle().take(SERIAL_CONNECTIONS) {
            connections.extend(kubelet.connect_many(address, 1).await?);
        }
        let per_connection =
            stopwatch.read().micros_beyond(resting_load) / connections.len() as f64;
        drop(connections);

        let (mut crowd, mut storm) = (Crowd::new(&self.users[..size], &[address]), Duration::ZERO);
        let stormy = lease_p99s(&leaders, async {
            let began = Instant::now();
            crowd.connect_at_once(&OBJECT.path).await;
            storm = began.elapsed();
        })
        .await?;
        let counts = [&crowd.shared, &leaders[0].1, &leaders[1].1];
        let failed_in_storm: u64 =
            counts.iter().map(|it| it.failed_requests.swap(0, Relaxed)).sum();

        crowd.start().await;
        self.keep_changing(SETTLING).await;
        crowd.wait_until_all_watch().await;
        let (stopwatch, _earlier) = (meter.stopwatch(), crowd.shared.events.swap(0, Relaxed));
        let changes = self.keep_changing(steady).await;
        let (load, memory) = (stopwatch.read().load(), meter.proportional_kib());
        let (delivered, due) = (crowd.shared.events.load(Relaxed), changes * (size as u64 / 2));
        assert!(delivered >= due * 9 / 10, "{front} delivered {delivered} of {due} events");
        if let (RunningFront::Apilane(proxy), LOCAL_BACKEND) = (&running, address) {
            // The leaders' connections have closed.
            let intercepted = proxy.metric("apilane_intercept_connections", &[]).await;
            assert_eq!(intercepted, size as f64, "some clients went around apilane");
        }
        Ok([
            load * 100.0,
            memory / 1024.0,
            at_rest / 1024.0,
            per_connection,
            storm.as_secs_f64(),
            failed_in_storm as f64,
            stormy[0] - quiet[0],
            stormy[1] - quiet[1],
            crowd.shared.failed_requests.load(Relaxed) as f64,
        ])
    }

    /// With the address that the crowd dials.
    async fn start_front(&self, front: Front, threads: usize) -> (RunningFront, SocketAddr) {
        let (keys, backends) = (self.pki.dir(), self.origin.backends);
        let (Some(Mode::Http), Some(program)) = (front.mode(), front.apilane_build()) else {
            let running = front.start(keys, backends, &["--supervise"]).await;
            let address = running.address();
            return (running, address);
        };
        let proxy = self
            .start_apilane(program, &format!("threads = {threads}\nintercept.publish = false"))
            .await;
        proxy.wait_for_metric("apilane_intercept_active", &[], 1.0).await;
        (RunningFront::Apilane(proxy), LOCAL_BACKEND)
    }

    async fn start_apilane(&self, program: impl AsRef<OsStr>, more_config: &str) -> Proxy {
        let (keys, backends) = (self.pki.dir(), self.origin.backends.map(|it| it.to_string()));
        let config = format!(
            "mode = 'http'\ntls.pki_dir = {keys:?}\nbackends = {backends:?}\n{more_config}"
        );
        let proxy = Proxy::start(program, &config, &["--supervise"]).await;
        proxy.wait_for_metric("apilane_backend_front_proxy_accepted", &[], 3.0).await;
        proxy
    }

    /// Returns how many changes it made.
    async fn keep_changing(&self, period: Duration) -> u64 {
        let count = period.div_duration_f64(mix::CHANGE_INTERVAL) as u64;
        let mut ticks = interval(mix::CHANGE_INTERVAL);
        ticks.tick().await;
        for _ in 0..count {
            self.origin.event_source.publish();
            ticks.tick().await;
        }
        count
    }
}

/// The last crowd and its watches on the origin take seconds to end.
async fn until_idle() {
    let meter = Meter::new(process::id());
    loop {
        let stopwatch = meter.stopwatch();
        sleep(Duration::from_millis(500)).await;
        if stopwatch.read().load() < 0.05 {
            return;
        }
    }
}

/// Each leader's p99 in milliseconds, for as long as `meanwhile` takes. Each has a thread of its own.
async fn lease_p99s(
    leaders: &[(User, Arc<Shared>); 2],
    meanwhile: impl Future<Output = ()>,
) -> Result<[f64; 2], Error> {
    let (mut stoppers, mut threads) = (Vec::new(), Vec::new());
    for (user, shared) in leaders.clone() {
        let ((stopper, stop), (connected, is_connected)) = (oneshot::channel(), oneshot::channel());
        threads
            .push(spawn_blocking(move || renew(Link::new(user, shared).into(), connected, stop)));
        stoppers.push(stopper);
        let _dropped = is_connected.await;
    }
    meanwhile.await;
    drop(stoppers);
    Ok([threads.remove(0).await??, threads.remove(0).await??])
}

#[tokio::main(flavor = "current_thread")]
async fn renew(
    link: Arc<Link>,
    connected: oneshot::Sender<()>,
    mut stop: oneshot::Receiver<()>,
) -> Result<f64, Error> {
    let renewal = |link: Arc<Link>| async move {
        let stored = link.call(Method::PUT, &LEASE.path, Some(LEASE.body.clone())).await;
        if stored == LEASE.body { Ok(()) } else { Err(Error::from("the lease came back changed")) }
    };
    renewal(link.clone()).await?;
    drop(connected);
    let renewals = iter::from_fn(|| {
        (stop.try_recv() == Err(TryRecvError::Empty)).then(|| renewal(link.clone()))
    });
    let sample = open_loop_over(RENEWALS_PER_SECOND, renewals).await?;
    Ok(sample.p99() / 1e3)
}

fn report(title: &str, mode: Mode, columns: &[Column]) -> String {
    let mut header = vec![title.to_owned()];
    header.extend(columns.iter().map(|column| match column.threads {
        1 => column.front.to_string(),
        threads => format!("{}, {threads} threads", column.front),
    }));
    header.extend(["Ratio to the best peer", "Target"].map(str::to_owned));
    let rows = ROWS.iter().enumerate().map(|(index, (label, targets))| {
        let of_role = |role| {
            let chosen = columns.iter().filter(|it| it.front.role() == role && it.threads == 1);
            chosen.map(|it| it.figures[index]).reduce(f64::min)
        };
        let ours = of_role(Role::Apilane);
        let ratio = ours.zip(of_role(Role::Peer).filter(|&best| best > 0.0));
        let ratio = ratio.map(|(ours, best)| ours / best);
        let target = match targets[mode as usize] {
            Target::None => None,
            Target::TimesBestPeer(limit) => {
                ratio.map(|it| format!("{limit}×: {}", verdict(it <= limit)))
            }
            Target::AtMost(limit) => {
                ours.map(|it| format!("at most {limit}: {}", verdict(it <= limit)))
            }
        };
        let show =
            |value: f64| if value.fract() == 0.0 { value.to_string() } else { rounded(value) };
        let mut row = vec![(*label).to_owned()];
        row.extend(columns.iter().map(|it| show(it.figures[index])));
        row.push(ratio.map(|ratio| rounded(ratio) + "×").unwrap_or_default());
        row.push(target.unwrap_or_default());
        row
    });
    table(&header, &Vec::from_iter(rows))
}
