//! Reads a root file system from a folder of the host. File data stays there until it is stored.

use std::collections::HashMap;
use std::fmt;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{lgetxattr, llistxattr, major, minor};
use rustix::io::Errno;

use crate::context::ImportContext;
use crate::data::{self, Data};
use crate::error::flaw;
use crate::tree::{Attributes, Content, Kind, Tree, Xattrs};
use crate::{Error, Result};

/// The most that Linux returns for one attribute, or for the list of their names.
const XATTR_BUFFER: usize = 64 << 10;

/// A hash of some files' metadata. It changes whenever one of the files does, and is taken without
/// reading them.
#[derive(Default)]
pub(crate) struct Fingerprint(blake3::Hasher);

impl Fingerprint {
    pub fn add(&mut self, name: &[u8], file: &Metadata) {
        let identity = (file.dev(), file.ino(), file.mode(), file.uid(), file.gid(), file.len());
        let times = (file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec());
        self.0.update(name).update(format!("\0{identity:?}{times:?}").as_bytes());
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.finalize().fmt(f)
    }
}

/// A regular file of the host, as the walk found it. It is opened only when its data is needed.
pub(crate) struct HostFile {
    path: PathBuf,
    identity: (u64, u64),
    pub size: u64,
}

impl HostFile {
    /// Opens the file, and fails if it was replaced or has shrunk since the walk.
    pub fn open(&self) -> Result<Data> {
        let opened = data::open(&self.path).and_then(|(file, now)| {
            if (now.dev(), now.ino()) != self.identity || now.len() < self.size {
                return Err(flaw("it changed during the import"));
            }
            Data::of(file, self.size)
        });
        opened.map_err(Error::reading(self.path.display()))
    }
}

/// The state of a walk over a folder.
struct Walk {
    tree: Tree,
    fingerprint: Fingerprint,
    /// The first name of each file that has several hard links, by its device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
    buffer: Vec<u8>,
}

/// Reads the metadata of everything under `root` into a tree.
pub(crate) fn read(root: &Path, context: &ImportContext) -> Result<(Tree, Fingerprint)> {
    let mut walk = Walk {
        tree: Tree::new(),
        fingerprint: Fingerprint::default(),
        linked: HashMap::new(),
        buffer: vec![0; XATTR_BUFFER],
    };
    let mut pending = vec![PathBuf::new()];
    while let Some(inside) = pending.pop() {
        // For the root this ends in a slash, so that a link to it is followed.
        let path = root.join(&inside);
        let children = context.check_cancelled().and_then(|()| walk.visit(&path, &inside));
        pending.extend(children.map_err(Error::reading(path.display()))?);
    }
    Ok((walk.tree, walk.fingerprint))
}

impl Walk {
    /// Adds one file, and returns its children.
    fn visit(&mut self, path: &Path, inside: &Path) -> io::Result<Vec<PathBuf>> {
        let (file, name) = (fs::symlink_metadata(path)?, inside.as_os_str().as_bytes());
        let (file_type, identity) = (file.file_type(), (file.dev(), file.ino()));
        let device = || (major(file.rdev()).into(), minor(file.rdev()).into());
        let mut children = Vec::new();
        let kind = if file_type.is_dir() {
            for entry in fs::read_dir(path)? {
                children.push(inside.join(entry?.file_name()));
            }
            children.sort_unstable();
            Kind::folder()
        } else if file_type.is_file() {
            Kind::File(Content::Host(HostFile {
                path: path.to_owned(),
                identity,
                size: file.len(),
            }))
        } else if file_type.is_symlink() {
            Kind::Symlink(fs::read_link(path)?.into_os_string().into_vec())
        } else if file_type.is_char_device() {
            Kind::CharDevice(device().try_into()?)
        } else if file_type.is_block_device() {
            Kind::BlockDevice(device().try_into()?)
        } else if file_type.is_fifo() {
            Kind::Fifo
        } else {
            // A socket is skipped, since it is of no use without its process.
            return Ok(children);
        };

        self.fingerprint.add(name, &file);
        if let Some(first) = self.linked.get(&identity) {
            self.tree.link(name, first.as_os_str().as_bytes())?;
            return Ok(children);
        }
        if !file_type.is_dir() && file.nlink() > 1 {
            self.linked.insert(identity, inside.to_owned());
        }
        let attributes = Attributes {
            mode: (file.mode() & 0o7777) as u16,
            uid: file.uid(),
            gid: file.gid(),
            mtime: (file.mtime(), file.mtime_nsec().try_into().unwrap_or(0)),
            xattrs: self.xattrs(path)?,
        };
        self.tree.add(name, attributes, kind)?;
        Ok(children)
    }

    fn xattrs(&mut self, path: &Path) -> io::Result<Xattrs> {
        let mut xattrs = Xattrs::default();
        let names = match llistxattr(path, &mut self.buffer[..]) {
            Err(Errno::NOTSUP) => return Ok(xattrs),
            len => self.buffer[..len?].to_vec(),
        };
        for name in names.split(|&byte| byte == 0).filter(|name| Xattrs::keeps(name)) {
            let len = lgetxattr(path, name, &mut self.buffer[..])?;
            xattrs.insert(name, &self.buffer[..len])?;
        }
        Ok(xattrs)
    }
}
