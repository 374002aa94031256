//! A key file: one line, of a prefix and 256 bits in hex.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use super::Secret;
use crate::id::KeyId;
use crate::{Error, IfTaken, Result, StagedFile};

const PREFIX: &str = "mvm-key-1:";
const MAX_SIZE: u64 = 4096;

/// A tenant's key, as read from a file.
pub(super) struct FileKey {
    /// The key's public id, which manifests record.
    pub id: KeyId,
    /// The key that wraps manifests' data keys.
    pub wrapping: Secret,
}

/// Writes a new key file that only its owner can read, and returns the key's id. It never replaces
/// a file.
pub fn generate_key(path: &Path) -> Result<String> {
    // `StagedFile` suggests --force for a file that exists, but no flag may overwrite a key.
    write_new_key(path).map_err(|error| match error {
        Error::Invalid(_) if path.is_file() => Error::Invalid(format!(
            "{} exists, and may be a key that is in use; give another name",
            path.display()
        )),
        other => other,
    })
}

fn write_new_key(path: &Path) -> Result<String> {
    let (secret, staged) = (Secret::random(), StagedFile::new(path, IfTaken::Refuse)?);
    staged.with(|mut file| writeln!(file, "{PREFIX}{}", hex::encode(secret.as_bytes())))?;
    staged.place().map(|()| FileKey::new(secret).id.to_string())
}

impl FileKey {
    /// Reads a key file. An error never quotes the file's content.
    pub fn read(path: &Path) -> io::Result<Self> {
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_SIZE).read_to_end(&mut bytes)?;
        let unknown = || {
            io::Error::other(format!(
                "it holds no key, or is cut off; a key is one line of ASCII, {PREFIX} and 64 hex digits"
            ))
        };
        Self::parse(&bytes).ok_or_else(unknown)
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}').trim();
        let secret = hex::FromHex::from_hex(text.to_ascii_lowercase().strip_prefix(PREFIX)?);
        secret.ok().map(Secret::from_bytes).map(Self::new)
    }

    fn new(secret: Secret) -> Self {
        let mut id = KeyId([0; 8]);
        id.0.copy_from_slice(&Secret::derive("mvm 1 key id", secret.as_bytes()).as_bytes()[..8]);
        Self { id, wrapping: Secret::derive("mvm 1 key wrapping", secret.as_bytes()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_key_is_that_key_and_a_part_of_one_is_none() {
        let line = format!("{PREFIX}{}", "ab".repeat(32));
        let id = |text: &str| FileKey::parse(text.as_bytes()).map(|key| key.id);
        for text in [format!("\u{feff}{line}\r\n"), format!(" {}\n\n", line.to_uppercase())] {
            assert_eq!(id(&text), Some(id(&line).unwrap()));
        }
        for text in ["", &line[..72], &line[10..], &format!("{line}\n{line}")] {
            assert_eq!(id(text), None);
        }
    }
}
