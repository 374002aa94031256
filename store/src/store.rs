//! A handle on one store.

use std::sync::Arc;

use tokio::sync::OnceCell;

use crate::backend::{Backend, Throttling};
use crate::crypto::Tenant;
use crate::error::Flaw;
use crate::stores::Common;
use crate::{Error, Namespace, Result, StoreConfig, StoreUrl, Traffic};

/// How many requests one bulk operation keeps in flight.
pub(crate) const PARALLEL_READS: usize = 16;

#[derive(Clone)]
pub struct Store {
    config: Arc<StoreConfig>,
    backend: Arc<dyn Backend>,
    pub(crate) common: Arc<Common>,
    /// Loaded at its first use, so a process that is given maps' roots never sees it.
    tenant: Arc<OnceCell<Option<Tenant>>>,
    traffic: Arc<Traffic>,
    /// Shared with the back end, and used for KMS too.
    throttling: Arc<Throttling>,
    space: Namespace,
    pub(crate) pace: Pace,
    pub(crate) if_expired: IfExpired,
}

/// What a read of chunks is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    Bulk,
    /// A guest is waiting. A request that is late is made again, and the first reply wins.
    Urgent,
    /// Filling the caches. It waits until they have the chunks.
    Patient,
    /// Checking the store itself, past all caches.
    Direct,
}

/// What a read does about a pack or table that is waiting out its grace period.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfExpired {
    Fail,
    ReadAndRaiseAlarm,
    /// For a collector, which brings back what is needed by itself.
    Read,
}

impl Store {
    pub(crate) fn new(config: StoreConfig, backend: Arc<dyn Backend>, common: Arc<Common>) -> Self {
        Self {
            config: Arc::new(config),
            backend,
            common,
            tenant: Arc::default(),
            traffic: Arc::default(),
            throttling: Arc::default(),
            space: Namespace::Snapshots,
            pace: Pace::Bulk,
            if_expired: IfExpired::Fail,
        }
    }

    pub(crate) fn with_throttling(self, throttling: Arc<Throttling>) -> Self {
        Self { throttling, ..self }
    }

    /// Has this handle and its clones give up within seconds when they are throttled. It suits a
    /// query, which loses nothing by failing.
    pub fn fail_when_throttled(&self) {
        self.throttling.set_waits(false);
    }

    /// A handle whose names, ids and families are those of images. It shares this one's counters.
    pub fn images(&self) -> Self {
        self.within(Namespace::Images)
    }

    /// A handle for the reads that a guest is waiting for. It shares this one's counters.
    pub fn urgent(&self) -> Self {
        self.at(Pace::Urgent)
    }

    pub(crate) fn within(&self, space: Namespace) -> Self {
        Self { space, ..self.clone() }
    }

    pub(crate) fn at(&self, pace: Pace) -> Self {
        Self { pace, ..self.clone() }
    }

    pub(crate) fn on_expiry(&self, if_expired: IfExpired) -> Self {
        Self { if_expired, ..self.clone() }
    }

    pub(crate) fn space(&self) -> Namespace {
        self.space
    }

    pub fn config(&self) -> &StoreConfig {
        &self.config
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.config.url, StoreUrl::S3 { .. })
    }

    /// Equal for two handles only if they reach the same objects and name the same key. Those who
    /// differ in it do not trust each other's manifests, so they share no memory.
    pub fn realm(&self) -> String {
        format!("{}\0{}", self.backend.identity(), self.config.key)
    }

    /// Whether both reach the same objects, whatever their credentials and keys.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.backend.identity() == other.backend.identity()
    }

    /// What this handle and its clones have read.
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// See [`crate::Stores::flush_cache`].
    pub async fn flush_cache(&self) {
        self.common.caches.disk.flush().await;
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) async fn tenant(&self) -> Result<Option<&Tenant>> {
        let load = || Tenant::load(&self.config.key, &self.config.aws, &self.throttling);
        Ok(self.tenant.get_or_try_init(load).await?.as_ref())
    }

    /// The full path or URL of an object, for messages.
    pub(crate) fn object(&self, key: &str) -> String {
        format!("{}/{key}", self.config.url)
    }

    pub(crate) fn blame(&self, key: &str) -> impl FnOnce(Flaw) -> Error {
        move |flaw| Error::Damaged { object: self.object(key), flaw }
    }
}
