//! A handle on one store, and the reads that everything else is built on.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Dir, S3};
use crate::cache::DiskCache;
use crate::chunk::Chunk;
use crate::error::{Flaw, optional};
use crate::id::PackId;
use crate::locations::PackUse;
use crate::pack::Location;
use crate::{ChunkId, Error, Namespace, Result, StoreConfig, StoreUrl, Traffic, key};

pub(crate) const FORMAT_VERSION: u32 = 1;
/// How many requests one bulk operation keeps in flight.
pub(crate) const PARALLEL_READS: usize = 16;

/// Opens stores, and keeps their connections and credentials for the next caller.
pub struct Stores {
    cache: DiskCache,
    remote: Mutex<HashMap<StoreConfig, Slot>>,
    /// The directory that was opened last.
    local: Mutex<Option<(PathBuf, Arc<Dir>)>>,
}

type Slot = Arc<tokio::sync::Mutex<Option<Arc<S3>>>>;

impl Stores {
    /// Each rotation of a caller's credentials makes a new entry, so old ones must go.
    const MAX_REMOTE: usize = 32;

    /// `cache` is the folder that holds chunks from remote stores.
    pub fn new(cache: PathBuf) -> Self {
        Self { cache: DiskCache::new(&cache), remote: Mutex::default(), local: Mutex::default() }
    }

    /// Makes no request, and goes by the caller's AWS files as they are now. Each handle counts its
    /// own traffic.
    pub async fn open(&self, config: &StoreConfig) -> Result<Store> {
        let (backend, cache): (Arc<dyn Backend>, _) = match &config.url {
            StoreUrl::Dir(path) => (self.dir(path), None),
            StoreUrl::S3 { bucket, prefix } => {
                let slot = self.slot(config);
                let mut slot = slot.lock().await;
                // Older handles keep the old client, whose keys may well be good still.
                let s3 = match &*slot {
                    Some(s3) if s3.is_current().await? => s3.clone(),
                    _ => Arc::new(S3::connect(bucket, prefix, &config.aws).await?),
                };
                *slot = Some(s3.clone());
                (s3, Some(self.cache.clone()))
            }
        };
        Ok(Store::new(config.clone(), backend, cache))
    }

    fn dir(&self, path: &Path) -> Arc<Dir> {
        let mut last = self.local.lock();
        last.take_if(|(known, _)| known != path);
        last.get_or_insert_with(|| (path.to_owned(), Arc::new(Dir::new(path.to_owned())))).1.clone()
    }

    fn slot(&self, config: &StoreConfig) -> Slot {
        let mut remote = self.remote.lock();
        if remote.len() >= Self::MAX_REMOTE && !remote.contains_key(config) {
            remote.clear();
        }
        remote.entry(config.clone()).or_default().clone()
    }
}

#[derive(Clone)]
pub struct Store {
    config: Arc<StoreConfig>,
    backend: Arc<dyn Backend>,
    cache: Option<DiskCache>,
    /// Whether a read waits until the cache has its chunks.
    is_patient: bool,
    traffic: Arc<Traffic>,
    space: Namespace,
}

#[derive(Serialize, Deserialize)]
struct Format {
    format: u32,
}

impl Store {
    pub(crate) fn new(
        config: StoreConfig,
        backend: Arc<dyn Backend>,
        cache: Option<DiskCache>,
    ) -> Self {
        let space = Namespace::Snapshots;
        Self {
            config: Arc::new(config),
            backend,
            cache,
            is_patient: false,
            traffic: Arc::default(),
            space,
        }
    }

    /// A handle whose names, ids and families are those of images. It shares this one's counters.
    pub fn images(&self) -> Self {
        self.within(Namespace::Images)
    }

    pub(crate) fn within(&self, space: Namespace) -> Self {
        Self { space, ..self.clone() }
    }

    pub(crate) fn space(&self) -> Namespace {
        self.space
    }

    pub fn config(&self) -> &StoreConfig {
        &self.config
    }

    /// Equal for two handles only if they reach the same objects, whatever their credentials.
    pub fn identity(&self) -> String {
        self.backend.identity()
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }

