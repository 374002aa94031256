//! The content of an image's files, held as extents of a file on the host, and never in memory.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use mvm_crypto::KeyStream;
use mvm_files::data_ranges;
use rustix::fs::{Mode, OFlags};

use crate::error::flaw;

/// The content of one file or raw disk.
#[derive(Clone)]
pub(crate) struct Data {
    pub file: Arc<DataFile>,
    pub size: u64,
    /// The parts that hold data, in ascending order and without overlap. What lies between them is
    /// zero.
    pub extents: Vec<Extent>,
}

/// A file on the host that holds file data: a source that is read in place, or a temporary file.
pub(crate) struct DataFile {
    file: File,
    key: Option<KeyStream>,
}

impl DataFile {
    pub fn plain(file: File) -> Arc<Self> {
        Arc::new(Self { file, key: None })
    }

    /// Encrypts an empty file. No byte of it may be written twice.
    pub fn encrypted(file: File) -> Arc<Self> {
        Arc::new(Self { file, key: Some(KeyStream::random()) })
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let count = self.file.read_at(buffer, offset)?;
        self.apply_key(&mut buffer[..count], offset);
        Ok(count)
    }

    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset).map(|()| self.apply_key(buffer, offset))
    }

    /// Writes `bytes` at `offset`. If the file is encrypted, `bytes` is encrypted in place.
    pub fn write_all_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.apply_key(bytes, offset);
        self.file.write_all_at(bytes, offset)
    }

    fn apply_key(&self, bytes: &mut [u8], offset: u64) {
        if let Some(key) = &self.key {
            key.apply(bytes, offset);
        }
    }
}

/// The `len` bytes at offset `at` of the data, which lie at offset `from` of the host's file.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub at: u64,
    pub len: u64,
    pub from: u64,
}

/// Opens a regular file. It does not wait if it meets a FIFO.
pub(crate) fn open(path: &Path) -> io::Result<(File, Metadata)> {
    let regular = |metadata: Metadata| {
        metadata.is_file().then_some(metadata).ok_or_else(|| flaw("it is not a regular file"))
    };
    // Check before opening, since merely opening some devices has effects.
    regular(path.metadata()?)?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let metadata = regular(file.metadata()?)?;
    Ok((file, metadata))
}

impl Data {
    /// The first `size` bytes of a host file, with its holes left out of the extents.
    pub fn of(file: File, size: u64) -> io::Result<Self> {
        let (mut extents, mut end) = (Vec::new(), 0);
        for range in data_ranges(&file) {
            // Where the file system cannot tell where its holes are, all the rest counts as data.
            let range = range.unwrap_or(end..size);
            if range.start >= size {
                break;
            }
            end = range.end.min(size);
            extents.push(Extent { at: range.start, len: end - range.start, from: range.start });
        }
        Ok(Self { file: DataFile::plain(file), size, extents })
    }

    pub fn into_reader(self) -> impl Read + Send {
        Reader { data: self, position: 0 }
    }
}

struct Reader {
    data: Data,
    position: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Data { file, size, extents }, position) = (&self.data, self.position);
        let count = match extents.get(extents.partition_point(|e| e.at + e.len <= position)) {
            Some(extent) if extent.at <= position => {
                let skip = position - extent.at;
                file.read_at(front(buffer, extent.len - skip), extent.from + skip)?
            }
            next => {
                let hole = front(buffer, next.map_or(*size, |extent| extent.at) - position);
                hole.fill(0);
                hole.len()
            }
        };
        self.position += count as u64;
        Ok(count)
    }
}

/// At most `limit` bytes from the start of a buffer.
pub(crate) fn front(buffer: &mut [u8], limit: u64) -> &mut [u8] {
    let len = buffer.len().min(limit.try_into().unwrap_or(usize::MAX));
    &mut buffer[..len]
}
