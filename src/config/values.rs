//! The parts of the config that one key or table of the file settles alone.

use std::net::IpAddr;
use std::num::{NonZeroU16, NonZeroUsize};
use std::time::Duration;

use serde::Deserialize;

use super::address::BackendAddress;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Tcp,
    Http,
}

/// Where and how often to look for apiservers.
#[derive(Clone, Debug)]
pub struct Discovery {
    pub endpoints: bool,
    pub dns: Vec<BackendAddress>,
    pub interval: Duration,
    pub forget_after: Duration,
}

impl Discovery {
    /// The default.
    pub const INTERVAL: Duration = Duration::from_secs(10);
}

/// The config's `[intercept]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Intercept {
    /// `None` for the local apiserver's.
    pub port: Option<NonZeroU16>,
    /// As in the apiserver's `--bind-address`.
    pub bind_address: Option<IpAddr>,
    pub publish: bool,
    /// The size of the cluster. Only `install` reads it, for the pod's requests, which a slip
    /// of a digit would make larger than a node.
    #[serde(rename = "nodes")]
    pub _nodes: Option<Count<20_000>>,
}

/// A whole number from 1 to `MAX`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Count<const MAX: usize>(pub usize);

impl<const MAX: usize> TryFrom<toml::Value> for Count<MAX> {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let count = value.try_into().ok().filter(|count| (1..=MAX).contains(count));
        count.map(Self).ok_or(format!("write a whole number from 1 to {MAX}, without quotes"))
    }
}

/// The config's `[limits]` table.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub connections: NonZeroUsize,
    pub requests: NonZeroUsize,
    pub queued_requests: NonZeroUsize,
}

/// The config's `[log]` table.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub level: LogLevel,
    pub access: bool,
}

/// The form of a log line.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The least important lines that are logged.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Debug,
    #[default]
    Info,
    Warn,
    Error,
}

impl Default for Intercept {
    fn default() -> Self {
        Self { port: None, bind_address: None, publish: true, _nodes: None }
    }
}

impl Default for Limits {
    fn default() -> Self {
        let [connections, requests, queued_requests] =
            [20_000, 150_000, 4096].map(|limit| NonZeroUsize::new(limit).expect("it is not 0"));
        Self { connections, requests, queued_requests }
    }
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Http => "http",
        }
    }
}
