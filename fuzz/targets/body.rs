//! The scanners of bodies: an update's precondition, a list's version, `/version` and errors.

#![no_main]

use apilane_fuzz::decode::{self, Object};
use apilane_fuzz::kube::precondition::names_resource_version;
use apilane_fuzz::kube::status::{self, Notice};
use apilane_fuzz::kube::version::{Minor, json_resource_version};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use prost::Message;
use serde_json::{Value, json};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    protobuf_update(body);
    // On what is not JSON, these must only return.
    let is_guarded = is_guarded(JSON, body);
    let _ = (json_resource_version(body), Minor::of_server(body), notice(body));
    status::summary(StatusCode::FORBIDDEN, body);

    let Ok(value) = serde_json::from_slice::<Value>(body) else { return };
    let revision = decode::json_revision(&value);
    // A client writes what it likes, and a wrong "yes" could apply its update twice.
    assert!(!is_guarded || revision.is_some());
    for text in decode::rewritten(&value) {
        as_go_writes(&value, &text);
    }
});

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

fn as_go_writes(value: &Value, text: &[u8]) {
    let revision = decode::json_revision(value);
    assert_eq!(json_resource_version(text), revision);
    if !has_escaped_key(value) && !has_escaped_key(&value["metadata"]) {
        assert_eq!(is_guarded(JSON, text), revision.is_some());
    }
    assert_eq!(Minor::of_server(text), value["gitVersion"].as_str().and_then(Minor::parse));
    if let Some(message) = value["message"].as_str() {
        assert_eq!(notice(text), notice(json!({"message": message}).to_string().as_bytes()));
    }
}

fn protobuf_update(body: &[u8]) {
    let object = decode::unwrap(body);
    let revision = object.as_deref().and_then(decode::protobuf_revision);
    assert!(!is_guarded(PROTOBUF, body) || revision.is_some());
    if let Some(Ok(object)) = object.as_deref().map(Object::decode) {
        assert_eq!(is_guarded(PROTOBUF, &decode::wrap(&object)), revision.is_some());
    }
}

fn is_guarded(content_type: &'static str, body: &[u8]) -> bool {
    let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
    names_resource_version(&headers, body)
}

fn notice(body: &[u8]) -> Option<Notice> {
    let (head, ()) = Response::builder().status(503).body(()).unwrap().into_parts();
    Notice::recognise(&head, body)
}

fn has_escaped_key(object: &Value) -> bool {
    let mut keys = object.as_object().into_iter().flat_map(|members| members.keys());
    keys.any(|key| json!(key).to_string().contains('\\'))
}
