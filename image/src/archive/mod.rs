//! Applies tars to a tree.
//!
//! The `tar` crate supplies the layout of headers and no more. Its reader allocates whatever an
//! extended header claims, and knows neither binary PAX values nor PAX sparse files.

mod compression;
mod header;
mod input;
mod pax;
mod reader;
mod sparse;

use std::fs::File;
use std::io::{self, Read, Seek};

pub(crate) use self::compression::{decompress, looks_like_tar};
pub(crate) use self::input::Spool;
use self::input::{InPlace, Input};
use self::reader::{Body, Entry, Reader};
use crate::error::{flaw, quoted};
use crate::tree::Tree;
use crate::work::Work;

/// What may follow a tar's last entry. Writers pad to whole records, of 10 KiB as a rule.
const MAX_TRAILER: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Changes to lower layers, with whiteouts. Its digest shows that it is whole, so it may lack
    /// its final padding, as some builders' layers do.
    Layer,
    /// A tree by itself, in which every name is an ordinary one. It must have its end marker.
    Whole,
}

/// Reads a tar, compressed or not. The data of a plain one is left where it is.
pub(crate) fn read_file(mut file: File, work: &Work) -> io::Result<Tree> {
    let (mut tree, size) = (Tree::new(), file.metadata()?.len());
    if size == 0 {
        return Err(flaw("it is empty"));
    }
    let is_plain = compression::is_plain(&file)?;
    file.rewind()?;
    if is_plain {
        apply(&mut InPlace::new(file, size, work)?, Role::Whole, &mut tree)?;
    } else {
        work.progress.expect(size);
        unpack(decompress(work.meter(file))?, Role::Whole, &mut tree, &mut Spool::new(work)?)?;
    }
    Ok(tree)
}

/// Reads an uncompressed tar to the end of its stream, where checksums and late errors show.
pub(crate) fn unpack(
    tar: impl Read,
    role: Role,
    tree: &mut Tree,
    spool: &mut Spool,
) -> io::Result<()> {
    let mut input = spool.input(tar);
    apply(&mut input, role, tree)?;
    if io::copy(&mut input.take(MAX_TRAILER), &mut io::sink())? == MAX_TRAILER {
        return Err(flaw("it goes on long after its end marker"));
    }
    Ok(())
}

fn apply(input: &mut impl Input, role: Role, tree: &mut Tree) -> io::Result<()> {
    tree.start_layer();
    let mut reader = Reader::new(input, role);
    while let Some(Entry { path, body }) = reader.next()? {
        let applied = || match body {
            _ if role == Role::Layer && tree.white_out(&path)? => Ok(()),
            Body::HardLink(target) => tree.link(&path, &target),
            Body::Inode(inode) => tree.add(&path, inode.attributes, inode.kind),
        };
        applied().map_err(|cause| at_entry(&path, cause))?;
    }
    Ok(())
}

/// Adds an entry's name to a flaw. Other errors are not the entry's fault.
fn at_entry(path: &[u8], cause: io::Error) -> io::Error {
    if cause.kind() != io::ErrorKind::InvalidData {
        return cause;
    }
    flaw(format!("at {}, {cause}", quoted(path)))
}
