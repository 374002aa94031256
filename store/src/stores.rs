//! What all of a process's handles on stores share: connections, caches and settings.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Dir, S3};
use crate::cache::Caches;
use crate::crypto::DataKeys;
use crate::{AwsEnv, CacheServers, CacheStats, Result, Store, StoreConfig, StoreUrl};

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
}

pub(crate) struct Common {
    pub caches: Caches,
    pub data_keys: DataKeys,
    pub lease_time: Mutex<Duration>,
}

type Slot = Arc<tokio::sync::Mutex<Option<Arc<S3>>>>;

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
        Self { common: Arc::new(common), remote: Mutex::default(), local: Mutex::default() }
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
        let backend: Arc<dyn Backend> = match &config.url {
            StoreUrl::Dir(path) => self.dir(path),
            StoreUrl::S3 { bucket, prefix } => {
                let slot = self.slot((config.url.clone(), config.aws.clone()));
                let mut slot = slot.lock().await;
                // Older handles keep the old client, whose keys may well be good still.
                let s3 = match &*slot {
                    Some(s3) if s3.is_current().await? => s3.clone(),
                    _ => Arc::new(S3::connect(bucket, prefix, &config.aws).await?),
                };
                slot.insert(s3).clone()
            }
        };
        Ok(Store::new(config.clone(), backend, self.common.clone()))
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
