//! What is known of a backend beyond its health, and how backends come and go.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;

use super::cluster::Cluster;
use super::report::Record;
use crate::config::address::BackendAddress;
use crate::policy::ids::{BackendId, MOST_BACKENDS};
use crate::policy::roster::Membership;

pub const NOT_CHECKED: &str = "it has not been checked yet";

/// Whoever holds one keeps its slot from going to another backend, so that the end of a slow dial
/// cannot be taken for the newcomer's.
pub struct Backend {
    pub address: BackendAddress,
    pub(super) membership: Cell<Membership>,
    /// Where the last probe connected, and so where traffic goes.
    pub(super) resolved: Cell<Option<SocketAddr>>,
    pub probe_due: Notify,
    pub canary_due: Notify,
    pub probe_took: Cell<Option<Duration>>,
    /// Why it gets no certificate traffic, with the remedy.
    pub distrust: RefCell<String>,
    pub(super) record: RefCell<Record>,
}

impl Backend {
    /// `None` for a name that has not led anywhere yet.
    pub fn location(&self) -> Option<SocketAddr> {
        match self.address {
            BackendAddress::Ip(address) => Some(address),
            BackendAddress::Name(..) => self.resolved.get(),
        }
    }
}

impl Cluster {
    pub fn backend(&self, id: BackendId) -> Rc<Backend> {
        self.backends.borrow()[id.index()].clone()
    }

    pub fn find(&self, address: &BackendAddress) -> Option<BackendId> {
        self.fleet().ids().find(|&id| self.backend(id).address == *address)
    }

    /// Makes these the backends, in this order, and returns the new ones. One that finds no free
    /// slot is left for the next call.
    pub fn set_backends(&self, wanted: &[(BackendAddress, Membership)]) -> Vec<BackendId> {
        for id in self.fleet().ids() {
            self.backend(id).membership.set(Membership::Removed);
        }
        let (mut order, mut admitted) = (Vec::new(), Vec::new());
        for (address, membership) in wanted.iter().take(MOST_BACKENDS) {
            let admit = || self.admit(address).inspect(|&id| admitted.push(id));
            if let Some(id) = self.find(address).or_else(admit) {
                self.backend(id).membership.set(*membership);
                order.push(id);
            }
        }
        self.change_fleet(|fleet| fleet.arrange(&order));
        for id in order {
            self.place(id, self.backend(id).resolved.get().as_slice());
        }
        admitted
    }

    fn admit(&self, address: &BackendAddress) -> Option<BackendId> {
        let (mut backends, mut fleet) = (self.backends.borrow_mut(), self.fleet.borrow_mut());
        let is_free = |id: &BackendId| {
            !fleet.contains(*id)
                && backends.get(id.index()).is_none_or(|last| Rc::strong_count(last) == 1)
        };
        let id = BackendId::all(MOST_BACKENDS).find(is_free)?;
        let backend = Rc::new(Backend {
            address: address.clone(),
            membership: Cell::new(Membership::Removed),
            resolved: Cell::new(None),
            probe_due: Notify::new(),
            canary_due: Notify::new(),
            probe_took: Cell::new(None),
            distrust: NOT_CHECKED.to_owned().into(),
            record: Record::new().into(),
        });
        match backends.get_mut(id.index()) {
            Some(slot) => *slot = backend,
            None => backends.push(backend),
        }
        fleet.admit(id);
        tracing::info!(backend = address.to_string(), "backend added");
        Some(id)
    }
}
