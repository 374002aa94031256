//! What a tree knows of one file. Each type admits only what a disk can hold.

use std::collections::BTreeMap;
use std::io;

use crate::data::Data;
use crate::error::flaw;
use crate::folder::HostFile;

/// An index into a tree's list of inodes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct InodeNo(pub usize);

pub(crate) struct Inode {
    pub attributes: Attributes,
    pub kind: Kind,
}

#[derive(Default)]
pub(crate) struct Attributes {
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds.
    pub mtime: (i64, u32),
    pub xattrs: Xattrs,
}

pub(crate) enum Kind {
    Folder(Folder),
    File(Content),
    Symlink(Vec<u8>),
    CharDevice(Device),
    BlockDevice(Device),
    Fifo,
}

impl Kind {
    pub fn folder() -> Self {
        Self::Folder(Folder::default())
    }
}

#[derive(Default)]
pub(crate) struct Folder {
    pub entries: BTreeMap<Box<[u8]>, Link>,
    /// The last layer that hid what lower layers had put here. Doing so twice in one layer would
    /// find nothing.
    pub(super) cleared_by: u32,
}

/// A folder's entry for one name.
#[derive(Clone, Copy)]
pub(crate) struct Link {
    pub inode: InodeNo,
    /// The last layer that wrote this name, or any path below it.
    pub(super) layer: u32,
}

/// Where a regular file's data is: in a tar or a spool, or in a host file that is opened later.
pub(crate) enum Content {
    Data(Data),
    Host(HostFile),
}

impl Content {
    pub fn size(&self) -> u64 {
        match self {
            Self::Data(data) => data.size,
            Self::Host(file) => file.size,
        }
    }

    pub fn open(&self) -> crate::Result<Data> {
        match self {
            Self::Data(data) => Ok(data.clone()),
            Self::Host(file) => file.open(),
        }
    }
}

/// A device number in Linux's 32-bit encoding.
#[derive(Clone, Copy)]
pub(crate) struct Device(pub u32);

impl TryFrom<(u64, u64)> for Device {
    type Error = io::Error;

    fn try_from((major, minor): (u64, u64)) -> io::Result<Self> {
        match (u32::try_from(major), u32::try_from(minor)) {
            (Ok(major @ ..0x1000), Ok(minor @ ..0x10_0000)) => {
                Ok(Self(minor & 0xff | major << 8 | (minor & !0xff) << 12))
            }
            _ => Err(flaw(format!("Linux has no device number {major}:{minor}"))),
        }
    }
}

/// A file's extended attributes. Each is keyed by EROFS's number for its name's prefix, and the
/// rest of its name.
#[derive(Default)]
pub(crate) struct Xattrs {
    values: BTreeMap<(u8, Vec<u8>), Vec<u8>>,
    /// A bound on the bytes that the attributes take.
    weight: usize,
}

impl Xattrs {
    const MAX_WEIGHT: usize = 128 << 10;
    /// More than an attribute takes beside its name and value, be it in memory or on a disk.
    const OVERHEAD: usize = 128;
    const PREFIXES: [(u8, &[u8]); 5] = [
        (1, b"user."),
        (2, b"system.posix_acl_access"),
        (3, b"system.posix_acl_default"),
        (4, b"trusted."),
        (6, b"security."),
    ];

    /// Whether an attribute of this name is kept in an image.
    pub fn keeps(name: &[u8]) -> bool {
        Self::split(name).is_some()
    }

    /// Adds an attribute, unless it is one that images do not keep.
    pub fn insert(&mut self, name: &[u8], value: &[u8]) -> io::Result<()> {
        let Some((prefix, rest)) = Self::split(name) else { return Ok(()) };
        self.weight += Self::OVERHEAD + name.len() + value.len();
        if name.len() > 255 || value.len() > 0xffff || self.weight > Self::MAX_WEIGHT {
            return Err(flaw("its extended attributes are too large"));
        }
        self.values.insert((prefix, rest.to_vec()), value.to_vec());
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (u8, &[u8], &[u8])> {
        self.values.iter().map(|((prefix, rest), value)| (*prefix, &rest[..], &value[..]))
    }

    pub(super) fn weight(&self) -> usize {
        self.weight
    }

    fn split(name: &[u8]) -> Option<(u8, &[u8])> {
        // The first would steer the guest's overlayfs, and the SELinux label concerns only the host
        // that built the image.
        if name.starts_with(b"trusted.overlay.") || name == b"security.selinux" || name.contains(&0)
        {
            return None;
        }
        Self::PREFIXES.iter().find_map(|&(number, prefix)| {
            let rest = name.strip_prefix(prefix)?;
            (rest.is_empty() != prefix.ends_with(b".")).then_some((number, rest))
        })
    }
}
