//! Writes a file so that a reader sees either its old content or its new content, whole.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use tempfile::NamedTempFile;

const TEMPORARY_PREFIX: &str = ".tmp";

/// Whether a write must survive a power cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// The file and its folder are synced before the call returns.
    Synced,
    /// After a power cut the file may be old, empty or missing. That is enough for a cache.
    Unsynced,
}

/// Writes `content` to a temporary file beside `path`, and renames that to `path`. The folder must
/// exist. Only the owner can read the new file.
pub fn replace(path: &Path, content: &[u8], durability: Durability) -> io::Result<()> {
    let mut file = NamedTempFile::with_prefix_in(TEMPORARY_PREFIX, folder_of(path))?;
    file.write_all(content)?;
    if durability == Durability::Synced {
        file.as_file().sync_all()?;
    } else if path.is_file() && exchange(file.path(), path).is_ok() {
        // ext4 starts to write a file out when it is renamed over another, which takes most of a
        // millisecond. An exchange spares that. Dropping `file` removes the old content.
        return Ok(());
    }
    file.persist(path)?;
    if durability == Durability::Synced { sync_folder(path) } else { Ok(()) }
}

/// Like a synced [`replace`], but fails with `AlreadyExists` if `path` is taken.
pub fn create(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = NamedTempFile::with_prefix_in(TEMPORARY_PREFIX, folder_of(path))?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    sync_folder(path)
}

/// Swaps two paths in one step, so that neither is ever missing. Not every file system can do that.
pub fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    Ok(renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
}

/// Whether a file of this name is one that `replace` leaves behind if its process is killed.
pub fn is_temporary(file_name: &str) -> bool {
    file_name.starts_with(TEMPORARY_PREFIX)
}

/// Syncs the folder that holds `path`, which makes its creation, renaming or removal durable.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    match File::open(folder_of(path)) {
        // A folder may take files and not be readable, and then there is no way to sync it.
        Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Ok(()),
        other => other?.sync_all(),
    }
}

/// The folder that holds `path`. Unlike `Path::parent`, it gives `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_reader_of_the_old_file_keeps_its_content_and_no_other_file_is_left() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        for durability in [Durability::Unsynced, Durability::Synced] {
            replace(&path, b"old", durability).unwrap();
            let old = File::open(&path).unwrap();
            replace(&path, b"new", durability).unwrap();
            assert_eq!(io::read_to_string(old).unwrap(), "old");
            assert_eq!(fs::read(&path).unwrap(), b"new");
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}
