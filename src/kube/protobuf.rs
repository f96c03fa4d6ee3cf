//! Finds fields of a protobuf message without decoding the rest.

/// A length-delimited field. `None` if it is absent or repeated, or the message is malformed.
pub fn bytes(message: &[u8], number: u64) -> Option<&[u8]> {
    field(message, number, LENGTH_DELIMITED)
}

pub fn integer(message: &[u8], number: u64) -> Option<u64> {
    varint(&mut field(message, number, VARINT)?)
}

/// The object inside Kubernetes' envelope: a magic number, then a `runtime.Unknown`.
pub fn unwrap_object(envelope: &[u8]) -> Option<&[u8]> {
    bytes(envelope.strip_prefix(b"k8s\0")?, 2)
}

/// Every built-in type has its ObjectMeta in field 1.
pub fn resource_version(object: &[u8]) -> Option<&[u8]> {
    bytes(bytes(object, 1)?, 6)
}

fn field(mut message: &[u8], number: u64, wire_type: u64) -> Option<&[u8]> {
    let mut found = None;
    while !message.is_empty() {
        // Go cuts a field's number to 32 bits, so a huge one could stand in for the one we want.
        let tag = varint(&mut message).filter(|tag| (1..=LAST_FIELD).contains(&(tag >> 3)))?;
        let length = match tag & 7 {
            VARINT => {
                let mut rest = message;
                varint(&mut rest)?;
                message.len() - rest.len()
            }
            LENGTH_DELIMITED => usize::try_from(varint(&mut message)?).ok()?,
            FIXED_64 => 8,
            FIXED_32 => 4,
            _ => return None,
        };
        let value = message.split_off(..length)?;
        if tag >> 3 == number && (tag & 7 != wire_type || found.replace(value).is_some()) {
            return None;
        }
    }
    found
}

fn varint(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = input.split_off_first()?;
        value |= u64::from(byte & 0x7f).checked_mul(1 << shift)?;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

const LAST_FIELD: u64 = (1 << 29) - 1;

const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skips_fields_of_every_type() {
        let message = b"\x08\x9a\x03\x11ABCDEFGH\x1dABCD\x22\x02hi";
        assert_eq!(integer(message, 1), Some(410));
        assert_eq!(bytes(message, 4), Some(&b"hi"[..]));
        assert_eq!(bytes(message, 1), None);
        assert_eq!(bytes(message, 5), None);
    }

    #[test]
    fn gives_nothing_for_a_repeated_field_or_a_broken_message() {
        assert_eq!(bytes(b"\x0a\x01a\x0a\x01b", 1), None);
        assert_eq!(bytes(b"\x0a\x01a\x12\x05b", 1), None);
        assert_eq!(bytes(&[0xff; 16], 1), None);
    }

    #[test]
    fn gives_nothing_where_decoders_differ() {
        for (what, odd) in [
            ("field 0", &b"\x02\x00"[..]),
            ("field 2^32 + 1", b"\x8a\x80\x80\x80\x80\x01\x00"),
            ("65 bits", b"\x10\x80\x80\x80\x80\x80\x80\x80\x80\x80\x02"),
            ("11 bytes", b"\x10\x80\x80\x80\x80\x80\x80\x80\x80\x80\x80\x00"),
        ] {
            assert_eq!(bytes(&[b"\x0a\x01a", odd].concat(), 1), None, "{what}");
        }
        assert_eq!(integer(b"\x08\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", 1), Some(u64::MAX));
    }
}
