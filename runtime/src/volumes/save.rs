//! Saves a claim's writes to the store: while its VM runs, when it has gone to sleep, and before the
//! claim is released.

use std::future::pending;
use std::io;
use std::sync::Arc;

use mvm_snapshotter::volume;
use mvm_store::{ClaimId, ContentHash, MapReader, MapRoot, Name, Store, StoreConfig};
use mvm_vmm::DiskChanges;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::claim::Claim;
use super::{Volumes, derived_name, stored_disk};
use crate::error::{Error, Result};

/// A running VM's volume as the store has it.
#[derive(Clone, Copy)]
pub(crate) struct Checkpoint {
    /// What the VMM calls it.
    id: u64,
    content: ContentHash,
}

/// What a claim's VM is doing with it.
#[derive(PartialEq, Eq)]
enum Use {
    None,
    Asleep,
    Writing,
}

impl Volumes {
    /// Saves a claim and gives it up, unless a VM uses it. `caller` may have newer credentials.
    pub(super) async fn release(&self, claim: &Arc<Claim>, caller: Option<&Store>) -> Result<()> {
        // The first test keeps this from waiting for the save of a sleeping VM's claim.
        if self.use_of(claim) != Use::None {
            return Ok(());
        }
        let mut is_released = claim.saving.lock().await;
        if *is_released || self.use_of(claim) != Use::None {
            return Ok(());
        }
        let _writing = self.writes.begin().await;
        let release = async {
            let own = claim.store.lock().clone();
            let aws = caller.map_or(&own, Store::config).aws.clone();
            let store = self.stores.open(&StoreConfig { aws, ..own }).await?;
            let is_held = store.has_claim(&claim.id).await?;
            if let Some(disk) = save_leftovers(&store, claim, is_held, pending()).await? {
                // Otherwise a crash after the next step would look like an unlock.
                claim.start_over(disk).await?;
            }
            store.release_claim(&claim.id).await?;
            claim.remove().await
        };
        release
            .await
            .map_err(|cause| Error::VolumeUnsaved(claim.id.volume.clone(), cause.into()))?;
        *is_released = true;
        self.claims.lock().remove(&claim.id.token);
        Ok(())
    }

    /// Saves the claim of a sleeping VM, which keeps the volume. A wake ends the save early.
    pub(crate) async fn save_while_asleep(&self, id: &ClaimId, config: &StoreConfig) -> Result<()> {
        let Some(claim) = self.claims.lock().get(&id.token).cloned() else { return Ok(()) };
        let _saving = claim.saving.lock().await;
        if self.use_of(&claim) != Use::Asleep {
            return Ok(());
        }
        let _writing = self.writes.begin().await;
        let save = async {
            claim.set_store(config).await?;
            let (store, mut guards) = (self.stores.open(config).await?, claim.guards.subscribe());
            let wake = async move { drop(guards.wait_for(|&count| count > 0).await) };
            if store.has_claim(id).await?
                && let Some(disk) = save_leftovers(&store, &claim, true, wake).await?
            {
                claim.start_over(disk).await?;
            }
            Ok::<_, Error>(())
        };
        save.await.map_err(|cause| Error::VolumeUnsaved(id.volume.clone(), cause.into()))
    }

    /// Makes a checkpoint of a running VM's claim, and returns the latest one that the store has. `seal`
    /// gets the id that the checkpoint is to have and that of the one that it can build on, and returns
    /// the VMM's changes. The overlays stay, since the VMM still reads the old base. The save is given up
    /// when `vmm_ended` is ready.
    pub(crate) async fn save_while_running<F: Future<Output = Result<DiskChanges>>>(
        &self,
        id: &ClaimId,
        config: &StoreConfig,
        last: Option<Checkpoint>,
        seal: impl FnOnce(u64, Option<u64>) -> F,
        vmm_ended: impl Future<Output = ()>,
    ) -> Result<Option<Checkpoint>> {
        let Some(claim) = self.claims.lock().get(&id.token).cloned() else { return Ok(None) };
        let (_saving, _writing) = (claim.saving.lock().await, self.writes.begin().await);
        // The store is asked first, so that the guest is not stopped for a save that cannot succeed.
        let store = self.stores.open(config).await?;
        if !store.has_claim(id).await? {
            return Err(Error::VolumeUnlocked(id.volume.clone()));
        }
        let base = stored_disk(&store, &id.volume).await?;
        // A write of the name that seemed to fail may have arrived later.
        let last = last.filter(|last| last.content == base.content());
        let new_id =
            getrandom::u64().map_err(io::Error::from).map_err(Error::system("pick an id"))?;
        let changes = seal(new_id, last.map(|last| last.id)).await?;
        match save(&store, &claim, (&id.volume, base), changes, vmm_ended).await? {
            Some(disk) => {
                let checkpoint = Checkpoint { id: new_id, content: disk.content() };
                claim.set_base(disk).await.map(|()| Some(checkpoint))
            }
            None => Ok(last),
        }
    }

