//! Trees in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// By path, with the root as "". Bytes that are not ASCII are escaped.
pub type Listing = BTreeMap<String, Node>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub inode: u64,
    pub links: u64,
    /// With the bits for its kind.
    pub mode: u32,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    pub device: (u32, u32),
    /// A file's data or a link's target.
    pub content: Vec<u8>,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

impl Node {
    pub fn is_folder(&self) -> bool {
        self.mode & 0o170_000 == 0o040_000
    }
}

pub fn names(listing: &Listing) -> Vec<&str> {
    listing.keys().skip(1).map(String::as_str).collect()
}

/// It leaves out devices' numbers and extended attributes.
pub fn list_folder(root: &Path) -> Listing {
    let (mut listing, mut pending) = (Listing::new(), vec![PathBuf::new()]);
    while let Some(inside) = pending.pop() {
        let path = root.join(&inside);
        let file = path.symlink_metadata().unwrap();
        let mut content = Vec::new();
        if file.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|e| inside.join(e.unwrap().file_name())));
        } else if file.is_symlink() {
            content = path.read_link().unwrap().into_os_string().into_vec();
        } else if file.is_file() {
            content = fs::read(&path).unwrap();
        }
        let node = Node {
            inode: file.ino(),
            links: file.nlink(),
            mode: file.mode(),
            owner: (file.uid(), file.gid()),
            mtime: (file.mtime(), file.mtime_nsec()),
            content,
            ..Node::default()
        };
        listing.insert(inside.as_os_str().as_bytes().escape_ascii().to_string(), node);
    }
    listing
}

/// Compares names, kinds, modes and contents, and whatever `also` picks.
#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(
    found: &Listing,
    expected: &Listing,
    also: impl Fn(&Listing, &Node) -> T,
) {
    let paths: BTreeSet<_> = found.keys().chain(expected.keys()).collect();
    for path in paths {
        let view = |listing: &Listing| {
            let node = listing.get(path)?;
            Some((format!("{:o}", node.mode), blake3::hash(&node.content), also(listing, node)))
        };
        assert_eq!(view(found), view(expected), "at {path:?}");
    }
}
