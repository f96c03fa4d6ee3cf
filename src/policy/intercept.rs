//! The decisions about the intercepted port: whether to take it, where each connection goes, and how
//! much one source may hold.

use std::time::Duration;

use super::fleet::Fleet;
use super::health::Trust;
use super::ids::BackendId;
use crate::tls::hello::ClientHello;

/// Why the local apiserver's clients would be worse off with us than without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoLocalBackend,
    /// Something answers on its port, but we cannot talk to it. The fault may well be ours.
    CannotConnect(BackendId),
    RejectsFrontProxy(BackendId),
}

/// The backend whose port to take. One that is stopped, starting or hung is the very reason to.
pub fn local_backend(fleet: &Fleet) -> Result<BackendId, Obstacle> {
    let id = fleet.local().ok_or(Obstacle::NoLocalBackend)?;
    match fleet.health(id) {
        health if health.has_connection_error() => Err(Obstacle::CannotConnect(id)),
        health if health.trust == Trust::Rejected => Err(Obstacle::RejectsFrontProxy(id)),
        _ => Ok(id),
    }
}

/// Where a connection comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    ThisNode,
    /// Another control-plane node.
    Peer,
    Other,
}

/// Where an intercepted connection goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// TLS passes through to the local apiserver, whatever its health.
    Splice,
    /// TLS passes through to any healthy apiserver, as in `tcp` mode.
    Relay,
    /// `http` mode. If it is pinned, its requests go only to the local apiserver.
    Terminate { is_pinned: bool },
}

/// The name for which the apiserver might have another certificate than ours, if that matters.
pub fn name_to_check<'a>(hello: &'a ClientHello, origin: Origin, usual: &str) -> Option<&'a str> {
    let name =
        hello.server_name.as_deref().filter(|&name| name != usual && name != LOOPBACK_CLIENT);
    name.filter(|_| route(hello, origin, false) != Route::Splice)
}

/// Whatever has been through another apilane stays on this node, so nothing can loop. Passing TLS
/// through hides a client's address from the audit log, so no client can have that for the asking.
pub fn route(hello: &ClientHello, origin: Origin, has_own_certificate: bool) -> Route {
    let is_pinned = hello.is_direct || hello.is_relayed;
    match origin {
        Origin::ThisNode | Origin::Peer if is_pinned => Route::Splice,
        Origin::ThisNode if hello.server_name.as_deref() == Some(LOOPBACK_CLIENT) => Route::Splice,
        _ if has_own_certificate && is_pinned => Route::Splice,
        _ if has_own_certificate => Route::Relay,
        _ => Route::Terminate { is_pinned },
    }
}

/// Whether a source that holds `own` of something may have one more, when all sources hold `all`.
///
/// A source may hold four times what is still free. So a load balancer that brings every client gets
/// four fifths of the limit, and sources that take all they can still leave room for a newcomer.
/// Control-plane nodes have a reserve beyond the limit.
pub fn has_room(own: usize, all: usize, limit: usize, origin: Origin) -> bool {
    let reserve = if origin == Origin::Other { 0 } else { limit / 16 };
    own < limit.saturating_add(reserve).saturating_sub(all).saturating_mul(4)
}

/// Whether to give the port back for [`LET_GO_FOR`], once we have had to turn a connection away.
///
/// A greedy source only costs itself. But the kubelet's probes and other apilanes share a
/// control-plane address with whatever is behind it, and a newcomer has done nothing.
pub fn must_let_go(origin: Origin, own_connections: usize) -> bool {
    origin != Origin::Other || own_connections == 0
}

pub const LET_GO_FOR: Duration = Duration::from_secs(30);

/// The name under which an apiserver dials itself. Every apiserver has a certificate for it.
const LOOPBACK_CLIENT: &str = "apiserver-loopback-client";

#[cfg(test)]
mod tests {
    use super::*;

    const ORIGINS: [Origin; 3] = [Origin::ThisNode, Origin::Peer, Origin::Other];

    fn named(name: &str) -> ClientHello {
        ClientHello { server_name: Some(name.to_owned()), ..ClientHello::default() }
    }

    #[test]
    fn what_came_through_another_apilane_never_leaves_this_node() {
        for (is_direct, is_relayed) in [(true, false), (false, true), (true, true)] {
            let hello = ClientHello { is_direct, is_relayed, ..named("api.example.com") };
            for (origin, has_own) in ORIGINS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
                let route = route(&hello, origin, has_own);
                assert!(matches!(route, Route::Splice | Route::Terminate { is_pinned: true }));
            }
        }
    }

    #[test]
    fn what_a_peer_has_relayed_is_not_judged_again() {
        let relayed = ClientHello { is_relayed: true, ..named("api.example.com") };
        assert_eq!(name_to_check(&relayed, Origin::Peer, "kubernetes"), None);
        assert_eq!(route(&relayed, Origin::Peer, false), Route::Splice);
    }

    #[test]
    fn no_mark_or_name_gets_a_pod_past_the_audit_log() {
        let marked = ClientHello { is_direct: true, is_relayed: true, ..named(LOOPBACK_CLIENT) };
        assert_eq!(name_to_check(&marked, Origin::Other, "kubernetes"), None);
        assert_eq!(route(&marked, Origin::Other, false), Route::Terminate { is_pinned: true });
        assert_eq!(route(&named(LOOPBACK_CLIENT), Origin::ThisNode, false), Route::Splice);
    }

    #[test]
    fn only_an_unusual_name_is_checked() {
        assert_eq!(name_to_check(&named("kubernetes"), Origin::Other, "kubernetes"), None);
        let mut public = named("api.example.com");
        assert_eq!(name_to_check(&public, Origin::Peer, "kubernetes"), Some("api.example.com"));
        // That is a peer's own check, which must not set off another.
        public.is_direct = true;
        assert_eq!(name_to_check(&public, Origin::Peer, "kubernetes"), None);
    }

    /// What each of so many sources holds once they have taken all that they can, in turns.
    fn flood(sources: usize, limit: usize) -> Vec<usize> {
        let (mut held, mut all) = (vec![0; sources], 0);
        while held.iter().any(|&own| has_room(own, all, limit, Origin::Other)) {
            for own in &mut held {
                let granted = usize::from(has_room(*own, all, limit, Origin::Other));
                (*own, all) = (*own + granted, all + granted);
            }
        }
        held
    }

    #[test]
    fn one_source_gets_most_and_a_flood_leaves_room() {
        assert_eq!(flood(1, 20_000), [16_000]);
        for sources in [1, 10, 1000] {
            assert!(has_room(0, flood(sources, 20_000).iter().sum(), 20_000, Origin::Other));
        }
        let all = flood(10_000, 20_000).iter().sum();
        assert!(
            !has_room(0, all, 20_000, Origin::Other) && has_room(100, all, 20_000, Origin::Peer)
        );
    }
}
