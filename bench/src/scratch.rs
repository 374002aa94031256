//! The folder that holds every home, store and snapshot of a run.

use std::fs::{self, File};
use std::path::{self, Path};
use std::{env, io};

use anyhow::{Context, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tempfile::{Builder, TempDir};

/// Goes where `TMPDIR` says. Without that it prefers `/var/tmp`, since `/tmp` is often in memory,
/// where making a snapshot durable costs nothing.
pub fn create() -> Result<TempDir> {
    let create_in = |parent: &Path| Builder::new().prefix("mvm-bench-").tempdir_in(parent);
    if env::var_os("TMPDIR").is_none()
        && let Ok(folder) = create_in(Path::new("/var/tmp"))
    {
        return Ok(folder);
    }
    let folder = path::absolute(env::temp_dir()).and_then(|parent| create_in(&parent));
    folder.context("cannot create a temporary folder; set TMPDIR")
}

/// All that the lab writes lies in a tmpfs, though under an overlay.
pub fn is_in_memory(folder: &Path, context: &crate::Context) -> bool {
    context.is_emulated || statfs(folder).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
}

/// Drops the files under `folder` from the page cache, and leaves the host's other files there.
pub fn evict(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            evict(&entry.path())?;
        } else if entry.file_type()?.is_file() {
            let file = File::open(entry.path())?;
            // Dirty pages would stay.
            file.sync_data()?;
            posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        }
    }
    Ok(())
}
