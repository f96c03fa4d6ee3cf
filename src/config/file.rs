//! The TOML file's shape. Values are checked as they are read, so that an error has its line.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use rustls::pki_types::ServerName;
use serde::Deserialize;
use toml::Spanned;

use super::address::{BackendAddress, ListenAddress};
use super::error::{ConfigError, Origin, Setting};
use super::files::Files;
use super::values::{self, Count, Intercept, Limits, Log, Mode};
use crate::kube::front_proxy::HeaderNames;
use crate::kube::query;
use crate::kube::version::Minor;
use crate::policy::settings::{Settings, Skew};
use crate::tls::protocols::{self, MinVersion, Protocols, Suite};

/// The config file as it is written, before any check.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub backends: Vec<Spanned<BackendAddress>>,
    pub fallbacks: Vec<Spanned<BackendAddress>>,
    pub local_backend: Option<Spanned<String>>,
    pub mode: Option<Mode>,
    pub admin: Option<Spanned<ListenAddress>>,
    pub metrics: Option<Spanned<ListenAddress>>,
    pub kubeconfig: Option<Spanned<PathBuf>>,
    pub state_dir: Option<Spanned<PathBuf>>,
    pub shutdown_timeout: Option<Period>,
    pub threads: Option<Count<64>>,
    pub listener: Vec<Listener>,
    pub tls: Tls,
    pub identity: Identity,
    pub health: Health,
    pub failover: Failover,
    pub discovery: Discovery,
    pub intercept: Option<Spanned<Intercept>>,
    pub limits: Limits,
    pub log: Log,
}

/// One of the file's listeners.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listener {
    pub address: Spanned<ListenAddress>,
    pub mode: Option<Mode>,
}

/// The file's `[tls]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    pub pki_dir: Option<Spanned<PathBuf>>,
    pub server_name: Option<HostName>,
    pub ca: Option<Spanned<PathBuf>>,
    pub client_ca: Option<Spanned<PathBuf>>,
    pub serving_cert: Option<Spanned<PathBuf>>,
    pub serving_key: Option<Spanned<PathBuf>>,
    pub front_proxy_cert: Option<Spanned<PathBuf>>,
    pub front_proxy_key: Option<Spanned<PathBuf>>,
    pub front_proxy_allowed_names: Option<Vec<String>>,
    min_version: Option<TlsVersion>,
    cipher_suites: Vec<CipherSuite>,
}

/// The file's `[identity]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Identity {
    username_headers: Vec<Spanned<Header>>,
    group_headers: Vec<Spanned<Header>>,
    uid_headers: Vec<Spanned<Header>>,
    extra_header_prefixes: Vec<Spanned<Header>>,
    pub group: Option<Group>,
}

/// The file's `[health]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    interval: Option<Period>,
    pub ignore_checks: Vec<String>,
    rise: Option<NonZeroU32>,
    hold: Option<Delay>,
    return_after: Option<Delay>,
    patience: Option<Period>,
    down_after: Option<Period>,
    pub dial_timeout: Option<Period>,
}

/// The file's `[failover]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Failover {
    outage_wait: Option<Delay>,
    close_draining_after: Option<Delay>,
    skew: Option<Skew>,
    min_version: Option<Version>,
    pub warm_custom_resources: Option<bool>,
}

/// The file's `[discovery]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Discovery {
    endpoints: Option<bool>,
    pub dns: Vec<BackendAddress>,
    interval: Option<Period>,
    forget_after: Option<Delay>,
}

/// The file as it was read, for line numbers and relative paths.
#[derive(Default)]
pub struct Text {
    path: PathBuf,
    content: String,
}

impl Text {
    pub fn read(path: &Path, files: &Files) -> Result<Self, ConfigError> {
        match files.read_to_string(path) {
            Ok(content) => Ok(Self { path: path.to_owned(), content }),
            Err(error) => {
                let remedy = match error.kind() {
                    std::io::ErrorKind::PermissionDenied => "run this as root",
                    _ => "name a TOML file in UTF-8",
                };
                Err(Origin::Flag("--config")
                    .error(format!("cannot read {}: {error}: {remedy}", path.display())))
            }
        }
    }

    pub fn parse(&self) -> Result<File, ConfigError> {
        toml::from_str(&self.content).map_err(|error| {
            let (message, origin) =
                (error.message(), self.origin(error.span().unwrap_or_default().start));
            origin.error(
                remedy(message).map_or(message.to_owned(), |remedy| format!("{message}: {remedy}")),
            )
        })
    }

    pub fn locate<T: Clone>(&self, value: &Spanned<T>) -> Setting<T> {
        Setting { value: value.get_ref().clone(), origin: self.origin(value.span().start) }
    }

    pub fn path(&self, path: &Option<Spanned<PathBuf>>) -> Option<Setting<PathBuf>> {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        Some(self.locate(path.as_ref()?).map(|path| folder.join(path)))
    }

    fn origin(&self, offset: usize) -> Origin {
        let line = 1 + self.content.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Origin::Line(self.path.clone(), line)
    }
}

impl File {
    pub fn policy(&self) -> Settings {
        let (health, failover, default) = (&self.health, &self.failover, Settings::default());
        Settings {
            interval: health.interval.map(|period| period.0),
            rise: health.rise.map_or(default.rise, NonZeroU32::get),
            hold: health.hold.map_or(default.hold, |delay| delay.0),
            return_after: health.return_after.map_or(default.return_after, |delay| delay.0),
            patience: health.patience.map_or(default.patience, |period| period.0),
            down_after: health.down_after.map_or(default.down_after, |period| period.0),
            outage_wait: failover.outage_wait.map_or(default.outage_wait, |delay| delay.0),
            close_draining_after: failover
                .close_draining_after
                .map_or(default.close_draining_after, |delay| delay.0),
            skew: failover.skew.unwrap_or(default.skew),
            min_version: failover.min_version.map(|version| version.0),
        }
    }
}

