//! The storage behind a block device: a layered [`super::Disk`], or a host file that is written in
//! place.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use mvm_wire::Fd;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;
use vm_memory::VolatileSlice;

use super::{DiskShape, PAGE};
use crate::vectored::{self, ReadMode};

/// What a block device reads and writes. Callers keep within its size.
pub(crate) trait BlockBackend: Send + Sync {
    fn shape(&self) -> DiskShape;
    fn bytes(&self) -> u64;
    /// The virtio-blk feature bits that it supports if it is writable.
    fn features(&self) -> u64;
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Reads from a host file straight into guest memory, and never touches the disk's base. Returns
    /// false, and does nothing, if the range needs `read`.
    fn read_directly(&self, offset: u64, to: &[VolatileSlice], mode: ReadMode) -> io::Result<bool>;
    /// Like `read_directly`, for a write.
    fn write_directly(&self, offset: u64, from: &[VolatileSlice]) -> io::Result<bool>;
    fn discard(&self, offset: u64, len: u64) -> io::Result<()>;
    fn flush(&self) -> io::Result<()>;
}

/// A host file or block device that the guest writes in place, as Firecracker's drives are. No
/// capture includes its content.
#[derive(Clone, Serialize, Deserialize)]
pub struct DriveFile {
    pub file: Fd,
    pub bytes: u64,
    pub read_only: bool,
    /// Whether the guest is offered flush requests, which sync the file.
    pub can_flush: bool,
}

/// An open [`DriveFile`].
pub(crate) struct Drive(File, DriveFile);

impl Drive {
    pub fn new(drive: DriveFile) -> io::Result<Self> {
        Ok(Self(drive.file.clone().into_owned()?, drive))
    }
}

impl BlockBackend for Drive {
    fn shape(&self) -> DiskShape {
        let pages = self.1.bytes.div_ceil(PAGE).try_into().unwrap_or(u32::MAX);
        DiskShape { pages, read_only: self.1.read_only }
    }

    fn bytes(&self) -> u64 {
        self.1.bytes
    }

    fn features(&self) -> u64 {
        u64::from(self.1.can_flush) << VIRTIO_BLK_F_FLUSH
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn read_directly(&self, offset: u64, to: &[VolatileSlice], mode: ReadMode) -> io::Result<bool> {
        vectored::read_exact_at(&self.0, to, offset, mode).map(|()| true)
    }

    fn write_directly(&self, offset: u64, from: &[VolatileSlice]) -> io::Result<bool> {
        vectored::write_all_at(&self.0, from, offset).map(|()| true)
    }

    fn discard(&self, _: u64, _: u64) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn flush(&self) -> io::Result<()> {
        self.0.sync_data()
    }
}
