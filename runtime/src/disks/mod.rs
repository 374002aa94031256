//! The files behind a VM's disks.

mod folder;
mod format;
mod host_folder;

use std::path::Path;
use std::sync::Arc;

use mvm_crypto::RecordKey;
use mvm_snapshotter::Layout;
use mvm_vmm::{DiskChanges, DiskFiles, DiskShape, Overlay};
use mvm_wire::Fd;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tokio::task::spawn_blocking;

pub(crate) use self::folder::{DiskFolder, is_disk_file};
pub(crate) use self::format::format_volume;
pub(crate) use self::host_folder::copy_host_folder;
use crate::error::{Error, Result};
use crate::record::{Confinement, VmSource};
use crate::vmm::VmDir;

/// The smallest writable layer or volume.
pub(crate) const MIN_DISK: u64 = 16 << 20;

/// Where each writable disk of one VM has its files: in the VM's folder, or in a claim's. The methods
/// block.
pub(crate) struct DiskFolders {
    /// One for each disk, and `None` for one that is read-only.
    folders: Vec<Option<DiskFolder>>,
    has_indexes: bool,
}

/// The files of a new VM's disks, without their overlays. `bases` has one for each disk that has a
/// stored map. For a fork, `inherited` has the parent's changes to each writable disk.
pub(crate) fn plan(
    layout: &Layout,
    bases: impl IntoIterator<Item = Fd>,
    inherited: Vec<DiskChanges>,
) -> Vec<DiskFiles> {
    let (mut bases, mut inherited) = (bases.into_iter(), inherited.into_iter());
    let files = layout.disks.iter().map(|(shape, map)| DiskFiles {
        pages: shape.pages,
        base: map.as_ref().and_then(|_| bases.next()),
        inherited: if shape.read_only { None } else { inherited.next() }.unwrap_or_default(),
        overlay: None,
        index: None,
    });
    files.collect()
}

impl DiskFolders {
    /// The disks of a VM whose folder is `dir`. `claims` is the folder of the claims' folders.
    pub fn new(
        dir: &Arc<VmDir>,
        source: &VmSource,
        claims: &Path,
        key: &Arc<RecordKey>,
    ) -> Result<Self> {
        let is_encrypted = source.layout.is_encrypted();
        let folder = |(number, &(shape, _)): (usize, &(DiskShape, _))| {
            let volume = source.volumes.iter().find(|volume| volume.disk == number);
            Ok(match volume.and_then(|volume| volume.claim.as_ref()) {
                _ if shape.read_only => None,
                Some(claim) => {
                    let dir = VmDir::open(claims.join(claim.token.as_str()))?;
                    Some(DiskFolder::of_volume(dir, shape, key.clone(), is_encrypted))
                }
                None => {
                    let (dir, record_key) = (dir.clone(), key.clone());
                    Some(DiskFolder {
                        dir,
                        number,
                        shape,
                        record_key,
                        is_encrypted,
                        is_volume: false,
                    })
                }
            })
        };
        let folders = source.layout.disks.iter().enumerate().map(folder).collect::<Result<_>>()?;
        Ok(Self { folders, has_indexes: source.has_disk_indexes })
    }

    /// Gives each writable disk its overlay, and its index if it is to have one. With `are_kept`, the
    /// disks go on from the files that an earlier VMM has left, as a claimed volume always does.
    /// Otherwise, at a boot, a disk without any content gets an empty file system.
    pub fn open(
        &self,
        mut disks: Vec<DiskFiles>,
        are_kept: bool,
        is_boot: bool,
    ) -> Result<Vec<DiskFiles>> {
        for (disk, folder) in disks.iter_mut().zip(&self.folders) {
            let Some(folder) = folder else { continue };
            let is_empty = disk.base.is_none() && disk.inherited.layers.is_empty();
            let index = if are_kept || folder.is_volume {
                let (changes, index) = folder.open()?;
                folder.prune();
                disk.inherited = changes;
                Some(index)
            } else {
                self.has_indexes.then(|| folder.create_index(&mut disk.inherited)).transpose()?
            };
            let is_formatted = is_boot && is_empty && !are_kept;
            let fill = |path: &Path| if is_formatted { format::format_layer(path) } else { Ok(()) };
            (disk.overlay, disk.index) =
                (Some(folder.new_overlay(fill)?), index.map(|it| Fd::new(it.0)));
        }
        Ok(disks)
    }

    /// Makes an empty overlay for each writable disk. A capture seals the old ones, and puts these on
    /// top.
    pub fn new_overlays(&self) -> Result<Vec<Overlay>> {
        self.writable().map(|folder| folder.new_overlay(|_| Ok(()))).collect()
    }

    /// Like `new_overlays`, for one disk. Also returns that disk's position among the writable ones.
    pub fn new_overlay_of(&self, disk: usize) -> Result<(usize, Overlay)> {
        let folder = self.folders.get(disk).and_then(Option::as_ref);
        let folder = folder.ok_or_else(|| Error::Invalid("the disk is read-only".to_owned()))?;
        Ok((self.folders[..disk].iter().flatten().count(), folder.new_overlay(|_| Ok(()))?))
    }

    /// Replaces all that was written to one disk of a VM that has ended.
    pub fn reset(&self, disk: usize, changes: DiskChanges) -> Result<()> {
        let folder = self.folders.get(disk).and_then(Option::as_ref);
        folder.map_or(Ok(()), |folder| folder.create_durable_index(changes))
    }

    /// Gives the disks of a VMM that keeps no index one each, from the `changes` of a capture.
    pub fn create_durable_indexes(&self, changes: Vec<DiskChanges>) -> Result<()> {
        self.writable().zip(changes).try_for_each(|(folder, it)| folder.create_durable_index(it))
    }

    /// Syncs the disks of a VM that has ended.
    pub fn sync(&self) -> Result<()> {
        self.writable().try_for_each(DiskFolder::sync)
    }

    /// Deletes, in the background, the overlays that captures have made unnecessary.
    pub fn prune_later(self) {
        if self.writable().next().is_some() {
            spawn_blocking(move || self.writable().for_each(DiskFolder::prune));
        }
    }

    fn writable(&self) -> impl Iterator<Item = &DiskFolder> {
        self.folders.iter().flatten()
    }
}

/// What the disks may take of the host's memory: the page tables of their bases, and in a tmpfs
/// their overlays, of which a top one and eight sealed ones can each be nearly full.
pub(crate) fn bytes_in_memory(dir: &VmDir, layout: &Layout) -> u64 {
    let is_tmpfs = statfs(&dir.stable_path()).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC);
    let cost = |(shape, base): &(DiskShape, Option<_>)| {
        let overlays = if is_tmpfs && !shape.read_only { 9 * shape.bytes() } else { 0 };
        overlays + base.as_ref().map_or(0, |_| shape.bytes() / 512)
    };
    layout.disks.iter().map(cost).sum()
}

/// Raises the memory limit of a VMM's cgroup, if it has one, to hold its disks and one more fork.
pub(crate) fn raise_memory_limit(
    confinement: &Confinement,
    dir: &VmDir,
    layout: &Layout,
) -> Result<()> {
    let Some(cgroup) = &confinement.cgroup else { return Ok(()) };
    let raised = cgroup.raise_memory_limit(layout.config, bytes_in_memory(dir, layout));
    raised.map_err(Error::system("raise a VMM's memory limit"))
}
