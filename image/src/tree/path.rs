//! Resolves paths in a tree, as a process would whose root is the tree's root. No link leads out of
//! the tree.

use std::io;

use super::{InodeNo, Kind, Tree};
use crate::error::flaw;

/// This and the next two are Linux's own limits.
pub(super) const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_SYMLINKS: usize = 40;
/// As deep as the longest path can go without links.
const MAX_DEPTH: usize = MAX_PATH / 2;

/// One level of a path that is free of links. It has no inode if nothing is there yet.
pub(super) struct Step {
    pub name: Box<[u8]>,
    pub inode: Option<InodeNo>,
}

/// Splits an entry's path into its names. A `..` undoes the name before it, even that of a link.
pub(super) fn split(path: &[u8]) -> io::Result<Vec<&[u8]>> {
    if path.len() > MAX_PATH {
        return Err(flaw(format!("the path is longer than {MAX_PATH} bytes")));
    }
    let mut names = Vec::new();
    for name in components(path) {
        if name == b".." {
            names.pop().ok_or_else(|| flaw("the path leaves the root"))?;
        } else {
            names.push(checked(name)?);
        }
    }
    Ok(names)
}

fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

fn checked(name: &[u8]) -> io::Result<&[u8]> {
    if name.len() > MAX_NAME {
        Err(flaw(format!("a name in the path is longer than {MAX_NAME} bytes")))
    } else if name.contains(&0) {
        Err(flaw("the path holds a zero byte"))
    } else {
        Ok(name)
    }
}

impl Tree {
    /// Resolves `names` to a path without links. Every link is followed, the last included.
    pub(super) fn resolve(&self, names: &[&[u8]]) -> io::Result<Vec<Step>> {
        let mut ahead: Vec<&[u8]> = names.iter().rev().copied().collect();
        let (mut steps, mut symlinks) = (Vec::new(), 0);
        while let Some(name) = ahead.pop() {
            if name == b".." {
                steps.pop();
                continue;
            }
            let inode = end(&steps).and_then(|folder| self.child(folder, name));
            if let Some(Kind::Symlink(target)) = inode.map(|inode| &self[inode].kind) {
                symlinks += 1;
                if symlinks > MAX_SYMLINKS {
                    return Err(flaw("the path leads through too many symbolic links"));
                }
                if target.starts_with(b"/") {
                    steps.clear();
                }
                ahead.extend(components(target).rev());
            } else if steps.len() < MAX_DEPTH {
                steps.push(Step { name: checked(name)?.into(), inode });
            } else {
                return Err(flaw(format!("the path is more than {MAX_DEPTH} folders deep")));
            }
        }
        Ok(steps)
    }

    /// What is at `names`, with every link followed.
    pub(super) fn lookup(&self, names: &[&[u8]]) -> io::Result<Option<InodeNo>> {
        Ok(end(&self.resolve(names)?))
    }
}

fn end(steps: &[Step]) -> Option<InodeNo> {
    steps.last().map_or(Some(Tree::ROOT), |step| step.inode)
}
