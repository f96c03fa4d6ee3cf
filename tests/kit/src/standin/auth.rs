//! The apiserver's authenticators, in its order: request header, certificate, token, anonymous.
//!
//! The token `token-NAME` is the user `NAME`; any other is invalid.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::HeaderMap;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use serde::Serialize;
use serde_json::{Value, json};

use super::Settings;
use crate::pki::{Authority, Pki, crypto};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct User {
    pub username: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
}

impl User {
    pub(super) fn is_anonymous(&self) -> bool {
        self.username == "system:anonymous"
    }
}

/// The `--requestheader-*` flags.
#[derive(Clone, Copy)]
pub struct HeaderNames {
    pub username: &'static str,
    pub group: &'static str,
    pub extra_prefix: &'static str,
}

impl HeaderNames {
    pub const USUAL: Self = Self {
        username: "X-Remote-User",
        group: "X-Remote-Group",
        extra_prefix: "X-Remote-Extra-",
    };
}

pub(super) struct Authenticator {
    client_ca: Trust,
    front_proxy_ca: Trust,
}

impl Authenticator {
    pub(super) fn new(pki: &Pki) -> Self {
        Self { client_ca: Trust::new(&pki.ca), front_proxy_ca: Trust::new(&pki.front_proxy_ca) }
    }

    pub(super) fn peer(&self, chain: &[CertificateDer<'_>]) -> Option<Peer> {
        let (_, leaf) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
        let name = leaf.subject().iter_common_name().last();
        let groups = leaf.subject().iter_organization();
        Some(Peer {
            name: name.and_then(|name| name.as_str().ok()).unwrap_or_default().to_owned(),
            groups: groups.filter_map(|group| Some(group.as_str().ok()?.to_owned())).collect(),
            certificate: chain[0].clone().into_owned(),
            signed_by_client_ca: self.client_ca.signed(chain),
            signed_by_front_proxy_ca: self.front_proxy_ca.signed(chain),
        })
    }

    /// `kube-system/extension-apiserver-authentication`.
    pub(super) fn config_map(&self, settings: &Settings) -> Value {
        let list = |name: &str| json!([name]).to_string();
        json!({
            "kind": "ConfigMap", "apiVersion": "v1",
            "metadata": {
                "name": "extension-apiserver-authentication",
                "namespace": "kube-system",
                "resourceVersion": "1",
            },
            "data": {
                "client-ca-file": self.client_ca.pem,
                "requestheader-allowed-names": list(settings.front_proxy_name),
                "requestheader-client-ca-file": self.front_proxy_ca.pem,
                "requestheader-extra-headers-prefix": list(settings.header_names.extra_prefix),
                "requestheader-group-headers": list(settings.header_names.group),
                "requestheader-username-headers": list(settings.header_names.username),
            },
        })
    }
}

/// A connection's certificate.
pub(super) struct Peer {
    pub(super) name: String,
    pub(super) certificate: CertificateDer<'static>,
    groups: Vec<String>,
    signed_by_client_ca: bool,
    signed_by_front_proxy_ca: bool,
}

/// `None` is a 401.
pub(super) fn authenticate(
    peer: Option<&Peer>,
    headers: &HeaderMap,
    settings: &Settings,
) -> Option<User> {
    let authorization = values(headers, "authorization").next();
    if peer.is_none() && authorization.is_none() {
        return Some(user("system:anonymous", vec!["system:unauthenticated".into()]));
    }
    let front_proxy =
        peer.filter(|peer| peer.signed_by_front_proxy_ca && peer.name == settings.front_proxy_name);
    let client = peer.filter(|peer| peer.signed_by_client_ca && !peer.name.is_empty());
    let mut user = front_proxy
        .and_then(|_| asserted(headers, settings.header_names))
        .or_else(|| client.map(|peer| user(&peer.name, peer.groups.clone())))
        .or_else(|| Some(user(authorization?.strip_prefix("Bearer token-")?, Vec::new())))?;
    if !user.groups.iter().any(|group| group == "system:authenticated") {
        user.groups.push("system:authenticated".into());
    }
    Some(user)
}

fn asserted(headers: &HeaderMap, names: HeaderNames) -> Option<User> {
    let name = values(headers, names.username).next()?;
    let mut user = user(&name, values(headers, names.group).collect());
    let prefix = names.extra_prefix.to_lowercase();
    for header in headers.keys().map(|header| header.as_str()) {
        if let Some(key) = header.strip_prefix(&prefix) {
            let key = percent_encoding::percent_decode_str(key).decode_utf8_lossy();
            user.extra.insert(key.into_owned(), values(headers, header).collect());
        }
    }
    Some(user)
}

fn user(name: &str, groups: Vec<String>) -> User {
    User { username: name.to_owned(), groups, extra: BTreeMap::new() }
}

fn values(headers: &HeaderMap, name: &str) -> impl Iterator<Item = String> {
    let values = headers.get_all(name).into_iter().filter(|value| !value.is_empty());
    values.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

struct Trust {
    verifier: Arc<dyn ClientCertVerifier>,
    pem: String,
}

impl Trust {
    fn new(authority: &Authority) -> Self {
        let verifier = WebPkiClientVerifier::builder_with_provider(authority.roots(), crypto());
        Self { verifier: verifier.build().unwrap(), pem: authority.credential.cert_pem() }
    }

    fn signed(&self, chain: &[CertificateDer<'_>]) -> bool {
        self.verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now()).is_ok()
    }
}
