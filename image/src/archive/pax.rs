//! What PAX headers and GNU long names say about the entry that follows them.

use std::io;

use super::header::{bad, decimal};
use super::sparse::Sparse;
use crate::tree::Xattrs;

/// The values that override or extend the next entry's header.
#[derive(Default)]
pub(super) struct Extensions {
    pub path: Option<Vec<u8>>,
    pub target: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<(i64, u32)>,
    pub xattrs: Xattrs,
    pub sparse: Sparse,
}

impl Extensions {
    pub fn add_records(&mut self, mut records: &[u8]) -> io::Result<()> {
        while records.first().is_some_and(|&byte| byte != 0) {
            let (key, value);
            (key, value, records) = split_record(records).ok_or_else(|| bad("PAX header"))?;
            self.add(key, value)?;
        }
        Ok(())
    }

    fn add(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            return self.xattrs.insert(name, value);
        }
        if let Some(key) = key.strip_prefix(b"GNU.sparse.") {
            return self.sparse.add_record(key, value);
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.target = Some(value.to_vec()),
            b"size" => self.size = Some(decimal(value, "size")?),
            b"uid" => self.uid = Some(decimal(value, "uid")?),
            b"gid" => self.gid = Some(decimal(value, "gid")?),
            b"mtime" => self.mtime = Some(time(value).ok_or_else(|| bad("time"))?),
            _ => {}
        }
        Ok(())
    }
}

/// Splits off the first record, `LENGTH KEY=VALUE\n`, as its key, its value and the rest. Only the
/// length says where a record ends, since a value may hold any bytes.
fn split_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = records.iter().position(|&byte| byte == b' ')?;
    let (record, rest) = records.split_at_checked(decimal(&records[..space], "").ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|&byte| byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

/// Parses a decimal time into seconds and nanoseconds.
fn time(text: &[u8]) -> Option<(i64, u32)> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if !fraction.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let (seconds, nanos): (i64, u32) =
        (whole.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
    if whole.starts_with('-') && nanos > 0 {
        Some((seconds.checked_sub(1)?, 1_000_000_000 - nanos))
    } else {
        Some((seconds, nanos))
    }
}
