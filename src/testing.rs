//! What the unit tests share.

use std::num::NonZeroU64;

use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::config::{Config, Flags};
use crate::kube::event::{Event, Format};

pub fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(6445);
    ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

pub fn config(text: &str) -> Config {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Config::load(&Flags::with_config(file.path())).unwrap()
}

pub fn version(revision: u64) -> NonZeroU64 {
    NonZeroU64::new(revision).unwrap()
}

/// An event as the apiserver frames it, with `note` in the object's annotations.
pub fn encode_event(format: Format, event: Event, note: &str) -> Vec<u8> {
    let (kind, number, note) = match event {
        Event::Added(version) => ("ADDED", version.get(), note),
        Event::Modified(version) => ("MODIFIED", version.get(), note),
        Event::Deleted(version) => ("DELETED", version.get(), note),
        Event::Bookmark { version, ends_snapshot } => (
            "BOOKMARK",
            version.get(),
            if ends_snapshot { "k8s.io/initial-events-end" } else { "" },
        ),
        Event::Error { code } => ("ERROR", code.into(), note),
    };
    match format {
        Format::Json => {
            let metadata =
                json!({"annotations": {note: "true"}, "resourceVersion": number.to_string()});
            let object = match kind {
                "ERROR" => json!({"kind": "Status", "metadata": {}, "code": number}),
                _ => json!({"metadata": metadata}),
            };
            format!("{}\n", json!({"type": kind, "object": object})).into_bytes()
        }
        Format::Protobuf => {
            let object = match kind {
                "ERROR" => protobuf_envelope(&[varint(6 << 3), varint(number)].concat()),
                _ => protobuf_object(&number.to_string(), note),
            };
            let message = [
                protobuf_field(1, kind.as_bytes()),
                protobuf_field(2, &protobuf_field(1, &object)),
            ]
            .concat();
            [&(message.len() as u32).to_be_bytes()[..], &message].concat()
        }
    }
}

fn protobuf_object(version: &str, note: &str) -> Vec<u8> {
    let annotation = protobuf_field(12, &protobuf_field(1, note.as_bytes()));
    protobuf_envelope(&protobuf_field(
        1,
        &[protobuf_field(1, b"name"), protobuf_field(6, version.as_bytes()), annotation].concat(),
    ))
}

pub fn protobuf_envelope(object: &[u8]) -> Vec<u8> {
    [b"k8s\0".to_vec(), protobuf_field(1, &protobuf_field(1, b"v1")), protobuf_field(2, object)]
        .concat()
}

pub fn protobuf_field(number: u64, value: &[u8]) -> Vec<u8> {
    [&varint(number << 3 | 2), &varint(value.len() as u64), value].concat()
}

fn varint(value: u64) -> Vec<u8> {
    match value {
        ..0x80 => vec![value as u8],
        _ => [vec![value as u8 | 0x80], varint(value >> 7)].concat(),
    }
}