impl Tls {
    pub fn protocols(&self) -> Protocols {
        let suites: Vec<_> = self.cipher_suites.iter().map(|suite| suite.0).collect();
        Protocols::new(self.min_version.map(|version| version.0).unwrap_or_default(), &suites)
    }
}

impl Discovery {
    pub fn with_defaults(self) -> values::Discovery {
        values::Discovery {
            endpoints: self.endpoints.unwrap_or(true),
            dns: self.dns,
            interval: self.interval.map_or(values::Discovery::INTERVAL, |period| period.0),
            forget_after: self.forget_after.map_or(Duration::from_secs(3600), |delay| delay.0),
        }
    }
}

impl Identity {
    pub fn header_names(&self, text: &Text) -> Result<HeaderNames, ConfigError> {
        let names =
            |list: &[Spanned<Header>]| list.iter().map(|name| name.get_ref().0.clone()).collect();
        let names = HeaderNames {
            username: names(&self.username_headers),
            group: names(&self.group_headers),
            uid: names(&self.uid_headers),
            extra_prefix: names(&self.extra_header_prefixes),
        };
        match self.username_headers.first().or(self.group_headers.first()) {
            Some(lone) if !names.can_assert() => Err(text.locate(lone).error(
                "username_headers and group_headers go together: set both, or neither to read them from the cluster",
            )),
            _ => Ok(names),
        }
    }
}

/// Declares a value that is written as a string, with the function that checks it.
macro_rules! from_string {
    ($(#[$attribute:meta])* $name:ident($value:ty), $expected:literal, $parse:expr) => {
        $(#[$attribute])*
        #[derive(Clone, Deserialize)]
        #[serde(try_from = "toml::Value")]
        pub struct $name(pub $value);

        impl TryFrom<toml::Value> for $name {
            type Error = String;

            fn try_from(value: toml::Value) -> Result<Self, String> {
                let parse: fn(&str) -> Option<$value> = $parse;
                value.as_str().and_then(parse).map(Self).ok_or_else(|| match value.as_str() {
                    Some(text) => format!("{text:?} will not do: write {}", $expected),
                    None => format!("this needs quotes: write {}", $expected),
                })
            }
        }
    };
}

from_string!(
    #[derive(Copy)]
    Delay(Duration),
    "a duration of at most a day, such as \"250ms\" or \"10s\"",
    parse_duration
);
from_string!(
    #[derive(Copy)]
    Period(Duration),
    "a duration above zero and of at most a day, such as \"250ms\" or \"10s\"",
    |text| parse_duration(text).filter(|period| !period.is_zero())
);
from_string!(
    #[derive(Copy)]
    Version(Minor),
    "a Kubernetes version, such as \"1.34\"",
    Minor::parse
);
from_string!(
    #[derive(Copy)]
    TlsVersion(MinVersion),
    "a value of the apiserver's --tls-min-version, such as \"VersionTLS13\"",
    MinVersion::parse
);
from_string!(
    CipherSuite(Suite),
    "one name from the apiserver's --tls-cipher-suites, such as \"TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256\"",
    protocols::parse_suite
);
from_string!(Header(HeaderName), "one header name, such as \"X-Remote-User\"", |text| text
    .parse()
    .ok());
from_string!(Group(HeaderValue), "the name of a group, such as \"system:masters\"", |text| {
    HeaderValue::from_bytes(text.as_bytes())
        .ok()
        .filter(|_| !text.is_empty() && text.trim() == text)
});
from_string!(
    HostName(ServerName<'static>),
    "a DNS name or an IP address, such as \"kubernetes\"",
    |text| { text.to_owned().try_into().ok() }
);

/// What to do about one of the parser's messages.
fn remedy(message: &str) -> Option<String> {
    if let Some(key) = unknown_key(message).filter(|key| is_top_level(key)) {
        return Some(format!("`{key}` belongs at the top level, outside every [table]"));
    }
    let (_, remedy) = REMEDIES.iter().find(|(ending, _)| message.ends_with(ending))?;
    Some((*remedy).to_owned())
}

fn unknown_key(message: &str) -> Option<&str> {
    Some(message.strip_prefix("unknown field `")?.split_once('`')?.0)
}

/// Asks the parser, so that no list can fall behind.
fn is_top_level(key: &str) -> bool {
    let alone = toml::Table::from_iter([(key.to_owned(), toml::Table::new().into())]);
    !alone.try_into::<File>().is_err_and(|error| unknown_key(error.message()).is_some())
}

fn parse_duration(text: &str) -> Option<Duration> {
    query::duration(text).filter(|duration| duration.as_secs() <= 24 * 3600)
}

/// For the parser's messages that speak of Rust's types.
const REMEDIES: [(&str, &str); 8] = [
    ("invalid IP address syntax", "write it without a port or brackets"),
    ("expected struct Intercept", "write it as a heading, [intercept]"),
    ("expected a nonzero u16", "write a port from 1 to 65535, without quotes"),
    ("expected a boolean", "write true or false, without quotes"),
    ("map, expected a sequence", "write the heading in double brackets, as in [[listener]]"),
    ("expected a sequence", "write a list in brackets, as in [\"a\", \"b\"]"),
    ("expected a nonzero u32", "write a whole number from 1 up, without quotes"),
    ("expected a nonzero usize", "write a whole number from 1 up, without quotes"),
];
