//! Finds and loads the certificates and keys that the modes in use need, and no others.

use std::path::PathBuf;
use std::sync::Arc;

use http::HeaderValue;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::CertifiedKey;

use super::error::{ConfigError, Setting};
use super::file::{Text, Tls};
use super::kubeconfig::Kubeconfig;
use super::pem::Pem;
use crate::tls::client::BackendTrust;
use crate::tls::material;

pub struct Keys {
    pub backends: BackendTrust,
    pub verifies_backends: bool,
    pub own: Option<OwnCredentials>,
    pub http: Option<HttpKeys>,
}

/// From the kubeconfig; for our own requests only.
pub struct OwnCredentials {
    pub certificate: Option<Arc<CertifiedKey>>,
    pub authorization: Option<HeaderValue>,
}

pub struct HttpKeys {
    pub serving: Arc<CertifiedKey>,
    pub front_proxy: Arc<CertifiedKey>,
    pub client_cas: Vec<CertificateDer<'static>>,
}

impl Keys {
    pub(super) fn load(
        pki_dir: Option<Setting<PathBuf>>,
        tls: &Tls,
        text: &Text,
        mut kubeconfig: Option<Kubeconfig>,
        terminates: bool,
    ) -> Result<Self, ConfigError> {
        let folder =
            pki_dir.clone().unwrap_or(Setting::default_of("--pki-dir", KUBEADM_PKI.into()));
        let read = |named, key, usual| {
            Pem::read(
                text.path(named).unwrap_or_else(|| folder.clone().map(|dir| dir.join(usual))),
                key,
            )
        };
        let ca = match kubeconfig.as_mut().and_then(|kubeconfig| kubeconfig.ca.take()) {
            offered
                if tls.ca.is_none() && pki_dir.is_none() && (offered.is_some() || !terminates) =>
            {
                offered
            }
            _ => Some(read(&tls.ca, "tls.ca", "ca.crt")?),
        };
        let roots = ca.map(|ca| ca.parse(material::roots)).transpose()?;
        let name = (tls.server_name.clone().map(|name| name.0))
            .or_else(|| kubeconfig.as_ref()?.server_name.clone())
            .unwrap_or_else(|| ServerName::try_from("kubernetes").expect("it is a DNS name"));

        let http_keys = || {
            Ok(HttpKeys {
                serving: read(&tls.serving_cert, "tls.serving_cert", "apiserver.crt")?
                    .paired_with(&read(&tls.serving_key, "tls.serving_key", "apiserver.key")?)?,
                front_proxy: read(
                    &tls.front_proxy_cert,
                    "tls.front_proxy_cert",
                    "front-proxy-client.crt",
                )?
                .paired_with(&read(
                    &tls.front_proxy_key,
                    "tls.front_proxy_key",
                    "front-proxy-client.key",
                )?)?,
                client_cas: read(&tls.client_ca, "tls.client_ca", "ca.crt")?
                    .parse(material::certificates)?,
            })
        };
        let verifies_backends = roots.is_some();
        Ok(Self {
            http: terminates.then(http_keys).transpose()?,
            // Credentials are not shown to a server that could be anyone.
            own: kubeconfig
                .map(own_credentials)
                .transpose()?
                .flatten()
                .filter(|_| verifies_backends),
            backends: BackendTrust::new(roots, name),
            verifies_backends,
        })
    }
}

fn own_credentials(kubeconfig: Kubeconfig) -> Result<Option<OwnCredentials>, ConfigError> {
    let Kubeconfig { certificate_and_key, authorization, .. } = kubeconfig;
    let certificate =
        certificate_and_key.map(|(certificate, key)| certificate.paired_with(&key)).transpose()?;
    Ok((certificate.is_some() || authorization.is_some())
        .then_some(OwnCredentials { certificate, authorization }))
}

const KUBEADM_PKI: &str = "/etc/kubernetes/pki";
