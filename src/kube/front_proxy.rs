//! The headers through which a front proxy tells the apiserver who a client is.

use std::collections::HashMap;

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::version::Minor;

pub const CONFIG_MAP_PATH: &str =
    "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication";

/// The extra under which an apiserver records which certificate was used.
pub const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: HeaderValue,
    pub groups: Vec<HeaderValue>,
    pub uid: Option<HeaderValue>,
    pub credential_id: Option<HeaderValue>,
}

/// An apiserver's `--requestheader-*` flags.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HeaderNames {
    pub username: Vec<HeaderName>,
    pub group: Vec<HeaderName>,
    pub uid: Vec<HeaderName>,
    pub extra_prefix: Vec<HeaderName>,
}

impl HeaderNames {
    /// kubeadm's.
    pub fn usual() -> Self {
        let one = |name| vec![HeaderName::from_static(name)];
        Self {
            username: one("x-remote-user"),
            group: one("x-remote-group"),
            uid: one("x-remote-uid"),
            extra_prefix: one("x-remote-extra-"),
        }
    }

    /// From the ConfigMap in which the apiservers publish them.
    pub fn published(config_map: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct ConfigMap {
            #[serde(default)]
            data: HashMap<String, String>,
        }

        let ConfigMap { data } = serde_json::from_slice(config_map)?;
        let list = |key: &str| -> serde_json::Result<Vec<HeaderName>> {
            let text = data.get(&format!("requestheader-{key}")).map_or("null", String::as_str);
            let names: Option<Vec<String>> = serde_json::from_str(text)?;
            // What is no header name cannot arrive as one, so there is nothing to remove.
            Ok(names.iter().flatten().filter_map(|name| name.trim().parse().ok()).collect())
        };
        Ok(Self {
            username: list("username-headers")?,
            group: list("group-headers")?,
            uid: list("uid-headers")?,
            extra_prefix: list("extra-headers-prefix")?,
        })
    }

    pub fn can_assert(&self) -> bool {
        !self.username.is_empty() && !self.group.is_empty()
    }
}

/// Which names to remove from a client's request, and which to write.
#[derive(Debug)]
pub struct FrontProxy {
    names: Vec<HeaderName>,
    prefixes: Vec<HeaderName>,
    written: HeaderNames,
    published: HeaderNames,
    credential_id: Option<HeaderName>,
    known: bool,
}

impl FrontProxy {
    /// Our configuration decides what is written, but a name that only the cluster lists is removed
    /// too. Until either names any, the usual ones are a guess, good for our own requests only.
    pub fn new(configured: &HeaderNames, published: &HeaderNames) -> Self {
        let usual = HeaderNames::usual();
        let sources = [configured, published, &usual];
        let gather = |lists: fn(&HeaderNames) -> Vec<HeaderName>| {
            distinct(sources.into_iter().flat_map(lists).collect())
        };
        let known = configured.can_assert() || published.can_assert();
        let choose = |list: fn(&HeaderNames) -> &Vec<HeaderName>| {
            // The ConfigMap never forgets a name, and appends new ones: the last is the live one.
            let guess = list(&usual).first().filter(|_| !known);
            Vec::from_iter(list(configured).first().or(list(published).last()).or(guess).cloned())
        };
        let written = HeaderNames {
            username: choose(|names| &names.username),
            group: choose(|names| &names.group),
            uid: choose(|names| &names.uid),
            extra_prefix: choose(|names| &names.extra_prefix),
        };
        let escaped_key = CREDENTIAL_ID.replace('/', "%2f");
        let prefix = written.extra_prefix.first();
        Self {
            names: gather(|names| [&names.username[..], &names.group, &names.uid].concat()),
            prefixes: gather(|names| names.extra_prefix.clone()),
            credential_id: prefix.and_then(|prefix| format!("{prefix}{escaped_key}").parse().ok()),
            written,
            published: published.clone(),
            known,
        }
    }

    /// A name once seen stays removed: a later answer may come from a cache that lags.
    pub fn also_removing(mut self, earlier: &Self) -> Self {
        self.names.extend_from_slice(&earlier.names);
        self.prefixes.extend_from_slice(&earlier.prefixes);
        Self { names: distinct(self.names), prefixes: distinct(self.prefixes), ..self }
    }

