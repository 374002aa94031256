//! Wrappers of `mount` whose errors name the mount, and a record of the mount points that the agent
//! has created.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use serde::{Deserialize, Serialize};

use crate::Context;

pub(super) const NONE: Option<&str> = None;
/// The flags of a file system that holds neither programs nor devices.
pub(super) const DATA_ONLY: MsFlags =
    MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV).union(MsFlags::MS_NOEXEC);

/// The paths that the image lacked, and that the agent has added to the root file system, mostly as
/// mount points. An export omits them.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct AddedPaths(pub BTreeSet<PathBuf>);

impl AddedPaths {
    /// Creates a folder and its parents, if they are missing.
    pub fn create_folder(&mut self, path: &Path) -> io::Result<()> {
        self.create(path, fs::create_dir_all)
    }

    /// Creates an empty file and its parents, if they are missing.
    pub fn create_file(&mut self, path: &Path) -> io::Result<()> {
        self.create(path, |path| File::create(path).map(drop))
    }

    /// Creates the parents of `path` and calls `make`, unless `path` exists.
    pub fn create<'a>(
        &mut self,
        path: &'a Path,
        make: impl FnOnce(&'a Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let missing = Vec::from_iter(path.ancestors().take_while(|path| !path.exists()));
        if !missing.is_empty() {
            let made = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path));
            made.context(format_args!("create {}", path.display()))?;
        }
        missing.into_iter().for_each(|path| self.record(path));
        Ok(())
    }

    /// Records `path` as an export will meet it, with the links among its parents resolved.
    pub fn record(&mut self, path: &Path) {
        let parent = path.parent().and_then(|parent| parent.canonicalize().ok());
        self.0.extend(parent.zip(path.file_name()).map(|(parent, name)| parent.join(name)));
    }
}

/// Mounts a file system of type `kind`.
pub(super) fn mount_new(
    source: &str,
    path: impl AsRef<Path>,
    kind: &str,
    flags: MsFlags,
    options: &str,
) -> io::Result<()> {
    match mount(Some(source), path.as_ref(), Some(kind), flags, Some(options)) {
        Err(Errno::ENODEV) => Err(io::Error::other(format!("the kernel has no {kind}"))),
        other => other.context(format_args!("mount {source} as {kind}")),
    }
}

/// Makes the file or folder `source` appear at `path` too.
pub(super) fn bind(source: &Path, path: &Path) -> io::Result<()> {
    mount(Some(source), path, NONE, MsFlags::MS_BIND, NONE)
        .context(format_args!("mount on {}", path.display()))
}

/// Replaces the flags of the mount at `path`. With `MS_BIND` among them, other mounts of the same
/// file system are not affected.
pub(super) fn remount(path: &Path, flags: MsFlags) -> io::Result<()> {
    mount(NONE, path, NONE, MsFlags::MS_REMOUNT | flags, NONE)
        .context(format_args!("remount {}", path.display()))
}
