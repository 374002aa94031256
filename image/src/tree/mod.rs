//! A file system in memory, without its file data, and the rules by which layers change it.
//!
//! Inodes lie in one list and are never freed. So nothing here recurses, not even a drop, and the
//! limits count everything that was ever added.

mod inode;
mod path;

use std::io;
use std::ops::Index;

use self::inode::Link;
pub(crate) use self::inode::{Attributes, Content, Folder, Inode, InodeNo, Kind, Xattrs};
use crate::data::Extent;
use crate::error::{flaw, quoted};

const MAX_ENTRIES: usize = 2_000_000;
/// The most bytes of names, link targets, extended attributes and maps of sparse files.
const MAX_WEIGHT: usize = 512 << 20;

/// The files of an image, with their attributes and the places of their data.
pub(crate) struct Tree {
    inodes: Vec<Inode>,
    /// The number of the layer that is being applied.
    layer: u32,
    entries: usize,
    weight: usize,
}

impl Index<InodeNo> for Tree {
    type Output = Inode;

    fn index(&self, number: InodeNo) -> &Inode {
        &self.inodes[number.0]
    }
}

impl Tree {
    pub const ROOT: InodeNo = InodeNo(0);

    pub fn new() -> Self {
        Self { inodes: vec![implied_folder()], layer: 0, entries: 0, weight: 0 }
    }

    /// One more than the highest inode number.
    pub fn capacity(&self) -> usize {
        self.inodes.len()
    }

    /// Starts the next layer. Its whiteouts can hide everything that is in the tree so far.
    pub fn start_layer(&mut self) {
        self.layer += 1;
    }

    /// Adds a file, and replaces whatever is at `path`. A folder that is added over a folder
    /// changes only that folder's attributes.
    pub fn add(&mut self, path: &[u8], mut attributes: Attributes, kind: Kind) -> io::Result<()> {
        let weight = match &kind {
            Kind::Symlink(target) => {
                if !(1..=path::MAX_PATH).contains(&target.len()) || target.contains(&0) {
                    return Err(flaw("the link's target is empty, too long or holds a zero byte"));
                }
                attributes.mode = 0o777;
                target.len()
            }
            Kind::File(Content::Data(data)) => data.extents.len() * size_of::<Extent>(),
            _ => 0,
        };
        self.count_bytes(weight + attributes.xattrs.weight())?;

        let (names, is_folder) = (path::split(path)?, matches!(kind, Kind::Folder(_)));
        let Some((name, parents)) = names.split_last() else {
            self.inodes[Self::ROOT.0].attributes = attributes;
            return if is_folder { Ok(()) } else { Err(flaw("the root must be a folder")) };
        };
        let parent = self.make_folders(parents)?;
        let inode = match self.child(parent, name) {
            Some(old) if is_folder && self.folder(old).is_some() => {
                self.inodes[old.0].attributes = attributes;
                old
            }
            _ => self.push(Inode { attributes, kind }),
        };
        self.bind(parent, name, inode)
    }

    /// Adds a hard link. It binds the inode, so it keeps its content if `target` is replaced.
    pub fn link(&mut self, path: &[u8], target: &[u8]) -> io::Result<()> {
        let inode = match path::split(target)?.split_last() {
            Some((name, parents)) => self.lookup(parents)?.and_then(|at| self.child(at, name)),
            None => Some(Self::ROOT),
        };
        let unfit = |why| flaw(format!("it is a hard link to {}, which {why}", quoted(target)));
        let inode = inode.ok_or_else(|| unfit("does not exist"))?;
        if self.folder(inode).is_some() {
            return Err(unfit("is a folder"));
        }
        let names = path::split(path)?;
        let (name, parents) =
            names.split_last().ok_or_else(|| flaw("the root must be a folder"))?;
        let parent = self.make_folders(parents)?;
        self.bind(parent, name, inode)
    }

