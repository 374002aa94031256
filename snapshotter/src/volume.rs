//! What a volume is in the store: a name whose manifest has one map, a disk.

use std::io;

use mvm_store::{Draft, Header, Manifest, MapReader, MapRoot, Progress, Scope, Snapshot};
use mvm_store::{Error, Result};
use mvm_vmm::DiskChanges;

use crate::transfer;

/// The name of a volume's map.
const DISK: &str = "disk";

/// The size of a volume, which can be read without its key.
pub fn size(volume: &Header) -> u64 {
    volume.map_bytes(DISK).unwrap_or(0)
}

pub fn disk(Snapshot { name, mut manifest }: Snapshot) -> Result<MapRoot> {
    let missing = || Error::Source(io::Error::other(format!("the volume {name} has no disk")));
    manifest.maps.remove(DISK).ok_or_else(missing)
}

/// Stores `changes` over `base`, or over zeroes, as a disk of so many `pages`. The changed pages are
/// read back, since the caller is about to delete its copy of them.
pub async fn write(
    draft: &mut Draft,
    (pages, base): (u32, Option<&MapReader>),
    changes: DiskChanges,
) -> Result<MapRoot> {
    let progress = Progress::default();
    let (runs, _) = transfer::disk(changes, base.map(MapReader::root)).map_err(Error::Source)?;
    draft.verify_reused();
    let root = draft.write_map(pages, base, runs, &progress).await?;
    let scope = base.cloned().map_or(Scope::Whole, Scope::ChangedFrom);
    draft.read_back(&root, scope, &progress).await.map(|()| root)
}

/// The manifest of a volume whose content is `disk` as of now.
pub fn manifest(disk: MapRoot) -> Manifest {
    Manifest::of([(DISK.to_owned(), disk)].into())
}
