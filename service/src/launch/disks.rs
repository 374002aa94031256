//! The files behind a VM's disks.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use mvm_snapshotter::Layout;
use mvm_vmm::{DiskChanges, DiskFiles, DiskShape, Overlay, OverlayKey};
use mvm_wire::Fd;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::vm::VmDir;

/// No journal, since a VM's disk does not outlive its memory, and nothing that is written all over
/// the disk. Every such disk of one size starts out with the same bytes.
#[rustfmt::skip]
const MKE2FS: &[&str] = &[
    "-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-U", UUID,
    "-O", "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file,\
           huge_file,uninit_bg,dir_nlink,extra_isize",
    "-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,root_owner=0:0,\
           hash_seed=6d766d00-0000-4000-8000-000000000002",
];
const UUID: &str = "6d766d00-0000-4000-8000-000000000001";

/// What each disk of a new VM starts out as. None has its overlay yet.
pub(super) fn plan(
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

/// Gives each writable disk its overlay. At a boot, one without a base gets an empty file system.
pub(super) fn complete(
    dir: &VmDir,
    layout: &Layout,
    mut disks: Vec<DiskFiles>,
    is_boot: bool,
) -> Result<Vec<DiskFiles>> {
    for (disk, &(shape, _)) in disks.iter_mut().zip(&layout.disks).filter(|(_, it)| !it.0.read_only)
    {
        disk.overlay = Some(overlay(dir, layout, shape, is_boot && disk.base.is_none())?);
    }
    Ok(disks)
}

/// An empty one for each writable disk, for a capture to put on top.
pub(crate) fn overlays(dir: &VmDir, layout: &Layout) -> Result<Vec<Overlay>> {
    let writable = layout.disks.iter().filter(|(shape, _)| !shape.read_only);
    writable.map(|&(shape, _)| overlay(dir, layout, shape, false)).collect()
}

/// What the disks may take of the host's memory: the page tables of their bases, and in a tmpfs
/// their overlays, of which a top one and eight sealed ones can each be nearly full.
pub(super) fn bytes_in_memory(dir: &VmDir, layout: &Layout) -> u64 {
    let is_tmpfs = statfs(&dir.0).is_ok_and(|it| it.filesystem_type() == TMPFS_MAGIC);
    let cost = |(shape, base): &(DiskShape, Option<_>)| {
        let overlays = if is_tmpfs && !shape.read_only { 9 * shape.bytes() } else { 0 };
        overlays + base.as_ref().map_or(0, |_| shape.bytes() / 512)
    };
    layout.disks.iter().map(cost).sum()
}

/// It keeps no name, so it lasts exactly as long as a VM, a fork or a snapshot needs it.
fn overlay(dir: &VmDir, layout: &Layout, shape: DiskShape, is_formatted: bool) -> Result<Overlay> {
    let create = || {
        let file = NamedTempFile::with_prefix_in("overlay-", &dir.0)?;
        file.as_file().set_len(shape.bytes())?;
        Ok((File::open(&file)?, file))
    };
    let (read_only, file) = create().map_err(Error::file("create a disk in", &dir.0))?;
    if is_formatted {
        format(file.path())?;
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
    let output = command.args(MKE2FS).arg(path).output().map_err(Error::file("run", &program))?;
    if output.status.success() {
        return Ok(());
    }
    let words = String::from_utf8_lossy(&output.stderr);
    Err(Error::Launch(format!(
        "mke2fs failed: {}",
        words.trim().lines().last().unwrap_or_default()
    )))
}
