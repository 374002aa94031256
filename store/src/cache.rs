//! Chunks on the local disk, in front of a remote store.
//!
//! Nothing here is trusted or synced, and no failure here fails a read: that checks the hash,
//! and whatever is wrong counts as a miss.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::chunk::Chunk;
use crate::{ChunkId, Error, Result};

/// At most 256 MiB.
const MAX_BACKLOG: usize = 4096;

#[derive(Clone)]
pub(crate) struct DiskCache {
    root: Arc<Path>,
    /// A permit for each chunk that may be waiting for the disk.
    backlog: Arc<Semaphore>,
}

impl DiskCache {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), backlog: Arc::new(Semaphore::new(MAX_BACKLOG)) }
    }

    /// Returns those of the chunks that it has.
    pub async fn get(&self, ids: Vec<ChunkId>) -> Vec<Chunk> {
        let cache = self.clone();
        let found = spawn_blocking(move || ids.iter().filter_map(|&id| cache.read(id)).collect());
        found.await.unwrap_or_default()
    }

    /// Returns at once, so that a fault does not wait for the disk. If that falls far behind, the
    /// chunks are not cached.
    pub fn put(&self, chunks: Vec<Chunk>) {
        let count = chunks.len().try_into().unwrap_or(u32::MAX);
        let Ok(room) = self.backlog.clone().try_acquire_many_owned(count) else { return };
        let cache = self.clone();
        spawn_blocking(move || {
            let _room = room;
            if let Err(error) = chunks.iter().try_for_each(|chunk| cache.write(chunk)) {
                tracing::debug!("cannot write to the cache {}: {error}", cache.root.display());
            }
        });
    }

    /// Like `put`, for a caller whose purpose is the cache.
    pub async fn put_now(&self, chunks: Vec<Chunk>) -> Result<()> {
        let cache = self.clone();
        let written =
            spawn_blocking(move || chunks.iter().try_for_each(|chunk| cache.write(chunk)));
        let object = self.root.display().to_string();
        written.await?.map_err(|cause| Error::Io { action: "write to the cache", object, cause })
    }

    fn read(&self, id: ChunkId) -> Option<Chunk> {
        let path = self.path(id);
        let mut stored = Vec::with_capacity(Chunk::MAX_STORED);
        File::open(&path).ok()?.take(Chunk::MAX_STORED as u64).read_to_end(&mut stored).ok()?;
        Chunk::verify(id, Bytes::from(stored)).inspect_err(|_| drop(fs::remove_file(&path))).ok()
    }

    fn write(&self, chunk: &Chunk) -> io::Result<()> {
        let path = self.path(chunk.id());
        let folder = path.parent().unwrap_or(&self.root);
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(chunk.stored())?;
        file.persist(&path)?;
        Ok(())
    }

    fn path(&self, id: ChunkId) -> PathBuf {
        self.root.join(format!("{id:.2}/{id}"))
    }
}
