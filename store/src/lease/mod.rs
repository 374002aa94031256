//! Leases keep a collector from what no name refers to yet, or any more.
//!
//! A writer lists what it relies on and then reads the collectors' lists. A collector lists what it
//! means to remove and then reads the writers'. So of two that meet, at least one sees the other.
//! `docs/design.md` has the whole argument.

mod record;
mod tenure;

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

pub(crate) use self::record::{EVERYTHING, Leases, Record};
use self::tenure::Tenure;
use crate::id::LeaseId;
use crate::read::for_all;
use crate::{Error, MapRoot, Result, Store, key};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Keeps maps readable whatever becomes of their names, for as long as it lives. It is written in
/// the background, and a collector may still move their chunks.
pub struct Hold(Tenure);

impl Store {
    /// Call it within a runtime.
    pub fn hold<'a>(&self, maps: impl IntoIterator<Item = &'a MapRoot>) -> Hold {
        let tables = maps.into_iter().map(|map| key::table(map.table)).collect();
        Hold(Tenure::new(self, key::LEASES, tables, true))
    }

    /// Checks that this handle may write leases, without which a [`Hold`] protects nothing. It writes
    /// an empty lease, which is removed in the background.
    pub async fn check_lease_access(&self) -> Result<()> {
        Tenure::new(self, key::LEASES, BTreeSet::new(), false).objects().renew().await
    }
}

impl Hold {
    /// Gives it another handle on the store, in case its own credentials stop working.
    pub fn offer(&self, store: &Store) {
        *self.0.objects().spare.lock() = Some(store.clone());
    }

    /// Like dropping it, but waits.
    pub async fn release(self) {
        self.0.end().await;
    }

    #[cfg(test)]
    pub(crate) fn stands(&self) -> bool {
        self.0.objects().lapses() == Some(0)
    }
}

/// A writer's lease. It covers the keys that it lists, and the packs and tables that bear its id.
pub(crate) struct Lease {
    store: Store,
    tenure: Tenure,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    listed: BTreeSet<String>,
    own: BTreeSet<String>,
    /// The count of lapses when all of it was last known to be there.
    checked_at: u32,
}

impl Lease {
    /// `name` is the key of the manifest that is to be written, which spares that one's hints.
    pub async fn begin(store: &Store, name: Option<String>) -> Result<Self> {
        let tenure = Tenure::new(store, key::LEASES, name.into_iter().collect(), false);
        tenure.objects().renew().await?;
        Ok(Self { store: store.clone(), tenure, kept: Mutex::default() })
    }

    pub fn id(&self) -> LeaseId {
        self.tenure.objects().id
    }

    pub fn note_own(&self, key: String) {
        self.kept.lock().own.insert(key);
    }

    pub fn keeps(&self, key: &str) -> bool {
        self.kept.lock().listed.contains(key)
    }

    /// Those of the objects that are there when this returns stay there. So check that afterwards.
    pub async fn keep(&self, keys: impl IntoIterator<Item = String>) -> Result<()> {
        let new: BTreeSet<String> = keys.into_iter().filter(|key| !self.keeps(key)).collect();
        if !new.is_empty() {
            self.announce(&new).await?;
            self.kept.lock().listed.extend(new);
        }
        Ok(())
    }

    /// Returns when the lease stands and all that it keeps is there. If it has run out meanwhile,
    /// as it does in an outage or while a process is stopped, that takes a look at each object.
    pub async fn confirm(&self) -> Result<()> {
        let objects = self.tenure.objects();
        while objects.lapses() != Some(self.kept.lock().checked_at) {
            objects.renew().await?;
            let Some(lapses) = objects.lapses() else {
                let (object, cause) =
                    (self.store.config().url.to_string(), "it is too slow".to_owned());
                return Err(Error::Unavailable { action: "renew a lease in", object, cause });
            };
            let all: BTreeSet<String> = {
                let kept = self.kept.lock();
                &kept.listed | &kept.own
            };
            self.announce(&all).await?;
            match for_all(all, |key| self.store.check_length(key, 1)).await {
                Err(error) if error.is_damage() => return Err(self.lost(error.to_string())),
                other => other?,
            };
            self.kept.lock().checked_at = lapses;
        }
        Ok(())
    }

    /// Makes the write that refers to what the lease keeps. If that fails or is dropped, it may
    /// still arrive, so the lease is left to run out.
    pub fn commit<T>(
        &self,
        write: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        self.tenure.objects().commit(write)
    }

    pub async fn release(&self) {
        self.tenure.end().await;
    }

    /// Lists `keys`, and waits out the collectors that may have missed that.
    async fn announce(&self, keys: &BTreeSet<String>) -> Result<()> {
        self.tenure.objects().add(keys.clone()).await?;
        let mut now = None;
        loop {
            let doomed = self.store.leases(key::COLLECTORS, now).await?.keys;
            if !doomed.contains(EVERYTHING) && !keys.iter().any(|key| doomed.contains(key)) {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
            now = Some(self.store.now().await?);
        }
    }

    fn lost(&self, lost: String) -> Error {
        Error::LeaseLost { store: self.store.config().url.to_string(), lost }
    }
}

/// A collector's notice of what it may remove. No writer comes to rely on that while it stands.
pub(crate) struct Notice(Store, Tenure);

impl Notice {
    pub async fn give(store: &Store, keys: BTreeSet<String>) -> Result<Self> {
        let tenure = Tenure::new(store, key::COLLECTORS, keys, false);
        tenure.objects().renew().await.map(|()| Self(store.clone(), tenure))
    }

    /// Makes a removal, if the notice has stood all along.
    pub async fn carry_out(&self, removal: impl Future<Output = Result<()>>) -> Result<()> {
        let objects = self.1.objects();
        if objects.lapses() != Some(0) {
            let (store, lost) =
                (self.0.config().url.to_string(), "the collection was stopped".to_owned());
            return Err(Error::LeaseLost { store, lost });
        }
        objects.commit(removal).await
    }

    pub async fn withdraw(self) {
        self.1.end().await;
    }
}
