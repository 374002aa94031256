//! What users do with volumes: create, list, inspect, remove and unlock them.

use std::collections::BTreeMap;
use std::fs;

use mvm_api::{
    CreateVolume, EventAction, EventSubject, Labels, Name, VolumeInfo, VolumeList, timestamp,
};
use mvm_snapshotter::volume;
use mvm_store::{ClaimId, Header, IfTaken, PAGE_SIZE, Store};
use mvm_vmm::{DiskChanges, DiskLayer, MAX_DISK_BYTES, PageSet};
use mvm_wire::Fd;
use tempfile::NamedTempFile;
use tokio::task::spawn_blocking;

use super::{Volumes, derived_name, stored_disk};
use crate::disks::{self, MIN_DISK};
use crate::error::{Error, Result};
use crate::vm::{Vm, VmView};

const DEFAULT_SIZE: u64 = 10 << 30;

impl Volumes {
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
        let (disk, writing) = (stored_disk(store, name).await?, self.writes.begin().await);
        for (claim, holder) in store.claims(Some(name)).await? {
            if self.claims.lock().contains_key(&claim.token) {
                return Err(mvm_store::Error::VolumeInUse { name: name.clone(), holder }.into());
            }
            // The holder's writes lie over this content, which must therefore not be collected.
            let maps = volume::manifest(disk.clone()).maps;
            store.volumes().keep_maps(derived_name(&claim, "unlocked")?, maps).await?;
            store.release_claim(&claim).await?;
        }
        drop(writing);
        self.inspect(store, name).await
    }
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
