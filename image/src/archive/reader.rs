//! Reads a tar's entries, each with all that its extended headers add.

use std::io::{self, ErrorKind, Read};

use tar::Header;

use super::header::{self, BLOCK, bad, number, until_nul};
use super::input::Input;
use super::pax::Extensions;
use super::sparse::Sparse;
use super::{TarKind, at_entry};
use crate::data::Data;
use crate::disk::{MAX_BYTES, too_large};
use crate::error::flaw;
use crate::tree::{Attributes, Content, Inode, Kind};

/// The most bytes that one PAX header or long name can hold.
const MAX_EXTENSION: u64 = 1 << 20;
/// How many extended headers one entry can have.
const MAX_EXTENSIONS: usize = 16;

/// One entry of a tar.
pub(super) struct Entry {
    pub path: Vec<u8>,
    pub body: Body,
}

pub(super) enum Body {
    Inode(Inode),
    HardLink(Vec<u8>),
}

/// A reader of a tar's entries.
pub(super) struct Reader<'a, I> {
    input: &'a mut I,
    tar_kind: TarKind,
    /// Whether a valid header has been read, which shows that the input is a tar.
    started: bool,
}

impl<'a, I: Input> Reader<'a, I> {
    pub fn new(input: &'a mut I, tar_kind: TarKind) -> Self {
        Self { input, tar_kind, started: false }
    }

    /// Reads the next entry, or returns `None` at the tar's end.
    pub fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut extensions = Extensions::default();
        for _ in 0..=MAX_EXTENSIONS {
            let Some(header) = self.header()? else { return Ok(None) };
            match header.as_old().linkflag[0] {
                b'x' => extensions.add_records(&self.extension(&header)?)?,
                b'L' => extensions.path = Some(until_nul(&self.extension(&header)?).to_vec()),
                b'K' => extensions.target = Some(until_nul(&self.extension(&header)?).to_vec()),
                // Container runtimes pass over global headers and volume labels too.
                b'g' | b'V' => drop(self.extension(&header)?),
                _ => {
                    let path = extensions.sparse.path.take().or(extensions.path.take());
                    let path = path.unwrap_or_else(|| header.path_bytes().into_owned());
                    let body =
                        self.body(&header, &path, extensions).map_err(|e| at_entry(&path, e))?;
                    return Ok(Some(Entry { path, body }));
                }
            }
        }
        Err(flaw(format!("an entry has more than {MAX_EXTENSIONS} extended headers")))
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        let block = self.read_up_to(BLOCK)?;
        let (is_whole, is_zero) = (block.len() as u64 == BLOCK, block.iter().all(|&b| b == 0));
        if is_zero && (is_whole || self.tar_kind == TarKind::Layer) {
            Ok(None)
        } else if header::is_sound(&block) {
            self.started = true;
            Ok(Some(Header::from_byte_slice(&block).clone()))
        } else if !self.started && !block.is_empty() {
            Err(flaw("it is not a tar file"))
        } else if is_whole {
            Err(flaw("a tar header does not match its checksum"))
        } else {
            Err(ErrorKind::UnexpectedEof.into())
        }
    }

    fn extension(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        let size = number(&header.as_old().size, "size of an extended header")?;
        if size > MAX_EXTENSION {
            return Err(flaw(format!("an extended header is over {} MiB", MAX_EXTENSION >> 20)));
        }
        let bytes = self.read_up_to(size)?;
        if (bytes.len() as u64) < size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.skip_padding(size).map(|()| bytes)
    }

    fn body(
        &mut self,
        header: &Header,
        path: &[u8],
        mut extensions: Extensions,
    ) -> io::Result<Body> {
        let fields = header.as_old();
        let target = extensions.target.unwrap_or_else(|| until_nul(&fields.linkname).to_vec());
        let size = || extensions.size.map_or_else(|| number(&fields.size, "size"), Ok);
        // GNU's and POSIX's headers have these fields in the same place.
        let device = || {
            let (major, minor) = header.as_bytes()[329..345].split_at(8);
            (number(major, "device number")?, number(minor, "device number")?).try_into()
        };
        let kind = match fields.linkflag[0] {
            0 | b'0' if path.ends_with(b"/") && size()? == 0 => Kind::folder(),
            0 | b'0' | b'7' => self.file(size()?, extensions.sparse)?,
            b'S' => {
                extensions
                    .sparse
                    .read_old(header.as_gnu().ok_or_else(|| bad("header"))?, self.input)?;
                self.file(size()?, extensions.sparse)?
            }
            b'1' => return Ok(Body::HardLink(target)),
            b'2' => Kind::Symlink(target),
            b'3' => Kind::CharDevice(device()?),
            b'4' => Kind::BlockDevice(device()?),
            b'5' => Kind::folder(),
            b'6' => Kind::Fifo,
            other => return Err(flaw(format!("the type {:?} is unknown", char::from(other)))),
        };
        let attributes = Attributes {
            mode: (number::<u32>(&fields.mode, "mode")? & 0o7777) as u16,
            uid: extensions.uid.map_or_else(|| number(&fields.uid, "uid"), Ok)?,
            gid: extensions.gid.map_or_else(|| number(&fields.gid, "gid"), Ok)?,
            mtime: extensions
                .mtime
                .map_or_else(|| number(&fields.mtime, "time").map(|s| (s, 0)), Ok)?,
            xattrs: extensions.xattrs,
        };
        Ok(Body::Inode(Inode { attributes, kind }))
    }

    /// Reads a regular file whose data takes `stored` bytes of the tar.
    fn file(&mut self, stored: u64, mut sparse: Sparse) -> io::Result<Kind> {
        let stored =
            stored.checked_sub(sparse.read_front(self.input)?).ok_or_else(|| bad("size"))?;
        let size = sparse.size.unwrap_or(stored);
        if size > MAX_BYTES {
            return Err(too_large());
        }
        let (file, start) = self.input.set_aside(stored)?;
        self.skip_padding(stored)?;
        Ok(Kind::File(Content::Data(Data { file, size, extents: sparse.extents(start, stored)? })))
    }

    /// Skips to the next block. If the tar ends here, reading the next header reports that.
    fn skip_padding(&mut self, size: u64) -> io::Result<()> {
        self.read_up_to(size.next_multiple_of(BLOCK) - size).map(drop)
    }

    fn read_up_to(&mut self, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(512);
        self.input.by_ref().take(len).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
