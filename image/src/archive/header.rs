//! The checksum and the numbers of a tar header.

use std::io;
use std::ops::Range;

use crate::error::flaw;

pub(super) const BLOCK: u64 = 512;
const CHECKSUM: Range<usize> = 148..156;

/// Whether `block` is a tar header with the right checksum.
pub(super) fn is_sound(block: &[u8]) -> bool {
    let sum = |value: fn(u8) -> i64| -> i64 {
        let bytes = block.iter().enumerate();
        bytes.map(|(at, &byte)| value(if CHECKSUM.contains(&at) { b' ' } else { byte })).sum()
    };
    // Some old writers summed signed bytes.
    block.len() as u64 == BLOCK
        && number::<i64>(&block[CHECKSUM], "checksum").is_ok_and(|stated| {
            stated == sum(i64::from) || stated == sum(|byte| byte.cast_signed().into())
        })
}

/// Parses a numeric field, which is octal text, blank for zero, or binary if its first bit is set.
/// `what` names the field in an error.
pub(super) fn number<T: TryFrom<i128>>(field: &[u8], what: &str) -> io::Result<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i128::from((first << 1).cast_signed() >> 1);
            Some(rest.iter().fold(top, |value, &byte| value << 8 | i128::from(byte)))
        }
        _ => match str::from_utf8(until_nul(field)).map(str::trim) {
            Ok("") => Some(0),
            text => text.ok().and_then(|text| i128::from_str_radix(text, 8).ok()),
        },
    };
    value.and_then(|value| value.try_into().ok()).ok_or_else(|| bad(what))
}

pub(super) fn decimal<T: std::str::FromStr>(text: &[u8], what: &str) -> io::Result<T> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| bad(what))
}

pub(super) fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

pub(super) fn bad(what: &str) -> io::Error {
    flaw(format!("the {what} is malformed or out of range"))
}
