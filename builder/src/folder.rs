//! The folder that holds a built image until it is imported.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tempfile::TempDir;

const PREFIX: &str = "build-";

/// It is locked while it is in use, so that a later build can tell one that a killed process has left.
pub(crate) struct BuildFolder {
    folder: TempDir,
    _lock: File,
}

impl BuildFolder {
    pub fn create(scratch: &Path) -> io::Result<Self> {
        fs::create_dir_all(scratch)?;
        // No other build may find the new folder before it is locked.
        let parent = File::open(scratch)?;
        parent.lock()?;
        for entry in fs::read_dir(scratch)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
                && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let folder = TempDir::with_prefix_in(PREFIX, scratch)?;
        let lock = File::open(&folder)?;
        lock.lock().map(|()| Self { folder, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_removes_only_the_folders_of_builds_that_are_gone() {
        let scratch = tempfile::tempdir().unwrap();
        let [left, other] = ["build-left", "other"].map(|name| scratch.path().join(name));
        let running = BuildFolder::create(scratch.path()).unwrap();
        [&left, &other].map(fs::create_dir).into_iter().for_each(Result::unwrap);
        BuildFolder::create(scratch.path()).unwrap();
        assert_eq!([running.path(), &left, &other].map(Path::exists), [true, false, true]);
    }
}
