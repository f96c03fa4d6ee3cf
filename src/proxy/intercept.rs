//! The listener for connections that were meant for the local apiserver's port.
//!
//! The [`port`] admits a connection. [`Interceptor::serve`] reads its TLS hello, and `policy::intercept`
//! says where it goes: mostly into `http` mode, as a [`connection`], and otherwise through a
//! [`splice`] or a `tcp` relay. [`named_certificates`] knows the names that call for a relay.
//!
//! Anything in the cluster can reach this port, and must not starve the node's own components. So
//! the interceptor has its own [`HttpProxy`], with its own limits, queue, memory and pool, and its
//! work gets only a [`time_slice`] of the thread. [`sources`] keeps its clients from starving each
//! other.

pub mod connection;
mod named_certificates;
mod port;
mod sources;
mod splice;
mod time_slice;

use std::pin::pin;
use std::rc::Rc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use self::connection::Connection;
use self::named_certificates::NamedCertificates;
use self::port::Arrival;
pub use self::port::InterceptedPort;
pub use self::sources::Share;
use self::time_slice::TimeSlice;
use super::handshake_failures::Reason;
use super::http::{HANDSHAKE_TIMEOUT, HttpProxy, server};
use super::permit::ConnectionPermit;
use super::tcp;
use crate::config::Mode;
use crate::config::keys::ListenerIdentity;
use crate::net::network::Socket;
use crate::net::read_ahead::ReadAhead;
use crate::policy::intercept::{Origin, Route, name_to_check, route};
use crate::tls::hello::{ClientHello, HelloReader, NotHello, mark_relayed};
use crate::tls::server::peer_check_acceptor;

/// What one thread serves intercepted connections with.
pub struct Interceptor {
    pub http_proxy: &'static HttpProxy,
    pub port: &'static InterceptedPort,
    shard_index: usize,
    time_slice: TimeSlice,
    /// Places in the time slice's queue, so that open connections never wait behind a whole flood.
    handshakes: Semaphore,
    named_certificates: NamedCertificates<'static>,
}

impl Interceptor {
    pub fn new(
        http_proxy: &'static HttpProxy,
        port: &'static InterceptedPort,
        shard_index: usize,
    ) -> Self {
        Self {
            http_proxy,
            port,
            shard_index,
            time_slice: TimeSlice::default(),
            handshakes: Semaphore::new(HANDSHAKES_AT_ONCE),
            named_certificates: NamedCertificates::new(&port.known_names),
        }
    }

    pub async fn serve(
        &'static self,
        mut socket: Socket,
        mut permit: ConnectionPermit,
        arrival: Arrival,
    ) {
        let (proxy, source) = (self.http_proxy.shared, arrival.connection_share.source().clone());
        let (origin, deadline) = (source.origin.load(), Instant::now() + HANDSHAKE_TIMEOUT);
        let failures = &proxy.handshake_failures;
        let (hello, mut bytes) = match timeout_at(deadline, Box::pin(read_hello(&mut socket))).await
        {
            Ok(Ok(read)) => read,
            Ok(Err(reason)) => {
                return failures.report(arrival.peer, reason, "no whole TLS hello came");
            }
            Err(_) => return failures.report_timeout(arrival.peer),
        };
        let usual = proxy.cluster.config().keys.backends.name().to_str().into_owned();
        let mut has_own_certificate = false;
        if let Some(name) = name_to_check(&hello, origin, &usual) {
            let Ok(_turn) = timeout_at(deadline, source.turns[self.shard_index].lock()).await
            else {
                return;
            };
            let check = Box::pin(self.named_certificates.has(proxy.cluster, name));
            has_own_certificate = self.time_slice.run(check).await;
        }
        let route = route(&hello, origin, has_own_certificate);
        if let Route::Terminate { is_pinned } = route {
            let stream = || ReadAhead::rewound(socket, &bytes);
            return Box::pin(self.terminate(stream, permit, arrival, &hello, is_pinned, deadline))
                .await;
        }

        proxy.counters.tcp_connections.increment(1);
        let Arrival { peer, handshake_share, connection_share: _share, .. } = arrival;
        permit._in_mode = proxy.totals.tcp_clients.track();
        drop(handshake_share);
        if route == Route::Splice {
            return splice::serve(proxy.cluster, socket, bytes).await;
        }
        mark_relayed(&mut bytes);
        tcp::serve(proxy, socket, || bytes, peer, permit).await;
    }

    /// `stream` takes a large buffer, so it is called only once the handshake has its turn.
    async fn terminate(
        &'static self,
        stream: impl FnOnce() -> ReadAhead,
        permit: ConnectionPermit,
        arrival: Arrival,
        hello: &ClientHello,
        is_pinned: bool,
        deadline: Instant,
    ) {
        let source = arrival.connection_share.source().clone();
        // Each source has one handshake in the queue, so they take turns.
        let turn = async {
            (source.turns[self.shard_index].lock().await, self.handshakes.acquire().await)
        };
        let Ok(turn) = timeout_at(deadline, turn).await else {
            return self.port.turned_away(&source);
        };
        let config = self.http_proxy.shared.cluster.config();
        let ListenerIdentity::FrontProxy(keys) = config.keys.listener_identity(Mode::Http) else {
            return;
        };
        let mut acceptor = keys.acceptor.clone();
        if hello.is_peer_check && config.intercept.is_some_and(|it| it.publish) {
            acceptor = peer_check_acceptor(&acceptor);
            if source.origin.load() == Origin::Peer {
                self.port.last_peer_check.store(Some(Instant::now()));
                self.port.peer_checked.notify_waiters();
            }
        }
        self.http_proxy.shared.counters.http_connections.increment(1);
        let Arrival { peer, dialed, connection_share, handshake_share: _share } = arrival;
        let connection = Rc::new(Connection::new(self, connection_share, dialed, is_pinned));
        let mut handshake = pin!(server::serve(
            self.http_proxy,
            acceptor,
            stream(),
            peer,
            permit,
            Some(connection)
        ));
        // The first step has the signature, which is nearly all of the cost.
        let first_step = self.time_slice.step(handshake.as_mut()).await;
        drop(turn);
        if first_step.is_pending() {
            self.time_slice.run(handshake).await;
        }
    }
}

/// With all the bytes that were read.
async fn read_hello(socket: &mut Socket) -> Result<(ClientHello, Vec<u8>), Reason> {
    let (mut reader, mut piece) = (HelloReader::default(), [0; 2048]);
    loop {
        let length = socket.read(&mut piece).await.ok().filter(|&length| length > 0);
        let length =
            length.ok_or(if reader.bytes.is_empty() { Reason::NoHello } else { Reason::Closed })?;
        match reader.feed(&piece[..length]) {
            Ok(None) => {}
            Ok(Some(hello)) => return Ok((hello, reader.bytes)),
            Err(NotHello { alert }) => {
                let _ = socket.write_all(&alert).await;
                return Err(Reason::Protocol);
            }
        }
    }
}

const HANDSHAKES_AT_ONCE: usize = 8;
