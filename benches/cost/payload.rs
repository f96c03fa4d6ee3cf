//! What the origin sends and the clients expect, shaped like an apiserver's JSON.

use std::sync::LazyLock;

use bytes::Bytes;

pub const COLLECTION: &str = "/api/v1/namespaces/default/pods";
const OBJECT_BYTES: usize = 2048;

/// An answer that never changes.
pub struct Document {
    pub path: String,
    pub body: Bytes,
}

pub static OBJECT: LazyLock<Document> =
    LazyLock::new(|| Document { path: format!("{COLLECTION}/web"), body: pod(1).into() });

pub static LIST: LazyLock<Document> = LazyLock::new(|| Document {
    path: COLLECTION.to_owned(),
    body: list(1, (1 << 20) / OBJECT_BYTES),
});

pub fn list(version: u64, length: usize) -> Bytes {
    let items = vec![pod(version); length].join(",");
    format!(r#"{{"kind":"PodList","apiVersion":"v1","metadata":{{"resourceVersion":"{version}"}},"items":[{items}]}}"#).into()
}

pub fn modified_event(version: u64) -> Bytes {
    event("MODIFIED", &pod(version))
}

pub fn bookmark_event(version: u64) -> Bytes {
    let object = format!(
        r#"{{"kind":"Pod","apiVersion":"v1","metadata":{{"resourceVersion":"{version}"}}}}"#
    );
    event("BOOKMARK", &object)
}

fn event(kind: &str, object: &str) -> Bytes {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n").into()
}

/// In the apiserver's key order, and filled with short nested strings as a real object is: one
/// long string would flatter a proxy that scans events.
fn pod(version: u64) -> String {
    let mut text = format!(
        concat!(
            r#"{{"kind":"Pod","apiVersion":"v1","metadata":{{"name":"web","namespace":"default","#,
            r#""uid":"0b5f6c1e-8d0a-4c57-9a3e-2f1d7c4b9e60","resourceVersion":"{}","#,
            r#""creationTimestamp":"2025-01-01T00:00:00Z","labels":{{"app":"web"}}}},"#,
            r#""spec":{{"containers":[{{"name":"web","image":"web","env":["#,
        ),
        version
    );
    let variable = r#"{"name":"SETTING","value":"a \"quoted\" value"},"#;
    let ending = |filler: &str| format!(r#"{{"name":"LAST","value":"{filler}"}}]}}]}}}}"#);
    let room = OBJECT_BYTES - text.len() - ending("").len();
    text += &variable.repeat(room / variable.len());
    text + &ending(&"x".repeat(room % variable.len()))
}
