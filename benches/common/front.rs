//! A *front* is what stands between a client and the apiservers: apilane, a peer, or nothing.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::Path;
use std::{env, fmt};

use apilane_kit::process::Process;
use apilane_kit::proxy::Proxy;
use clap::ValueEnum;

use super::peer::{self, Peer, Software};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Front {
    /// Straight to the first backend, as kubeadm sets a component up.
    Direct,
    ApilaneHttp,
    HaproxyL7,
    NginxL7,
    EnvoyL7,
    ApilaneTcp,
    HaproxyL4,
    NginxL4,
}

impl Front {
    /// Says on standard output which of `wanted` are missing, and which version the others are.
    pub fn installed(wanted: &[Self]) -> Vec<Self> {
        let mut found = Vec::new();
        for &front in wanted {
            if let Kind::Peer(software, _) = front.kind() {
                let Some(version) = software.version() else {
                    println!("- {front}: left out, since `{}` is not on PATH", software.program());
                    continue;
                };
                println!("- {front}: {version}");
            }
            found.push(front);
        }
        found
    }

    /// Returns once it listens. `keys` is a folder in kubeadm's layout.
    pub async fn start(self, keys: &Path, backends: [SocketAddr; 3]) -> Running {
        match self.kind() {
            Kind::Direct => Running::Direct(backends[0]),
            Kind::Apilane(mode) => Running::Apilane(start_apilane(mode, keys, backends).await),
            Kind::Peer(software, template) => {
                Running::Peer(peer::start(software, template, keys, backends).await)
            }
        }
    }

    fn kind(self) -> Kind {
        use Software::{Envoy, Haproxy, Nginx};
        match self {
            Self::Direct => Kind::Direct,
            Self::ApilaneHttp => Kind::Apilane("http"),
            Self::ApilaneTcp => Kind::Apilane("tcp"),
            Self::HaproxyL7 => Kind::Peer(Haproxy, include_str!("../peers/haproxy-l7.cfg")),
            Self::HaproxyL4 => Kind::Peer(Haproxy, include_str!("../peers/haproxy-l4.cfg")),
            Self::NginxL7 => Kind::Peer(Nginx, include_str!("../peers/nginx-l7.conf")),
            Self::NginxL4 => Kind::Peer(Nginx, include_str!("../peers/nginx-l4.conf")),
            Self::EnvoyL7 => Kind::Peer(Envoy, include_str!("../peers/envoy-l7.yaml")),
        }
    }
}

impl fmt::Display for Front {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&super::name_of(*self))
    }
}

/// Dropping it ends the process.
pub enum Running {
    Direct(SocketAddr),
    Apilane(Proxy),
    Peer(Peer),
}

impl Running {
    pub fn address(&self) -> SocketAddr {
        match self {
            Self::Direct(address) => *address,
            Self::Apilane(proxy) => proxy.address(),
            Self::Peer(peer) => peer.address,
        }
    }

    pub fn process(&self) -> Option<&Process> {
        match self {
            Self::Direct(_) => None,
            Self::Apilane(proxy) => Some(&proxy.process),
            Self::Peer(peer) => Some(&peer.process),
        }
    }
}

enum Kind {
    Direct,
    Apilane(&'static str),
    Peer(Software, &'static str),
}

/// Default settings only. `APILANE` names another build to measure, such as an earlier release.
async fn start_apilane(mode: &str, keys: &Path, backends: [SocketAddr; 3]) -> Proxy {
    let built = OsString::from(env!("CARGO_BIN_EXE_apilane"));
    let program = env::var_os("APILANE").unwrap_or(built);
    let backends = backends.map(|backend| backend.to_string());
    let mut flags = vec!["--mode", mode, "--pki-dir", keys.to_str().unwrap()];
    flags.extend(backends.iter().flat_map(|backend| ["--backend", backend]));

    let proxy = Proxy::start(program, "", &flags).await;
    for backend in &backends {
        proxy.wait_for_state(backend, "ready").await;
        if mode == "http" {
            proxy.wait_for_front_proxy(backend).await;
        }
    }
    proxy
}
