//! Reads tar files and streams, and applies their entries to a tree.
//!
//! The `tar` crate supplies only the layout of headers. Its own reader allocates whatever an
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
use crate::context::ImportContext;
use crate::error::{flaw, quoted};
use crate::tree::Tree;

/// How many bytes may follow a tar's last entry. Writers pad to whole records, of 10 KiB as a rule.
const MAX_TRAILER: u64 = 64 << 20;

/// What a tar holds, which decides how its names and its end are treated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TarKind {
    /// An image's layer: changes to lower layers, with whiteouts. Its digest shows that it is
    /// complete, so it may lack its final padding, as some builders' layers do.
    Layer,
    /// A whole file system, in which no name is a whiteout. It must have its end marker.
    RootFs,
}

/// Reads a tar file, compressed or not, into a tree. The data of an uncompressed tar is left where
/// it is.
pub(crate) fn read_file(mut file: File, context: &ImportContext) -> io::Result<Tree> {
    let (mut tree, size) = (Tree::new(), file.metadata()?.len());
    if size == 0 {
        return Err(flaw("it is empty"));
    }
    let is_plain = compression::is_plain(&file)?;
    file.rewind()?;
    if is_plain {
        apply(&mut InPlace::new(file, size, context)?, TarKind::RootFs, &mut tree)?;
    } else {
        context.progress.expect(size);
        unpack(
            decompress(context.meter(file))?,
            TarKind::RootFs,
            &mut tree,
            &mut Spool::new(context)?,
        )?;
    }
    Ok(tree)
}

/// Applies an uncompressed tar stream to `tree`. It reads to the very end of the stream, where
/// checksums and late errors show.
pub(crate) fn unpack(
    tar: impl Read,
    tar_kind: TarKind,
    tree: &mut Tree,
    spool: &mut Spool,
) -> io::Result<()> {
    let mut input = spool.input(tar);
    apply(&mut input, tar_kind, tree)?;
    if io::copy(&mut input.take(MAX_TRAILER), &mut io::sink())? == MAX_TRAILER {
        return Err(flaw("it goes on long after its end marker"));
    }
    Ok(())
}

fn apply(input: &mut impl Input, tar_kind: TarKind, tree: &mut Tree) -> io::Result<()> {
    tree.start_layer();
    let mut reader = Reader::new(input, tar_kind);
    while let Some(Entry { path, body }) = reader.next()? {
        let applied = || match body {
            _ if tar_kind == TarKind::Layer && tree.white_out(&path)? => Ok(()),
            Body::HardLink(target) => tree.link(&path, &target),
            Body::Inode(inode) => tree.add(&path, inode.attributes, inode.kind),
        };
        applied().map_err(|cause| at_entry(&path, cause))?;
    }
    Ok(())
}

/// Adds an entry's path to an error about bad input. Other errors are not the entry's fault, and
/// stay as they are.
fn at_entry(path: &[u8], cause: io::Error) -> io::Error {
    if cause.kind() != io::ErrorKind::InvalidData {
        return cause;
    }
    flaw(format!("at {}, {cause}", quoted(path)))
}
