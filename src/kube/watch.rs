//! The query of a watch.

use std::fmt::Write;

use super::query;

pub const BOOKMARKS: &str = "allowWatchBookmarks";

/// What we change in a client's query to ask for its watch again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WatchOptions {
    pub start: Start,
    pub timeout_seconds: Option<u64>,
    pub bookmarks: bool,
}

/// Where in a resource's history a stream begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// Where the client's own query says.
    AsAsked,
    /// With the first change after this resourceVersion.
    After(u64),
}

impl WatchOptions {
    /// The client's query with these options in it.
    pub fn apply_to(self, original: &str) -> String {
        let from = match self.start {
            Start::AsAsked => None,
            Start::After(version) => Some(version),
        };
        let mut query = query::filtered(original, |key| match key {
            key if is_about_start(key) => from.is_none(),
            "timeoutSeconds" | BOOKMARKS => false,
            _ => true,
        });
        for (key, value) in [("resourceVersion", from), ("timeoutSeconds", self.timeout_seconds)] {
            if let Some(value) = value {
                let _ = write!(query, "{key}={value}&");
            }
        }
        query + BOOKMARKS + if self.bookmarks { "=true" } else { "=false" }
    }
}

/// Whether a parameter says where in a resource's history a stream begins.
pub fn is_about_start(key: &str) -> bool {
    matches!(key, "resourceVersion" | "resourceVersionMatch" | "sendInitialEvents")
}

/// Whether the client is an informer, which recovers from any end of its watch. Others, such as
/// `kubectl get -w`, may not.
pub fn is_informer(query: &str) -> bool {
    query::flag(query, BOOKMARKS) == Some(true)
}
