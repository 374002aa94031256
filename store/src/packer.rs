//! Fills packs and uploads them in the background, a few at a time.

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::task::JoinSet;

use crate::cache::Primer;
use crate::chunk::Chunk;
use crate::id::{PackId, TableId};
use crate::lease::Lease;
use crate::pack::{self, Location, PackBuilder};
use crate::{BufferPool, Result, Store, key};

/// How many packs are uploaded at once. At 8 MiB each, this bounds the memory that waits for a slow
/// store.
const PARALLEL_UPLOADS: usize = 4;

/// Writes the new packs and tables of one snapshot, and remembers them so that it can delete them
/// after a failure.
pub(crate) struct Packer {
    store: Store,
    /// Protects what is written from the collector, until a name refers to it.
    pub lease: Arc<Lease>,
    open: PackBuilder,
    buffers: BufferPool,
    uploads: JoinSet<Result<()>>,
    written: HashSet<String>,
    written_bytes: u64,
    primer: Option<Primer>,
}

impl Packer {
    pub fn new(store: Store, lease: Lease) -> Self {
        let open = PackBuilder::new(PackId(lease.id().new_object()), Vec::new());
        Self {
            store,
            lease: Arc::new(lease),
            open,
            buffers: BufferPool::default(),
            uploads: JoinSet::new(),
            written: HashSet::new(),
            written_bytes: 0,
            primer: None,
        }
    }

    /// Has the chunks written to the shared cache too, if the host is set to do that and other hosts will
    /// read them. A sleeping VM or a volume is read by one host at a time.
    pub fn priming(self) -> Self {
        let is_shared = self.store.is_remote() && self.store.space().is_immutable();
        Self { primer: self.store.shared_state.caches.primer().filter(|_| is_shared), ..self }
    }

    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    /// Whether this packer has written the pack, or is filling it.
    pub fn has_filled(&self, pack: PackId) -> bool {
        pack == self.open.id() || self.written.contains(&key::pack(pack))
    }

    /// Adds a chunk to the open pack. Its location can be read once `flush` has returned.
    pub async fn add(&mut self, chunk: &Chunk) -> Result<Location> {
        if self.open.is_empty() {
            self.open = PackBuilder::new(self.open.id(), self.buffers.take(pack::CAPACITY));
        }
        let location = self.open.push(chunk);
        self.store.shared_state.checksums.remember(chunk);
        if let Some(primer) = &mut self.primer {
            primer.add(chunk).await;
        }
        if self.open.is_full() {
            self.close_pack().await?;
        }
        Ok(location)
    }

    /// Starts to write a new location table.
    pub async fn add_table(&mut self, bytes: Bytes) -> Result<TableId> {
        let table = TableId(self.lease.id().new_object());
        self.upload(key::table(table), bytes).await.map(|()| table)
    }

    async fn upload(&mut self, key: String, bytes: Bytes) -> Result<()> {
        self.wait_until_at_most(PARALLEL_UPLOADS - 1).await?;
        self.lease.note_own(key.clone());
        self.written.insert(key.clone());
        self.written_bytes += bytes.len() as u64;
        let store = self.store.clone();
        self.uploads.spawn(async move { store.backend().write(&key, bytes).await });
        Ok(())
    }

    /// Makes all that was added durable.
    pub async fn flush(&mut self) -> Result<()> {
        if !self.open.is_empty() {
            self.close_pack().await?;
        }
        if let Some(primer) = &mut self.primer {
            primer.flush().await;
        }
        self.wait_until_at_most(0).await
    }

    /// Deletes what was written, as far as the store allows, and ends the lease. No name may refer
    /// to any of it.
    pub async fn delete_written(mut self) {
        while self.uploads.join_next().await.is_some() {}
        let (backend, written) = (self.store.backend(), self.written);
        let deletes = stream::iter(written).map(|key| async move { backend.delete(&key).await });
        let mut deletes = deletes.buffer_unordered(PARALLEL_UPLOADS);
        while let Some(result) = deletes.next().await {
            if let Err(error) = result {
                tracing::warn!("a failed snapshot left garbage behind: {error}");
                break;
            }
        }
        self.lease.release().await;
    }

    async fn close_pack(&mut self) -> Result<()> {
        let next = PackBuilder::new(PackId(self.lease.id().new_object()), Vec::new());
        let (id, bytes) = mem::replace(&mut self.open, next).finish();
        self.upload(key::pack(id), self.buffers.freeze(bytes)).await
    }

    async fn wait_until_at_most(&mut self, uploads: usize) -> Result<()> {
        while self.uploads.len() > uploads
            && let Some(finished) = self.uploads.join_next().await
        {
            finished??;
        }
        Ok(())
    }
}
