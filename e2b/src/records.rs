//! A folder with one JSON file for each sandbox, template or volume. Only its owner can read it, since the
//! records hold tokens and secrets.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mvm_client::api::Name;
use mvm_files::Durability;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};

/// Keeps a second gateway out of `folder` while the result lives.
pub(crate) fn lock(folder: &Path) -> io::Result<File> {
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

pub(crate) fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn named(path: &Path) -> impl Fn(io::Error) -> io::Error + use<> {
    let path = path.to_owned();
    move |cause| io::Error::other(format!("cannot use {}: {cause}", path.display()))
}

/// A later gateway must be able to read a `T`, so new fields need defaults.
pub(crate) struct Records<T> {
    folder: PathBuf,
    kind: PhantomData<fn() -> T>,
}

impl<T: Serialize + DeserializeOwned> Records<T> {
    /// Also returns the records. One that cannot be read is logged, and left alone.
    pub fn open(folder: &Path) -> Result<(Self, Vec<T>)> {
        let mut all = Vec::new();
        for entry in
            create_folder(folder).and_then(|()| fs::read_dir(folder)).map_err(named(folder))?
        {
            let path = entry?.path();
            if path.extension().is_none_or(|it| it != "json") {
                continue;
            }
            let read = fs::read(&path).and_then(|json| Ok(serde_json::from_slice(&json)?));
            all.extend(read.map_err(named(&path)).inspect_err(|error| tracing::error!("{error}")));
        }
        Ok((Self { folder: folder.to_owned(), kind: PhantomData }, all))
    }

    /// Writes a record so that it survives a power cut.
    pub async fn write(&self, id: &Name, record: &T) -> Result<()> {
        let (path, json) = (self.path(id), serde_json::to_vec(record).map_err(Error::internal)?);
        let write =
            move || mvm_files::replace(&path, &json, Durability::Synced).map_err(named(&path));
        Ok(spawn_blocking(write).await.map_err(Error::internal)??)
    }

    /// Writes a record without waiting for the disk, so that it survives the end of this process.
    pub fn write_unsynced(&self, id: &Name, record: &T) -> Result<()> {
        let (path, json) = (self.path(id), serde_json::to_vec(record).map_err(Error::internal)?);
        Ok(mvm_files::replace(&path, &json, Durability::Unsynced).map_err(named(&path))?)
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
        self.folder.join(format!("{id}.json"))
    }
}
