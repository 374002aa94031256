//! The chunk cache on the local disk, with a file for each chunk. Nothing here is synced.
//!
//! The daemon and the page handler share the folder, so all of the cache's state is in that folder.
//! Files are evicted in the order of their modification times, and a hit moves a file's time into
//! the future. So chunks that were read only once, as in a scan, are evicted before any that was
//! read again.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use mvm_files::{Durability, folder_of, replace};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::chunk::Chunk;
use crate::{ChunkId, Error, Result};

/// How many chunks may wait to be written. That is at most 256 MiB.
const MAX_BACKLOG: u32 = 4096;
/// How long a process that is about to end waits for its backlog.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);
/// How far a hit moves a file's time into the future. For this long, the chunk outlives those that
/// have had no hit.
const PROTECTION: Duration = Duration::from_secs(24 * 3600);
/// Eviction stops when this share of the limit is in use.
const KEPT_PERCENT: u64 = 90;
/// At most this share of the limit is protected by hits, so that new chunks get the chance of a hit
/// too.
const PROTECTED_PERCENT: u64 = 75;
/// The file that counts the bytes in use. Its lock is held while the folder is changed.
const USAGE_FILE: &str = "usage";
const BLOCK: u64 = 4096;

/// A handle on the disk cache.
#[derive(Clone)]
pub(crate) struct DiskCache(Arc<Folder>);

struct Folder {
    root: PathBuf,
    limit: AtomicU64,
    /// A permit for each chunk that may be waiting for the disk.
    backlog: Arc<Semaphore>,
    /// Serialises writers on the async side, so that waiting writers do not take up the blocking
    /// threads that readers need.
    write_lock: tokio::sync::Mutex<()>,
}

impl DiskCache {
    pub fn new(root: &Path, limit: u64) -> Self {
        let (root, backlog) = (root.to_owned(), Arc::new(Semaphore::new(MAX_BACKLOG as usize)));
        Self(Arc::new(Folder {
            root,
            limit: limit.into(),
            backlog,
            write_lock: Default::default(),
        }))
    }

    /// Sets the cache's size limit. A lower limit takes effect at the next write.
    pub fn set_limit(&self, bytes: u64) {
        self.0.limit.store(bytes, Relaxed);
    }

    /// The bytes in use, and their limit.
    pub fn usage(&self) -> (u64, u64) {
        let used = File::open(self.0.root.join(USAGE_FILE)).ok().and_then(|it| read_usage(&it));
        (used.unwrap_or(0), self.0.limit.load(Relaxed))
    }

    /// Returns those of the chunks that are cached and match their hashes.
    pub async fn get(&self, ids: Vec<ChunkId>) -> Vec<Chunk> {
        let folder = self.0.clone();
        let found = spawn_blocking(move || ids.iter().filter_map(|&id| folder.read(id)).collect());
        found.await.unwrap_or_default()
    }

    /// Queues chunks to be written after `delay`, and returns at once so that a fault does not wait
    /// for the disk. If the queue is full, the chunks are not cached. `until_done` is dropped when
    /// the write has ended.
    pub fn put(&self, chunks: Vec<Chunk>, delay: Duration, until_done: impl Send + 'static) {
        let count = chunks.len().try_into().unwrap_or(u32::MAX);
        let permits = self.0.backlog.clone().try_acquire_many_owned(count);
        let (Ok(permits), 1.., cache) = (permits, count, self.clone()) else { return };
        tokio::spawn(async move {
            let _held = (permits, until_done);
            sleep(delay).await;
            cache.put_now(chunks).await.unwrap_or_else(|error| tracing::debug!("{error}"));
        });
    }

    /// Waits for the writes that `put` has queued. Meanwhile `put` queues nothing more.
    pub async fn flush(&self) {
        if timeout(FLUSH_LIMIT, self.0.backlog.acquire_many(MAX_BACKLOG)).await.is_err() {
            tracing::warn!("{} is too slow, so some chunks are not cached", self.0.root.display());
        }
    }

