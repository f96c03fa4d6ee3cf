//! The decisions. They are pure: no sockets, and the time is passed in.
//!
//! | Question | Module |
//! |---|---|
//! | What state is one backend in? | [`health`] |
//! | Which backend gets new work, and when must work leave one? | [`fleet`] |
//! | May a request be sent again? | [`retry`] |
//! | Where and from what position does a watch continue? | [`watch`] |
//! | At which moment is a drained `tcp` connection closed? | [`idle_limit`] |
//! | Which incident did a client suffer from? | [`incidents`] |
//! | When is a discovered backend forgotten? | [`discovered`] |
//! | Where does an intercepted connection go, and how much may its source hold? | [`intercept`] |
//! | When has an intercepted connection been idle, slow or noisy for too long? | [`watchdog`] |
//! | Which nodes does our EndpointSlice list? | [`publish`] |
//!
//! `simulation` tests the first four together.

pub mod dead_groups;
pub mod discovered;
pub mod fleet;
pub mod health;
pub mod idle_limit;
pub mod ids;
pub mod incidents;
pub mod intercept;
pub mod publish;
pub mod retry;
pub mod settings;
#[cfg(test)]
mod simulation;
pub mod tokens;
pub mod traffic_pattern;
pub mod watch;
pub mod watchdog;
