//! The installed config. install fills in what is missing and changes what its flags name; all else
//! in the file is the operator's.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, Value};

use crate::config::address::{BackendAddress, ListenAddress};
use crate::config::files::Snapshot;
use crate::config::{Config, Flags, Mode};
use crate::net::host;
use crate::operate::node::Apiserver;
use crate::operate::node::repoint::Target;
use crate::operate::{Outcome, read};

/// The installed config, with the edits that have not been written yet.
#[derive(Clone)]
pub struct ConfigFile {
    pub path: PathBuf,
    /// As it is on disk.
    pub saved: Option<String>,
    /// The path and content of `tls.ca`, if install writes that file too.
    pub ca_copy: Option<(PathBuf, String)>,
    document: DocumentMut,
    edited: bool,
}

impl ConfigFile {
    pub fn open(path: PathBuf) -> Outcome<Self> {
        let saved = read(&path)?;
        let text = saved.as_deref().unwrap_or_default();
        let document = text.parse().map_err(|error: toml_edit::TomlError| {
            let line = 1 + text[..error.span().unwrap_or_default().start].matches('\n').count();
            format!("{}:{line}: {}", path.display(), error.message())
        })?;
        Ok(Self { path, saved, ca_copy: None, document, edited: false })
    }

    pub fn text(&self) -> String {
        let text = self.document.to_string();
        match &self.saved {
            None => format!("{HEADING}{text}"),
            Some(saved) if !self.edited => saved.clone(),
            // The editor keeps comments, but neither of these.
            Some(saved) => {
                let mark = if saved.starts_with('\u{feff}') { "\u{feff}" } else { "" };
                let end = if saved.contains("\r\n") { "\r\n" } else { "\n" };
                text.lines().fold(mark.to_owned(), |whole, line| whole + line + end)
            }
        }
    }

    /// With a port of the system's choice for each listener at one of these addresses.
    pub fn text_avoiding(&self, addresses: &[SocketAddr]) -> String {
        let mut trial = self.clone();
        for &address in addresses {
            trial.change_port(address, 0);
        }
        trial.text()
    }

    /// Undoes [`Self::text_avoiding`], which a killed install may have left on disk.
    pub fn stop_avoiding(&mut self, addresses: &[SocketAddr]) {
        for address in addresses {
            if !self.listeners().contains(address) {
                self.change_port(SocketAddr::new(address.ip(), 0), address.port());
            }
        }
    }

    /// Reports the mistakes that show without reading any other file.
    pub fn check(&self) -> Outcome {
        let given = Snapshot::of(&self.path, self.text().into_bytes());
        Config::check_file(&self.path, given).map_err(|error| error.to_string())
    }

    /// As the proxy would load it, with the files that it would read.
    pub fn load(&self) -> (Outcome<Config>, Snapshot) {
        let mut given = Snapshot::of(&self.path, self.text().into_bytes());
        if let Some((path, content)) = self.ca_copy.clone() {
            given = given.or(&Snapshot::of(&path, content.into_bytes()));
        }
        let (config, used) = Config::load_from(&Flags::with_config(&self.path), given);
        (config.map_err(|error| error.to_string()), used)
    }

    /// Of the listener that the components use.
    pub fn mode(&self) -> Option<Mode> {
        let own = self.listener_entry().and_then(|(_, entry)| entry.get("mode"));
        match own.or(self.document.get("mode"))?.as_str()? {
            "http" => Some(Mode::Http),
            _ => Some(Mode::Tcp),
        }
    }

    /// A listener that faces the network is `http` only where its own entry says so.
    pub fn set_mode(&mut self, mode: Mode) {
        if self.mode() != Some(mode) {
            let apart = mode == Mode::Http
                && (self.listener_entries().count() > 1 || self.faces_the_network());
            let own =
                self.listener_entry().filter(|(_, entry)| apart || entry.get("mode").is_some());
            let item = match own.map(|(index, _)| index) {
                Some(index) => &mut self.document["listener"][index]["mode"],
                None => &mut self.document["mode"],
            };
            assign(item, mode.name().into());
            self.edited = true;
        }
    }

