//! Whether an update can win only once.

use http::{HeaderMap, header};

use super::{json, protobuf, version::resource_version};

/// Whether the apiserver will surely find a resourceVersion in this body. A wrong "yes" could
/// apply a write twice, so anything that two decoders might read differently is a "no".
pub fn names_resource_version(headers: &HeaderMap, body: &[u8]) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE).map(|value| value.as_bytes());
    let version = match content_type.and_then(|value| value.split(|&byte| byte == b';').next()) {
        Some(b"application/json") => only_member(body, "metadata")
            .and_then(|metadata| only_member(metadata, "resourceVersion"))
            .and_then(json::string),
        Some(b"application/vnd.kubernetes.protobuf") => {
            protobuf::unwrap_object(body).and_then(protobuf::resource_version)
        }
        _ => None,
    };
    version.and_then(resource_version).is_some()
}

fn only_member<'a>(object: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let mut found = None;
    for (name, value) in json::members(object) {
        if name.contains(&b'\\') || name == key.as_bytes() && found.replace(value).is_some() {
            return None;
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::protobuf_object;

    fn guarded(content_type: &str, body: &[u8]) -> bool {
        let headers = [(header::CONTENT_TYPE, content_type.parse().unwrap())];
        names_resource_version(&HeaderMap::from_iter(headers), body)
    }

    #[test]
    fn json_needs_one_unmistakable_version() {
        let body = br#"{"spec":{"a":"}"}, "metadata": {"resourceVersion": "7"}}"#;
        assert!(guarded("application/json; charset=utf-8", body));
        assert!(!guarded("application/yaml", body));
        for body in [
            r#"{"metadata":{}}"#,
            r#"{"metadata":{"resourceVersion":""}}"#,
            r#"{"metadata":{"resourceVersion":"00"}}"#,
            r#"{"metadata":{"ResourceVersion":"7"}}"#,
            r#"{"metadata":{"labels":{"resourceVersion":"7"}}}"#,
            r#"{"spec":{"metadata":{"resourceVersion":"7"}}}"#,
            r#"{"metadata":{"resourceVersion":"7","resourceVersion":""}}"#,
            r#"{"metadata":{"resourceVersion":"7","resourceVersio\u006e":""}}"#,
            r#"{"metadata":{"resourceVersion":"7"},"metadata":null}"#,
        ] {
            assert!(!guarded("application/json", body.as_bytes()), "{body}");
        }
    }

    #[test]
    fn protobuf_needs_a_version_that_is_not_zero() {
        let content_type = "application/vnd.kubernetes.protobuf";
        assert!(guarded(content_type, &protobuf_object("7", "")));
        assert!(!guarded(content_type, &protobuf_object("0", "")));
        assert!(!guarded(content_type, &protobuf_object("", "")));
    }
}
