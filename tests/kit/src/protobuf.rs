//! Watch events in Kubernetes' protobuf envelope, to and from the few JSON fields that tests use.

use serde_json::{Value, json};

const MAGIC: &[u8] = b"k8s\0";

/// With its length prefix.
pub fn encode_event(kind: &str, object: &Value) -> Vec<u8> {
    let text = |value: &Value| value.as_str().unwrap_or_default().as_bytes().to_vec();
    let (type_name, raw) = if kind == "ERROR" {
        let mut status = [field(1, b""), field(2, b"Failure")].concat();
        status.extend(field(3, &text(&object["message"])));
        status.extend(field(4, &text(&object["reason"])));
        status.extend([vec![6 << 3], varint(object["code"].as_u64().unwrap())].concat());
        ("Status", status)
    } else {
        let metadata = &object["metadata"];
        let mut meta = field(1, &text(&metadata["name"]));
        meta.extend(field(6, &text(&metadata["resourceVersion"])));
        for (key, value) in metadata["annotations"].as_object().into_iter().flatten() {
            meta.extend(field(12, &[field(1, key.as_bytes()), field(2, &text(value))].concat()));
        }
        ("Pod", [field(1, &meta), field(2, &text(&object["data"]))].concat())
    };
    let type_meta = [field(1, b"v1"), field(2, type_name.as_bytes())].concat();
    let unknown =
        [MAGIC, &field(1, &type_meta), &field(2, &raw), &field(3, b""), &field(4, b"")].concat();
    let event = [field(1, kind.as_bytes()), field(2, &field(1, &unknown))].concat();
    [&(event.len() as u32).to_be_bytes(), event.as_slice()].concat()
}

/// `event` has no length prefix. `None` if it is malformed.
pub(crate) fn decode_event(event: &[u8]) -> Option<Value> {
    let text = |message, number| str::from_utf8(find(message, number)?).ok();
    let kind = text(event, 1)?;
    let raw = find(find(find(event, 2)?, 1)?.strip_prefix(MAGIC)?, 2)?;
    let object = if kind == "ERROR" {
        json!({ "message": text(raw, 3)?, "code": take_varint(&mut find(raw, 6)?)? })
    } else {
        let meta = find(raw, 1)?;
        json!({ "metadata": { "name": text(meta, 1)?, "resourceVersion": text(meta, 6)? } })
    };
    Some(json!({ "type": kind, "object": object }))
}

fn field(number: u64, bytes: &[u8]) -> Vec<u8> {
    [&varint(number << 3 | 2), &varint(bytes.len() as u64), bytes].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// A field's bytes; for a varint, the message from there on.
fn find(mut message: &[u8], number: u64) -> Option<&[u8]> {
    loop {
        let key = take_varint(&mut message)?;
        let mut value = message;
        let length = take_varint(&mut message)?;
        if key & 7 == 2 {
            (value, message) = message.split_at_checked(length as usize)?;
        }
        if key >> 3 == number {
            return Some(value);
        }
    }
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().position(|byte| byte & 0x80 == 0)? + 1;
    let digits = bytes.split_off(..length)?;
    Some(digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}
