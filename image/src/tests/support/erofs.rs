//! Reads a disk back, for what `fsck.erofs` does not unpack or needs root for: owners, extended
//! attributes, devices and hard links. It shares no code with the writer.

use std::collections::BTreeMap;

use super::{Listing, Node};

const BLOCK: usize = 4096;

pub fn list(disk: &[u8]) -> Listing {
    let root = number(disk, 1024 + 14, 2);
    let (mut listing, mut pending) = (Listing::new(), vec![(String::new(), root, root)]);
    while let Some((path, nid, parent)) = pending.pop() {
        let mut node = inode(disk, nid);
        if node.is_folder() {
            for (name, child) in entries(&std::mem::take(&mut node.content)) {
                match (name, &*path) {
                    (b".", _) => assert_eq!(child, nid),
                    (b"..", _) => assert_eq!(child, parent),
                    (_, "") => pending.push((name.escape_ascii().to_string(), child, nid)),
                    _ => pending.push((format!("{path}/{}", name.escape_ascii()), child, nid)),
                }
            }
        }
        listing.insert(path, node);
    }
    listing
}

fn inode(disk: &[u8], nid: usize) -> Node {
    let at = nid * 32;
    let field = |offset, len| number(disk, at + offset, len);
    let word = |offset| u32::try_from(field(offset, 4)).unwrap();
    let (mode, size) = (word(4), field(8, 8));
    let end = at + 64 + field(2, 2).checked_sub(1).map_or(0, |words| 12 + 4 * words);
    let start = match field(0, 2) {
        1 if size == 0 => 0,
        1 => field(16, 4) * BLOCK,
        5 => {
            assert!(end % BLOCK + size <= BLOCK, "Linux refuses inline data that crosses a block");
            end
        }
        format => panic!("inode {nid} has format {format}"),
    };
    let device = if matches!(mode >> 12, 2 | 6) { word(16) } else { 0 };
    Node {
        inode: nid as u64,
        links: word(44).into(),
        mode,
        owner: (word(24), word(28)),
        mtime: ((field(32, 8) as u64).cast_signed(), word(40).into()),
        device: (device >> 8 & 0xfff, device & 0xff | device >> 12 & 0xfff00),
        content: disk[start..][..size].to_vec(),
        xattrs: xattrs(disk[at + 64..end].get(12..).unwrap_or_default()),
    }
}

fn xattrs(mut bytes: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let mut xattrs = BTreeMap::new();
    while let [name_len, prefix, ..] = *bytes {
        let prefix = match prefix {
            1 => "user.",
            2 => "system.posix_acl_access",
            3 => "system.posix_acl_default",
            4 => "trusted.",
            6 => "security.",
            _ => panic!("Linux has no prefix {prefix}"),
        };
        let len = usize::from(name_len) + number(bytes, 2, 2);
        let (name, value) = bytes[4..][..len].split_at(name_len.into());
        xattrs.insert(format!("{prefix}{}", name.escape_ascii()), value.to_vec());
        bytes = &bytes[4 + len.next_multiple_of(4)..];
    }
    xattrs
}

fn entries(folder: &[u8]) -> Vec<(&[u8], usize)> {
    let mut entries = Vec::new();
    for block in folder.chunks(BLOCK) {
        let name_at = |index: usize| number(block, index * 12 + 8, 2);
        let count = name_at(0) / 12;
        for index in 0..count {
            let end = if index + 1 < count { name_at(index + 1) } else { block.len() };
            let name = block[name_at(index)..end].split(|&byte| byte == 0).next().unwrap();
            entries.push((name, number(block, index * 12, 8)));
        }
    }
    assert!(entries.is_sorted_by(|a, b| a.0 < b.0), "Linux searches a folder by halves");
    entries
}

fn number(bytes: &[u8], at: usize, len: usize) -> usize {
    bytes[at..][..len].iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
}
