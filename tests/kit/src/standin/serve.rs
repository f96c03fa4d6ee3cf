//! A stand-in's connections: HTTP/2 and HTTP/1.1, and the faults that strike at that level.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::Instant;
use tokio_rustls::server::TlsStream;

use super::answer::Body;
use super::auth::{Peer, authenticate};
use super::{Answer, CountGuard, Fault, Incarnation, Seen, Shutdown, User, api};
use crate::Error;
use crate::network::Socket;

pub(super) async fn serve(socket: Socket, incarnation: Arc<Incarnation>) -> Result<(), Error> {
    let shared = &incarnation.shared;
    let _open = CountGuard::new(&shared.counters.connections);
    let tls = shared.acceptor.accept(socket).await.inspect_err(|_| {
        shared.counters.failed_handshakes.fetch_add(1, SeqCst);
    })?;
    let session = tls.get_ref().1;
    let connection = Arc::new(Connection {
        id: shared.counters.accepted.fetch_add(1, SeqCst),
        peer: shared.authenticator.peer(session.peer_certificates().unwrap_or_default()),
        incarnation: incarnation.clone(),
    });
    match session.alpn_protocol() {
        Some(b"h2") => connection.serve_http2(tls).await,
        _ => connection.serve_http1(tls).await,
    }
}

/// One client's connection, after its handshake.
struct Connection {
    id: usize,
    peer: Option<Peer>,
    incarnation: Arc<Incarnation>,
}

/// What becomes of one request.
enum Outcome {
    Answer {
        answer: Answer,
        go_away: bool,
    },
    Reset(Reason),
    HangConnection,
    /// With a GOAWAY first, whose last id is this many streams before the request's.
    Close {
        streams_back: Option<u32>,
    },
}

/// What an HTTP/2 stream asks of its connection.
enum Command {
    GoAway,
    Hang,
    Close { last_id: Option<u32> },
}

impl Connection {
    async fn exchange(&self, head: Parts, body: Bytes) -> Outcome {
        let seen = Arc::new(Seen {
            at: Instant::now(),
            user: authenticate(self.peer.as_ref(), &head.headers, &self.incarnation.settings()),
            connection: self.id,
            peer: self.peer.as_ref().map(|peer| peer.name.clone()),
            certificate: self.peer.as_ref().map(|peer| peer.certificate.clone()),
            head,
            body,
        });
        // UnauthenticatedHTTP2DOSMitigation, and Go's rendering of `Connection: close`.
        let go_away = seen.user.as_ref().is_none_or(User::is_anonymous)
            || *self.incarnation.shutdown.borrow() == Some(Shutdown::RetryAfter);
        let fault = match self.incarnation.shared.record(&seen) {
            Some(Fault::Answer(answer)) => return Outcome::Answer { answer, go_away },
            Some(Fault::Refuse) => return Outcome::Reset(Reason::REFUSED_STREAM),
            Some(Fault::GoAwayWithoutRunning) => {
                return Outcome::Close { streams_back: Some(1) };
            }
            Some(Fault::Hang) => pending().await,
            Some(Fault::HangConnection) => return Outcome::HangConnection,
            Some(Fault::Hold(release)) => {
                // It is past the shutdown filter already.
                let _ = release.await;
                let answer = api::run(&self.incarnation, &seen).await;
                return Outcome::Answer { answer, go_away };
            }
            other => other,
        };
        let answer = api::handle(&self.incarnation, &seen).await;
        match fault {
            Some(Fault::RunThenGoAwayAndClose) => Outcome::Close { streams_back: Some(0) },
            Some(Fault::RunThenClose) => Outcome::Close { streams_back: None },
            Some(Fault::RunThenReset) => Outcome::Reset(Reason::INTERNAL_ERROR),
            Some(Fault::RunAndGoAway) => Outcome::Answer { answer, go_away: true },
            _ => Outcome::Answer { answer, go_away },
        }
    }

    async fn port_closed(&self) {
        let mut shutdown = self.incarnation.shutdown.subscribe();
        let _ = shutdown.wait_for(|how| *how == Some(Shutdown::ClosePort)).await;
    }

    async fn serve_http1(self: Arc<Self>, tls: TlsStream<Socket>) -> Result<(), Error> {
        let service = service_fn(|request| self.clone().http1_request(request));
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.max_buf_size(2 << 20).max_headers(2000);
        let mut served =
            Box::pin(builder.serve_connection(TokioIo::new(tls), service).with_upgrades());
        tokio::select! {
            result = &mut served => return Ok(result?),
            () = self.port_closed() => served.as_mut().graceful_shutdown(),
        }
        Ok(served.await?)
    }

