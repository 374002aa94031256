//! Which page maps a VM's memory and disks come from, and what those maps are called in a snapshot.

use std::collections::BTreeMap;

use mvm_store::{Header, MapRoot};
use mvm_vmm::{DiskShape, MachineConfig};
use serde::{Deserialize, Serialize};

/// The name of the page map that holds the RAM.
pub const MEMORY: &str = "memory";

/// A machine's size and disks, and the page maps that its memory and disks started out as. Where a
/// map is `None`, they started out as zeroes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    pub config: MachineConfig,
    pub memory: Option<MapRoot>,
    pub disks: Vec<(DiskShape, Option<MapRoot>)>,
    pub has_agent: bool,
}

impl Layout {
    /// Whether any of the maps is encrypted.
    pub fn is_encrypted(&self) -> bool {
        self.memory
            .iter()
            .chain(self.disks.iter().flat_map(|(_, map)| map))
            .any(MapRoot::is_encrypted)
    }

    /// The disks' maps, by their names in a snapshot.
    pub fn disk_maps(&self) -> BTreeMap<String, MapRoot> {
        let maps = self.disks.iter().enumerate();
        maps.filter_map(|(index, (_, map))| Some((disk_name(index), map.clone()?))).collect()
    }

    /// Each page map with a name for messages, in the order of [`mvm_vmm::LazyMemory::regions`].
    pub fn maps(&self) -> Vec<(String, MapRoot)> {
        let memory = self.memory.clone().map(|map| (MEMORY.to_owned(), map));
        let disks = self.disks.iter().zip('a'..);
        let disks =
            disks.filter_map(|((_, map), letter)| Some((format!("disk vd{letter}"), map.clone()?)));
        memory.into_iter().chain(disks).collect()
    }
}

/// The name of the page map that holds a disk.
pub(crate) fn disk_name(index: usize) -> String {
    format!("disk{index}")
}

/// The size of a snapshot's RAM, whether the snapshot is mvm's or Firecracker's.
pub fn memory_bytes(snapshot: &Header) -> u64 {
    snapshot.map_bytes(MEMORY).or(snapshot.map_bytes(crate::firecracker::MEMORY)).unwrap_or(0)
}
