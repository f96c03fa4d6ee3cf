//! An HTTPS server for the two stand-ins that apiservers call: a kubelet and an extension server.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use apilane_kit::Error;
use apilane_kit::pki::{Pki, crypto};
use bytes::Bytes;
use http::{Request, Response};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// Serves on a loopback port until the test ends. `answer` also gets the caller's front-proxy
/// certificate, if it has one; an error drops the connection.
pub async fn serve<B>(
    pki: &Pki,
    answer: impl Fn(Request<Incoming>, Option<&CertificateDer>) -> io::Result<Response<B>>
    + Clone
    + Send
    + Sync
    + 'static,
) -> u16
where
    B: Body<Data = Bytes, Error = Infallible> + Send + 'static,
{
    let callers = WebPkiClientVerifier::builder_with_provider(pki.front_proxy_ca.roots(), crypto());
    let own = pki.ca.server(&[]);
    let config = ServerConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(callers.allow_unauthenticated().build().unwrap())
        .with_single_cert(own.chain.clone(), own.key())
        .unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        loop {
            let (socket, _) = listener.accept().await.unwrap();
            let (handshake, answer) = (acceptor.accept(socket), answer.clone());
            tokio::spawn(async move {
                let stream = handshake.await?;
                let chain = stream.get_ref().1.peer_certificates();
                let caller = chain.map(|chain| chain[0].clone());
                let service =
                    service_fn(|request| std::future::ready(answer(request, caller.as_ref())));
                let connection =
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service);
                Ok::<_, Error>(connection.with_upgrades().await?)
            });
        }
    });
    port
}
