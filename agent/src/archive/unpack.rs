//! Unpacks an untrusted archive for `cp`. The archive is first extracted into a staging folder, and
//! is moved into place only if all of it arrived and nothing conflicts.

use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path};

use super::ITEM;
use crate::Context;

/// The limit on the headers of one entry. The tar crate holds them in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// What to do with symbolic links that already exist below the target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Links {
    /// Write through them, as `cp` does.
    AreFollowed,
    /// Never follow them. Use this for an archive from a guest, which could have planted a link
    /// with an earlier archive.
    AreReplaced,
}

/// Unpacks an archive from `pack`, as `cp -r` would. If `target` is a folder, the copy is put
/// inside it under `name`, and otherwise the copy becomes `target`. Nothing changes unless the
/// whole archive arrives and has no conflict with what exists.
///
/// New files belong to the caller, and lose their set-id bits. The archive is not trusted.
pub fn unpack(
    archive: impl Read,
    target: &Path,
    name: Option<&Path>,
    links: Links,
) -> io::Result<()> {
    let unpack = || {
        let folder = if target.is_dir() { target } else { target.parent().unwrap_or(target) };
        let stage = |folder: &Path| {
            tempfile::Builder::new().prefix(".mvm-cp-").tempdir_in(folder.canonicalize()?)
        };
        // A file such as /dev/stdout can be writable although its folder is not.
        let staging = stage(folder).or_else(|error| {
            if target.exists() { stage(&std::env::temp_dir()) } else { Err(error) }
        })?;
        extract(archive, staging.path()).map_err(root_cause)?;
        let item = staging.path().join(ITEM);
        if target.as_os_str().as_bytes().ends_with(b"/") && !target.is_dir() && !item.is_dir() {
            return Err(io::Error::other("there is no such folder"));
        }
        // The path that the user typed is trusted, so links in it are always followed.
        let (destination, first) = match name.filter(|_| target.is_dir()) {
            Some(name) => (target.join(name), links),
            None => (target.to_owned(), Links::AreFollowed),
        };
        // The first pass only looks for conflicts.
        walk(&item, &destination, (first, links), &|_, _, _| Ok(()))?;
        walk(&item, &destination, (first, links), &place)
    };
    unpack().context(format_args!("copy to {}", target.display()))
}

/// Extracts the archive into the staging folder, and reads the stream to its end.
fn extract(archive: impl Read, folder: &Path) -> io::Result<()> {
    let bytes_left = Cell::new(MAX_HEADER_BYTES);
    let mut tar = tar::Archive::new(LimitedReader(archive, &bytes_left));
    for entry in tar.entries()? {
        let mut entry = entry?;
        bytes_left.set(u64::MAX);
        if entry.unpack_in(folder)? {
            let mut path = folder.to_owned();
            path.extend(
                entry.path()?.components().filter(|part| matches!(part, Component::Normal(_))),
            );
            // Filling a folder, moving it and removing it all take the right to write to it.
            let unpacked = path.symlink_metadata()?;
            if unpacked.is_dir() {
                fs::set_permissions(
                    path,
                    Permissions::from_mode(unpacked.permissions().mode() | 0o700),
                )?;
            }
        }
        bytes_left.set(MAX_HEADER_BYTES);
    }
    bytes_left.set(u64::MAX);
    // The sender reports success or failure only at the end of the stream.
    io::copy(&mut tar.into_inner(), &mut io::sink()).map(drop)
}

/// A reader that fails once it has read more bytes than the shared counter allows.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(len as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's headers are too long"))?);
        Ok(len)
    }
}

/// Descends through the folders that exist in both `from` and `to`, and fails at a conflict.
///
/// For every other entry it calls `visit` with the source, the destination, and whether the
/// destination is an existing file to write into. `links.0` applies to `to` itself, and `links.1`
/// to everything below it.
fn walk(
    from: &Path,
    to: &Path,
    links: (Links, Links),
    visit: &dyn Fn(&Path, &Path, bool) -> io::Result<()>,
) -> io::Result<()> {
    let source = from.symlink_metadata()?;
    let follow = links.0 == Links::AreFollowed && !source.is_symlink();
    let existing = if follow { to.metadata() } else { to.symlink_metadata() };
    match (source.is_dir(), existing.map(|existing| existing.file_type())) {
        (true, Ok(kind)) if kind.is_dir() => fs::read_dir(from)?.try_for_each(|entry| {
            entry.and_then(|entry| {
                walk(&entry.path(), &to.join(entry.file_name()), (links.1, links.1), visit)
            })
        }),
        (true, Ok(_)) => Err(io::Error::other(format!("{} is not a folder", printable_path(to)))),
        (false, Ok(kind)) if kind.is_dir() => {
            Err(io::Error::other(format!("{} is a folder", printable_path(to))))
        }
        (false, Ok(kind)) if source.is_file() && (kind.is_file() || follow) => {
            visit(from, to, true)
        }
        (false, Ok(kind)) if !kind.is_file() && !kind.is_symlink() => {
            Err(io::Error::other(format!("{} is a special file", printable_path(to))))
        }
        _ => visit(from, to, false),
    }
}

/// Moves one staged entry to its destination, or copies it if that is on another file system. With
/// `write_into`, the existing file is overwritten, so that it keeps its mode, owner and type.
fn place(from: &Path, to: &Path, write_into: bool) -> io::Result<()> {
    if write_into {
        match File::create(to) {
            Err(error) if error.kind() == ErrorKind::ExecutableFileBusy => {}
            file => return io::copy(&mut File::open(from)?, &mut file?).map(drop),
        }
    }
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
        other => return other,
    }
    let source = from.symlink_metadata()?;
    let _ = fs::remove_file(to);
    if source.is_symlink() {
        symlink(fs::read_link(from)?, to)
    } else if source.is_file() {
        fs::copy(from, to).map(drop)
    } else {
        fs::create_dir(to).and_then(|()| fs::set_permissions(to, source.permissions()))?;
        walk(from, to, (Links::AreReplaced, Links::AreReplaced), &place)
    }
}

fn printable_path(path: &Path) -> String {
    mvm_wire::stream::printable(&path.to_string_lossy())
}

/// Keeps only the innermost error. The tar crate's outer messages name the staging folder, and do
/// not give the cause.
fn root_cause(error: io::Error) -> io::Error {
    let chain =
        std::iter::successors(Some(&error as &dyn std::error::Error), |&link| link.source());
    io::Error::new(
        error.kind(),
        mvm_wire::stream::printable(&chain.last().unwrap_or(&error).to_string()),
    )
}