    /// Applies `path` if it is a whiteout or an opaque marker, and says whether it was.
    pub fn white_out(&mut self, path: &[u8]) -> io::Result<bool> {
        let names = path::split(path)?;
        let Some((name, parents)) = names.split_last() else { return Ok(false) };
        let Some(hidden) = name.strip_prefix(b".wh.") else { return Ok(false) };
        if matches!(hidden, b"" | b"." | b"..") {
            return Err(flaw("the whiteout names no file"));
        }
        self.count_entry()?;
        let (layer, Some(parent)) = (self.layer, self.lookup(parents)?) else { return Ok(true) };
        if hidden == b".wh..opq" {
            self.clear(parent);
        } else if let Some(Folder { entries, .. }) = self.folder_mut(parent)
            && let Some(&link) = entries.get(hidden)
        {
            if link.layer == layer {
                self.clear(link.inode);
            } else {
                entries.remove(hidden);
            }
        }
        Ok(true)
    }

    /// The regular file at `path`, with every link followed.
    pub fn file(&self, path: &str) -> io::Result<Option<&Content>> {
        match self.lookup(&path::split(path.as_bytes())?)?.map(|inode| &self[inode].kind) {
            Some(Kind::File(content)) => Ok(Some(content)),
            _ => Ok(None),
        }
    }

    pub fn folder(&self, inode: InodeNo) -> Option<&Folder> {
        if let Kind::Folder(folder) = &self[inode].kind { Some(folder) } else { None }
    }

    fn folder_mut(&mut self, inode: InodeNo) -> Option<&mut Folder> {
        if let Kind::Folder(folder) = &mut self.inodes[inode.0].kind { Some(folder) } else { None }
    }

    fn child(&self, folder: InodeNo, name: &[u8]) -> Option<InodeNo> {
        Some(self.folder(folder)?.entries.get(name)?.inode)
    }

    /// Removes all that lower layers put below `top`, and nothing that this one did.
    fn clear(&mut self, top: InodeNo) {
        let (layer, mut pending) = (self.layer, vec![top]);
        while let Some(inode) = pending.pop() {
            if let Some(folder) = self.folder_mut(inode).filter(|f| f.cleared_by != layer) {
                folder.cleared_by = layer;
                folder.entries.retain(|_, link| link.layer == layer);
                pending.extend(folder.entries.values().map(|link| link.inode));
            }
        }
    }

    /// Makes the folders that are missing, and marks all on the way as this layer's.
    fn make_folders(&mut self, names: &[&[u8]]) -> io::Result<InodeNo> {
        let (layer, mut parent) = (self.layer, Self::ROOT);
        for step in self.resolve(names)? {
            let link = self.folder_mut(parent).and_then(|at| at.entries.get_mut(&step.name));
            parent = if let Some(link) = link {
                link.layer = layer;
                link.inode
            } else {
                let made = self.push(implied_folder());
                self.bind(parent, &step.name, made)?;
                made
            };
        }
        Ok(parent)
    }

    fn push(&mut self, inode: Inode) -> InodeNo {
        self.inodes.push(inode);
        InodeNo(self.inodes.len() - 1)
    }

    /// Enters `inode` in the folder `parent` under `name`.
    fn bind(&mut self, parent: InodeNo, name: &[u8], inode: InodeNo) -> io::Result<()> {
        self.count_entry()?;
        self.count_bytes(name.len())?;
        let link = Link { inode, layer: self.layer };
        let folder = self.folder_mut(parent).ok_or_else(|| flaw("its parent is not a folder"))?;
        folder.entries.insert(name.into(), link);
        Ok(())
    }

    /// Counts one entry against `MAX_ENTRIES`.
    fn count_entry(&mut self) -> io::Result<()> {
        self.entries += 1;
        if self.entries > MAX_ENTRIES {
            return Err(flaw(format!("the image has more than {MAX_ENTRIES} entries")));
        }
        Ok(())
    }

    /// Counts `bytes` against `MAX_WEIGHT`.
    fn count_bytes(&mut self, bytes: usize) -> io::Result<()> {
        self.weight += bytes;
        if self.weight > MAX_WEIGHT {
            let limit = MAX_WEIGHT >> 20;
            return Err(flaw(format!(
                "the image has more than {limit} MiB of names and attributes"
            )));
        }
        Ok(())
    }
}

/// A folder that no entry describes.
fn implied_folder() -> Inode {
    Inode { attributes: Attributes { mode: 0o755, ..Attributes::default() }, kind: Kind::folder() }
}