    pub fn terminates(&self) -> bool {
        let is_http = |mode: Option<&Item>| mode.and_then(Item::as_str) == Some("http");
        let top = self.document.get("mode");
        match self.listener_entries().next() {
            None => is_http(top),
            Some(_) => self.listener_entries().any(|entry| is_http(entry.get("mode").or(top))),
        }
    }

    pub fn set_intercept(&mut self, is_on: bool) {
        if self.has("intercept") != is_on {
            self.document["intercept"] = if is_on { toml_edit::table() } else { Item::None };
            self.edited = true;
        }
    }

    /// The keys of `[intercept]` with their values, but for the one that `install` fills in.
    pub fn intercept_settings(&self) -> Vec<String> {
        let table = self.get("intercept").and_then(Item::as_table_like);
        let own = table.iter().flat_map(|it| it.iter()).filter(|(key, _)| *key != "bind_address");
        own.filter_map(|(key, item)| {
            Some(format!("{key} = {}", item.as_value()?.clone().decorated("", "")))
        })
        .collect()
    }

    /// The size of the cluster whose clients it intercepts, if it does.
    pub fn intercepted_nodes(&self) -> Option<u32> {
        let nodes = self.get("intercept.nodes").and_then(Item::as_integer);
        let nodes = nodes.and_then(|nodes| nodes.try_into().ok());
        self.has("intercept").then(|| nodes.unwrap_or(DEFAULT_NODES))
    }

    /// Whether other hosts can reach the components' listener.
    pub fn faces_the_network(&self) -> bool {
        let own = self.listener_entry().and_then(|(_, entry)| bound(entry.get("address")?));
        own.is_some_and(|address| !address.ip().is_loopback())
    }

    /// Those that face the network, and are `http` only because the top-level `mode` is.
    pub fn exposed_unasked(&self) -> Vec<SocketAddr> {
        let is_http = self.get("mode").and_then(Item::as_str) == Some("http");
        let inheriting = self.listener_entries().filter(|it| is_http && it.get("mode").is_none());
        let addresses = inheriting.filter_map(|entry| bound(entry.get("address")?));
        addresses.filter(|address| !address.ip().to_canonical().is_loopback()).collect()
    }

    /// Whether the proxy will find apiservers by itself.
    pub fn discovers(&self) -> bool {
        let endpoints = self.get("discovery.endpoints").and_then(Item::as_bool).unwrap_or(true);
        endpoints && (self.terminates() || self.has("kubeconfig")) || self.has_dns()
    }

    pub fn has_dns(&self) -> bool {
        self.get("discovery.dns").and_then(Item::as_array).is_some_and(|names| !names.is_empty())
    }

    /// Spelt out, since the first listener that an operator adds would otherwise replace the default.
    pub fn fill_listener(&mut self) {
        if !self.has("listener") {
            let entry = Table::from_iter([("address", loopback(6445).to_string())]);
            self.document["listener"] = Item::ArrayOfTables([entry].into_iter().collect());
            self.edited = true;
        }
    }

    /// Puts these first, which gives them to the components. The others stay, as they may have clients.
    pub fn add_listeners(&mut self, addresses: &[SocketAddr]) {
        let address_of = |entry: &Table| entry.get("address").and_then(bound);
        let old = self.document.get("listener").cloned().unwrap_or_default();
        let old = old.into_array_of_tables().unwrap_or_default();
        let mut entries = Vec::from_iter(old.iter().cloned());
        // The components need one on this host's loopback.
        let is_local = |it: &SocketAddr| it.ip().is_loopback() || it.ip().is_unspecified();
        let default =
            (entries.is_empty() && !addresses.iter().any(is_local)).then(|| loopback(6445));
        for &address in addresses.iter().chain(&default).rev() {
            let known = entries.iter().position(|entry| address_of(entry) == Some(address));
            let entry = known.map(|index| entries.remove(index)).unwrap_or_else(|| {
                let mode = (!address.ip().is_loopback()).then(|| ("mode", "tcp".to_owned()));
                [("address", address.to_string())].into_iter().chain(mode).collect()
            });
            entries.insert(0, entry);
        }
        if !entries.iter().map(address_of).eq(old.iter().map(address_of)) {
            // Tables are written in the order of their positions.
            let position = old.iter().find_map(Table::position);
            entries.iter_mut().for_each(|entry| entry.set_position(position));
            self.document["listener"] = Item::ArrayOfTables(ArrayOfTables::from_iter(entries));
            self.edited = true;
        }
    }

