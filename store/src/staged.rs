//! Writes an output file that a user has named, so that the file appears only when it is complete.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

use mvm_files::{folder_of, sync_folder};
use tempfile::NamedTempFile;

use crate::{Error, IfTaken, Result};

const TAKEN: &str = "it exists; pick another name, or use --force";

/// A temporary file beside its final path. Only its owner can read it, and it is removed if it is
/// dropped before `place`.
pub struct StagedFile<'a> {
    staged: NamedTempFile,
    path: &'a Path,
    if_taken: IfTaken,
}

impl<'a> StagedFile<'a> {
    /// Creates the temporary file. An unusable path gives `Error::Invalid`, since it is the
    /// caller's mistake and no failure of a store.
    pub fn new(path: &'a Path, if_taken: IfTaken) -> Result<Self> {
        if path.as_os_str().is_empty() {
            return Err(Error::Invalid("cannot write a file whose path is empty".to_owned()));
        }
        if names_a_folder(path) {
            return Err(refusal(path, "it names a folder"));
        }
        match path.symlink_metadata() {
            Ok(old) if !old.is_file() => return Err(refusal(path, "it is not a regular file")),
            Ok(_) if if_taken == IfTaken::Refuse => return Err(refusal(path, TAKEN)),
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(refusal(path, cause)),
            _ => {}
        }
        let staged = NamedTempFile::with_prefix_in(".mvm-staged-", folder_of(path));
        let staged = staged.map_err(|cause| match cause.kind() {
            ErrorKind::NotFound
            | ErrorKind::PermissionDenied
            | ErrorKind::ReadOnlyFilesystem
            | ErrorKind::InvalidFilename => refusal(path, without_path(cause)),
            _ => failure(path, without_path(cause)),
        })?;
        Ok(Self { staged, path, if_taken })
    }

    /// Runs `work` on the file, and names the path if that fails.
    pub fn with<T>(&self, work: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        work(self.staged.as_file()).map_err(|cause| failure(self.path, cause))
    }

    /// Syncs the file, and renames it to its final path.
    pub fn place(self) -> Result<()> {
        Self::place_all(vec![self])
    }

    /// Like `place`, for files that belong together. All are synced first, so that nothing slow
    /// comes between the renames.
    pub fn place_all(files: Vec<Self>) -> Result<()> {
        files.iter().try_for_each(|file| file.with(File::sync_all))?;
        let paths: Vec<_> = files.into_iter().map(Self::rename).collect::<Result<_>>()?;
        let sync = |path| sync_folder(path).map_err(|cause| failure(path, cause));
        paths.into_iter().try_for_each(sync)
    }

    fn rename(self) -> Result<&'a Path> {
        let Self { staged, path, if_taken } = self;
        let renamed = match if_taken {
            IfTaken::Refuse => staged.persist_noclobber(path),
            IfTaken::Replace => staged.persist(path),
        };
        renamed.map(|_| path).map_err(|cause| failure(path, cause.into()))
    }
}

/// Whether the path ends in `/` or `/.`, which the methods of `Path` overlook.
fn names_a_folder(path: &Path) -> bool {
    let path = path.as_os_str().as_encoded_bytes();
    path.ends_with(b"/") || path.ends_with(b"/.")
}

fn refusal(path: &Path, problem: impl Display) -> Error {
    Error::Invalid(format!("cannot write {}: {problem}", path.display()))
}

fn failure(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::AlreadyExists => refusal(path, TAKEN),
        _ => Error::Io { action: "write", object: path.display().to_string(), cause },
    }
}

/// Drops the temporary file's name from an error, since it means nothing to the user.
fn without_path(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::NotFound => io::Error::other("its folder does not exist"),
        kind => kind.into(),
    }
}
