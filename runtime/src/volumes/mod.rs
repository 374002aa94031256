//! Volumes: disks that have a name in the store, and that one VM at a time writes to.
//!
//! A VM writes to overlays over the volume's stored map. Those lie in the folder of a *claim*, and not
//! in the VM's, so they outlast the VM. Once no VM uses the claim, its writes are saved to the store.
//! Only then is the claim released and its folder removed. A daemon that finds such a folder finishes
//! that work.

mod claim;
mod save;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use mvm_api::{
    CreateVolume, EventAction, EventSubject, Labels, Name, VolumeInfo, VolumeList, timestamp,
};
use mvm_snapshotter::volume;
use mvm_store::{ClaimId, Header, IfTaken, MapRoot, PAGE_SIZE, Store, Stores};
use mvm_vmm::{DiskChanges, DiskLayer, MAX_DISK_BYTES, PageSet};
use mvm_wire::Fd;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use self::claim::Claim;
pub(crate) use self::claim::ClaimGuard;
use crate::disks::{self, MIN_DISK};
use crate::error::{Error, Result};
use crate::store_writes::StoreWrites;
use crate::vm::{Registry, Vm, VmView};

const DEFAULT_SIZE: u64 = 10 << 30;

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

    /// Stores an empty file system under a new name.
    pub async fn create(&self, store: &Store, request: CreateVolume) -> Result<VolumeInfo> {
        let CreateVolume { name, size_bytes } = request;
        let size = size_bytes.unwrap_or(DEFAULT_SIZE);
        if !(MIN_DISK..=MAX_DISK_BYTES).contains(&size) {
            let (least, most) = (MIN_DISK >> 20, MAX_DISK_BYTES >> 30);
            return Err(Error::Invalid(format!("a volume has {least} MiB to {most} GiB")));
        }
        let (writing, scratch) = (self.writes.begin().await, self.scratch.clone());
        let pages = size.div_ceil(PAGE_SIZE as u64).try_into().unwrap_or(u32::MAX);
        let content = spawn_blocking(move || empty_file_system(&scratch, pages)).await??;
        let mut draft = store.volumes().draft(name.clone(), IfTaken::Refuse).await?;
        match volume::write(&mut draft, (pages, None), content).await {
            Ok(disk) => draft.publish(volume::manifest(disk), None).await?,
            Err(error) => return Err(draft.discard(error).await.into()),
        };
        drop(writing);
        self.emit(EventAction::Create, &name);
        self.inspect(store, &name).await
    }

    pub async fn list(&self, store: &Store) -> Result<VolumeList> {
        let volumes = store.volumes();
        let (listing, claims) = tokio::try_join!(volumes.list(), store.claims(None))?;
        Ok(VolumeList {
            volumes: listing.headers.into_iter().map(|header| info(header, &claims)).collect(),
            unreadable: listing.unreadable.iter().map(|(_, error)| error.to_string()).collect(),
        })
    }

    pub async fn inspect(&self, store: &Store, name: &Name) -> Result<VolumeInfo> {
        // If this host cannot save it yet, the reply shows the holder.
        let _ = self.release_unused_of(store, name).await;
        let claims = store.claims(Some(name)).await?;
        Ok(info(store.volumes().find_with_header(name).await?.0, &claims))
    }

    /// Removes a volume that no VM writes to, and that no VM of this host would need at a start. With
    /// `force`, the caller's key need not open it.
    pub async fn remove(&self, store: &Store, name: &Name, force: bool) -> Result<()> {
        self.release_unused_of(store, name).await?;
        let _writing = self.writes.begin().await;
        if let Err(error @ mvm_store::Error::UnknownSnapshot { .. }) =
            store.volumes().find(name).await
        {
            return Err(error.into());
        }
        let claim = store.claim_briefly(name, "a removal").await?;
        let has_it = |vm: &VmView| {
            vm.store().is_some_and(|own| own.url == store.config().url)
                && vm.record.source.volumes.iter().any(|volume| volume.mount.name == *name)
        };
        let removed = match self.registry.named().iter().map(Vm::view).find(has_it) {
            Some(vm) => {
                let holder = format!("the VM {} on this host", vm.name);
                Err(mvm_store::Error::VolumeInUse { name: name.clone(), holder })
            }
            None => store.volumes().remove(name, force).await,
        };
        store.release_claim(&claim).await?;
        Ok(removed.map(|_| self.emit(EventAction::Destroy, name))?)
    }

    fn emit(&self, action: EventAction, name: &Name) {
        let events = self.registry.events();
        events.emit(EventSubject::Volume, action, name, Labels::default(), BTreeMap::new());
    }

    /// Takes a volume from a holder on another host, which then saves its writes under another name.
    pub async fn unlock(&self, store: &Store, name: &Name) -> Result<VolumeInfo> {
        self.release_unused_of(store, name).await?;
        let (disk, _writing) = (stored_disk(store, name).await?, self.writes.begin().await);
        for (claim, holder) in store.claims(Some(name)).await? {
            if self.claims.lock().contains_key(&claim.token) {
                return Err(mvm_store::Error::VolumeInUse { name: name.clone(), holder }.into());
            }
            // The holder's writes lie over this content, which must therefore not be collected.
            let maps = volume::manifest(disk.clone()).maps;
            store.volumes().keep_maps(derived_name(&claim, "unlocked")?, maps).await?;
            store.release_claim(&claim).await?;
        }
        self.inspect(store, name).await
    }

    /// The volume as it was last saved, for a VM that will not write to it.
    pub(crate) async fn find(&self, store: &Store, name: &Name) -> Result<MapRoot> {
        self.release_unused_of(store, name).await?;
        stored_disk(store, name).await
    }

    /// Takes a volume for the VM `vm`. The claim lasts while the guard or a VM's record has it.
    pub(crate) async fn claim(
        &self,
        store: &Store,
        name: &Name,
        vm: &Name,
    ) -> Result<(ClaimGuard, MapRoot)> {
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
        if has_claim? { Ok((guard, base?)) } else { Err(unlocked()) }
    }

    /// Waits until a `ClaimGuard` has been dropped, after which its claim may be unused.
    pub(crate) async fn guard_dropped(&self) {
        self.guard_dropped.notified().await;
    }

    /// Saves and releases each claim that no VM uses. Returns the first failure, after trying all.
    pub async fn release_unused(&self) -> Result<()> {
        let claims: Vec<_> = self.claims.lock().values().cloned().collect();
        join_all(claims.iter().map(|claim| self.release(claim, None))).await.into_iter().collect()
    }

    /// Like `release_unused`, for those of these claims that this host still has.
    pub(crate) async fn release_unused_among(
        &self,
        ids: impl Iterator<Item = &ClaimId>,
    ) -> Result<()> {
        let claims = self.find_claims(ids);
        join_all(claims.iter().map(|claim| self.release(claim, None))).await.into_iter().collect()
    }

    fn find_claims<'a>(&self, ids: impl Iterator<Item = &'a ClaimId>) -> Vec<Arc<Claim>> {
        ids.filter_map(|id| self.claims.lock().get(&id.token).cloned()).collect()
    }

    /// Like `release_unused`, for one volume. The caller's credentials may be newer than the claim's.
    async fn release_unused_of(&self, store: &Store, name: &Name) -> Result<()> {
        let is_same =
            |claim: &&Arc<Claim>| claim.id.volume == *name && claim.store.url == store.config().url;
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

fn info(header: Header, claims: &[(ClaimId, String)]) -> VolumeInfo {
    let holder = claims.iter().find(|(claim, _)| claim.volume == header.name);
    VolumeInfo {
        size_bytes: volume::size(&header),
        saved: timestamp(header.created),
        encrypted: header.key_name().is_some(),
        holder: holder.map(|(_, holder)| holder.clone()),
        name: header.name,
    }
}

/// Makes a new volume's content in a temporary file.
fn empty_file_system(scratch: &std::path::Path, pages: u32) -> Result<DiskChanges> {
    let create = || {
        let file = fs::create_dir_all(scratch).and_then(|()| NamedTempFile::new_in(scratch))?;
        file.as_file().set_len(u64::from(pages) * PAGE_SIZE as u64).map(|()| file)
    };
    let file = create().map_err(Error::file("create a volume in", scratch))?;
    disks::format_volume(file.path())?;
    let pages = PageSet::with_data_in(file.as_file()).map_err(Error::file("read", file.path()))?;
    let layer = DiskLayer { file: Fd::new(file.into_file()), key: None, pages, id: 0 };
    Ok(DiskChanges { layers: vec![layer], discarded: PageSet::default() })
}
