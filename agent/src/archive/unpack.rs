use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path};

use super::ITEM;
use crate::Context;

/// The most that an entry may take before its data. The tar crate holds all of that in memory.
const MAX_HEADERS: u64 = 1 << 20;

/// What becomes of links that are below the target already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Links {
    AreFollowed,
    /// For an archive from a guest, which may have put them there with an earlier one.
    AreReplaced,
}

/// Unpacks what `pack` made, as `cp -r` would: into `target` under `name` if that is a folder, and
/// else as `target`. Nothing there changes until all of the archive has arrived, and fits.
///
/// New files become the caller's, without set-id bits. The archive is not trusted.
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
        // A file may be open to writing though its folder is not, as /dev/stdout is.
        let staging = stage(folder).or_else(|error| {
            if target.exists() { stage(&std::env::temp_dir()) } else { Err(error) }
        })?;
        extract(archive, staging.path()).map_err(innermost)?;
        let item = staging.path().join(ITEM);
        if target.as_os_str().as_bytes().ends_with(b"/") && !target.is_dir() && !item.is_dir() {
            return Err(io::Error::other("there is no such folder"));
        }
        // A path that the caller has typed is followed wherever it leads.
        let (destination, first) = match name.filter(|_| target.is_dir()) {
            Some(name) => (target.join(name), links),
            None => (target.to_owned(), Links::AreFollowed),
        };
        walk(&item, &destination, (first, links), &|_, _, _| Ok(()))?;
        walk(&item, &destination, (first, links), &place)
    };
    unpack().context(format_args!("copy to {}", target.display()))
}

fn extract(archive: impl Read, folder: &Path) -> io::Result<()> {
    let allowance = Cell::new(MAX_HEADERS);
    let mut tar = tar::Archive::new(Metered(archive, &allowance));
    for entry in tar.entries()? {
        let mut entry = entry?;
        allowance.set(u64::MAX);
        if entry.unpack_in(folder)? {
            let mut path = folder.to_owned();
            path.extend(
                entry.path()?.components().filter(|part| matches!(part, Component::Normal(_))),
            );
            // Filling a folder, moving it and removing it all take the right to write to it.
            let made = path.symlink_metadata()?;
            if made.is_dir() {
                fs::set_permissions(
                    path,
                    Permissions::from_mode(made.permissions().mode() | 0o700),
                )?;
            }
        }
        allowance.set(MAX_HEADERS);
    }
    allowance.set(u64::MAX);
    // The sender says only at its end whether all went well.
    io::copy(&mut tar.into_inner(), &mut io::sink()).map(drop)
}

struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(len as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's headers are too long"))?);
        Ok(len)
    }
}

/// Goes down the folders that both sides have, and calls `visit` for all else, with whether there
/// is something to write into. `links` is for `to` itself, and then for what is below it.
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
        (true, Ok(_)) => Err(io::Error::other(format!("{} is not a folder", shown(to)))),
        (false, Ok(kind)) if kind.is_dir() => {
            Err(io::Error::other(format!("{} is a folder", shown(to))))
        }
        (false, Ok(kind)) if source.is_file() && (kind.is_file() || follow) => {
            visit(from, to, true)
        }
        (false, Ok(kind)) if !kind.is_file() && !kind.is_symlink() => {
            Err(io::Error::other(format!("{} is a special file", shown(to))))
        }
        _ => visit(from, to, false),
    }
}

/// What exists is written into, so that it keeps its mode, its owner and its kind.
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

fn shown(path: &Path) -> String {
    mvm_wire::stream::printable(&path.to_string_lossy())
}

/// The tar crate's outer messages name the staging folder, and not the cause.
fn innermost(error: io::Error) -> io::Error {
    let chain =
        std::iter::successors(Some(&error as &dyn std::error::Error), |&link| link.source());
    io::Error::new(
        error.kind(),
        mvm_wire::stream::printable(&chain.last().unwrap_or(&error).to_string()),
    )
}
