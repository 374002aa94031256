//! The digests that name and verify an image's manifests and blobs.

use std::fmt;
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use crate::error::quoted;
use crate::{Error, Result};

/// A well-formed digest, which is therefore safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_hex = |hex: &str| hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':').map(|(name, hex)| (name, hex.len(), is_hex(hex))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text)),
            _ => Err(format!("{} is not a SHA-256 or SHA-512 digest", quoted(text.as_bytes()))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", hex::encode(ring::digest::digest(&SHA256, bytes))))
    }

    /// The algorithm's name, and the hash.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once(':').unwrap_or_default()
    }

    /// Fails unless `bytes` have this digest. `object` names them in the error.
    pub fn check(&self, bytes: &[u8], object: impl fmt::Display) -> Result<()> {
        self.compare(ring::digest::digest(self.algorithm(), bytes), object)
    }

    fn algorithm(&self) -> &'static Algorithm {
        if self.parts().0 == "sha512" { &SHA512 } else { &SHA256 }
    }

    fn compare(&self, found: ring::digest::Digest, object: impl fmt::Display) -> Result<()> {
        let found = format!("{}:{}", self.parts().0, hex::encode(found));
        if found == self.0 {
            return Ok(());
        }
        Err(Error::Digest { object: object.to_string(), expected: self.to_string(), found })
    }
}

/// A reader that hashes what passes through it, to compare that with an expected digest.
pub(super) struct DigestReader<'a, R> {
    reader: R,
    expected: &'a Digest,
    context: Context,
}

impl<'a, R: Read> DigestReader<'a, R> {
    pub fn new(reader: R, expected: &'a Digest) -> Self {
        Self { reader, expected, context: Context::new(expected.algorithm()) }
    }

    /// Compares the digest with that of what has been read.
    pub fn finish(self, object: impl fmt::Display) -> Result<()> {
        self.expected.compare(self.context.finish(), object)
    }
}

impl<R: Read> Read for DigestReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.context.update(&buffer[..count]);
        Ok(count)
    }
}
