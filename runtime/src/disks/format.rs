//! Makes the ext4 of a writable layer or a volume.

use std::path::Path;
use std::process::Command;

use mvm_wire::FailureKind;

use crate::error::{Error, Result};

/// The options for the ext4. It has a journal, since a VM can start again on the disk
/// after a crash, and no feature that writes all over the disk. The file is new, so the journal needs
/// no zeroing. The ids are fixed, so that every layer of one size starts out with the same bytes.
#[rustfmt::skip]
const MKE2FS: &[&str] = &[
    "-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0",
    "-O", "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,sparse_super2,large_file,\
           huge_file,uninit_bg,dir_nlink,extra_isize",
    "-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0,root_owner=0:0,\
           hash_seed=6d766d00-0000-4000-8000-000000000002",
];
const UUID: &str = "6d766d00-0000-4000-8000-000000000001";

/// Formats a writable layer.
pub(super) fn format_layer(path: &Path) -> Result<()> {
    format(path, UUID)
}

/// Formats a volume. It gets a random id, so that the hash of its content cannot be guessed.
pub(crate) fn format_volume(path: &Path) -> Result<()> {
    format(path, "random")
}

fn format(path: &Path, uuid: &str) -> Result<()> {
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
    let output = command
        .args(MKE2FS)
        .args(["-U", uuid])
        .arg(path)
        .output()
        .map_err(Error::file("run", &program))?;
    if output.status.success() {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let cause = stderr.trim().lines().last().unwrap_or_default();
    Err(Error::start(FailureKind::Host, format!("mke2fs failed: {cause}")))
}