    async fn http1_request(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, Error> {
        let upgrade = hyper::upgrade::on(&mut request);
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let Outcome::Answer { answer, .. } = self.exchange(head, body).await else {
            return Err("a fault closes the connection".into());
        };
        if answer.0.status() == StatusCode::SWITCHING_PROTOCOLS {
            spawn_local(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await?));
                tokio::io::copy(&mut from, &mut to).await?;
                Ok::<_, Error>(to.shutdown().await?)
            });
        }
        Ok(answer.0)
    }

    async fn serve_http2(self: Arc<Self>, mut tls: TlsStream<Socket>) -> Result<(), Error> {
        // Go sends its GOAWAY once, to the connections that have finished their handshake.
        let mut awaits_goaway = self.incarnation.shutdown.borrow().is_none();
        let mut http2 = h2::server::Builder::new()
            .max_concurrent_streams(100)
            .initial_window_size(256 << 10)
            .initial_connection_window_size(25 << 20)
            .max_header_list_size(1 << 20)
            // Go does not punish a client for cancelling.
            .max_pending_accept_reset_streams(usize::MAX)
            .max_local_error_reset_streams(None)
            .handshake(&mut tls)
            .await?;
        let (commands, mut received) = mpsc::unbounded_channel();
        let last_id = loop {
            let command = tokio::select! {
                stream = http2.accept() => {
                    let Some(stream) = stream else { return Ok(()) };
                    let (request, respond) = stream?;
                    spawn_local(self.clone().http2_request(request, respond, commands.clone()));
                    continue;
                }
                Some(command) = received.recv() => command,
                () = self.port_closed(), if awaits_goaway => Command::GoAway,
            };
            match command {
                Command::GoAway => http2.graceful_shutdown(),
                Command::Hang => pending().await,
                Command::Close { last_id } => break last_id,
            }
            awaits_goaway = false;
        };
        // h2 cannot be told which last id to send, so this frame is written by hand.
        drop(http2);
        if let Some(last_id) = last_id {
            let (header, no_error) = ([0, 0, 8, 7, 0, 0, 0, 0, 0], [0; 4]);
            tls.write_all(&[&header[..], &last_id.to_be_bytes(), &no_error].concat()).await?;
            tls.shutdown().await?;
            // Closing with unread bytes would send a reset that could overtake the frame.
            tokio::io::copy(&mut tls, &mut tokio::io::sink()).await?;
        }
        Ok(())
    }

    async fn http2_request(
        self: Arc<Self>,
        request: Request<RecvStream>,
        mut respond: SendResponse<Bytes>,
        commands: mpsc::UnboundedSender<Command>,
    ) -> Result<(), Error> {
        let (head, mut upload) = request.into_parts();
        let mut body = Vec::new();
        while let Some(chunk) = upload.data().await.transpose()? {
            upload.flow_control().release_capacity(chunk.len())?;
            body.extend_from_slice(&chunk);
        }
        // A cancelled request still runs, as a write that has reached etcd does.
        match self.exchange(head, body.into()).await {
            Outcome::Answer { answer, go_away } => {
                if go_away {
                    commands.send(Command::GoAway)?;
                }
                send_http2(answer, respond).await?;
            }
            Outcome::Reset(reason) => respond.send_reset(reason),
            Outcome::HangConnection => {
                commands.send(Command::Hang)?;
                commands.closed().await;
            }
            Outcome::Close { streams_back } => {
                let id = respond.stream_id().as_u32();
                commands.send(Command::Close {
                    last_id: streams_back.map(|back| id.saturating_sub(2 * back)),
                })?;
                // Dropping the stream any sooner would reset it.
                commands.closed().await;
            }
        }
        Ok(())
    }
}

async fn send_http2(answer: Answer, mut respond: SendResponse<Bytes>) -> Result<(), Error> {
    let (head, mut body) = answer.0.into_parts();
    let mut stream = respond.send_response(Response::from_parts(head, ()), false)?;
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            _ = poll_fn(|cx| stream.poll_reset(cx)) => return Ok(()),
        };
        let Some(Ok(Ok(mut chunk))) = frame.map(|frame| frame.map(|frame| frame.into_data()))
        else {
            return Ok(stream.send_data(Bytes::new(), true)?);
        };
        while !chunk.is_empty() {
            stream.reserve_capacity(chunk.len());
            while stream.capacity() == 0 {
                poll_fn(|cx| stream.poll_capacity(cx)).await.ok_or("the stream is closed")??;
            }
            let part = chunk.split_to(stream.capacity().min(chunk.len()));
            stream.send_data(part, chunk.is_empty() && body.is_end_stream())?;
        }
        if body.is_end_stream() {
            return Ok(());
        }
    }
}
