//! `Store`, a handle on one store. Most of its methods are in the modules for their subjects, such
//! as `catalog`, `draft`, `read` and `gc`.

use std::sync::Arc;

use tokio::sync::OnceCell;

use crate::backend::{Backend, Throttling};
use crate::crypto::Tenant;
use crate::error::Flaw;
use crate::stores::SharedState;
use crate::{Error, Namespace, Result, StoreConfig, StoreUrl, Traffic};

/// How many requests one bulk operation keeps in flight.
pub(crate) const PARALLEL_READS: usize = 16;

/// One caller's handle on a store, with that caller's credentials and key. It is cheap to clone.
#[derive(Clone)]
pub struct Store {
    config: Arc<StoreConfig>,
    backend: Arc<dyn Backend>,
    pub(crate) shared_state: Arc<SharedState>,
    /// The tenant's key. It is loaded at its first use, so a process that is only given maps' roots
    /// never sees it.
    tenant: Arc<OnceCell<Option<Tenant>>>,
    traffic: Arc<Traffic>,
    /// The handle's response to throttling, shared with its back end and its KMS client.
    throttling: Arc<Throttling>,
    space: Namespace,
    pub(crate) read_mode: ReadMode,
    pub(crate) if_expired: IfExpired,
}

/// The purpose of a handle's reads, which decides how they use the caches and whether they are
/// hedged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadMode {
    /// An ordinary read through the caches.
    Bulk,
    /// A guest is waiting. A request that is late is sent again, and the first reply wins.
    Urgent,
    /// A read for a guest that is starting. The disk cache is filled later, when the guest no longer
    /// needs the cores.
    Prefetch,
    /// A read that fills the caches, and waits until they have the chunks.
    FillCaches,
    /// A read that checks the store itself, and bypasses all caches.
    Uncached,
}

/// What a read does about a pack or table that is waiting out its grace period.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfExpired {
    Fail,
    /// Reads the object, and leaves an alarm in the store, which stops collectors from removing more.
    ReadAndRaiseAlarm,
    /// Reads the object. This is for a collector, which revives the needed objects itself.
    Read,
}

impl Store {
    pub(crate) fn new(
        config: StoreConfig,
        backend: Arc<dyn Backend>,
        shared_state: Arc<SharedState>,
    ) -> Self {
        Self {
            config: Arc::new(config),
            backend,
            shared_state,
            tenant: Arc::default(),
            traffic: Arc::default(),
            throttling: Arc::default(),
            space: Namespace::Snapshots,
            read_mode: ReadMode::Bulk,
            if_expired: IfExpired::Fail,
        }
    }

    pub(crate) fn with_throttling(self, throttling: Arc<Throttling>) -> Self {
        Self { throttling, ..self }
    }

    /// Makes this handle and its clones give up within seconds when they are throttled. That suits
    /// a query, which loses nothing by failing.
    pub fn fail_when_throttled(&self) {
        self.throttling.set_waits(false);
    }

    /// A handle whose names, ids and families are those of images. It shares this one's counters.
    pub fn images(&self) -> Self {
        self.in_namespace(Namespace::Images)
    }

    /// Like `images`, for volumes.
    pub fn volumes(&self) -> Self {
        self.in_namespace(Namespace::Volumes)
    }

    /// Like `images`, for the names that keep the pages of VMs without a process.
    pub fn vms(&self) -> Self {
        self.in_namespace(Namespace::Vms)
    }

    /// A handle for the reads that a guest is waiting for. It shares this one's counters.
    pub fn urgent(&self) -> Self {
        self.with_read_mode(ReadMode::Urgent)
    }

    /// A handle for reading the working set of a guest that is starting. It shares this one's
    /// counters.
    pub fn prefetching(&self) -> Self {
        self.with_read_mode(ReadMode::Prefetch)
    }

    pub(crate) fn in_namespace(&self, space: Namespace) -> Self {
        Self { space, ..self.clone() }
    }

    pub(crate) fn with_read_mode(&self, read_mode: ReadMode) -> Self {
        Self { read_mode, ..self.clone() }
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

    /// The handle's trust domain: a string that is equal for two handles only if they reach the
    /// same objects and name the same key. Callers in different realms do not trust each other's
    /// manifests, so their VMs share no memory.
    pub fn realm(&self) -> String {
        format!("{}\0{}", self.backend.identity(), self.config.key)
    }

    /// Whether both handles reach the same objects, whatever their credentials and keys.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.backend.identity() == other.backend.identity()
    }

    /// What this handle and its clones have read.
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// See [`crate::Stores::flush_cache`].
    pub async fn flush_cache(&self) {
        self.shared_state.caches.disk.flush().await;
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

    /// Returns a function that turns a flaw into an `Error::Damaged` for the object `key`.
    pub(crate) fn damage_in(&self, key: &str) -> impl FnOnce(Flaw) -> Error {
        move |flaw| Error::Damaged { object: self.object(key), flaw }
    }
}
