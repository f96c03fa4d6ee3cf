//! A lean HTTP/2 client that checks every byte of every answer.

use std::iter;
use std::net::SocketAddr;

use apilane_kit::Error;
use apilane_kit::pki::Pki;
use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use http::header::{ACCEPT, AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::payload::{COLLECTION, Document};
use crate::tls;

/// A component's, so that apilane applies its version-skew rule.
const AGENT: &str = "kube-controller-manager/v1.34.3 (linux/amd64) kubernetes/0000000";

/// A way to authenticate.
pub struct User {
    tls: TlsConnector,
    headers: HeaderMap,
}

impl User {
    pub fn with_certificate(pki: &Pki) -> Self {
        let credential = pki.ca.client("system:kube-controller-manager", &["system:controllers"]);
        Self::new(tls::connector(pki, Some(&credential)))
    }

    pub fn with_token(pki: &Pki) -> Self {
        // About as long as a service account's.
        let token: String = iter::repeat_with(fastrand::alphanumeric).take(900).collect();
        let mut user = Self::new(tls::connector(pki, None));
        user.headers.insert(AUTHORIZATION, format!("Bearer {token}").parse().unwrap());
        user
    }

    pub async fn connect(&self, address: SocketAddr) -> Result<Connection, Error> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let stream = self.tls.connect("kubernetes".try_into()?, socket).await?;
        // Go's windows.
        let (sender, driver) = h2::client::Builder::new()
            .initial_window_size(4 << 20)
            .initial_connection_window_size(1 << 30)
            .handshake(stream)
            .await?;
        // If it fails, so do the requests on it.
        tokio::spawn(driver);
        let headers = self.headers.clone();
        Ok(Connection { sender, headers })
    }

    fn new(tls: TlsConnector) -> Self {
        let headers = [(USER_AGENT, AGENT), (ACCEPT, "application/json, */*")];
        let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
        Self { tls, headers: HeaderMap::from_iter(headers) }
    }
}

/// Clones share it, and it closes with the last of them.
#[derive(Clone)]
pub struct Connection {
    sender: SendRequest<Bytes>,
    headers: HeaderMap,
}

impl Connection {
    pub async fn get(&self, document: &Document) -> Result<(), Error> {
        let mut body = self.open(&document.path).await?;
        body.expect(&document.body).await?;
        body.expect_end().await
    }

    /// A watch as an informer opens it.
    pub async fn watch(&self, version: u64) -> Result<Body, Error> {
        let query = format!(
            "allowWatchBookmarks=true&resourceVersion={version}&timeoutSeconds=600&watch=true"
        );
        self.open(&format!("{COLLECTION}?{query}")).await
    }

    async fn open(&self, path: &str) -> Result<Body, Error> {
        let mut request = Request::get(format!("https://kubernetes{path}")).body(())?;
        *request.headers_mut() = self.headers.clone();
        let (response, _) = self.sender.clone().ready().await?.send_request(request, true)?;
        let response = response.await?;
        match response.status() {
            StatusCode::OK => Ok(Body(response.into_body())),
            status => Err(format!("GET {path} answered {status}").into()),
        }
    }
}

pub struct Body(RecvStream);

impl Body {
    /// Reads exactly `expected`, which must be all that has been sent so far.
    pub async fn expect(&mut self, mut expected: &[u8]) -> Result<(), Error> {
        while !expected.is_empty() {
            let chunk = self.0.data().await.ok_or("an answer ended early")??;
            self.0.flow_control().release_capacity(chunk.len())?;
            expected = expected.strip_prefix(&chunk[..]).ok_or("an answer was altered")?;
        }
        Ok(())
    }

    async fn expect_end(mut self) -> Result<(), Error> {
        while let Some(chunk) = self.0.data().await {
            if !chunk?.is_empty() {
                return Err("an answer was too long".into());
            }
        }
        Ok(())
    }
}
