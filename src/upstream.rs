//! The apiservers as the data thread sees them: their health, and connections to them.

pub mod cluster;
mod connection;
pub mod dial;
mod liveness;
pub mod pool;
pub mod report;
pub mod usage;
