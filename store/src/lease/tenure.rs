//! One lease's objects, and its holder's knowledge of whether it still stands.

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

use super::Record;
use crate::backend::limit_throttling_wait;
use crate::id::{self, LeaseId};
use crate::read::for_all;
use crate::{Result, Store};

/// It is renewed so often in its lifetime, and its holder gives it up one such step early.
const STEPS: u32 = 4;
/// The longest delay after a failed renewal. A lease that ran out in an outage protects nothing
/// until it is written again, so that should follow the store's return closely.
const SLOWEST_RETRY: Duration = Duration::from_secs(5);

/// It is renewed in the background. Dropping it ends it, also in the background.
pub(super) struct Tenure {
    objects: Arc<Objects>,
    is_over: watch::Sender<bool>,
    keeper: Mutex<Option<JoinHandle<()>>>,
}

pub(super) struct Objects {
    pub id: LeaseId,
    /// Replaced by `spare` when a write fails.
    store: Mutex<Store>,
    pub spare: Mutex<Option<Store>>,
    folder: &'static str,
    lifetime: Duration,
    first: Bytes,
    parts: AtomicU32,
    term: Mutex<Term>,
    /// Counts the writes that rely on it and may yet arrive. With any, it is left to run out.
    in_doubt: AtomicU32,
}

#[derive(Default)]
struct Term {
    /// When the last renewal that succeeded began. The first clock stands still while the machine
    /// sleeps, and the second can be set back.
    renewed: Option<(Instant, SystemTime)>,
    /// Counts the renewals that came too late.
    lapses: u32,
}

impl Tenure {
    /// Writes in the background, at once if `is_unattended`. Otherwise call `renew` first.
    pub fn new(
        store: &Store,
        folder: &'static str,
        keys: BTreeSet<String>,
        is_unattended: bool,
    ) -> Self {
        let first = Record::new(store.lease_time(), keys);
        let lifetime = Duration::from_millis(first.lifetime_ms);
        let objects = Arc::new(Objects {
            id: LeaseId(id::random()),
            store: Mutex::new(store.clone()),
            spare: Mutex::default(),
            folder,
            lifetime,
            first: first.encode(),
            parts: AtomicU32::new(1),
            term: Mutex::default(),
            in_doubt: AtomicU32::new(0),
        });
        let (is_over, ending) = watch::channel(false);
        let keep = |runtime: Handle| runtime.spawn(objects.clone().keep(ending, is_unattended));
        let keeper = Mutex::new(Handle::try_current().ok().map(keep));
        Self { objects, is_over, keeper }
    }

    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// Returns once its objects are gone, as far as the store allows.
    pub async fn end(&self) {
        self.is_over.send_replace(true);
        let keeper = self.keeper.lock().take();
        futures::future::join_all(keeper).await;
    }
}

impl Objects {
    pub async fn renew(&self) -> Result<()> {
        let began = (Instant::now(), SystemTime::now());
        self.write(0, self.first.clone()).await?;
        let mut term = self.term.lock();
        if term.renewed.is_some() && !self.covers_now(&term) {
            term.lapses += 1;
        }
        term.renewed = term.renewed.max(Some(began));
        Ok(())
    }

    pub async fn add(&self, keys: BTreeSet<String>) -> Result<()> {
        self.write(self.parts.fetch_add(1, SeqCst), Record::new(self.lifetime, keys).encode()).await
    }

    /// Makes a write that relies on the lease. It stays in doubt unless it succeeds.
    pub async fn commit<T>(&self, write: impl Future<Output = Result<T>>) -> Result<T> {
        self.in_doubt.fetch_add(1, SeqCst);
        let age = self.term.lock().renewed.map_or(self.lifetime, |(at, _)| at.elapsed());
        let time_left = (self.lifetime / STEPS * (STEPS - 1)).saturating_sub(age);
        let written = limit_throttling_wait(time_left, write).await?;
        self.in_doubt.fetch_sub(1, SeqCst);
        Ok(written)
    }

    /// If it stands now: how often it has run out. Equal at two times, it has stood in between.
    pub fn lapses(&self) -> Option<u32> {
        let term = self.term.lock();
        self.covers_now(&term).then_some(term.lapses)
    }

    fn covers_now(&self, term: &Term) -> bool {
        term.renewed.is_some_and(|(steady, wall)| {
            let age = steady.elapsed().max(wall.elapsed().unwrap_or_default());
            age < self.lifetime / STEPS * (STEPS - 1)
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

    async fn keep(self: Arc<Self>, mut ending: watch::Receiver<bool>, is_unattended: bool) {
        let step = self.lifetime / STEPS;
        let (mut is_due, mut is_failing) = (is_unattended, false);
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
            // What is left runs out.
            let _ = for_all(keys, |key| async move { store.backend().delete(&key).await }).await;
        }
    }

    fn key(&self, part: u32) -> String {
        format!("{}/{}.{part}", self.folder, self.id)
    }
}