    pub fn reconfigured(&self, configured: &HeaderNames) -> Self {
        Self::new(configured, &self.published).also_removing(self)
    }

    pub fn is_known(&self) -> bool {
        self.known
    }

    pub fn writes_extras(&self) -> bool {
        self.credential_id.is_some()
    }

    /// Whether an apiserver might read an identity from this header.
    pub fn is_identity(&self, name: &HeaderName) -> bool {
        self.names.contains(name)
            || self.prefixes.iter().any(|prefix| name.as_str().starts_with(prefix.as_str()))
    }

    /// Writes as much of `user` as an apiserver of that version would read from a certificate.
    pub fn assert(&self, user: &User, version: Option<Minor>, headers: &mut HeaderMap) {
        let since = |minor| version.is_none_or(|version| version >= Minor(minor));
        let mut write = |name: Option<&HeaderName>, value: Option<&HeaderValue>| {
            if let Some((name, value)) = name.zip(value) {
                headers.append(name, value.clone());
            }
        };
        write(self.written.username.first(), Some(&user.name));
        for group in &user.groups {
            write(self.written.group.first(), Some(group));
        }
        write(self.credential_id.as_ref(), user.credential_id.as_ref().filter(|_| since(32)));
        write(self.written.uid.first(), user.uid.as_ref().filter(|_| since(33)));
    }
}

fn distinct(mut names: Vec<HeaderName>) -> Vec<HeaderName> {
    names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    names.dedup();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    fn published() -> HeaderNames {
        HeaderNames::published(
            br#"{"data":{"requestheader-username-headers":"[\"X-Old\",\"X-Who\"]",
                "requestheader-group-headers":"[\"X-Team\"]",
                "requestheader-uid-headers":"[\"X-Id\"]",
                "requestheader-extra-headers-prefix":"[\"X-More-\"]"}}"#,
        )
        .unwrap()
    }

    fn asserted(front_proxy: &FrontProxy, minor: u16) -> Vec<String> {
        let text = HeaderValue::from_static;
        let user = User {
            name: text("u"),
            groups: vec![text("a,b"), text("c")],
            uid: Some(text("1")),
            credential_id: Some(text("id")),
        };
        let mut headers = HeaderMap::new();
        front_proxy.assert(&user, Some(Minor(minor)), &mut headers);
        headers.iter().map(|(name, value)| format!("{name}={}", value.to_str().unwrap())).collect()
    }

    #[test]
    fn writes_what_that_version_reads_from_a_certificate() {
        let front_proxy = FrontProxy::new(&HeaderNames::default(), &published());
        let extra = "x-more-authentication.kubernetes.io%2fcredential-id=id";
        let all = ["x-who=u", "x-team=a,b", "x-team=c", extra, "x-id=1"];
        assert_eq!(asserted(&front_proxy, 33), all);
        assert_eq!(asserted(&front_proxy, 32), all[..4]);
        assert_eq!(asserted(&front_proxy, 31), all[..3]);
    }

    #[test]
    fn removes_the_names_of_every_source() {
        let configured = HeaderNames {
            username: vec!["x-me".parse().unwrap()],
            group: vec!["x-us".parse().unwrap()],
            ..HeaderNames::default()
        };
        let earlier = FrontProxy::new(&configured, &published());
        let front_proxy =
            FrontProxy::new(&configured, &HeaderNames::default()).also_removing(&earlier);
        assert_eq!(asserted(&front_proxy, 31), ["x-me=u", "x-us=a,b", "x-us=c"]);
        for name in
            ["x-me", "x-old", "x-team", "x-id", "x-more-a", "x-remote-uid", "x-remote-extra-a"]
        {
            assert!(front_proxy.is_identity(&name.parse().unwrap()), "{name}");
        }
        assert!(!front_proxy.is_identity(&"impersonate-user".parse().unwrap()));
    }

    #[test]
    fn a_guess_is_not_knowledge() {
        let none = HeaderNames::published(b"{}").unwrap();
        let front_proxy = FrontProxy::new(&none, &none);
        assert!(!front_proxy.is_known());
        assert_eq!(asserted(&front_proxy, 31)[0], "x-remote-user=u");
    }
}
