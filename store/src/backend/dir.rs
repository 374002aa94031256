//! Objects as files under one directory.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;
use tempfile::NamedTempFile;

use super::{Backend, Entry};
use crate::{Error, Result, key};

/// Files are written here and then moved into place.
const STAGING: &str = "tmp";

pub(crate) struct Dir {
    root: PathBuf,
}

impl Dir {
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    /// Runs `work` on the root and the key's path, off the async threads.
    async fn with_path<T: Send + 'static>(
        &self,
        action: &'static str,
        key: &str,
        work: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (root, path) = (self.root.clone(), self.root.join(key));
        tokio::task::spawn_blocking(move || {
            work(&root, &path).map_err(|cause| {
                let object = path.display().to_string();
                match (action, cause.kind()) {
                    ("read", ErrorKind::NotFound) => Error::Missing { object },
                    ("write", ErrorKind::NotFound) if is_gone(&root, &path) => {
                        Error::store_is_gone(action, object)
                    }
                    _ => Error::Io { action, object, cause },
                }
            })
        })
        .await?
    }
}

#[async_trait]
impl Backend for Dir {
    fn identity(&self) -> String {
        self.root.canonicalize().as_ref().unwrap_or(&self.root).display().to_string()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.with_path("read", key, move |_, path| {
            let mut file = File::open(path)?;
            let len = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
            let mut bytes = Vec::with_capacity(usize::try_from(len).unwrap_or(0));
            file.seek(SeekFrom::Start(range.start))?;
            file.take(len).read_to_end(&mut bytes)?;
            Ok(bytes.into())
        })
        .await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.with_path("write", key, move |root, path| {
            stage(root, path, &bytes)?.persist(path)?;
            sync_parent(path)
        })
        .await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.with_path("write", key, move |root, path| {
            match stage(root, path, &bytes)?.persist_noclobber(path) {
                Ok(_) => sync_parent(path).map(|()| true),
                Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists => Ok(false),
                Err(failure) => Err(failure.error),
            }
        })
        .await
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        let prefix = prefix.to_owned();
        self.with_path("list", folder, move |_, path| {
            let mut entries = Vec::new();
            for entry in unless_absent(fs::read_dir(path))?.into_iter().flatten() {
                let entry = entry?;
                let file = entry.file_name().to_string_lossy().into_owned();
                if file.starts_with(&prefix)
                    && let Some(metadata) = unless_absent(entry.metadata())?
                {
                    entries.push(Entry { file, size: metadata.len() });
                }
            }
            Ok(entries)
        })
        .await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.with_path("delete", key, |_, path| match unless_absent(fs::remove_file(path))? {
            Some(()) => sync_parent(path),
            None => Ok(()),
        })
        .await
    }
}

/// Makes a durable temporary file of `bytes`, and the folder that it is to be moved into.
fn stage(root: &Path, target: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    if is_gone(root, target) {
        return Err(ErrorKind::NotFound.into());
    }
    // Snapshots hold all of a guest's secrets, so a root that mvm makes is private. Below it
    // the umask rules, which lets an operator prepare a root that a group shares.
    make_dir(root, 0o700)?;
    let staging = root.join(STAGING);
    make_dir(&staging, 0o777)?;
    make_dir(target.parent().unwrap_or(root), 0o777)?;
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(staging)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Only the format file starts a store. Any other write without it would leave part of a snapshot
/// in the place of a store that is unmounted or moved.
fn is_gone(root: &Path, target: &Path) -> bool {
    let format = root.join(key::FORMAT);
    target != format && matches!(format.try_exists(), Ok(false))
}

fn make_dir(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    if let Some(parent) = path.parent() {
        make_dir(parent, 0o777)?;
    }
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    sync_parent(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
