//! A network of its own for a benchmark in which apilane intercepts.

use std::net::Ipv4Addr;

use apilane_kit::namespace::Namespace;

/// apilane intercepts no loopback address.
pub const NODE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

/// Moves this process into an empty network, in which it has the address [`NODE`].
pub fn enter_network() {
    apilane_kit::real::enter_empty_network();
    Namespace::current().run(&format!("ip address add {NODE} dev lo"));
}
