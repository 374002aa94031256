//! The key that encrypts the secrets in a home's records.
//!
//! A record holds such things as `AWS_*` variables, the keys to a VM's pages and a sandbox's tokens, so
//! that the next process can take over. The key lies apart from the records, so a copy of their folder,
//! or of its file system, gives none of them away.

use std::io;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_files::Durability;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Secret;

type KeyBytes = [u8; 32];

/// The key, and the file that holds it. The file is made when the first record needs the key, so only
/// one process at a time may use it.
pub struct RecordKey {
    path: PathBuf,
    loaded: Mutex<Option<KeyBytes>>,
}

impl RecordKey {
    pub fn new(path: PathBuf) -> Self {
        Self { path, loaded: Mutex::default() }
    }

    /// Encrypts and authenticates `plain`, and returns it in Base64.
    pub fn encrypt(&self, plain: Vec<u8>) -> io::Result<String> {
        let key = self.load_or_create().map_err(|cause| self.failure(cause))?;
        Ok(BASE64_STANDARD.encode(cipher(&key).seal(&[], plain)))
    }

    /// Decrypts what `encrypt` has returned.
    pub fn decrypt(&self, sealed: &str) -> io::Result<Vec<u8>> {
        let key = self.load(&mut self.loaded.lock()).map_err(|cause| self.failure(cause))?;
        let sealed = BASE64_STANDARD.decode(sealed).ok();
        let plain = sealed.and_then(|sealed| cipher(&key).open(&[], &sealed));
        plain
            .ok_or_else(|| self.failure("the record is damaged, or was encrypted with another key"))
    }

    /// Replaces a file with `value`, as encrypted JSON.
    pub fn write_file(
        &self,
        path: &Path,
        value: &impl Serialize,
        durability: Durability,
    ) -> io::Result<()> {
        mvm_files::replace(path, self.encrypt(serde_json::to_vec(value)?)?.as_bytes(), durability)
    }

    pub fn read_file<T: DeserializeOwned>(&self, path: &Path) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.decrypt(&fs::read_to_string(path)?)?)?)
    }

    fn load(&self, loaded: &mut Option<KeyBytes>) -> io::Result<KeyBytes> {
        if let Some(key) = *loaded {
            return Ok(key);
        }
        let key = fs::read(&self.path)?.try_into();
        Ok(*loaded.insert(key.map_err(|_| io::Error::other("it is not 32 bytes long"))?))
    }

    /// Also writes the file again if it was removed while this process ran, since the next process
    /// needs it for the records that exist.
    fn load_or_create(&self) -> io::Result<KeyBytes> {
        let mut loaded = self.loaded.lock();
        if !self.path.try_exists()? {
            fs::create_dir_all(mvm_files::folder_of(&self.path))?;
            mvm_files::create(&self.path, &loaded.unwrap_or_else(crate::random))?;
        }
        self.load(&mut loaded)
    }

    /// An error that names the key file. It is never of the kind `NotFound`, which a caller would take for a missing record.
    fn failure(&self, cause: impl fmt::Display) -> io::Error {
        io::Error::other(format!("cannot use the key {}: {cause}", self.path.display()))
    }
}

fn cipher(key: &KeyBytes) -> Secret {
    Secret::derive("mvm 1 host records", key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_file_opens_a_record() {
        let folder = tempfile::tempdir().unwrap();
        let key = |name: &str| RecordKey::new(folder.path().join(name));
        let sealed = key("own").encrypt(b"secret".to_vec()).unwrap();
        assert_eq!(key("own").decrypt(&sealed).unwrap(), b"secret");

        let missing = key("other").decrypt(&sealed).unwrap_err();
        assert!(missing.kind() != io::ErrorKind::NotFound && missing.to_string().contains("other"));
        key("other").encrypt(Vec::new()).unwrap();
        assert!(key("other").decrypt(&sealed).unwrap_err().to_string().contains("another key"));
    }

    #[test]
    fn a_key_file_that_was_removed_is_written_again() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let key = RecordKey::new(path.clone());
        let sealed = key.encrypt(b"secret".to_vec()).unwrap();
        fs::remove_file(&path).unwrap();
        key.encrypt(Vec::new()).unwrap();
        assert_eq!(RecordKey::new(path).decrypt(&sealed).unwrap(), b"secret");
    }
}
