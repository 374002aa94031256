//! The holder's side of a lease or a deletion notice: writes its objects, renews it in the
//! background, and tracks whether it is still valid.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::LeaseRecord;
use crate::backend::limit_throttling_wait;
use crate::id::{self, LeaseId};
use crate::read::run_concurrently;
use crate::{Result, Store};

/// How often a lease is renewed in its lifetime. As a safety margin, the holder regards the lease
/// as run out one such step early.
pub(crate) const RENEWALS_PER_LIFETIME: u32 = 4;
/// The longest delay after a failed renewal. A lease that ran out in an outage protects nothing
/// until it is written again, so that should follow the store's return closely.
const SLOWEST_RETRY: Duration = Duration::from_secs(5);

/// A lease that this process holds, and that a background task renews. Dropping it ends the lease,
/// also in the background.
pub(super) struct HeldLease {
    objects: Arc<LeaseObjects>,
    is_over: watch::Sender<bool>,
    renewer: Mutex<Option<JoinHandle<()>>>,
}

/// The objects of a held lease, and the state of its renewal. The holder shares this with the
/// background task.
pub(super) struct LeaseObjects {
    pub id: LeaseId,
    /// The handle through which the lease is written. When a write fails, `spare` replaces it.
    store: Mutex<Store>,
    pub spare: Mutex<Option<Store>>,
    folder: &'static str,
    lifetime: Duration,
    /// The content of the object `ID.0`, which each renewal writes again.
    first: Bytes,
    /// How many objects the lease has.
    parts: AtomicU32,
    renewal: Mutex<RenewalState>,
    /// How many writes that rely on the lease may still arrive. If there is any when the lease
    /// ends, the lease is left to run out instead of being deleted.
    in_doubt: AtomicU32,
}

#[derive(Default)]
struct RenewalState {
    /// When the last successful renewal began, by two clocks. The monotonic clock stands still
    /// while the machine sleeps, and the wall clock can be set back.
    renewed: Option<(Instant, SystemTime)>,
    /// How many renewals came after the lease had run out.
    lapses: u32,
}

impl HeldLease {
    /// Starts the task that renews a lease on `keys`. With `writes_at_once`, the task also makes
    /// the first write. Otherwise the caller must call `renew` before it relies on the lease.
    pub fn new(
        store: &Store,
        folder: &'static str,
        keys: BTreeSet<String>,
        writes_at_once: bool,
    ) -> Self {
        let first = LeaseRecord::new(store.lease_time(), keys);
        let lifetime = Duration::from_millis(first.lifetime_ms);
        let objects = Arc::new(LeaseObjects {
            id: LeaseId(id::random()),
            store: Mutex::new(store.clone()),
            spare: Mutex::default(),
            folder,
            lifetime,
            first: first.encode(),
            parts: AtomicU32::new(1),
            renewal: Mutex::default(),
            in_doubt: AtomicU32::new(0),
        });
        let (is_over, ending) = watch::channel(false);
        let spawn = |runtime: Handle| {
            runtime.spawn(objects.clone().renew_until_ended(ending, writes_at_once))
        };
        let renewer = Mutex::new(Handle::try_current().ok().map(spawn));
        Self { objects, is_over, renewer }
    }

    pub fn objects(&self) -> &LeaseObjects {
        &self.objects
    }

    /// Ends the lease, and waits until its objects are deleted, as far as the store allows.
    pub async fn end(&self) {
        self.is_over.send_replace(true);
        let renewer = self.renewer.lock().take();
        futures::future::join_all(renewer).await;
    }
}

impl LeaseObjects {
    /// Writes or renews the lease, and counts a lapse if it had run out.
    pub async fn renew(&self) -> Result<()> {
        let began = (Instant::now(), SystemTime::now());
        self.write(0, self.first.clone()).await?;
        let mut renewal = self.renewal.lock();
        if renewal.renewed.is_some() && !self.is_valid_now(&renewal) {
            renewal.lapses += 1;
        }
        renewal.renewed = renewal.renewed.max(Some(began));
        Ok(())
    }

    /// Adds keys to the lease, in a new object.
    pub async fn add(&self, keys: BTreeSet<String>) -> Result<()> {
        self.write(self.parts.fetch_add(1, SeqCst), LeaseRecord::new(self.lifetime, keys).encode())
            .await
    }

    /// Runs a write that relies on the lease. Unless the write succeeds, it is counted in
    /// `in_doubt` for good.
    pub async fn commit<T>(&self, write: impl Future<Output = Result<T>>) -> Result<T> {
        self.in_doubt.fetch_add(1, SeqCst);
        let age = self.renewal.lock().renewed.map_or(self.lifetime, |(at, _)| at.elapsed());
        let time_left = (self.lifetime / RENEWALS_PER_LIFETIME * (RENEWALS_PER_LIFETIME - 1))
            .saturating_sub(age);
        let written = limit_throttling_wait(time_left, write).await?;
        self.in_doubt.fetch_sub(1, SeqCst);
        Ok(written)
    }

    /// How often the lease has run out, or `None` if it is not valid now. If two calls return the
    /// same count, the lease was valid all the time between them.
    pub fn lapses(&self) -> Option<u32> {
        let renewal = self.renewal.lock();
        self.is_valid_now(&renewal).then_some(renewal.lapses)
    }

    fn is_valid_now(&self, renewal: &RenewalState) -> bool {
        renewal.renewed.is_some_and(|(steady, wall)| {
            let age = steady.elapsed().max(wall.elapsed().unwrap_or_default());
            age < self.lifetime / RENEWALS_PER_LIFETIME * (RENEWALS_PER_LIFETIME - 1)
        })
    }

    async fn write(&self, part: u32, bytes: Bytes) -> Result<()> {
        let store = self.store.lock().clone();
        let written = store.backend().write(&self.key(part), bytes).await;
        if written.is_err()
            && let Some(spare) = self.spare.lock().take()
        {
            *self.store.lock() = spare;
        }
        written
    }

    /// The background task: renews the lease until `ending` changes or is dropped, and then deletes
    /// its objects.
    async fn renew_until_ended(
        self: Arc<Self>,
        mut ending: watch::Receiver<bool>,
        writes_at_once: bool,
    ) {
        let step = self.lifetime / RENEWALS_PER_LIFETIME;
        let (mut is_due, mut is_failing) = (writes_at_once, false);
        loop {
            if is_due {
                let renewed = self.renew().await;
                if let (Err(error), false) = (&renewed, is_failing) {
                    tracing::warn!(
                        "without a lease, only the grace period keeps what is in use here: {error}"
                    );
                }
                is_failing = renewed.is_err();
            }
            let pause = if is_failing { SLOWEST_RETRY.min(step / 8) } else { step };
            if timeout(pause, ending.changed()).await.is_ok() {
                break;
            }
            is_due = true;
        }
        if self.in_doubt.load(SeqCst) == 0 {
            let store = &self.store.lock().clone();
            let keys: Vec<_> = (0..self.parts.load(SeqCst)).map(|part| self.key(part)).collect();
            // An object that cannot be deleted runs out by itself.
            let _ = run_concurrently(keys, |key| async move { store.backend().delete(&key).await })
                .await;
        }
    }

    fn key(&self, part: u32) -> String {
        format!("{}/{}.{part}", self.folder, self.id)
    }
}
