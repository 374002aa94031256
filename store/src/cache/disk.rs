//! Chunks on the local disk, a file each. Nothing here is synced.
//!
//! The service and the page handler share the folder, so all its state is in it. Files are evicted
//! by their times, and a hit moves a file's time into the future. So chunks that were read only
//! once, as a scan's are, go before any that was read again.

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
use tokio::time::timeout;

use crate::chunk::Chunk;
use crate::{ChunkId, Error, Result};

/// At most 256 MiB.
const MAX_BACKLOG: u32 = 4096;
/// How long a process that is about to end waits for its backlog.
const FLUSH_LIMIT: Duration = Duration::from_secs(5);
/// For so long after a hit, a chunk outranks those that have had none.
const PROTECTION: Duration = Duration::from_secs(24 * 3600);
/// Eviction leaves this much of the limit in use, in percent.
const KEPT: u64 = 90;
/// At most this much is kept for its hits alone, so that new chunks get the chance of one.
const PROTECTED: u64 = 75;
/// A count of the bytes in use. Its lock is held while the folder is changed.
const LEDGER: &str = "usage";
const BLOCK: u64 = 4096;

#[derive(Clone)]
pub(crate) struct DiskCache(Arc<Folder>);

struct Folder {
    root: PathBuf,
    limit: AtomicU64,
    /// A permit for each chunk that may be waiting for the disk.
    backlog: Arc<Semaphore>,
    /// Keeps writers that wait from taking up the threads that readers need.
    turn: tokio::sync::Mutex<()>,
}

impl DiskCache {
    pub fn new(root: &Path, limit: u64) -> Self {
        let (root, backlog) = (root.to_owned(), Arc::new(Semaphore::new(MAX_BACKLOG as usize)));
        Self(Arc::new(Folder { root, limit: limit.into(), backlog, turn: Default::default() }))
    }

    /// A lower one takes effect at the next write.
    pub fn set_limit(&self, bytes: u64) {
        self.0.limit.store(bytes, Relaxed);
    }

    /// The bytes in use, and their limit.
    pub fn usage(&self) -> (u64, u64) {
        let used = File::open(self.0.root.join(LEDGER)).ok().and_then(|it| read_ledger(&it));
        (used.unwrap_or(0), self.0.limit.load(Relaxed))
    }

    /// Returns those of the chunks that it has.
    pub async fn get(&self, ids: Vec<ChunkId>) -> Vec<Chunk> {
        let folder = self.0.clone();
        let found = spawn_blocking(move || ids.iter().filter_map(|&id| folder.read(id)).collect());
        found.await.unwrap_or_default()
    }

    /// Returns at once, so that a fault does not wait for the disk. If that falls far behind, the
    /// chunks are not cached. `until_done` is dropped afterwards.
    pub fn put(&self, chunks: Vec<Chunk>, until_done: impl Send + 'static) {
        let count = chunks.len().try_into().unwrap_or(u32::MAX);
        let room = self.0.backlog.clone().try_acquire_many_owned(count);
        let (Ok(room), 1.., cache) = (room, count, self.clone()) else { return };
        tokio::spawn(async move {
            let _held = (room, until_done);
            cache.put_now(chunks).await.unwrap_or_else(|error| tracing::debug!("{error}"));
        });
    }

    /// Waits for what `put` has been given. Meanwhile `put` takes nothing more.
    pub async fn flush(&self) {
        if timeout(FLUSH_LIMIT, self.0.backlog.acquire_many(MAX_BACKLOG)).await.is_err() {
            tracing::warn!("{} is too slow, so some chunks are not cached", self.0.root.display());
        }
    }

    /// Like `put`, for a caller whose purpose is the cache.
    pub async fn put_now(&self, chunks: Vec<Chunk>) -> Result<()> {
        let (folder, _turn) = (self.0.clone(), self.0.turn.lock().await);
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
        // Without it, the chunk is only evicted sooner.
        let _ = file.set_modified(SystemTime::now() + PROTECTION);
        Chunk::verify(id, Bytes::from(stored)).inspect_err(|_| drop(fs::remove_file(&path))).ok()
    }

    fn write_all(&self, chunks: &[Chunk]) -> io::Result<()> {
        make_folder(&self.root)?;
        let mut options = File::options();
        let ledger = options.read(true).write(true).create(true).open(self.root.join(LEDGER))?;
        ledger.lock()?;
        let limit = self.limit.load(Relaxed);
        let added: u64 = chunks.iter().map(|chunk| on_disk(chunk.stored().len() as u64)).sum();
        let used = read_ledger(&ledger).map(|used| used.saturating_add(added));
        // The count goes first, so a crash can only leave it too high.
        write_ledger(&ledger, used.unwrap_or(u64::MAX))?;
        let written = chunks.iter().try_for_each(|chunk| self.write(chunk));
        if used.is_none_or(|used| used > limit) {
            write_ledger(&ledger, self.evict(limit)?)?;
        }
        written
    }

    fn write(&self, chunk: &Chunk) -> io::Result<()> {
        let path = self.path(chunk.id());
        make_folder(folder_of(&path))?;
        replace(&path, chunk.stored(), Durability::Unsynced)
    }

    /// Returns what is left.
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
            if protected > limit / 100 * PROTECTED {
                *time -= PROTECTION;
            }
        }
        files.sort_unstable_by_key(|&(time, ..)| time);
        let mut used: u64 = files.iter().map(|&(_, size, _)| size).sum();
        for (_, size, path) in files {
            if used > limit / 100 * KEPT && fs::remove_file(path).is_ok() {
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

/// The count is followed by its complement, which shows damage.
fn read_ledger(file: &File) -> Option<u64> {
    let mut words = [[0; 8]; 2];
    file.read_exact_at(words.as_flattened_mut(), 0).ok()?;
    let [count, check] = words.map(u64::from_le_bytes);
    (count == !check).then_some(count)
}

fn write_ledger(file: &File, count: u64) -> io::Result<()> {
    file.write_all_at([count, !count].map(u64::to_le_bytes).as_flattened(), 0)
}
