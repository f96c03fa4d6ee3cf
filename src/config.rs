//! The file and the flags, checked and merged into what the proxy runs with.

pub mod address;
pub mod error;
mod file;
pub mod files;
pub mod keys;
pub mod kubeconfig;
pub mod mounts;
mod pem;
mod values;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

use self::address::{BackendAddress, ListenAddress};
use self::error::{ConfigError, Origin, Setting};
use self::file::{File, Text};
use self::files::{Files, Snapshot};
use self::keys::Keys;
use self::kubeconfig::Kubeconfig;
pub use self::values::{Discovery, Intercept, Limits, Log, LogFormat, LogLevel, Mode};
use crate::kube::front_proxy::HeaderNames;
use crate::net::host;
use crate::policy::discovered::Source;
use crate::policy::ids::MAX_BACKENDS;
use crate::policy::settings::Settings;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Flags {
    /// A TOML file; the other flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Pass TLS through, or terminate it and fail over each request [default: tcp]
    #[arg(long)]
    mode: Option<Mode>,
    /// Where clients connect; repeatable [default: 127.0.0.1:6445 and [::1]:6445]
    #[arg(long, value_name = "ADDR")]
    listen: Vec<ListenAddress>,
    /// Where /livez, /readyz, /status and /metrics are served [default: 127.0.0.1:6446]
    #[arg(long, value_name = "ADDR")]
    admin: Option<ListenAddress>,
    /// Certificates and keys in kubeadm's layout [default in http mode: /etc/kubernetes/pki]
    #[arg(long, value_name = "DIR")]
    pki_dir: Option<PathBuf>,
    /// An apiserver; repeatable
    #[arg(long, value_name = "HOST:PORT")]
    backend: Vec<BackendAddress>,
    /// Gives a backend, the CA, and credentials for apilane's own requests
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where the backends that were found and the incidents are saved
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

/// The settings in force, checked and with their keys loaded.
#[derive(Clone)]
pub struct Config {
    pub listeners: Vec<Listener>,
    pub admin: Setting<SocketAddr>,
    pub metrics: Option<Setting<SocketAddr>>,
    pub backends: Vec<BackendAddress>,
    /// Those of the backends that are used only when no other is ready.
    pub fallbacks: Vec<BackendAddress>,
    pub discovery: Discovery,
    pub state_dir: Option<PathBuf>,
    pub local: Local,
    pub intercept: Option<Intercept>,
    /// Stays the same `Arc` through reloads that change no key.
    pub keys: Arc<Keys>,
    pub header_names: HeaderNames,
    pub own_group: HeaderValue,
    pub policy: Settings,
    pub ignore_checks: Vec<String>,
    pub dial_timeout: Duration,
    pub warm_custom_resources: bool,
    pub shutdown_timeout: Duration,
    /// How many threads serve clients.
    pub threads: usize,
    pub limits: Limits,
    pub log: Log,
}

/// An address that clients connect to, and its mode.
#[derive(Clone, Debug)]
pub struct Listener {
    pub address: Setting<SocketAddr>,
    pub mode: Mode,
}

/// How to tell which backend is on this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Local {
    /// The first backend whose address is this host's.
    Detect,
    Named(BackendAddress),
    None,
}

impl Flags {
    pub fn with_config(path: &Path) -> Self {
        Self { config: Some(path.to_owned()), ..Self::default() }
    }
}

impl Config {
    pub fn load(flags: &Flags) -> Result<Self, ConfigError> {
        Self::read(flags, &Files::default())
    }

    /// Takes what it can from `given` in place of the disk. Also returns all the files that it read.
    pub fn load_from(flags: &Flags, given: Snapshot) -> (Result<Self, ConfigError>, Snapshot) {
        let files = Files::from(given);
        (Self::read(flags, &files), files.into_used())
    }

    pub fn check_file(path: &Path, given: Snapshot) -> Result<(), ConfigError> {
        Text::read(path, &Files::from(given))?.parse().map(drop)
    }