    /// A proxy that was the way to the cluster is none, once apilane has its port.
    pub fn drop_own_fallbacks(&mut self) {
        let (all, ours) = (self.strings("fallbacks"), self.listeners());
        let is_ours = |text: &str| {
            text.parse::<BackendAddress>().is_ok_and(|it| ours.iter().any(|&own| it.leads_to(own)))
        };
        let others: Array = all.iter().filter(|it| !is_ours(it)).collect();
        if others.len() != all.len() {
            self.set("fallbacks", (!others.is_empty()).then(|| others.into()));
        }
    }

    pub fn backends(&self) -> Vec<BackendAddress> {
        let list = self.document.get("backends").and_then(Item::as_array);
        list.into_iter().flatten().filter_map(|item| item.as_str()?.parse().ok()).collect()
    }

    pub fn set_backends(&mut self, backends: &[BackendAddress]) {
        if self.backends() != backends {
            let list: Array = backends.iter().map(ToString::to_string).collect();
            assign(&mut self.document["backends"], list.into());
            self.edited = true;
        }
    }

    /// Sets a key, such as `tls.ca`, unless it has a value.
    pub fn fill(&mut self, key: &str, value: impl Into<Value>) {
        if !self.has(key) {
            self.set(key, Some(value.into()));
        }
    }

    /// `None` takes the key out.
    pub fn set(&mut self, key: &str, value: Option<Value>) {
        let (table, key) = match key.split_once('.') {
            Some((table, key)) => (self.document.entry(table).or_insert(toml_edit::table()), key),
            None => (self.document.as_item_mut(), key),
        };
        // Anything else is a mistake that loading reports.
        if let Some(table) = table.as_table_like_mut() {
            match value {
                Some(value) => assign(table.entry(key).or_insert(Item::None), value),
                None => drop(table.remove(key)),
            }
            self.edited = true;
        }
    }

    /// Takes the files and header names from the apiserver's flags, or else kubeadm's usual files.
    pub fn fill_keys(&mut self, apiserver: Option<&Apiserver>, pki: &std::path::Path) {
        let wanted = if self.terminates() { &KEY_FILES[..] } else { &KEY_FILES[..1] };
        for (key, flag, usual) in wanted {
            let path = apiserver.and_then(|it| it.file(flag)).unwrap_or(pki.join(usual));
            if self.get("tls.pki_dir").is_none() {
                self.fill(key, path.display().to_string());
            }
        }
        for (key, flag) in HEADER_LISTS {
            let names = apiserver.map(|apiserver| apiserver.list(flag)).unwrap_or_default();
            if self.terminates() && !names.is_empty() {
                self.fill(key, names.into_iter().collect::<Array>());
            }
        }
    }

    /// The certificates and keys that it names. They need not exist yet.
    pub fn key_files(&self) -> Vec<PathBuf> {
        let folder = self.path.parent().unwrap_or(&self.path);
        let path = |key| Some(folder.join(self.get(key)?.as_str()?));
        let used = if self.terminates() { &KEY_FILES[..] } else { &KEY_FILES[..1] };
        let files = used.iter().filter_map(|(key, _, usual)| {
            path(key).or_else(|| Some(path("tls.pki_dir")?.join(usual)))
        });
        files.collect()
    }

    pub fn state_dir(&self) -> Option<PathBuf> {
        Some(self.path.parent()?.join(self.get("state_dir")?.as_str()?))
    }

    /// A key's string, or the strings of its list.
    pub fn strings(&self, key: &str) -> Vec<String> {
        let list = self.get(key).and_then(Item::as_array).into_iter().flatten();
        let all = self.get(key).and_then(Item::as_value).into_iter().chain(list);
        all.filter_map(Value::as_str).map(str::to_owned).collect()
    }

