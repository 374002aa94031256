//! The files behind a VM's disks.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use mvm_snapshotter::Layout;
use mvm_vmm::DiskFiles;
use mvm_wire::Fd;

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

/// `bases` has one for each disk that has a map. A disk without one gets an empty file system.
pub(super) fn create(
    dir: &VmDir,
    layout: &Layout,
    mut bases: impl Iterator<Item = Fd>,
) -> Result<Vec<DiskFiles>> {
    let mut disks = Vec::new();
    for (index, (shape, map)) in layout.disks.iter().enumerate() {
        let mut overlay = None;
        if !shape.read_only {
            let path = dir.overlay(index);
            let file =
                File::create_new(&path).and_then(|file| file.set_len(shape.bytes()).map(|()| file));
            overlay = Some(Fd::new(file.map_err(Error::file("create", &path))?));
            if map.is_none() {
                format(&path)?;
            }
        }
        disks.push(DiskFiles {
            pages: shape.pages,
            base: map.as_ref().and_then(|_| bases.next()),
            overlay,
        });
    }
    Ok(disks)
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
