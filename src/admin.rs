//! The admin and metrics listeners. They run on the admin thread, so that a scrape delays no
//! request, and a stuck data thread can still be reported.

mod published;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use self::published::Published;
use crate::net::network::Socket;
use crate::net::relay::Stream;
use crate::net::sk_lookup::Target;
use crate::net::{socket, tcp_table};
use crate::status::Status;
use crate::status::incident::Incidents;
use crate::status::top::Top;
use crate::telemetry::Metrics;
use crate::text;

/// The admin server: the metrics, and the documents that the main thread publishes.
pub struct Admin {
    metrics: Metrics,
    pub status: Published<Status>,
    pub incidents: Published<Incidents>,
    pub top: Published<Top>,
}

/// Which routes a listener serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routes {
    All,
    MetricsOnly,
}

/// The client's address and ours.
type Ends = (SocketAddr, SocketAddr);

impl Admin {
    pub fn new(metrics: Metrics) -> Self {
        Self {
            metrics,
            status: Published::default(),
            incidents: Published::default(),
            top: Published::default(),
        }
    }

    pub async fn keep_tidy(&self) {
        loop {
            sleep(TIDY_INTERVAL).await;
            self.metrics.tidy();
        }
    }

    pub async fn serve(&'static self, listener: Arc<TcpListener>, routes: Routes) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = room.clone().acquire_owned().await {
            let (stream, _) = socket::accept(&listener).await;
            tokio::spawn(async move {
                self.serve_connection(Socket::Tcp(stream), routes).await;
                drop(permit);
            });
        }
    }

    pub async fn serve_connection(&self, socket: Socket, routes: Routes) {
        let ends = socket.socket().and_then(|it| it.peer_addr().ok().zip(it.local_addr().ok()));
        let service = service_fn(|request| async move {
            Ok::<_, Infallible>(self.answer(&request.map(drop), routes, ends).await)
        });
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        let _ = server.serve_connection(TokioIo::new(socket), service).await;
    }

    async fn answer(
        &self,
        request: &Request<()>,
        routes: Routes,
        ends: Option<Ends>,
    ) -> Response<String> {
        let verdict = |good| if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        let mut content_type = PLAIN;
        let (code, body) = match (request.uri().path(), routes) {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, "this listener is read-only\n".to_owned())
            }
            ("/metrics", _) => {
                content_type = "text/plain; version=0.0.4; charset=utf-8";
                (StatusCode::OK, self.metrics.render(&self.full_status().await))
            }
            (_, Routes::MetricsOnly) => (StatusCode::NOT_FOUND, "try /metrics\n".to_owned()),
            ("/livez", _) => {
                let (_, runs) = self.status.read().await;
                (verdict(runs), if runs { "ok\n" } else { "a data thread is stuck\n" }.to_owned())
            }
            ("/readyz", _) => {
                let (status, runs) = self.status.read().await;
                let lines = status.backends.iter().map(|backend| {
                    format!("{} {}: {}\n", backend.address, backend.state, backend.why)
                });
                (verdict(runs && status.ready), lines.collect())
            }
            ("/status", _) => return json(StatusCode::OK, &self.full_status().await),
            ("/top", _) if is_privileged(ends) => {
                return json(StatusCode::OK, &*self.top.read().await.0);
            }
            ("/top", _) => {
                let message = "only root, or apilane's own user, may see who calls, and only on apilane's own node";
                return json(StatusCode::FORBIDDEN, &serde_json::json!({ "message": message }));
            }
            ("/incidents", _) => return json(StatusCode::OK, &*self.incidents.read().await.0),
            _ => (
                StatusCode::NOT_FOUND,
                "try /livez, /readyz, /status, /incidents, /top or /metrics\n".to_owned(),
            ),
        };
        response(code, content_type, body)
    }

    /// With what takes too long to find out on the main thread.
    async fn full_status(&self) -> Status {
        let mut status = Arc::unwrap_or_clone(self.status.read().await.0);
        if let Some(intercept) = &mut status.intercept
            && let Some(port) = intercept.port
        {
            let target = Target { port, address: intercept.bind_address };
            let accepted = tcp_table::read("/proc/self".as_ref())
                .filter(|row| row.is_established && row.inode != 0 && row.local.port() == port)
                .filter(|row| target.matches(row.remote.ip(), row.local.ip()));
            intercept.direct_connections = accepted.count().saturating_sub(intercept.connections);
        }
        status
    }
}

/// Whether the client is a user who could read our keys anyway.
fn is_privileged(ends: Option<Ends>) -> bool {
    let owner = ends.and_then(|(client, ours)| tcp_table::owner(client, ours));
    owner.is_some_and(|uid| uid == 0 || uid == rustix::process::geteuid().as_raw())
}

fn json(code: StatusCode, document: &impl serde::Serialize) -> Response<String> {
    match serde_json::to_string_pretty(document) {
        Ok(json) => response(code, "application/json", text::escaped(&json).into_owned() + "\n"),
        Err(error) => response(StatusCode::INTERNAL_SERVER_ERROR, PLAIN, error.to_string()),
    }
}

fn response(code: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

const PLAIN: &str = "text/plain; charset=utf-8";
const MAX_CONNECTIONS: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const TIDY_INTERVAL: Duration = Duration::from_secs(2);
