//! Finds members of a JSON object without building it. It trusts the text to be JSON: on anything
//! else it returns nothing or a wrong member, but always ends and never panics.

use memchr::memchr2;

/// Each key as written, with the text from its value's first byte onwards. A value is skipped only
/// when the next member is asked for, so finding an early member does not read the rest.
pub fn members(object: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let first = member_after(object, b'{');
    let mut previous: Option<&[u8]> = None;
    std::iter::from_fn(move || {
        let member = match previous {
            None => first,
            Some(value) => member_after(skip_value(value)?, b','),
        }?;
        previous = Some(member.1);
        Some(member)
    })
}

pub fn member<'a>(object: &'a [u8], key: &str) -> Option<&'a [u8]> {
    members(object).find_map(|(name, value)| (name == key.as_bytes()).then_some(value))
}

/// The string that `value` starts with, its escapes left as they are.
pub fn string(value: &[u8]) -> Option<&[u8]> {
    split_string(value).map(|(content, _)| content)
}

/// The number, `true`, `false` or `null` that `value` starts with.
pub fn literal(value: &[u8]) -> &[u8] {
    let end = value.iter().position(|byte| b",]} \t\r\n".contains(byte));
    &value[..end.unwrap_or(value.len())]
}

fn member_after(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let (key, rest) = split_string(after(text, separator)?)?;
    Some((key, after(rest, b':')?))
}

fn after(text: &[u8], expected: u8) -> Option<&[u8]> {
    Some(text.trim_ascii_start().strip_prefix(&[expected])?.trim_ascii_start())
}

fn split_string(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let text = text.strip_prefix(b"\"")?;
    let mut at = 0;
    loop {
        at += memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some((&text[..at], &text[at + 1..]));
        }
        at += 2;
    }
}

fn skip_value(mut text: &[u8]) -> Option<&[u8]> {
    let mut depth = 0_usize;
    loop {
        let (first, rest) = text.split_first()?;
        text = match first {
            b'"' => split_string(text)?.1,
            b'{' | b'[' => {
                depth += 1;
                rest
            }
            b'}' | b']' => {
                depth = depth.checked_sub(1)?;
                rest
            }
            _ if depth == 0 => &text[literal(text).len()..],
            _ => rest,
        };
        if depth == 0 {
            return Some(text);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::testing::seeded;

    fn any_value() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<i32>().prop_map(Value::from),
            r#"[a"\\{}\[\],:é\n]{0,8}"#.prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec(("[a-c]", inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn agrees_with_a_full_decoder(value in any_value(), pretty: bool) {
            let text = if pretty { format!("{value:#}") } else { value.to_string() };
            for key in ["a", "b", "c"] {
                let found = member(text.as_bytes(), key).map(|rest| {
                    let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<Value>();
                    values.next().unwrap().unwrap()
                });
                prop_assert_eq!(found.as_ref(), value.get(key));
            }
        }

        #[test]
        fn ends_on_any_text(text in r#"\{["\\{}\[\],: a1]{0,30}"#) {
            prop_assert!(members(text.as_bytes()).count() <= text.len());
        }
    }
}
