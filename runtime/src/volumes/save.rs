//! Saves a claim's writes to the store: while its VM runs, when it has gone to sleep, and before the
//! claim is released.

use std::future::pending;
use std::sync::Arc;

use mvm_snapshotter::volume;
use mvm_store::{ClaimId, MapReader, MapRoot, Store, StoreConfig};
use mvm_vmm::DiskChanges;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::claim::Claim;
use super::{Volumes, derived_name, stored_disk};
use crate::error::{Error, Result};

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
            let aws = caller.map_or(&claim.store, Store::config).aws.clone();
            let store = self.stores.open(&StoreConfig { aws, ..claim.store.clone() }).await?;
            let is_held = store.has_claim(&claim.id).await?;
            if let Some(disk) =
                save(&store, claim, left_by_vmm(claim).await?, is_held, pending()).await?
            {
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
    pub(crate) async fn save_while_asleep(&self, id: &ClaimId) -> Result<()> {
        let Some(claim) = self.claims.lock().get(&id.token).cloned() else { return Ok(()) };
        let _saving = claim.saving.lock().await;
        if self.use_of(&claim) != Use::Asleep {
            return Ok(());
        }
        let _writing = self.writes.begin().await;
        let checkpoint = async {
            let (store, mut guards) =
                (self.stores.open(&claim.store).await?, claim.guards.subscribe());
            let wake = async move { drop(guards.wait_for(|&count| count > 0).await) };
            if store.has_claim(id).await?
                && let Some(disk) =
                    save(&store, &claim, left_by_vmm(&claim).await?, true, wake).await?
            {
                claim.start_over(disk).await?;
            }
            Ok::<_, Error>(())
        };
        checkpoint.await.map_err(|cause| Error::VolumeUnsaved(id.volume.clone(), cause.into()))
    }

    /// Saves the claim of a running VM, whose store is `config`. `checkpoint` gets the writes from
    /// the VMM. The overlays stay, since the VMM still reads the old base. The save is given up when
    /// `vmm_ended` is ready.
    pub(crate) async fn save_while_running(
        &self,
        id: &ClaimId,
        config: &StoreConfig,
        checkpoint: impl Future<Output = Result<DiskChanges>>,
        vmm_ended: impl Future<Output = ()>,
    ) -> Result<()> {
        let Some(claim) = self.claims.lock().get(&id.token).cloned() else { return Ok(()) };
        let (_saving, _writing) = (claim.saving.lock().await, self.writes.begin().await);
        let changes = checkpoint.await?;
        let store_changes = async {
            let store = self.stores.open(config).await?;
            if !store.has_claim(id).await? {
                return Err(Error::VolumeUnlocked(id.volume.clone()));
            }
            match save(&store, &claim, changes, true, vmm_ended).await? {
                Some(disk) => claim.set_base(disk).await,
                None => Ok(()),
            }
        };
        store_changes.await.map_err(|cause| Error::VolumeUnsaved(id.volume.clone(), cause.into()))
    }

    /// When the store last had all writes of a claim, if this host still has the claim.
    pub(crate) fn saved_at(&self, id: &ClaimId) -> Option<Instant> {
        Some(*self.claims.lock().get(&id.token)?.saved_at.lock())
    }

    /// Waits until no save of these claims is under way.
    pub(crate) async fn wait_for_saves(&self, ids: impl Iterator<Item = &ClaimId>) {
        for claim in self.find_claims(ids) {
            drop(claim.saving.lock().await);
        }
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

/// The writes that the claim's last VMM has left.
async fn left_by_vmm(claim: &Claim) -> Result<DiskChanges> {
    let disk = claim.disk.clone();
    match disk.has_index() {
        true => spawn_blocking(move || disk.open().map(|(changes, _)| changes)).await?,
        false => Ok(DiskChanges::default()),
    }
}

/// Stores `changes` over the volume, and returns the new map. It returns `None` if there are no
/// changes, or if `interrupted` ends first. Unless the claim `is_held`, the volume has moved on without
/// these writes, and they go to a new volume.
async fn save(
    store: &Store,
    claim: &Claim,
    changes: DiskChanges,
    is_held: bool,
    interrupted: impl Future<Output = ()>,
) -> Result<Option<MapRoot>> {
    let (volume, began) = (&claim.id.volume, Instant::now());
    if changes.layers.is_empty() && changes.discarded.is_empty() {
        *claim.saved_at.lock() = began;
        return Ok(None);
    }
    let (name, base) = match is_held {
        true => (volume.clone(), stored_disk(store, volume).await?),
        false => (derived_name(&claim.id, "recovered")?, claim.base.lock().clone()),
    };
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
    if is_held && !store.has_claim(&claim.id).await? {
        return Err(draft.discard(Error::VolumeUnlocked(name)).await);
    }
    draft.publish(volume::manifest(disk.clone()), None).await?;
    *claim.saved_at.lock() = began;
    if !is_held {
        tracing::warn!(
            "the volume {volume} was unlocked, so this host's writes to it are in {name}"
        );
    }
    Ok(Some(disk))
}
