use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::ITEM;
use crate::Context;

/// Unpacks what `pack` made, as `cp -r` would: into `target` under `name` if that is a folder, and
/// else as `target`. Nothing there changes until all of the archive has arrived.
///
/// The files become the caller's, without set-id bits. The archive is not trusted.
pub fn unpack(mut archive: impl Read, target: &Path, name: Option<&Path>) -> io::Result<()> {
    let mut unpack = || {
        let (folder, destination) = match name {
            _ if !target.is_dir() => (target.parent().unwrap_or(target), target.to_owned()),
            Some(name) => (target, target.join(name)),
            None => (target, target.canonicalize()?),
        };
        let staging =
            tempfile::Builder::new().prefix(".mvm-cp-").tempdir_in(folder.canonicalize()?)?;
        tar::Archive::new(&mut archive).unpack(staging.path()).map_err(innermost)?;
        io::copy(&mut archive, &mut io::sink())?;
        let item = staging.path().join(ITEM);
        if destination.as_os_str().as_bytes().ends_with(b"/") && !item.is_dir() {
            return Err(io::Error::other("there is no such folder"));
        }
        merge(&item, &destination)
    };
    unpack().context(format_args!("copy to {}", target.display()))
}

/// Follows no link at either end.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let source = from.symlink_metadata()?;
    if source.is_dir() {
        // Moving a folder, or emptying it, takes the right to write to it.
        fs::set_permissions(from, Permissions::from_mode(0o700))?;
    }
    match (source.is_dir(), to.symlink_metadata().map(|existing| existing.is_dir())) {
        (true, Ok(true)) => fs::read_dir(from)?.try_for_each(|entry| {
            entry.and_then(|entry| merge(&entry.path(), &to.join(entry.file_name())))
        }),
        (true, Ok(false)) => Err(io::Error::other(format!("{} is not a folder", to.display()))),
        (false, Ok(true)) => Err(io::Error::other(format!("{} is a folder", to.display()))),
        (is_dir, _) => match fs::rename(from, to).map_err(|error| (error.kind(), error)) {
            Ok(()) if is_dir => fs::set_permissions(to, source.permissions()),
            // It is a mount point, or lies under one.
            Err((ErrorKind::ResourceBusy | ErrorKind::CrossesDevices, _))
                if source.is_file() && !to.is_symlink() =>
            {
                fs::copy(from, to).map(drop)
            }
            other => other.map_err(|(_, error)| error),
        },
    }
}

/// The tar crate's outer messages name the staging folder, and not the cause.
fn innermost(error: io::Error) -> io::Error {
    let chain =
        std::iter::successors(Some(&error as &dyn std::error::Error), |&link| link.source());
    io::Error::new(
        error.kind(),
        crate::stream::printable(&chain.last().unwrap_or(&error).to_string()),
    )
}
