//! Volumes: disks that have a name in the store, and that one VM at a time writes to.
//!
//! A VM writes to overlays over the volume's stored map. Those lie in the folder of a *claim*, and not
//! in the VM's, so they outlast the VM. Once no VM uses the claim, its writes are saved to the store.
//! Only then is the claim released and its folder removed. A daemon that finds such a folder finishes
//! that work.

mod catalog;
mod claim;
mod save;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use mvm_api::Name;
use mvm_snapshotter::volume;
use mvm_store::{ClaimId, MapRoot, Store, Stores};
use mvm_vmm::DiskShape;
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::claim::Claim;
pub(crate) use self::claim::ClaimGuard;
pub(crate) use self::save::Checkpoint;
use crate::error::{Error, Result};
use crate::record::{AttachedVolume, VmSource};
use crate::store_writes::StoreWrites;
use crate::vm::Registry;

/// The volumes of all stores, and this host's claims on them.
pub struct Volumes {
    registry: Arc<Registry>,
    stores: Arc<Stores>,
    writes: Arc<StoreWrites>,
    /// The folder for temporary files.
    scratch: PathBuf,
    /// By their tokens.
    claims: Mutex<BTreeMap<Name, Arc<Claim>>>,
    guard_dropped: Arc<Notify>,
}

impl Volumes {
    /// Finds the claims that an earlier daemon has left. None is released before `release_unused`.
    pub fn adopt(
        registry: Arc<Registry>,
        stores: Arc<Stores>,
        writes: Arc<StoreWrites>,
        scratch: PathBuf,
    ) -> Result<Self> {
        let (folder, mut claims) = (&registry.folders().volumes, BTreeMap::new());
        for entry in fs::read_dir(folder).map_err(Error::file("list", folder))?.flatten() {
            match Claim::open(entry.path(), registry.record_key()) {
                Ok(claim) => claims.extend(claim.map(|it| (it.id.token.clone(), Arc::new(it)))),
                Err(error) => tracing::error!("leaving a volume's unsaved writes alone: {error}"),
            }
        }
        Ok(Self {
            registry,
            stores,
            writes,
            scratch,
            claims: Mutex::new(claims),
            guard_dropped: Arc::default(),
        })
    }

    /// Puts each of the VM's volumes in its layout, as it is now. With `claims`, those that are not
    /// read-only are claimed for the VM `vm`. The others are private copies.
    pub(crate) async fn attach(
        &self,
        store: &Store,
        source: &mut VmSource,
        vm: &Name,
        claims: bool,
    ) -> Result<Vec<ClaimGuard>> {
        let mut guards = Vec::new();
        for AttachedVolume { mount, disk, claim } in &mut source.volumes {
            let (guard, base) = match claims && !mount.read_only {
                true => self.claim(store, &mount.name, vm).await.map(|it| (Some(it.0), it.1))?,
                false => (None, self.find(store, &mount.name).await?),
            };
            // Even a read-only volume's disk takes writes, since its journal may have to be replayed.
            source.layout.disks[*disk] =
                (DiskShape { pages: base.pages(), read_only: false }, Some(base));
            *claim = guard.as_ref().map(|guard| guard.id().clone());
            guards.extend(guard);
        }
        Ok(guards)
    }

    /// The volume as it was last saved, for a VM that will not write to it.
    async fn find(&self, store: &Store, name: &Name) -> Result<MapRoot> {
        self.release_unused_of(store, name).await?;
        stored_disk(store, name).await
    }

