//! Our own requests, on kept-alive HTTP/1.1 connections. On HTTP/2 an apiserver would close the
//! connection after each anonymous one.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};

use crate::config::Config;
use crate::kube::front_proxy::User;
use crate::kube::{OWN_USER_AGENT, status};
use crate::policy::ids::BackendId;
use crate::tls::client::Connector;
use crate::upstream::cluster::Cluster;
use crate::upstream::dial::{Http1, Purpose};

pub const OWN_USER: &str = "system:apilane";

/// The ways in which apilane can identify itself, in the order in which it tries them.
pub struct Caller {
    pub cluster: &'static Cluster,
    credentials: Vec<(Credential, Connector)>,
    group: HeaderValue,
}

#[derive(Clone, PartialEq, Eq)]
enum Credential {
    FrontProxy,
    Kubeconfig { authorization: Option<HeaderValue> },
    Anonymous,
}

pub struct Answer {
    pub status: StatusCode,
    pub body: Bytes,
}

#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("{0}")]
    Dial(io::Error),
    #[error("the connection broke: {0}")]
    Lost(Box<dyn std::error::Error + Send + Sync>),
    #[error("no answer in time")]
    TimedOut,
}

pub struct Line {
    caller: &'static Caller,
    id: BackendId,
    purpose: Purpose,
    /// Who we say that we are, when it is as the front proxy.
    pub user: User,
    credential: usize,
    first_tried: Instant,
    connection: Option<Http1>,
}

impl Caller {
    pub fn new(cluster: &'static Cluster, config: &Config) -> Self {
        let keys = &config.keys;
        let front_proxy =
            keys.http.as_ref().map(|http| (Credential::FrontProxy, Some(&http.front_proxy)));
        let kubeconfig = keys.own.as_ref().map(|own| {
            (
                Credential::Kubeconfig { authorization: own.authorization.clone() },
                own.certificate.as_ref(),
            )
        });
        let credentials = [front_proxy, kubeconfig, Some((Credential::Anonymous, None))]
            .into_iter()
            .flatten()
            .map(|(credential, key)| (credential, keys.backends.connector(key, "http/1.1")));
        Self { cluster, credentials: credentials.collect(), group: config.own_group.clone() }
    }

    /// Probes need no group, so they assert none.
    pub fn line(&'static self, id: BackendId, purpose: Purpose) -> Line {
        let user = User {
            name: HeaderValue::from_static(OWN_USER),
            groups: Vec::from_iter((purpose != Purpose::Probe).then(|| self.group.clone())),
            uid: None,
            credential_id: None,
        };
        Line {
            caller: self,
            id,
            purpose,
            user,
            credential: 0,
            first_tried: Instant::now(),
            connection: None,
        }
    }

    /// Reads one of the cluster's settings with the first credentials that are allowed to.
    pub async fn read(&'static self, id: BackendId, path: &str) -> Result<Answer, LineError> {
        let mut line = self.line(id, Purpose::Own);
        loop {
            let answer = line.send(Method::GET, path, "", READ_TIMEOUT).await?;
            let denied = matches!(answer.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
            if !denied || !line.use_next_credential() || line.is_anonymous() {
                return Ok(answer);
            }
        }
    }
}

impl Answer {
    /// For a log line or an error.
    pub fn summary(&self) -> String {
        status::summary(self.status, &self.body)
    }
}

impl Line {
    pub fn is_anonymous(&self) -> bool {
        self.caller.credentials[self.credential].0 == Credential::Anonymous
    }

    /// Moves on to the next credentials while they are not recognised.
    pub async fn get(&mut self, path: &str, timeout: Duration) -> Result<Answer, LineError> {
        loop {
            let answer = self.send(Method::GET, path, "", timeout).await?;
            if answer.status != StatusCode::UNAUTHORIZED {
                return Ok(answer);
            }
            if !self.use_next_credential() {
                if self.credential > 0 && self.first_tried.elapsed() > START_OVER_AFTER {
                    self.start_over();
                }
                return Ok(answer);
            }
        }
    }

    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        json: &'static str,
        timeout: Duration,
    ) -> Result<Answer, LineError> {
        // A probe must learn that its connection was lost. For the others, a new one will do.
        let is_usable = |kept: &Http1| self.purpose == Purpose::Probe || !kept.sender.is_closed();
        let mut connection = match self.connection.take().filter(is_usable) {
            Some(connection) => connection,
            None => {
                let connector = &self.caller.credentials[self.credential].1;
                self.caller
                    .cluster
                    .connect_http1(self.id, connector, self.purpose)
                    .await
                    .map_err(LineError::Dial)?
            }
        };
        let exchange = async {
            connection.sender.ready().await?;
            let (head, body) = connection
                .sender
                .send_request(self.request(method, path, json)?)
                .await?
                .into_parts();
            Ok((head, Limited::new(body, LARGEST_ANSWER).collect().await?.to_bytes()))
        };
        let (head, body) = tokio::time::timeout(timeout, exchange)
            .await
            .map_err(|_| LineError::TimedOut)?
            .map_err(LineError::Lost)?;
        if head.headers.get(header::CONNECTION).is_none_or(|value| value != "close") {
            self.connection = Some(connection);
        }
        Ok(Answer { status: head.status, body })
    }

    /// Resolves when the idle connection is closed under us.
    pub async fn lost(&mut self) {
        match &mut self.connection {
            Some(connection) => drop((&mut connection.driver).await),
            None => std::future::pending().await,
        }
        self.start_over();
    }

    fn start_over(&mut self) {
        (self.credential, self.first_tried, self.connection) = (0, Instant::now(), None);
    }

    fn use_next_credential(&mut self) -> bool {
        let has_next = self.credential + 1 < self.caller.credentials.len();
        if has_next {
            (self.credential, self.connection) = (self.credential + 1, None);
        }
        has_next
    }

    fn request(
        &self,
        method: Method,
        path: &str,
        json: &'static str,
    ) -> http::Result<Request<Full<Bytes>>> {
        let cluster = self.caller.cluster;
        let mut request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::HOST, cluster.backend(self.id).address.to_string())
            .header(header::USER_AGENT, OWN_USER_AGENT)
            .header(header::ACCEPT, "application/json, */*")
            .body(Full::from(json))?;
        let headers = request.headers_mut();
        if !json.is_empty() {
            headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        match &self.caller.credentials[self.credential].0 {
            Credential::FrontProxy => {
                cluster.front_proxy.borrow().assert(&self.user, None, headers)
            }
            Credential::Kubeconfig { authorization: Some(token) } => {
                headers.insert(header::AUTHORIZATION, token.clone());
            }
            _ => {}
        }
        Ok(request)
    }
}

pub const READ_TIMEOUT: Duration = Duration::from_secs(2);
const START_OVER_AFTER: Duration = Duration::from_secs(10);
const LARGEST_ANSWER: usize = 4 << 20;