    /// When the store last had all writes of a claim, if this host still has the claim.
    pub(crate) fn saved_at(&self, id: &ClaimId) -> Option<Instant> {
        Some(*self.claims.lock().get(&id.token)?.saved_at.lock())
    }

    /// Whether a save of any of these claims is under way.
    pub(crate) fn is_saving<'a>(&self, ids: impl Iterator<Item = &'a ClaimId>) -> bool {
        self.find_claims(ids).iter().any(|claim| claim.saving.try_lock().is_err())
    }

    fn use_of(&self, claim: &Claim) -> Use {
        // The guards are read first. A start drops its guard only once its VM is listed.
        if *claim.guards.borrow() > 0 || self.registry.is_unreadable(&claim.vm) {
            return Use::Writing;
        }
        match self.registry.get(&claim.vm).map(|vm| vm.view()) {
            Ok(vm)
                if vm.exit().is_none() && vm.record.source.claims().any(|id| *id == claim.id) =>
            {
                if vm.is_asleep() {
                    Use::Asleep
                } else {
                    Use::Writing
                }
            }
            _ => Use::None,
        }
    }
}

/// Stores the writes that the claim's last VMM has left. Unless the claim `is_held`, the volume has moved
/// on without them, and they go to a new volume. The result is that of `save`.
async fn save_leftovers(
    store: &Store,
    claim: &Claim,
    is_held: bool,
    interrupted: impl Future<Output = ()>,
) -> Result<Option<MapRoot>> {
    let (disk, volume) = (claim.disk.clone(), &claim.id.volume);
    if !disk.has_index()? {
        return Ok(None);
    }
    let (changes, _lock) = spawn_blocking(move || disk.open()).await??;
    if changes.is_empty() {
        return Ok(None);
    } else if is_held {
        let base = stored_disk(store, volume).await?;
        return save(store, claim, (volume, base), changes, interrupted).await;
    }
    let (name, base) = (derived_name(&claim.id, "recovered")?, claim.base.lock().clone());
    let saved = save(store, claim, (&name, base), changes, interrupted).await?;
    tracing::warn!("the volume {volume} was unlocked, so this host's writes to it are in {name}");
    Ok(saved)
}

/// Stores `changes` over `base` as the volume `name`, and returns the new map. It returns `None` if there
/// are no changes, or if `interrupted` ends first.
async fn save(
    store: &Store,
    claim: &Claim,
    (name, base): (&Name, MapRoot),
    changes: DiskChanges,
    interrupted: impl Future<Output = ()>,
) -> Result<Option<MapRoot>> {
    let began = Instant::now();
    if changes.is_empty() {
        *claim.saved_at.lock() = began;
        return Ok(None);
    }
    let mut draft = store.volumes().draft_own(name.clone()).await?;
    let (pages, base) = (base.pages(), MapReader::new(store.clone(), base));
    let written = tokio::select! {
        written = volume::write(&mut draft, (pages, Some(&base)), changes) => written,
        () = interrupted => return Ok(None),
    };
    let disk = match written {
        Ok(disk) => disk,
        Err(error) => return Err(draft.discard(error).await.into()),
    };
    if *name == claim.id.volume && !store.has_claim(&claim.id).await? {
        return Err(draft.discard(Error::VolumeUnlocked(name.clone())).await);
    }
    draft.publish(volume::manifest(disk.clone()), None).await?;
    *claim.saved_at.lock() = began;
    Ok(Some(disk))
}
