//! The two ways to read a tar. The file data of a plain tar on the host is left in place. The file
//! data of a stream is copied to a temporary file, where it waits until the disk is written.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek};
use std::sync::Arc;

use crate::Result;
use crate::context::ImportContext;
use crate::data::{DataFile, front};
use crate::disk::{MAX_BYTES, too_large};

const BUFFER: usize = 128 << 10;

/// A tar's bytes, from which file data can be set aside without being held in memory.
pub(super) trait Input: Read {
    /// Consumes `len` bytes, and returns the file and the offset at which they can be read later.
    fn set_aside(&mut self, len: u64) -> io::Result<(Arc<DataFile>, u64)>;
}

/// An uncompressed tar on the host.
pub(super) struct InPlace<'a> {
    reader: BufReader<File>,
    file: Arc<DataFile>,
    size: u64,
    context: &'a ImportContext,
}

impl<'a> InPlace<'a> {
    pub fn new(file: File, size: u64, context: &'a ImportContext) -> io::Result<Self> {
        let (reader, file) = (BufReader::new(file.try_clone()?), DataFile::plain(file));
        Ok(Self { reader, file, size, context })
    }
}

impl Read for InPlace<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.context.check_cancelled()?;
        self.reader.read(buffer)
    }
}

impl Input for InPlace<'_> {
    fn set_aside(&mut self, len: u64) -> io::Result<(Arc<DataFile>, u64)> {
        let start = self.reader.stream_position()?;
        if len > self.size.saturating_sub(start) {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.reader.seek_relative(len.cast_signed())?;
        Ok((self.file.clone(), start))
    }
}

/// An unnamed temporary file, for the data of tars that can be read only once.
pub(crate) struct Spool {
    file: Arc<DataFile>,
    len: u64,
    buffer: Vec<u8>,
    context: ImportContext,
}

impl Spool {
    pub fn new(context: &ImportContext) -> Result<Self> {
        Ok(Self::in_file(context.scratch_file()?, context))
    }

    pub fn in_file(file: Arc<DataFile>, context: &ImportContext) -> Self {
        Self { file, len: 0, buffer: vec![0; BUFFER], context: context.clone() }
    }

    pub(super) fn input(&mut self, tar: impl Read) -> impl Input {
        Spooling { reader: BufReader::with_capacity(BUFFER, tar), spool: self }
    }
}

/// A tar stream whose file data is copied to a spool.
struct Spooling<'a, R> {
    reader: BufReader<R>,
    spool: &'a mut Spool,
}

impl<R: Read> Read for Spooling<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer)
    }
}

impl<R: Read> Input for Spooling<'_, R> {
    fn set_aside(&mut self, len: u64) -> io::Result<(Arc<DataFile>, u64)> {
        let spool = &mut *self.spool;
        let (start, end) = (spool.len, spool.len.saturating_add(len));
        if end > MAX_BYTES {
            return Err(too_large());
        }
        while spool.len < end {
            let part = front(&mut spool.buffer, end - spool.len);
            self.reader.read_exact(part)?;
            let written = spool.file.write_all_at(part, spool.len);
            written.map_err(|cause| spool.context.scratch_failed(cause))?;
            spool.len += part.len() as u64;
        }
        Ok((spool.file.clone(), start))
    }
}
