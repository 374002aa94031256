//! A back end that keeps each object as a file under one directory.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use rustix::fs::{AtFlags, Timespec, Timestamps, UTIME_NOW, utimensat};
use rustix::fs::{CWD, FsWord, Mode, OFlags, ResolveFlags, fstatfs, openat2};
use rustix::io::{ReadWriteFlags, preadv2};
use tempfile::NamedTempFile;

use super::{Backend, Entry};
use crate::{Error, Result, key};

/// The largest read that is tried on the async thread, from the page cache.
const MAX_CACHED_READ: usize = 256 << 10;
/// The magic numbers of ext4, XFS, Btrfs and tmpfs.
const LOCAL: [FsWord; 4] = [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994];

/// A directory as a store's back end.
pub(crate) struct Dir {
    root: PathBuf,
    /// Whether the last read found the store on a local disk or in memory, where opening a file
    /// cannot hang.
    is_local: Arc<AtomicBool>,
}

impl Dir {
    pub fn new(root: PathBuf) -> Self {
        Self { root, is_local: Arc::default() }
    }

    /// Tries a small read from the page cache without blocking. That saves the two thread switches
    /// of a read on the blocking pool. Returns `None` if the read would have to wait, or fails.
    fn read_cached(&self, key: &str, range: &Range<u64>) -> Option<Bytes> {
        if !self.is_local.load(Relaxed) {
            return None;
        }
        let (flags, path) =
            (OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, self.root.join(key));
        let file = File::from(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED).ok()?);
        let size = file.metadata().ok().filter(fs::Metadata::is_file)?.len();
        let len = usize::try_from(range.end.min(size).saturating_sub(range.start)).ok()?;
        let mut bytes = Some(len).filter(|&len| len <= MAX_CACHED_READ).map(|len| vec![0; len])?;
        let read =
            preadv2(&file, &mut [IoSliceMut::new(&mut bytes)], range.start, ReadWriteFlags::NOWAIT);
        (read == Ok(len)).then(|| bytes.into())
    }

    /// Runs `work` on the blocking pool with the store's root and the key's path, and names the
    /// path in any error.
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
                    ("read" | "move", ErrorKind::NotFound) => Error::Missing { object },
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
        // The part of the path that exists is resolved, so that an unmount does not change it.
        let resolve = |start: &Path| {
            let rest = self.root.strip_prefix(start).ok()?.components();
            Some(start.canonicalize().ok()?.components().chain(rest).collect::<PathBuf>())
        };
        self.root.ancestors().find_map(resolve).as_ref().unwrap_or(&self.root).display().to_string()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        if let Some(bytes) = self.read_cached(key, &range) {
            return Ok(bytes);
        }
        let is_local = self.is_local.clone();
        self.with_path("read", key, move |_, path| {
            let mut file = File::open(path)?;
            is_local.store(fstatfs(&file).is_ok_and(|it| LOCAL.contains(&it.f_type)), Relaxed);
            let len = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
            let mut bytes = Vec::with_capacity(usize::try_from(len).unwrap_or(0));
            file.seek(SeekFrom::Start(range.start))?;
            file.take(len).read_to_end(&mut bytes)?;
            Ok(bytes.into())
        })
        .await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        let is_durable = key::needs_sync(key);
        self.with_path("write", key, move |root, path| {
            stage(root, path, &bytes, is_durable)?.persist(path)?;
            if is_durable { sync_parent(path) } else { Ok(()) }
        })
        .await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.with_path("write", key, move |root, path| {
            match stage(root, path, &bytes, true)?.persist_noclobber(path) {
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
                    entries.push(Entry {
                        file,
                        size: metadata.len(),
                        modified: metadata.modified()?,
                    });
                }
            }
            Ok(entries)
        })
        .await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let target = self.root.join(to);
        self.with_path("move", from, move |root, path| {
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            let times = Timestamps { last_access: now, last_modification: now };
            utimensat(CWD, path, &times, AtFlags::empty())?;
            make_dir(target.parent().unwrap_or(root), 0o777)?;
            fs::rename(path, &target)?;
            sync_parent(&target).and(sync_parent(path))
        })
        .await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let is_durable = !key::is_transient(key);
        self.with_path("delete", key, move |_, path| match unless_absent(fs::remove_file(path))? {
            Some(()) if is_durable => sync_parent(path),
            _ => Ok(()),
        })
        .await
    }
}

/// Writes `bytes` to a temporary file in the store's staging folder, and creates the folder of
/// `target`. The caller renames the file into place.
///
/// `mvm_files::replace` does not fit here. A listing must never show a temporary file, a collector
/// looks for abandoned ones in the staging folder, and the file's mode must follow the umask.
fn stage(root: &Path, target: &Path, bytes: &[u8], is_durable: bool) -> io::Result<NamedTempFile> {
    if is_gone(root, target) {
        return Err(ErrorKind::NotFound.into());
    }
    // Snapshots hold all of a guest's secrets, so a root that mvm makes is private. Below it
    // the umask rules, which lets an operator prepare a root that a group shares.
    make_dir(root, 0o700)?;
    let staging = root.join(key::STAGING);
    make_dir(&staging, 0o777)?;
    make_dir(target.parent().unwrap_or(root), 0o777)?;
    if target.starts_with(root.join(key::PACKS)) {
        make_collector_dirs(root);
    }
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(staging)?;
    file.as_file_mut().write_all(bytes)?;
    if is_durable {
        file.as_file().sync_all()?;
    }
    Ok(file)
}

/// Creates the folders that the collector needs, as far as it can. The collector has to work on a
/// full disk, where no folder can be made, so they are made while the store fills.
fn make_collector_dirs(root: &Path) {
    for folder in [key::COLLECTORS, &key::expired(key::PACKS), &key::expired(key::TABLES)] {
        let _ = make_dir(&root.join(folder), 0o777);
    }
}

/// Whether the store has vanished from `root`, so that `target` must not be written. Only the
/// format file starts a store. Any other write without that file would leave part of a snapshot in
/// the place of a store that is unmounted or moved.
fn is_gone(root: &Path, target: &Path) -> bool {
    let format = root.join(key::FORMAT);
    target != format && matches!(format.try_exists(), Ok(false))
}

/// Creates a folder and its parents, durably.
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

/// Turns a "not found" error into `Ok(None)`.
pub(super) fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
