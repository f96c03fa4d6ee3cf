//! The admin listener. It runs on the control thread, so that a scrape delays no request.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::net::socket;
use crate::upstream::report::SharedStatus;

#[derive(Clone)]
pub struct Admin {
    pub status: SharedStatus,
    pub metrics: PrometheusHandle,
}

impl Admin {
    pub async fn serve(self, listener: TcpListener) {
        let room = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(permit) = room.clone().acquire_owned().await {
            let (stream, _) = socket::accept(&listener).await;
            let admin = self.clone();
            tokio::spawn(async move {
                let service = service_fn(|request| {
                    std::future::ready(Ok::<_, Infallible>(admin.answer(&request)))
                });
                let mut server = http1::Builder::new();
                server.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
                let _ = server.serve_connection(TokioIo::new(stream), service).await;
                drop(permit);
            });
        }
    }

    fn answer<B>(&self, request: &Request<B>) -> Response<String> {
        let mut content_type = "text/plain; charset=utf-8";
        let (status, body) = match request.uri().path() {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, "the admin listener is read-only\n".to_owned())
            }
            "/livez" => (StatusCode::OK, "ok\n".to_owned()),
            "/readyz" => {
                let status = self.status.load();
                (
                    if status.usable { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
                    status.backends.clone(),
                )
            }
            "/metrics" => {
                content_type = "text/plain; version=0.0.4; charset=utf-8";
                (StatusCode::OK, self.metrics.render())
            }
            _ => (StatusCode::NOT_FOUND, "try /livez, /readyz or /metrics\n".to_owned()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }
}

const MOST_CONNECTIONS: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
