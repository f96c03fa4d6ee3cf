//! Tests of timing: the whole data path, with its default timers, between clients and stand-in
//! apiservers. All of them run on a network in memory and on one paused clock, so a `sleep` here
//! takes no time, and a slow machine changes no result.
//!
//! Start at [`proxy`], which puts the proxy together.

/// Makes two tests of an `async fn(Mode)`.
macro_rules! in_both_modes {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn tcp() {
                super::paused(super::$name(super::Mode::Tcp));
            }

            #[test]
            fn http() {
                super::paused(super::$name(super::Mode::Http));
            }
        }
    )+};
}

mod balance;
mod certificates;
mod draining;
mod drains;
mod hangs;
mod health;
mod incidents;
mod intercept;
mod named_certificates;
mod outage;
mod overload;
mod proxy;
mod quiet_watches;
mod streams;
mod threads;
mod timers;
mod watches;

use tokio::runtime::Builder;
use tokio::task::LocalSet;

/// Three stand-ins on a network in memory.
type Cluster = apilane_kit::cluster::Cluster<proxy::InMemory>;

fn paused(test: impl Future<Output = ()>) {
    fastrand::seed(6445);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, test);
}