    /// Like `put`, but waits for the write and reports its failure, for a caller whose purpose is
    /// to fill the cache.
    pub async fn put_now(&self, chunks: Vec<Chunk>) -> Result<()> {
        let (folder, _writing) = (self.0.clone(), self.0.write_lock.lock().await);
        let written = spawn_blocking(move || folder.write_all(&chunks)).await?;
        let object = self.0.root.display().to_string();
        written.map_err(|cause| Error::Io { action: "write to the cache", object, cause })
    }
}

impl Folder {
    fn read(&self, id: ChunkId) -> Option<Chunk> {
        let (path, mut stored) = (self.path(id), Vec::with_capacity(Chunk::MAX_STORED));
        let file = File::open(&path).ok()?;
        (&file).take(Chunk::MAX_STORED as u64).read_to_end(&mut stored).ok()?;
        // If this fails, the chunk is only evicted sooner.
        let _ = file.set_modified(SystemTime::now() + PROTECTION);
        Chunk::verify(id, Bytes::from(stored)).inspect_err(|_| drop(fs::remove_file(&path))).ok()
    }

    fn write_all(&self, chunks: &[Chunk]) -> io::Result<()> {
        make_folder(&self.root)?;
        let mut options = File::options();
        let usage_file =
            options.read(true).write(true).create(true).open(self.root.join(USAGE_FILE))?;
        usage_file.lock()?;
        let limit = self.limit.load(Relaxed);
        let added: u64 = chunks.iter().map(|chunk| on_disk(chunk.stored().len() as u64)).sum();
        let used = read_usage(&usage_file).map(|used| used.saturating_add(added));
        // The count is written first, so a crash can only leave it too high.
        write_usage(&usage_file, used.unwrap_or(u64::MAX))?;
        let written = chunks.iter().try_for_each(|chunk| self.write(chunk));
        if used.is_none_or(|used| used > limit) {
            write_usage(&usage_file, self.evict(limit)?)?;
        }
        written
    }

    fn write(&self, chunk: &Chunk) -> io::Result<()> {
        let path = self.path(chunk.id());
        make_folder(folder_of(&path))?;
        replace(&path, chunk.stored(), Durability::Unsynced)
    }

    /// Deletes the oldest files until the cache is below its limit, and returns the bytes still in
    /// use.
    fn evict(&self, limit: u64) -> io::Result<u64> {
        let folders = fs::read_dir(&self.root)?.flatten().flat_map(|it| fs::read_dir(it.path()));
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, on_disk(metadata.len()), entry.path()))
        };
        let mut files: Vec<_> = folders.flatten().flatten().filter_map(describe).collect();
        files.sort_unstable_by_key(|&(time, ..)| Reverse(time));
        let (now, mut protected) = (SystemTime::now(), 0);
        for (time, size, _) in files.iter_mut().take_while(|(time, ..)| *time > now) {
            protected += *size;
            if protected > limit / 100 * PROTECTED_PERCENT {
                *time -= PROTECTION;
            }
        }
        files.sort_unstable_by_key(|&(time, ..)| time);
        let mut used: u64 = files.iter().map(|&(_, size, _)| size).sum();
        for (_, size, path) in files {
            if used > limit / 100 * KEPT_PERCENT && fs::remove_file(path).is_ok() {
                used -= size;
            }
        }
        Ok(used)
    }

    fn path(&self, id: ChunkId) -> PathBuf {
        self.root.join(format!("{id:.2}/{id}"))
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn on_disk(len: u64) -> u64 {
    len.next_multiple_of(BLOCK)
}

/// Reads the count of bytes in use, or returns `None` if it is damaged. In the file, the count is
/// followed by its complement as a check.
fn read_usage(file: &File) -> Option<u64> {
    let mut words = [[0; 8]; 2];
    file.read_exact_at(words.as_flattened_mut(), 0).ok()?;
    let [count, check] = words.map(u64::from_le_bytes);
    (count == !check).then_some(count)
}

fn write_usage(file: &File, count: u64) -> io::Result<()> {
    file.write_all_at([count, !count].map(u64::to_le_bytes).as_flattened(), 0)
}