    /// Takes a volume for the VM `vm`. The claim lasts while the guard or a VM's record has it.
    async fn claim(&self, store: &Store, name: &Name, vm: &Name) -> Result<(ClaimGuard, MapRoot)> {
        let base = self.find(store, name).await?;
        let (id, folder) = (ClaimId::new(name.clone())?, &self.registry.folders().volumes);
        // The folder comes first, so that a crash leaves no claim which no host knows of.
        let claim = Claim::create(folder, id, vm, store, base, self.registry.record_key()).await?;
        let claim = Arc::new(claim);
        let guard = claim.guard(&self.guard_dropped);
        self.claims.lock().insert(claim.id.token.clone(), claim.clone());
        let host = nix::unistd::gethostname().unwrap_or_default();
        let take = async {
            store.claim(&claim.id, &format!("the VM {vm} on {}", host.display())).await?;
            // Its last holder may have saved it since it was first read.
            let base = stored_disk(store, name).await?;
            claim.start_over(base.clone()).await.map(|()| base)
        };
        match take.await {
            Ok(base) => Ok((guard, base)),
            Err(error) => {
                drop(guard);
                let _ = self.release(&claim, Some(store)).await;
                Err(error)
            }
        }
    }

    /// Takes up the claim of a sleeping VM again, and returns the map under its overlays.
    pub(crate) async fn resume(
        &self,
        store: &Store,
        id: &ClaimId,
    ) -> Result<(ClaimGuard, MapRoot)> {
        let unlocked = || Error::VolumeUnlocked(id.volume.clone());
        let claim = self.claims.lock().get(&id.token).cloned().ok_or_else(unlocked)?;
        // The guard interrupts a save that is under way.
        let guard = claim.guard(&self.guard_dropped);
        let _no_save = claim.saving.lock().await;
        let (has_claim, base) = tokio::join!(store.has_claim(id), stored_disk(store, &id.volume));
        if !has_claim? {
            return Err(unlocked());
        }
        let base = base?;
        claim.set_store(store.config()).await.map(|()| (guard, base))
    }

    /// Waits until a `ClaimGuard` has been dropped, after which its claim may be unused.
    pub(crate) async fn guard_dropped(&self) {
        self.guard_dropped.notified().await;
    }

    /// Saves and releases each claim that no VM uses. Returns the first failure, after trying all.
    pub async fn release_unused(&self) -> Result<()> {
        let claims = self.claims.lock().values().cloned().collect();
        self.release_each(claims).await
    }

    /// Like `release_unused`, for those of these claims that this host still has.
    pub(crate) async fn release_unused_among(
        &self,
        ids: impl Iterator<Item = &ClaimId>,
    ) -> Result<()> {
        self.release_each(self.find_claims(ids)).await
    }

    async fn release_each(&self, claims: Vec<Arc<Claim>>) -> Result<()> {
        join_all(claims.iter().map(|claim| self.release(claim, None))).await.into_iter().collect()
    }

    fn find_claims<'a>(&self, ids: impl Iterator<Item = &'a ClaimId>) -> Vec<Arc<Claim>> {
        ids.filter_map(|id| self.claims.lock().get(&id.token).cloned()).collect()
    }

    /// Like `release_unused`, for one volume. The caller's credentials may be newer than the claim's.
    async fn release_unused_of(&self, store: &Store, name: &Name) -> Result<()> {
        let is_same = |claim: &&Arc<Claim>| {
            claim.id.volume == *name && claim.store.lock().url == store.config().url
        };
        let claims: Vec<_> = self.claims.lock().values().filter(is_same).cloned().collect();
        for claim in claims {
            if let Err(error) = self.release(&claim, Some(store)).await {
                // The writes of a claim that was unlocked no longer belong to this volume.
                if store.has_claim(&claim.id).await.unwrap_or(true) {
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}

async fn stored_disk(store: &Store, name: &Name) -> Result<MapRoot> {
    Ok(volume::disk(store.volumes().find(name).await?)?)
}

/// The name of a volume that results from unlocking a claim, such as `data-recovered-3fa9c1`.
fn derived_name(ClaimId { volume, token }: &ClaimId, word: &str) -> Result<Name> {
    let suffix = format!("-{word}-{token:.6}");
    Ok(format!("{volume:.*}{suffix}", Name::MAX_LEN - suffix.len()).parse()?)
}