    fn read(flags: &Flags, files: &Files) -> Result<Self, ConfigError> {
        let (text, file) = match &flags.config {
            Some(path) => {
                Text::read(path, files).and_then(|text| text.parse().map(|file| (text, file)))?
            }
            None => Default::default(),
        };
        let listeners = listeners(flags, &file, &text);
        let admin = Setting::flag("--admin", flags.admin)
            .or(file.admin.as_ref().map(|admin| text.locate(admin)))
            .map_or(Setting::default_of("--admin", (Ipv4Addr::LOCALHOST, 6446).into()), |admin| {
                admin.map(|a| a.0)
            });
        let metrics = file.metrics.as_ref().map(|metrics| text.locate(metrics).map(|at| at.0));
        let own = listeners.iter().map(|listener| &listener.address).chain([&admin]);
        let own: Vec<_> = own.chain(&metrics).collect();
        reject_overlaps(&own)?;

        let kubeconfig = Setting::flag("--kubeconfig", flags.kubeconfig.clone())
            .or(text.path(&file.kubeconfig))
            .map(|path| Kubeconfig::load(path, files))
            .transpose()?;
        let backends = backends(flags, &file, &text, kubeconfig.as_ref(), &own)?;
        let pki_dir =
            Setting::flag("--pki-dir", flags.pki_dir.clone()).or(text.path(&file.tls.pki_dir));
        let terminates = listeners.iter().any(|listener| listener.mode == Mode::Http);
        let group = file.identity.group.as_ref();
        let local = local(&file, &text, &backends)?;
        let intercept = file.intercept.as_ref().map(|table| text.locate(table));
        let intercept =
            intercept.map(|it| check_intercept(it, terminates, &local, &own)).transpose()?;
        Ok(Self {
            keys: Keys::load(pki_dir, (&file.tls, &text, files), kubeconfig, terminates)?.into(),
            state_dir: flags.state_dir.clone().or(text.path(&file.state_dir).map(|dir| dir.value)),
            threads: file.threads.map_or_else(|| default_threads(intercept.is_some()), |it| it.0),
            intercept,
            local,
            header_names: file.identity.header_names(&text)?,
            own_group: group
                .map_or(HeaderValue::from_static("system:masters"), |group| group.0.clone()),
            fallbacks: file.fallbacks.iter().map(|backend| backend.get_ref().clone()).collect(),
            policy: file.policy(),
            dial_timeout: file
                .health
                .dial_timeout
                .map_or(Duration::from_secs(1), |period| period.0),
            warm_custom_resources: file.failover.warm_custom_resources.unwrap_or(true),
            shutdown_timeout: file
                .shutdown_timeout
                .map_or(Duration::from_secs(2), |period| period.0),
            ignore_checks: file.health.ignore_checks,
            discovery: file.discovery.with_defaults(),
            limits: file.limits,
            log: file.log,
            listeners,
            admin,
            metrics,
            backends,
        })
    }

    /// Trusts no client certificate, and leaves new connections to the apiserver's own judgement.
    pub fn without_client_ca(mut self) -> Self {
        self.keys = self.keys.with_client_cas(Vec::new()).into();
        self.listeners.iter_mut().for_each(|listener| listener.mode = Mode::Tcp);
        self
    }

    pub fn discovers_from(&self, source: Source) -> bool {
        match source {
            Source::Endpoints => self.discovery.endpoints && self.keys.have_credentials(),
            Source::Dns => !self.discovery.dns.is_empty(),
        }
    }

    /// Whether a connection to this address would come back to us.
    pub fn listens_at(&self, address: SocketAddr) -> bool {
        let own = self.listeners.iter().map(|listener| &listener.address).chain([&self.admin]);
        own.chain(&self.metrics).any(|own| host::leads_to(address, own.value))
    }
}

/// The apiserver on this node needs the cores more: each request costs it many times what it costs us.
fn default_threads(intercepts: bool) -> usize {
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    if intercepts { (cores() / 4).clamp(2, 8) } else { 1 }
}

fn listeners(flags: &Flags, file: &File, text: &Text) -> Vec<Listener> {
    let listener = |address, mode: Option<Mode>| Listener {
        address,
        mode: flags.mode.or(mode).or(file.mode).unwrap_or_default(),
    };
    if !flags.listen.is_empty() {
        let addresses = flags.listen.iter().filter_map(|at| Setting::flag("--listen", Some(at.0)));
        return addresses.map(|address| listener(address, None)).collect();
    }
    if !file.listener.is_empty() {
        let entries = file.listener.iter();
        return entries
            .map(|entry| listener(text.locate(&entry.address).map(|at| at.0), entry.mode))
            .collect();
    }
    let ipv6 = host::has_ipv6_loopback().then_some(SocketAddr::from((Ipv6Addr::LOCALHOST, 6445)));
    let defaults = [SocketAddr::from((Ipv4Addr::LOCALHOST, 6445))].into_iter().chain(ipv6);
    defaults.map(|address| listener(Setting::default_of("--listen", address), None)).collect()
}

