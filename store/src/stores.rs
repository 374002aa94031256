//! What all of a process's handles on stores share: connections, caches and settings.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mvm_api::CacheStats;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::backend::{Backend, Clients, Dir, Guard, KnownStore, S3, Throttling};
use crate::cache::Caches;
use crate::crypto::DataKeys;
use crate::{AwsEnv, CacheServers, Result, Store, StoreConfig, StoreUrl};

/// A host's settings, whichever stores it uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tuning {
    pub disk_cache_bytes: u64,
    pub shared_cache: CacheServers,
    /// How long a lease of this host's lasts without being renewed.
    pub lease_time: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        let (shared_cache, lease_time) = (CacheServers::default(), Duration::from_secs(600));
        Self { disk_cache_bytes: 10 << 30, shared_cache, lease_time }
    }
}

/// Opens stores, and keeps their connections and credentials for the next caller.
pub struct Stores {
    pub(crate) common: Arc<Common>,
    remote: Mutex<HashMap<(StoreUrl, AwsEnv), Slot>>,
    /// The directory that was opened last.
    local: Mutex<Option<(PathBuf, Arc<Dir>)>>,
    known_stores: Option<PathBuf>,
    waits_out_throttling: bool,
}

pub(crate) struct Common {
    pub caches: Caches,
    pub data_keys: DataKeys,
    pub lease_time: Mutex<Duration>,
}

type Slot = Arc<tokio::sync::Mutex<Option<Arc<Clients>>>>;

impl Stores {
    /// Each rotation of a caller's credentials makes a new entry, so old ones must go.
    const MAX_REMOTE: usize = 32;

    /// `cache` is the folder that holds chunks from remote stores.
    pub fn new(cache: PathBuf) -> Self {
        let tuning = Tuning::default();
        let common = Common {
            caches: Caches::new(&cache, tuning.disk_cache_bytes),
            data_keys: DataKeys::default(),
            lease_time: Mutex::new(tuning.lease_time),
        };
        Self {
            common: Arc::new(common),
            remote: Mutex::default(),
            local: Mutex::default(),
            known_stores: None,
            waits_out_throttling: false,
        }
    }

    /// Records in `folder` which store is found at each location. A store that is away is then not
    /// taken for an empty one, by this process or a later one. Otherwise only each handle knows.
    pub fn remembering_in(self, folder: PathBuf) -> Self {
        Self { known_stores: Some(folder), ..self }
    }

    /// Has each request wait for minutes while S3 or KMS throttles it, where it would fail in seconds.
    pub fn waiting_out_throttling(self) -> Self {
        Self { waits_out_throttling: true, ..self }
    }

    /// It applies to the handles that are open too.
    pub fn tune(&self, tuning: &Tuning) {
        self.common.caches.tune(tuning.disk_cache_bytes, &tuning.shared_cache);
        *self.common.lease_time.lock() = tuning.lease_time;
    }

    pub fn cache_stats(&self) -> CacheStats {
        self.common.caches.stats()
    }

    /// Reads fill the disk cache in the background, so call this before the process ends.
    pub async fn flush_cache(&self) {
        self.common.caches.disk.flush().await;
    }

    /// Makes no request, and goes by the caller's AWS files as they are now. Each handle counts its
    /// own traffic.
    pub async fn open(&self, config: &StoreConfig) -> Result<Store> {
        let throttling = Arc::<Throttling>::default();
        throttling.set_waits(self.waits_out_throttling);
        let backend: Arc<dyn Backend> = match &config.url {
            StoreUrl::Dir(path) => self.dir(path),
            StoreUrl::S3 { bucket, prefix } => {
                let clients = self.clients(config, bucket, prefix).await?;
                Arc::new(S3::new(clients, throttling.clone()))
            }
        };
        let known = self.known(&config.url, &*backend);
        let backend = Arc::new(Guard::new(backend, config.url.clone(), known));
        Ok(Store::new(config.clone(), backend, self.common.clone()).with_throttling(throttling))
    }

    /// Drops the record of the store at a handle's location, so that handles which are opened later
    /// accept another store there, or make a new one. Returns whether there was a record.
    pub async fn forget(&self, store: &Store) -> Result<bool> {
        let known = self.known(&store.config().url, store.backend());
        spawn_blocking(move || known.forget()).await?
    }

    /// Records that there is a store at a handle's location, without a look at it. No new store is
    /// then made there, and the first that is found is taken for the right one.
    pub async fn note_in_use(&self, store: &Store) -> Result<()> {
        let known = self.known(&store.config().url, store.backend());
        spawn_blocking(move || if known.is_recorded() { Ok(()) } else { known.remember(None) })
            .await?
    }

    fn known(&self, url: &StoreUrl, backend: &dyn Backend) -> KnownStore {
        let Some(folder) = &self.known_stores else { return KnownStore::default() };
        let mut spellings = vec![backend.identity()];
        // A symbolic link to a store that is unmounted may lead nowhere, so its own path counts too.
        if matches!(url, StoreUrl::Dir(_)) {
            spellings.insert(0, url.to_string());
        }
        KnownStore::new(folder, spellings)
    }

    pub(crate) async fn clients(
        &self,
        config: &StoreConfig,
        bucket: &str,
        prefix: &str,
    ) -> Result<Arc<Clients>> {
        let slot = self.slot((config.url.clone(), config.aws.clone()));
        let mut slot = slot.lock().await;
        // Older handles keep the old client, whose keys may well be good still.
        let clients = match &*slot {
            Some(clients) if clients.is_current().await? => clients.clone(),
            _ => Arc::new(Clients::connect(bucket, prefix, &config.aws).await?),
        };
        Ok(slot.insert(clients).clone())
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
