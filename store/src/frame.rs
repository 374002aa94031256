//! The framing of manifests, working sets and leases: a magic word, the content, and a hash of
//! both.

use bytes::Bytes;
use serde::Serialize;

use crate::error::Flaw;

/// Serialises a value with postcard.
pub(crate) fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("the stored types are plain data")
}

/// Frames `content`.
pub(crate) fn wrap(magic: &[u8; 8], content: &[u8]) -> Bytes {
    let mut bytes = [magic, content].concat();
    bytes.extend(blake3::hash(&bytes).as_bytes());
    bytes.into()
}

/// Checks a frame's magic word and hash, and returns its content.
pub(crate) fn unwrap<'a>(magic: &[u8; 8], bytes: &'a [u8]) -> Result<&'a [u8], Flaw> {
    bytes
        .split_last_chunk::<32>()
        .filter(|(framed, hash)| blake3::hash(framed) == **hash)
        .and_then(|(framed, _)| framed.strip_prefix(magic))
        .ok_or_else(|| Flaw::new("it does not match its checksum"))
}