fn reject_overlaps(own: &[&Setting<SocketAddr>]) -> Result<(), ConfigError> {
    for (index, later) in own.iter().enumerate().filter(|(_, at)| at.value.port() != 0) {
        let overlaps = |a, b| host::leads_to(a, b) || host::leads_to(b, a);
        if let Some(earlier) = own[..index].iter().find(|at| overlaps(at.value, later.value)) {
            return Err(later.error(format!(
                "{} is already taken by {} ({}): give each listener a port of its own",
                later.value, earlier.value, earlier.origin
            )));
        }
    }
    Ok(())
}

fn backends(
    flags: &Flags,
    file: &File,
    text: &Text,
    kubeconfig: Option<&Kubeconfig>,
    own: &[&Setting<SocketAddr>],
) -> Result<Vec<BackendAddress>, ConfigError> {
    let is_own =
        |backend: &BackendAddress| own.iter().any(|listener| backend.leads_to(listener.value));
    let mut listed: Vec<_> = match &flags.backend[..] {
        [] => file.backends.iter().map(|backend| text.locate(backend)).collect(),
        given => given
            .iter()
            .filter_map(|backend| Setting::flag("--backend", Some(backend.clone())))
            .collect(),
    };
    listed.extend(file.fallbacks.iter().map(|backend| text.locate(backend)));
    if let Some(backend) = listed.iter().find(|backend| is_own(&backend.value)) {
        return Err(backend.error(format!(
            "backend {} is apilane's own listener: name the apiserver itself, usually on port 6443",
            backend.value
        )));
    }
    let offered =
        kubeconfig.map(|kubeconfig| &kubeconfig.server).filter(|server| !is_own(&server.value));
    let mut backends = Vec::new();
    for backend in listed.iter().chain(offered) {
        if !backends.contains(&backend.value) {
            backends.push(backend.value.clone());
        }
        if backends.len() > MAX_BACKENDS {
            return Err(backend.error(format!("too many backends: list at most {MAX_BACKENDS}")));
        }
    }
    if backends.is_empty() && file.discovery.dns.is_empty() {
        let aside =
            if kubeconfig.is_some() { " (the kubeconfig points at apilane itself)" } else { "" };
        let origin = flags.config.clone().map_or(Origin::Flag("--backend"), Origin::File);
        return Err(origin.error(format!(
            "no backends{aside}: give --backend HOST:PORT, or `backends = [\"HOST:PORT\"]` in the file"
        )));
    }
    Ok(backends)
}

fn local(file: &File, text: &Text, backends: &[BackendAddress]) -> Result<Local, ConfigError> {
    let Some(named) = file.local_backend.as_ref().map(|name| text.locate(name)) else {
        return Ok(Local::Detect);
    };
    if named.value == "none" {
        return Ok(Local::None);
    }
    match named.value.parse() {
        Ok(address) if backends.contains(&address) => Ok(Local::Named(address)),
        _ => Err(named.error(format!(
            "{:?} is not among the backends: name one of them, or \"none\"",
            named.value
        ))),
    }
}

fn check_intercept(
    table: Setting<Intercept>,
    terminates: bool,
    local: &Local,
    own: &[&Setting<SocketAddr>],
) -> Result<Intercept, ConfigError> {
    let port = table.value.port.map(u16::from);
    let problem = match local {
        _ if !terminates => {
            "[intercept] needs http mode: set mode = \"http\", or take this table out"
        }
        Local::None => "[intercept] needs a local apiserver: take local_backend = \"none\" out",
        Local::Named(BackendAddress::Ip(named)) if !host::owns(named.ip()) => {
            "[intercept] needs a local apiserver: set local_backend to an address of this host"
        }
        _ if own.iter().any(|listener| Some(listener.value.port()) == port) => {
            "intercept.port is one of apilane's own: name the apiserver's port, usually 6443"
        }
        _ => {
            let bind_address = table.value.bind_address.filter(|ip| !ip.is_unspecified());
            return Ok(Intercept { bind_address, ..table.value });
        }
    };
    Err(table.error(problem))
}

#[cfg(test)]
mod tests;
