//! Pins: the names in a store that keep the pages of this host's VMs from being collected.
//!
//! A lease would run out while the host is down. For each pin the host has a file, which is written
//! before the pin and removed after it. So a crash leaves no pin that the next daemon does not find.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use mvm_api::Name;
use mvm_files::Durability;
use mvm_snapshotter::MEMORY;
use mvm_store::{Error as StoreError, KeySource, Store, StoreConfig, Stores};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};
use crate::vm::{Registry, VmView};

/// The content of a pin's file, which is encrypted with the record key.
#[derive(Serialize, Deserialize)]
struct PinFile {
    vm: Name,
    store: StoreConfig,
}

/// The pins of this host's VMs.
pub struct Pins {
    /// The folder of the pins' files, which have the pins' names.
    folder: PathBuf,
    registry: Arc<Registry>,
    stores: Arc<Stores>,
    /// Notified when a VM has gone, and its pin could not be removed.
    pub(super) orphaned: Notify,
}

impl Pins {
    pub fn new(folder: PathBuf, registry: Arc<Registry>, stores: Arc<Stores>) -> Self {
        Self { folder, registry, stores, orphaned: Notify::new() }
    }

    /// Notes that `vm` is about to get a pin in `store`, and returns the pin's name.
    pub(super) async fn begin(&self, vm: &VmView, store: &Store) -> Result<Name> {
        let (name, key) = (vm.record.pin_name(&vm.name)?, self.registry.record_key().clone());
        let path = self.folder.join(name.as_str());
        let file = PinFile { vm: vm.name.clone(), store: store.config().clone() };
        let write = move || match key.read_file::<PinFile>(&path) {
            Ok(old) if old.store == file.store => Ok(()),
            _ => key
                .write_file(&path, &file, Durability::Synced)
                .map_err(Error::file("write", &path)),
        };
        spawn_blocking(write).await?.map(|()| name)
    }

    /// Pins the maps under the disks of a VM that keeps its files. Its volumes have names of their own,
    /// but a save moves such a name away from the map that a VMM reads.
    pub(super) async fn pin_bases(&self, vm: &VmView) -> Result<()> {
        let Some(config) = vm.store().filter(|_| vm.record.source.has_disk_indexes) else {
            return Ok(());
        };
        let mut layout = vm.record.source.layout.clone();
        if !vm.has_process() {
            vm.record.source.volumes.iter().for_each(|volume| layout.disks[volume.disk].1 = None);
        }
        let store = self.stores.open(config).await?;
        let name = self.begin(vm, &store).await?;
        let mut maps = layout.disk_maps();
        // After a wake, the pin that this replaces may be the only name of the memory's base.
        maps.extend(layout.memory.filter(|_| vm.has_process()).map(|map| (MEMORY.to_owned(), map)));
        Ok(store.vms().keep_maps(name, maps).await?)
    }

    /// Whether the pin may be in the store.
    pub(super) fn exists(&self, name: &Name) -> bool {
        self.folder.join(name.as_str()).exists()
    }

    /// Removes a pin, if there is one.
    pub(super) async fn remove(&self, name: &Name) -> Result<()> {
        if !self.exists(name) {
            return Ok(());
        }
        let path = self.folder.join(name.as_str());
        let file = self.registry.record_key().read_file::<PinFile>(&path);
        let file = file.map_err(Error::file("read", &path))?;
        if self.registry.is_unreadable(&file.vm) {
            return Ok(());
        }
        // The VM's key may have been retired, and is not needed.
        let config = StoreConfig { key: KeySource::None, ..file.store };
        match self.stores.open(&config).await?.vms().remove(name, true).await {
            Ok(_) | Err(StoreError::UnknownSnapshot { .. }) => {
                fs::remove_file(&path).map_err(Error::file("remove", &path))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Removes the pins whose VMs are gone. Returns the first failure, after trying all.
    pub(super) async fn remove_orphans(&self) -> Result<()> {
        // The files are listed first, so the VM of each is in the list that follows, unless it is gone.
        let entries = fs::read_dir(&self.folder).map_err(Error::file("list", &self.folder))?;
        let name = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
        let mut orphans: BTreeSet<Name> = entries.flatten().filter_map(name).collect();
        for vm in self.registry.named() {
            orphans.remove(&vm.view().record.pin_name(vm.name())?);
        }
        let mut result = Ok(());
        for name in &orphans {
            result = result.and(self.remove(name).await);
        }
        result
    }
}
