//! The files behind a VM's disks.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use mvm_snapshotter::Layout;
use mvm_vmm::{DiskChanges, DiskFiles, DiskShape, Overlay, OverlayKey};
use mvm_wire::{FailureKind, Fd};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::record::Confinement;
use crate::vmm::VmDir;

/// The options for a writable layer's ext4. It has a journal, since a VM can start again on the disk
/// after a crash, and no feature that writes all over the disk. The file is new, so the journal needs
/// no zeroing. The ids are fixed, so that every such disk of one size starts out with the same bytes.
#[rustfmt::skip]
const MKE2FS: &[&str] = &[
    "-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-U", UUID,
    "-O", "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file,\
           huge_file,uninit_bg,dir_nlink,extra_isize",
    "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,root_owner=0:0,\
           hash_seed=6d766d00-0000-4000-8000-000000000002",
];
const UUID: &str = "6d766d00-0000-4000-8000-000000000001";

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
    });
    files.collect()
}

/// Gives each writable disk its overlay. At a boot, one without content gets an empty file system.
pub(crate) fn add_overlays(
    dir: &VmDir,
    layout: &Layout,
    mut disks: Vec<DiskFiles>,
    is_boot: bool,
) -> Result<Vec<DiskFiles>> {
    for (disk, &(shape, _)) in disks.iter_mut().zip(&layout.disks).filter(|(_, it)| !it.0.read_only)
    {
        let is_empty = disk.base.is_none() && disk.inherited.layers.is_empty();
        disk.overlay = Some(overlay(dir, layout, shape, is_boot && is_empty)?);
    }
    Ok(disks)
}

/// Makes an empty overlay for each writable disk. A capture seals the old ones, and puts these on top.
pub(crate) fn new_overlays(dir: &VmDir, layout: &Layout) -> Result<Vec<Overlay>> {
    let writable = layout.disks.iter().filter(|(shape, _)| !shape.read_only);
    writable.map(|&(shape, _)| overlay(dir, layout, shape, false)).collect()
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

/// Makes one overlay. Its file is unlinked, so it lasts exactly as long as a VM, a fork or a snapshot
/// has it open.
fn overlay(dir: &VmDir, layout: &Layout, shape: DiskShape, is_formatted: bool) -> Result<Overlay> {
    let create = || {
        let file = NamedTempFile::with_prefix_in("overlay-", dir.stable_path())?;
        file.as_file().set_len(shape.bytes())?;
        Ok((File::open(&file)?, file))
    };
    let (read_only, file) = create().map_err(Error::file("create a disk in", &dir.location()))?;
    if is_formatted {
        // The stable path would mean nothing to another process.
        format(&dir.location().join(file.path().file_name().unwrap_or_default()))?;
    }
    let key = layout
        .is_encrypted()
        .then(OverlayKey::random)
        .transpose()
        .map_err(Error::system("make a key"))?;
    Ok(Overlay { writable: Fd::new(file.into_file()), read_only: Fd::new(read_only), key })
}

fn format(path: &Path) -> Result<()> {
    let program = crate::find_mke2fs()?;
    let mut command = Command::new(&program);
    // Without a configuration file it takes its built-in one, whatever the host's says.
    command
        .env_clear()
        .env("MKE2FS_CONFIG", path.with_extension("absent"))
        .env("E2FSPROGS_FAKE_TIME", "1");
    // Each capture erases the journal, so it is smaller than mke2fs would make it. 4 MiB is the least.
    let disk_mib = path.metadata().map_err(Error::file("format", path))?.len() >> 20;
    command.arg("-J").arg(format!("size={}", (disk_mib / 32).clamp(4, 16)));
    let output = command.args(MKE2FS).arg(path).output().map_err(Error::file("run", &program))?;
    if output.status.success() {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let cause = stderr.trim().lines().last().unwrap_or_default();
    Err(Error::start(FailureKind::Host, format!("mke2fs failed: {cause}")))
}
