//! The temporary folder that holds every home, store and snapshot of a run.

use std::fs::{self, File};
use std::path::{self, Path};
use std::{env, io};

use anyhow::{Context, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tempfile::{Builder, TempDir};

/// Creates the folder in `TMPDIR`. If that is unset, `/var/tmp` is preferred, because `/tmp` is
/// often a tmpfs, where making a snapshot durable would cost nothing.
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

/// Says whether `folder` is on a tmpfs. In the lab it always is, although an overlay hides that.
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