    pub fn has(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn admin(&self) -> Outcome<SocketAddr> {
        self.admin_as_bound().map(host::reachable_at)
    }

    pub fn admin_as_bound(&self) -> Outcome<SocketAddr> {
        let admin = self.get("admin").map_or(Some(loopback(6446)), bound);
        admin.ok_or_else(|| {
            format!("{}: give `admin` a fixed address and port", self.path.display())
        })
    }

    /// Where the components connect.
    pub fn listener(&self) -> Outcome<SocketAddr> {
        let own = self.listener_entry().and_then(|(_, entry)| reachable(entry.get("address")?));
        own.or(self.listener_entries().next().is_none().then_some(loopback(6445))).ok_or_else(
            || {
                format!(
                    "{}: add a [[listener]] on 127.0.0.1 for the components",
                    self.path.display()
                )
            },
        )
    }

    /// The components' first.
    pub fn listeners(&self) -> Vec<SocketAddr> {
        let all = self.listener_entries().filter_map(|entry| reachable(entry.get("address")?));
        self.listener().into_iter().chain(all).collect()
    }

    /// Each that has a fixed port, as it is written.
    pub fn listeners_as_bound(&self) -> Vec<SocketAddr> {
        self.listener_entries().filter_map(|entry| bound(entry.get("address")?)).collect()
    }

    /// What a kubeconfig has when it uses apilane.
    pub fn target(&self) -> Outcome<Target> {
        let name = self.get("tls.server_name").and_then(Item::as_str).unwrap_or("kubernetes");
        let server = format!("https://{}", self.listener()?);
        Ok(Target { server, tls_server_name: Some(name.to_owned()) })
    }

    /// Of the first listener that is reached at this address.
    fn change_port(&mut self, address: SocketAddr, port: u16) {
        let found = self.listener_entries().enumerate().find_map(|(index, entry)| {
            let ListenAddress(bound) = entry.get("address")?.as_str()?.parse().ok()?;
            (host::reachable_at(bound) == address).then_some((index, bound.ip()))
        });
        if let Some((index, ip)) = found {
            let changed = SocketAddr::new(ip, port).to_string();
            assign(&mut self.document["listener"][index]["address"], changed.into());
            self.edited = true;
        }
    }

    fn get(&self, key: &str) -> Option<&Item> {
        key.split('.').try_fold(self.document.as_item(), |item, part| item.get(part))
    }

    fn listener_entries(&self) -> impl Iterator<Item = &Item> {
        (0..).map_while(|index: usize| self.document.get("listener")?.get(index))
    }

    fn listener_entry(&self) -> Option<(usize, &Item)> {
        let on_loopback = self.listener_entries().enumerate().filter_map(|(index, entry)| {
            let ip = bound(entry.get("address")?)?.ip();
            (ip.is_loopback() || ip.is_unspecified()).then_some((
                (ip.is_unspecified(), ip.is_ipv6()),
                index,
                entry,
            ))
        });
        on_loopback.min_by_key(|&(order, ..)| order).map(|(_, index, entry)| (index, entry))
    }
}

/// Keeps the comment beside the old value.
fn assign(item: &mut Item, mut value: Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = Item::Value(value);
}

fn reachable(item: &Item) -> Option<SocketAddr> {
    bound(item).map(host::reachable_at)
}

fn bound(item: &Item) -> Option<SocketAddr> {
    let ListenAddress(address) = item.as_str()?.parse().ok()?;
    (address.port() != 0).then_some(address)
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

const HEADING: &str =
    "# apilane reloads this file when it changes. `apilane install` keeps your edits.\n";

/// Our key, the apiserver's flag, and kubeadm's file. `tcp` mode needs only the first.
const KEY_FILES: [(&str, &str, &str); 6] = [
    ("tls.ca", "client-ca-file", "ca.crt"),
    ("tls.client_ca", "client-ca-file", "ca.crt"),
    ("tls.serving_cert", "tls-cert-file", "apiserver.crt"),
    ("tls.serving_key", "tls-private-key-file", "apiserver.key"),
    ("tls.front_proxy_cert", "proxy-client-cert-file", "front-proxy-client.crt"),
    ("tls.front_proxy_key", "proxy-client-key-file", "front-proxy-client.key"),
];

const HEADER_LISTS: [(&str, &str); 4] = [
    ("identity.username_headers", "requestheader-username-headers"),
    ("identity.group_headers", "requestheader-group-headers"),
    ("identity.uid_headers", "requestheader-uid-headers"),
    ("identity.extra_header_prefixes", "requestheader-extra-headers-prefix"),
];

const DEFAULT_NODES: u32 = 100;
