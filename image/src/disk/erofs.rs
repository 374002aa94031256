//! Encodes EROFS's on-disk structures, as Linux's `fs/erofs/erofs_fs.h` defines them. None needs a
//! feature bit that an older kernel would refuse.

use std::io;

use mvm_store::PAGE_SIZE;

use super::{BLOCK, too_large};
use crate::tree::{Inode, Kind, Xattrs};

pub(super) const SUPERBLOCK_AT: u64 = 1024;
pub(super) const SUPERBLOCK_SIZE: u64 = 128;
/// An inode's number is its offset in these units.
pub(super) const SLOT: u64 = 32;
/// The size of an extended inode. The compact form is not used, since it has no time of its own,
/// and only 16 bits for owners.
pub(super) const INODE_SIZE: u64 = 64;

const MAGIC: u32 = 0xe0f5_e1e2;
const COMPAT_MTIME: u32 = 2;
const EXTENDED: u16 = 1;
const FLAT_INLINE: u16 = 2 << 1;
const XATTR_HEADER: usize = 12;
const DIRENT_SIZE: usize = 12;

/// Where an inode's data is.
#[derive(Clone, Copy)]
pub(super) enum DataPlacement {
    Nowhere,
    /// Right after the inode and its attributes, in the same block.
    Inline,
    /// In whole blocks, from this byte offset.
    Blocks(u64),
}

/// The fields of an on-disk inode that the layout decides, and the tree does not know.
pub(super) struct InodeRecord {
    pub serial: usize,
    pub links: u32,
    pub size: u64,
    pub place: DataPlacement,
}

pub(super) struct Dirent<'a> {
    pub name: &'a [u8],
    pub inode_at: u64,
    pub kind: &'a Kind,
}

pub(super) fn superblock(root_at: u64, inodes: usize, size: u64) -> io::Result<Vec<u8>> {
    // The checksum, the time and the UUID are zero, as are the blocks at which inodes and shared
    // attributes start.
    let fields: [&[u8]; 8] = [
        &MAGIC.to_le_bytes(),
        &[0; 4],
        &COMPAT_MTIME.to_le_bytes(),
        &[fit(BLOCK.ilog2())?, 0],
        &fit::<u16>(root_at / SLOT)?.to_le_bytes(),
        &(inodes as u64).to_le_bytes(),
        &[0; 12],
        &fit::<u32>(size / BLOCK)?.to_le_bytes(),
    ];
    Ok(fields.concat())
}

/// Encodes an inode, followed by its extended attributes.
pub(super) fn inode(inode: &Inode, record: &InodeRecord) -> io::Result<Vec<u8>> {
    let (attributes, xattrs) = (&inode.attributes, xattrs(&inode.attributes.xattrs)?);
    let xattr_count = xattrs.len().checked_sub(XATTR_HEADER).map_or(0, |len| len / 4 + 1);
    let (format, address) = match (&inode.kind, record.place) {
        (Kind::CharDevice(device) | Kind::BlockDevice(device), _) => (EXTENDED, device.0),
        (_, DataPlacement::Nowhere) => (EXTENDED, 0),
        (_, DataPlacement::Inline) => (EXTENDED | FLAT_INLINE, 0),
        (_, DataPlacement::Blocks(at)) => (EXTENDED, fit(at / BLOCK)?),
    };
    let fields: [&[u8]; 14] = [
        &format.to_le_bytes(),
        &fit::<u16>(xattr_count)?.to_le_bytes(),
        &(type_codes(&inode.kind).0 | attributes.mode).to_le_bytes(),
        &[0; 2],
        &record.size.to_le_bytes(),
        &address.to_le_bytes(),
        &fit::<u32>(record.serial)?.to_le_bytes(),
        &attributes.uid.to_le_bytes(),
        &attributes.gid.to_le_bytes(),
        &attributes.mtime.0.to_le_bytes(),
        &attributes.mtime.1.to_le_bytes(),
        &record.links.to_le_bytes(),
        &[0; 16],
        &xattrs,
    ];
    Ok(fields.concat())
}

pub(super) fn xattrs(xattrs: &Xattrs) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (prefix, name, value) in xattrs.iter() {
        bytes.resize(bytes.len().max(XATTR_HEADER), 0);
        bytes.extend([fit(name.len())?, prefix]);
        bytes.extend(fit::<u16>(value.len())?.to_le_bytes());
        bytes.extend(name.iter().chain(value));
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

/// Encodes a folder's data. Each block has its fixed-size entries first, and then their names.
pub(super) fn directory(mut entries: Vec<Dirent<'_>>) -> io::Result<Vec<u8>> {
    // Linux does a binary search, and some names sort before `.` and `..`.
    entries.sort_by_key(|entry| entry.name);
    let (mut bytes, mut rest) = (Vec::new(), &entries[..]);
    while !rest.is_empty() {
        let (mut used, block) = (0, rest);
        let fits = |entry: &&Dirent<'_>| {
            used += DIRENT_SIZE + entry.name.len();
            used <= PAGE_SIZE
        };
        let (block, later) = block.split_at(block.iter().take_while(fits).count());
        rest = later;

        bytes.resize(bytes.len().next_multiple_of(PAGE_SIZE), 0);
        let mut name_at = block.len() * DIRENT_SIZE;
        for entry in block {
            bytes.extend((entry.inode_at / SLOT).to_le_bytes());
            bytes.extend(fit::<u16>(name_at)?.to_le_bytes());
            bytes.extend([type_codes(entry.kind).1, 0]);
            name_at += entry.name.len();
        }
        bytes.extend(block.iter().flat_map(|entry| entry.name));
    }
    Ok(bytes)
}

/// A kind's bits in a mode, and its number in a directory entry.
fn type_codes(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File(_) => (0o100_000, 1),
        Kind::Folder(_) => (0o040_000, 2),
        Kind::CharDevice(_) => (0o020_000, 3),
        Kind::BlockDevice(_) => (0o060_000, 4),
        Kind::Fifo => (0o010_000, 5),
        Kind::Symlink(_) => (0o120_000, 7),
    }
}

/// Converts a value to its field's type. The tree's limits keep each value within its field.
fn fit<T>(value: impl TryInto<T>) -> io::Result<T> {
    value.try_into().map_err(|_| too_large())
}
