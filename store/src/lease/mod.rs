//! Leases, which protect objects from the garbage collector while no name refers to them: before a
//! snapshot is published, and after it was removed under a running VM.
//!
//! A writer lists the objects that it relies on in its lease, and then reads the collectors'
//! deletion notices. A collector lists the objects that it means to remove in a notice, and then
//! reads the leases. So of two that overlap, at least one sees the other. `docs/design.md` has the
//! whole argument.

mod held;
mod record;

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use self::held::HeldLease;
pub(crate) use self::held::RENEWALS_PER_LIFETIME;
pub(crate) use self::record::{EVERYTHING, LeaseRecord, Leases};
use crate::id::LeaseId;
use crate::read::run_concurrently;
use crate::{Error, MapRoot, Result, Store, key};

/// How often a writer looks whether a collector's notice has been withdrawn.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A reader's lease. For as long as it lives, it keeps some maps readable, even if their names are
/// removed. It is written in the background, and a collector may still move the maps' chunks.
pub struct Hold(HeldLease);

impl Store {
    /// Takes a reader's lease on `maps`. Call this within the Tokio runtime.
    pub fn hold<'a>(&self, maps: impl IntoIterator<Item = &'a MapRoot>) -> Hold {
        let tables = maps.into_iter().map(|map| key::table(map.table)).collect();
        Hold(HeldLease::new(self, key::LEASES, tables, true))
    }

    /// Checks that this handle may write leases, without which a [`Hold`] protects nothing. It
    /// writes an empty lease, which is removed in the background.
    pub async fn check_lease_access(&self) -> Result<()> {
        HeldLease::new(self, key::LEASES, BTreeSet::new(), false).objects().renew().await
    }
}

impl Hold {
    /// Gives the lease another handle on the store, to renew with if its own credentials stop
    /// working.
    pub fn offer(&self, store: &Store) {
        *self.0.objects().spare.lock() = Some(store.clone());
    }

    /// Ends the lease, as dropping it does, and waits until that is done.
    pub async fn release(self) {
        self.0.end().await;
    }

    #[cfg(test)]
    pub(crate) fn is_valid(&self) -> bool {
        self.0.objects().lapses() == Some(0)
    }
}

/// A writer's lease. It protects the keys that it lists, and the packs and tables whose ids start
/// with the lease's id.
pub(crate) struct Lease {
    store: Store,
    held: HeldLease,
    protected: Mutex<ProtectedObjects>,
}

/// The objects that a writer's lease protects.
#[derive(Default)]
struct ProtectedObjects {
    /// Older objects, which the lease lists.
    listed: BTreeSet<String>,
    /// The objects that were written under the lease.
    own: BTreeSet<String>,
    /// The lease's count of lapses when all of these objects were last known to exist.
    checked_at: u32,
}

impl Lease {
    /// Writes a new lease. `name` is the key of the manifest that will be written. Listing it
    /// protects that name's hints.
    pub async fn begin(store: &Store, name: Option<String>) -> Result<Self> {
        let held = HeldLease::new(store, key::LEASES, name.into_iter().collect(), false);
        held.objects().renew().await?;
        Ok(Self { store: store.clone(), held, protected: Mutex::default() })
    }

    pub fn id(&self) -> LeaseId {
        self.held.objects().id
    }

    /// Records an object that was written under this lease, so that `confirm` checks it too.
    pub fn note_own(&self, key: String) {
        self.protected.lock().own.insert(key);
    }

    pub fn keeps(&self, key: &str) -> bool {
        self.protected.lock().listed.contains(key)
    }

    /// Adds older objects to the lease. Any of them that exists when this returns will stay, so the
    /// caller must check afterwards that they exist.
    pub async fn keep(&self, keys: impl IntoIterator<Item = String>) -> Result<()> {
        let new: BTreeSet<String> = keys.into_iter().filter(|key| !self.keeps(key)).collect();
        if !new.is_empty() {
            self.announce(&new).await?;
            self.protected.lock().listed.extend(new);
        }
        Ok(())
    }

    /// Returns once the lease is valid and all its objects exist. If the lease has run out
    /// meanwhile, as it does in an outage or while the process is suspended, it is renewed and each
    /// object is checked.
    pub async fn confirm(&self) -> Result<()> {
        let objects = self.held.objects();
        while objects.lapses() != Some(self.protected.lock().checked_at) {
            objects.renew().await?;
            let Some(lapses) = objects.lapses() else {
                let (object, cause) =
                    (self.store.config().url.to_string(), "it is too slow".to_owned());
                return Err(Error::Unavailable { action: "renew a lease in", object, cause });
            };
            let all: BTreeSet<String> = {
                let protected = self.protected.lock();
                &protected.listed | &protected.own
            };
            self.announce(&all).await?;
            match run_concurrently(all, |key| self.store.check_length(key, 1)).await {
                Err(error) if error.is_damage() => return Err(self.lost(error.to_string())),
                other => other?,
            };
            self.protected.lock().checked_at = lapses;
        }
        Ok(())
    }

    /// Runs the write that refers to the lease's objects. If that write fails or is dropped, it may
    /// still arrive, so the lease is then left to run out instead of being deleted.
    pub fn commit<T>(
        &self,
        write: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        self.held.objects().commit(write)
    }

    pub async fn release(&self) {
        self.held.end().await;
    }

    /// Lists `keys` in the lease, and waits until no collector's notice lists any of them. Such a
    /// collector may have read the leases too early to see the keys.
    async fn announce(&self, keys: &BTreeSet<String>) -> Result<()> {
        self.held.objects().add(keys.clone()).await?;
        let mut now = None;
        loop {
            let on_notice = self.store.leases(key::COLLECTORS, now).await?.keys;
            if !on_notice.contains(EVERYTHING) && !keys.iter().any(|key| on_notice.contains(key)) {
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

/// A collector's list of the objects that it may remove. While the notice is valid, no writer
/// starts to rely on those objects.
pub(crate) struct DeletionNotice(Store, HeldLease);

impl DeletionNotice {
    pub async fn post(store: &Store, keys: BTreeSet<String>) -> Result<Self> {
        let held = HeldLease::new(store, key::COLLECTORS, keys, false);
        held.objects().renew().await.map(|()| Self(store.clone(), held))
    }

    /// Runs a removal, but only if the notice has been valid without a break.
    pub async fn run_removal(&self, removal: impl Future<Output = Result<()>>) -> Result<()> {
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