    /// What this handle and its clones have read.
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) fn cache(&self) -> Option<&DiskCache> {
        self.cache.as_ref()
    }

    pub(crate) fn uncached(&self) -> Self {
        Self { cache: None, ..self.clone() }
    }

    pub(crate) fn patient(&self) -> Self {
        Self { is_patient: true, ..self.clone() }
    }

    /// The full path or URL of an object, for messages.
    pub(crate) fn object(&self, key: &str) -> String {
        format!("{}/{key}", self.config.url)
    }

    pub(crate) fn blame(&self, key: &str) -> impl FnOnce(Flaw) -> Error {
        move |flaw| Error::Damaged { object: self.object(key), flaw }
    }

    /// Refuses a store of a later format. Says whether anything was ever written to this one.
    pub(crate) async fn check_format(&self) -> Result<bool> {
        let Some(bytes) = optional(self.read(key::FORMAT, 0..4096).await)? else {
            return Ok(false);
        };
        let Format { format } = serde_json::from_slice(&bytes)
            .map_err(|cause| self.blame(key::FORMAT)(Flaw::new(cause.to_string())))?;
        if format > FORMAT_VERSION {
            let object = format!("the store {}", self.config.url);
            return Err(Error::NewerFormat { object, found: format, known: FORMAT_VERSION });
        }
        Ok(true)
    }

    pub(crate) async fn prepare_to_write(&self) -> Result<()> {
        if !self.check_format().await? {
            let format = serde_json::json!(Format { format: FORMAT_VERSION });
            if !self.backend.create(key::FORMAT, format!("{format}\n").into()).await? {
                self.check_format().await?;
            }
        }
        Ok(())
    }

    /// A pack or table is only `Missing` from a store that is itself there.
    pub(crate) async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        match self.request(key, range.clone()).await {
            Err(Error::Missing { object }) if key::is_map_data(key) => {
                if optional(self.request(key::FORMAT, 0..1).await)?.is_none() {
                    return Err(Error::store_is_gone("read", object));
                }
                // The store may have come back between the two requests.
                self.request(key, range).await
            }
            other => other,
        }
    }

    async fn request(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let result = self.backend.read(key, range).await;
        self.traffic.count(result.as_ref().map_or(0, Bytes::len));
        result
    }

    pub(crate) async fn read_whole(&self, key: &str, limit: u64) -> Result<Bytes> {
        let bytes = self.read(key, 0..limit + 1).await?;
        if bytes.len() as u64 > limit {
            let flaw = Flaw::new(format!("it is larger than the limit of {} MiB", limit >> 20));
            return Err(self.blame(key)(flaw));
        }
        Ok(bytes)
    }

    /// Reads and verifies chunks, with one request for each run that lies end to end in a pack.
    pub(crate) async fn read_chunks(
        &self,
        mut wanted: Vec<(Location, ChunkId)>,
    ) -> Result<Vec<Chunk>> {
        wanted.sort_unstable();
        let reads: Vec<_> = runs(&wanted).map(|run| self.read_run(run)).collect();
        let chunks = stream::iter(reads).buffer_unordered(PARALLEL_READS).try_concat().await?;
        match &self.cache {
            Some(cache) if self.is_patient => cache.put_now(chunks.clone()).await?,
            Some(cache) => cache.put(chunks.clone()),
            None => {}
        }
        Ok(chunks)
    }

    async fn read_run(&self, run: &[(Location, ChunkId)]) -> Result<Vec<Chunk>> {
        self.read_each(run).await?.into_iter().collect()
    }

    /// Reads one of `runs`. Damage is reported for each chunk that it affects.
    pub(crate) async fn read_each(
        &self,
        run: &[(Location, ChunkId)],
    ) -> Result<Vec<Result<Chunk>>> {
        let (first, last) = (run[0].0, run[run.len() - 1].0);
        let (key, start) = (key::pack(first.pack), first.range().start);
        let bytes = optional(self.read(&key, start..last.range().end).await)?;
        let chunks = run.iter().map(|&(at, id)| {
            let bytes =
                bytes.as_ref().ok_or_else(|| Error::Missing { object: self.object(&key) })?;
            let stored = slice(bytes, &(at.range().start - start..at.range().end - start));
            stored
                .ok_or_else(cut_off)
                .and_then(|it| Chunk::verify(id, it))
                .map_err(self.blame(&key))
        });
        Ok(chunks.collect())
    }

    /// Checks that packs exist and are long enough, without reading them.
    pub(crate) async fn check_packs(&self, used: PackUse) -> Result<()> {
        let checks: Vec<_> = used.0.into_iter().map(|(id, end)| self.check_pack(id, end)).collect();
        stream::iter(checks).buffer_unordered(PARALLEL_READS).try_collect().await
    }

    pub(crate) async fn check_pack(&self, id: PackId, end: u64) -> Result<()> {
        let key = key::pack(id);
        if self.read(&key, end - 1..end).await?.is_empty() {
            return Err(self.blame(&key)(cut_off()));
        }
        Ok(())
    }
}

/// Splits sorted chunks into the runs that lie end to end in a pack.
pub(crate) fn runs(chunks: &[(Location, ChunkId)]) -> impl Iterator<Item = &[(Location, ChunkId)]> {
    chunks.chunk_by(|(a, _), (b, _)| a.pack == b.pack && a.range().end == b.range().start)
}

fn cut_off() -> Flaw {
    Flaw::new("it is cut off")
}

/// `Bytes::slice` for a range that came from a store.
pub(crate) fn slice(bytes: &Bytes, range: &Range<u64>) -> Option<Bytes> {
    let range = usize::try_from(range.start).ok()?..usize::try_from(range.end).ok()?;
    bytes.get(range).map(|part| bytes.slice_ref(part))
}
