//! What all of a process's handles on stores share: connections, caches and settings.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mvm_api::CacheStats;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::backend::{Backend, Dir, IdentityGuard, KnownStore, S3, SharedClient, Throttling};
use crate::cache::Caches;
use crate::checksums::Checksums;
use crate::crypto::DataKeyCache;
use crate::{AwsEnv, CacheServers, Result, Store, StoreConfig, StoreUrl};

/// A host's cache and lease settings, which apply to every store that it uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    pub disk_cache_bytes: u64,
    pub shared_cache: CacheServers,
    /// Whether new snapshots and images are written to the shared cache too.
    #[serde(default)]
    pub primes_shared_cache: bool,
    /// How long a lease of this host's lasts without being renewed.
    pub lease_time: Duration,
}

impl Tuning {
    /// How often a lease is written again.
    pub fn renewal_period(&self) -> Duration {
        self.lease_time / crate::lease::RENEWALS_PER_LIFETIME
    }
}

impl Default for Tuning {
    fn default() -> Self {
        let (shared_cache, lease_time) = (CacheServers::default(), Duration::from_secs(600));
        Self { disk_cache_bytes: 10 << 30, shared_cache, primes_shared_cache: false, lease_time }
    }
}

/// Opens stores, and keeps their connections and credentials for the next caller.
pub struct Stores {
    pub(crate) shared_state: Arc<SharedState>,
    remote: Mutex<HashMap<(StoreUrl, AwsEnv), Slot>>,
    /// The directory that was opened last.
    local: Mutex<Option<(PathBuf, Arc<Dir>)>>,
    known_stores: Option<PathBuf>,
    waits_out_throttling: bool,
}

/// The state that all handles from one `Stores` share.
pub(crate) struct SharedState {
    pub caches: Caches,
    pub checksums: Checksums,
    pub data_keys: DataKeyCache,
    pub lease_time: Mutex<Duration>,
}

/// One caller's S3 client. It is locked while the client is built, so that concurrent callers share
/// it.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<SharedClient>>>>;

impl Stores {
    /// The most S3 clients that are kept. Each rotation of a caller's credentials adds one, so old
    /// ones must go.
    const MAX_REMOTE: usize = 32;

    /// `cache` is the folder that holds chunks from remote stores.
    pub fn new(cache: PathBuf) -> Self {
        let tuning = Tuning::default();
        let shared_state = SharedState {
            caches: Caches::new(&cache, tuning.disk_cache_bytes),
            checksums: Checksums::default(),
            data_keys: DataKeyCache::default(),
            lease_time: Mutex::new(tuning.lease_time),
        };
        Self {
            shared_state: Arc::new(shared_state),
            remote: Mutex::default(),
            local: Mutex::default(),
            known_stores: None,
            waits_out_throttling: false,
        }
    }

    /// Records in `folder` which store is found at each location. A store that is unmounted or
    /// moved is then not taken for an empty one, by this process or a later one. Without this, each
    /// handle knows only the store that it has seen itself.
    pub fn remembering_in(self, folder: PathBuf) -> Self {
        Self { known_stores: Some(folder), ..self }
    }

    /// Makes each request retry for minutes while S3 or KMS throttles it. Without this, it fails
    /// within seconds.
    pub fn waiting_out_throttling(self) -> Self {
        Self { waits_out_throttling: true, ..self }
    }

    /// Applies new settings, also to the handles that are already open.
    pub fn tune(&self, tuning: &Tuning) {
        self.shared_state.caches.tune(tuning);
        *self.shared_state.lease_time.lock() = tuning.lease_time;
    }

    pub fn cache_stats(&self) -> CacheStats {
        self.shared_state.caches.stats()
    }

    /// Waits for the disk cache's pending writes. Reads fill that cache in the background, so call
    /// this before the process ends.
    pub async fn flush_cache(&self) {
        self.shared_state.caches.disk.flush().await;
    }

    /// Opens a handle, with the caller's AWS files as they are now. This makes no request to the
    /// store. Each handle counts its own traffic.
    pub async fn open(&self, config: &StoreConfig) -> Result<Store> {
        let throttling = Arc::<Throttling>::default();
        throttling.set_waits(self.waits_out_throttling);
        let backend: Arc<dyn Backend> = match &config.url {
            StoreUrl::Dir(path) => self.dir(path),
            StoreUrl::S3 { bucket, prefix } => {
                let shared_client = self.shared_client(config, bucket, prefix).await?;
                Arc::new(S3::new(shared_client, throttling.clone()))
            }
        };
        let known = self.known(&config.url, &*backend);
        let backend = Arc::new(IdentityGuard::new(backend, config.url.clone(), known));
        Ok(Store::new(config.clone(), backend, self.shared_state.clone())
            .with_throttling(throttling))
    }

    /// Drops the record of the store at a handle's location, so that handles which are opened later
    /// accept another store there, or make a new one. Returns whether there was a record.
    pub async fn forget(&self, store: &Store) -> Result<bool> {
        let known = self.known(&store.config().url, store.backend());
        spawn_blocking(move || known.forget()).await?
    }

    /// Records that there is a store at a handle's location, without reading it. No new store is
    /// then created there, and the first store that is found there is accepted as the right one.
    pub async fn note_in_use(&self, store: &Store) -> Result<()> {
        let known = self.known(&store.config().url, store.backend());
        spawn_blocking(move || if known.is_recorded() { Ok(()) } else { known.remember(None) })
            .await?
    }

    fn known(&self, url: &StoreUrl, backend: &dyn Backend) -> KnownStore {
        let Some(folder) = &self.known_stores else { return KnownStore::default() };
        let mut spellings = vec![backend.identity()];
        // A symbolic link to a store that is unmounted may lead nowhere, so its own path counts
        // too.
        if matches!(url, StoreUrl::Dir(_)) {
            spellings.insert(0, url.to_string());
        }
        KnownStore::new(folder, spellings)
    }

    /// Returns the caller's S3 client, and builds a new one if the caller's AWS files have changed.
    pub(crate) async fn shared_client(
        &self,
        config: &StoreConfig,
        bucket: &str,
        prefix: &str,
    ) -> Result<Arc<SharedClient>> {
        let slot = self.slot((config.url.clone(), config.aws.clone()));
        let mut slot = slot.lock().await;
        // Older handles keep the old client, whose keys may well be good still.
        let shared_client = match &*slot {
            Some(shared_client) if shared_client.is_current().await? => shared_client.clone(),
            _ => Arc::new(SharedClient::connect(bucket, prefix, &config.aws).await?),
        };
        Ok(slot.insert(shared_client).clone())
    }

    fn dir(&self, path: &Path) -> Arc<Dir> {
        let mut last = self.local.lock();
        last.take_if(|(known, _)| known != path);
        last.get_or_insert_with(|| (path.to_owned(), Arc::new(Dir::new(path.to_owned())))).1.clone()
    }

    fn slot(&self, caller: (StoreUrl, AwsEnv)) -> Slot {
        let mut remote = self.remote.lock();
        if remote.len() >= Self::MAX_REMOTE && !remote.contains_key(&caller) {
            remote.clear();
        }
        remote.entry(caller).or_default().clone()
    }
}
