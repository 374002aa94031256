//! A folder with one file for each sandbox, template or volume. The files are encrypted JSON, since the
//! records hold tokens and secrets.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvm_client::api::Name;
use mvm_crypto::RecordKey;
use mvm_files::Durability;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};

const EXTENSION: &str = "record";

fn lock(folder: &Path) -> io::Result<File> {
    let file = create_folder(folder)
        .and_then(|()| File::create(folder.join("lock")))
        .map_err(named(folder))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(io::Error::other("another gateway is running in this home"))
        }
        locked => locked.map(|()| file).map_err(|cause| named(folder)(cause.into())),
    }
}

fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn named(path: &Path) -> impl Fn(io::Error) -> io::Error + use<> {
    let path = path.to_owned();
    move |cause| io::Error::other(format!("cannot use {}: {cause}", path.display()))
}

/// Where the records of all kinds are, and their key.
pub(crate) struct RecordFolder {
    path: PathBuf,
    key: Arc<RecordKey>,
    /// Keeps a second gateway out.
    _lock: File,
}

impl RecordFolder {
    /// Fails if the records were written with another key, since the gateway would otherwise start
    /// as if it had none.
    pub fn open(path: PathBuf, key_file: PathBuf) -> io::Result<Self> {
        let (_lock, key, check) = (lock(&path)?, RecordKey::new(key_file), path.join("key-check"));
        match key.read_file::<()>(&check) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                key.write_file(&check, &(), Durability::Synced).map_err(named(&check))?;
            }
            read => read.map_err(|cause| {
                io::Error::other(format!("cannot read the records in {}: {cause}", path.display()))
            })?,
        }
        Ok(Self { path, key: key.into(), _lock })
    }
}

/// A later gateway must be able to read a `T`, so new fields need defaults.
pub(crate) struct Records<T> {
    folder: PathBuf,
    key: Arc<RecordKey>,
    kind: PhantomData<fn() -> T>,
}

impl<T: Clone + Send + Serialize + DeserializeOwned + 'static> Records<T> {
    /// Also returns the records. One that cannot be read is logged, and left alone.
    pub fn open(parent: &RecordFolder, kind: &str) -> Result<(Self, Vec<T>)> {
        let (folder, key, mut all) = (parent.path.join(kind), parent.key.clone(), Vec::new());
        let entries = create_folder(&folder).and_then(|()| fs::read_dir(&folder));
        for entry in entries.map_err(named(&folder))? {
            let path = entry?.path();
            if path.extension().is_some_and(|it| it == EXTENSION) {
                let read = key.read_file::<T>(&path).map_err(named(&path));
                all.extend(read.inspect_err(|error| tracing::error!("{error}")));
            }
        }
        Ok((Self { folder, key, kind: PhantomData }, all))
    }

    /// Writes a record so that it survives a power cut.
    pub async fn write(&self, id: &Name, record: &T) -> Result<()> {
        spawn_blocking(self.writer(id, record, Durability::Synced))
            .await
            .map_err(Error::internal)?
    }

    /// Writes a record without waiting for the disk, so that it survives the end of this process.
    pub fn write_unsynced(&self, id: &Name, record: &T) -> Result<()> {
        self.writer(id, record, Durability::Unsynced)()
    }

    fn writer(
        &self,
        id: &Name,
        record: &T,
        durability: Durability,
    ) -> impl FnOnce() -> Result<()> + use<T> {
        let (path, key, record) = (self.path(id), self.key.clone(), record.clone());
        move || Ok(key.write_file(&path, &record, durability).map_err(named(&path))?)
    }

    pub fn remove(&self, id: &Name) -> Result<()> {
        match fs::remove_file(self.path(id)) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(named(&self.path(id))(error).into())
            }
            _ => Ok(()),
        }
    }

    fn path(&self, id: &Name) -> PathBuf {
        self.folder.join(format!("{id}.{EXTENSION}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_opens_only_with_its_own_key_and_a_missing_key_is_not_replaced() {
        let home = tempfile::tempdir().unwrap();
        let [key, moved] = ["key", "moved"].map(|name| home.path().join(name));
        let open = || RecordFolder::open(home.path().join("e2b"), key.clone());
        let read = || Records::<String>::open(&open().unwrap(), "kind").unwrap();
        read().0.write_unsynced(&"a".parse().unwrap(), &"text".to_owned()).unwrap();

        fs::rename(&key, &moved).unwrap();
        assert!(open().err().unwrap().to_string().contains("cannot use the key") && !key.exists());
        fs::write(&key, [0; 32]).unwrap();
        assert!(open().err().unwrap().to_string().contains("another key"));
        fs::rename(&moved, &key).unwrap();
        assert_eq!(read().1, ["text"]);
    }
}
