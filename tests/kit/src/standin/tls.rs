//! The TLS side of a stand-in.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};
use tokio_rustls::{Accept, TlsAcceptor};

use crate::network::Socket;
use crate::pki::{Authority, Credential, crypto};

/// A TLS acceptor whose CAs can change, as when an apiserver reloads them.
pub(super) struct Acceptor {
    own: Arc<Certificates>,
    current: Mutex<TlsAcceptor>,
}

impl Acceptor {
    pub(super) fn new(own: Credential, cas: &[&Authority]) -> Self {
        let own = Arc::new(Certificates { usual: certified(&own), named: Mutex::default() });
        Self { current: acceptor(&own, cas).into(), own }
    }

    pub(super) fn add_certificate(&self, name: &str, credential: &Credential) {
        self.own.named.lock().unwrap().insert(name.to_owned(), certified(credential));
    }

    pub(super) fn ask_for(&self, cas: &[&Authority]) {
        *self.current.lock().unwrap() = acceptor(&self.own, cas);
    }

    pub(super) fn accept(&self, socket: Socket) -> Accept<Socket> {
        self.current.lock().unwrap().accept(socket)
    }
}

fn acceptor(own: &Arc<Certificates>, cas: &[&Authority]) -> TlsAcceptor {
    let subjects = cas.iter().flat_map(|ca| ca.roots().subjects()).collect();
    let verifier = AnyCertificate(crypto().signature_verification_algorithms, subjects);
    let mut config = ServerConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(Arc::new(verifier))
        .with_cert_resolver(own.clone());
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Arc::new(config).into()
}

/// The serving certificate, and those for particular names.
#[derive(Debug)]
struct Certificates {
    usual: Arc<CertifiedKey>,
    named: Mutex<HashMap<String, Arc<CertifiedKey>>>,
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let named = self.named.lock().unwrap();
        Some(hello.server_name().and_then(|name| named.get(name)).unwrap_or(&self.usual).clone())
    }
}

fn certified(own: &Credential) -> Arc<CertifiedKey> {
    CertifiedKey::from_der(own.chain.clone(), own.key(), &crypto()).unwrap().into()
}

/// A verifier that takes any certificate, since the apiserver judges it only when a request comes.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms, Vec<DistinguishedName>);

impl ClientCertVerifier for AnyCertificate {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.1
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
