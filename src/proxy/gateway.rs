//! `http` mode: terminates TLS and hands the connection to the driver for its protocol.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::client::Client;
use super::door::{RESERVE_STAY, Seat};
use super::refresh::Refresher;
use super::tally::Tally;
use super::{Proxy, http1, http2};
use crate::net::read_ahead::ReadAhead;
use crate::policy::retry::{Budget, DeadGroups};
use crate::upstream::pool::Pool;

pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// As much as an apiserver takes.
pub const LARGEST_HEAD: usize = 1 << 20;

/// What all clients of `http` mode share.
pub struct Gateway {
    pub proxy: &'static Proxy,
    pub pool: Pool,
    /// Requests and watches in progress.
    pub(super) requests: Tally,
    pub(super) budget: RefCell<Budget>,
    pub(super) dead_groups: RefCell<DeadGroups>,
    /// A permit for each byte of request bodies that is kept for a resend.
    pub(super) replay_memory: Semaphore,
    /// Paces watches that move, so that the apiserver they move to still has time for leases.
    pub(super) moves: Semaphore,
    pub(super) refresher: Refresher,
    pub(super) last_end_logged: Cell<Option<Instant>>,
}

impl Gateway {
    pub fn new(proxy: &'static Proxy) -> Self {
        Self {
            proxy,
            pool: Pool::new(proxy.cluster),
            requests: Tally::default(),
            budget: Budget::new(Instant::now()).into(),
            dead_groups: RefCell::default(),
            replay_memory: Semaphore::new(REPLAY_MEMORY),
            moves: Semaphore::new(MOVES_AT_ONCE),
            refresher: Refresher::default(),
            last_end_logged: Cell::new(None),
        }
    }

    pub(super) async fn serve(&'static self, socket: TcpStream, peer: IpAddr, seat: Seat) {
        let Some(acceptor) =
            self.proxy.cluster.config().keys.http.as_ref().map(|keys| keys.acceptor.clone())
        else {
            return;
        };
        let patience = if seat.in_reserve { RESERVE_STAY } else { HANDSHAKE_TIMEOUT };
        let Ok(Ok(tls)) = timeout(patience, acceptor.accept(ReadAhead::new(socket))).await else {
            return;
        };
        let (session, seat) = (tls.get_ref().1, Rc::new(seat));
        let chain = session.peer_certificates().unwrap_or_default();
        let client = Rc::new(Client::new(self, chain, peer, &seat));
        // A task of its own, so that a connection keeps the state of one protocol and no handshake.
        match session.alpn_protocol() {
            Some(b"h2") => spawn_local(http2::serve(client, tls, seat)),
            _ => spawn_local(http1::serve(client, tls, seat)),
        };
    }
}

const REPLAY_MEMORY: usize = 64 << 20;
const MOVES_AT_ONCE: usize = 64;
