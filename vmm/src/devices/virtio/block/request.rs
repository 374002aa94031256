//! Carries out one block request.

use std::io;
use std::ops::Range;
use std::sync::Once;

use parking_lot::RwLock;
use virtio_bindings::virtio_blk::*;
use vm_memory::{GuestMemoryMmap, VolatileSlice};

use super::{Chain, ProtocolError, SECTOR};
use crate::disk::BlockBackend;
use crate::memory::Ram;
use crate::vectored::ReadMode;

/// The size of a request's header: its type, four reserved bytes and its sector. A discard's range
/// has the same size.
const HEADER: usize = 16;
/// How much of a request is in the VMM's memory at a time.
const BOUNCE_BUFFER_SIZE: usize = 256 << 10;

/// The right to read and write the driver's buffers, which lasts until the device is reset. The
/// driver may reuse the buffers as soon as the reset returns, even while a worker still waits for
/// the store.
#[derive(Default)]
pub(super) struct BufferAccess {
    is_revoked: RwLock<bool>,
}

impl BufferAccess {
    /// Ends all access. It waits for the copies that are under way, including those to and from a
    /// host file. A copy may wait for a page of guest memory, but never for a disk's base.
    pub fn revoke(&self) {
        *self.is_revoked.write() = true;
    }

    /// Runs `copy`, unless access has been revoked.
    fn copy<T>(&self, copy: impl FnOnce() -> Result<T, ProtocolError>) -> Result<T, ProtocolError> {
        let is_revoked = self.is_revoked.read();
        if *is_revoked { Err(ProtocolError) } else { copy() }
    }
}

/// Why a request failed. The first two become its status, and the last stops the device.
enum Failure {
    Disk,
    Unsupported,
    ProtocolError,
}

impl From<io::Error> for Failure {
    /// Logs only the first disk error, since a guest could fill the log with more. The guest sees
    /// EIO.
    fn from(cause: io::Error) -> Self {
        static REPORTED: Once = Once::new();
        REPORTED.call_once(|| eprintln!("mvm-vmm: a disk request failed: {cause}"));
        Self::Disk
    }
}

impl From<ProtocolError> for Failure {
    fn from(ProtocolError: ProtocolError) -> Self {
        Self::ProtocolError
    }
}

/// The size of a request's data, without the header and the status.
pub(super) fn data_len(chain: &Chain) -> usize {
    (chain.readable.len() + chain.writable.len()).saturating_sub(HEADER + 1)
}

/// Carries out a request, and writes its status to the chain's last byte. Returns how many bytes it
/// wrote to the chain.
pub(super) fn serve(
    disk: &dyn BlockBackend,
    ram: &Ram,
    chain: &Chain,
    access: &BufferAccess,
) -> Result<usize, ProtocolError> {
    let (memory, data_len) =
        (ram.guest(), chain.writable.len().checked_sub(1).ok_or(ProtocolError)?);
    // A file system would wait for these pages while it holds the file's lock.
    let load = |slices: &[VolatileSlice]| {
        ram.load(slices);
        true
    };
    let direct = || serve_directly(disk, memory, chain, ReadMode::Blocking, load);
    let executed = match access.copy(direct)? {
        Ok(Some(written)) => return Ok(written),
        Ok(None) => execute(disk, memory, chain, access, data_len),
        Err(cause) => Err(cause.into()),
    };
    let (status, written) = match executed {
        Ok(written) => (VIRTIO_BLK_S_OK, written),
        Err(Failure::Disk) => (VIRTIO_BLK_S_IOERR, 0),
        Err(Failure::Unsupported) => (VIRTIO_BLK_S_UNSUPP, 0),
        Err(Failure::ProtocolError) => return Err(ProtocolError),
    };
    access.copy(|| chain.writable.write(memory, data_len, &status.to_le_bytes()[..1]))?;
    Ok(written + 1)
}

/// Like `serve`, for a read or a write that needs no copy between guest memory and a host file.
/// The inner result is `None` for any other request, and if `may_use` refuses the data's buffers.
/// Only a success writes a status.
pub(super) fn serve_directly(
    disk: &dyn BlockBackend,
    memory: &GuestMemoryMmap,
    chain: &Chain,
    mode: ReadMode,
    may_use: impl Fn(&[VolatileSlice]) -> bool,
) -> Result<io::Result<Option<usize>>, ProtocolError> {
    let room = chain.writable.len().checked_sub(1).ok_or(ProtocolError)?;
    let (kind, offset) = read_header(memory, chain)?;
    let sent = chain.readable.len() - HEADER;
    let (moved, written) = match kind {
        VIRTIO_BLK_T_IN if is_valid_range(disk, offset, room) => {
            let to = chain.writable.slices(memory, 0, room)?;
            (if may_use(&to) { disk.read_directly(offset, &to, mode) } else { Ok(false) }, room)
        }
        VIRTIO_BLK_T_OUT if is_valid_range(disk, offset, sent) => {
            let from = chain.readable.slices(memory, HEADER, sent)?;
            (if may_use(&from) { disk.write_directly(offset, &from) } else { Ok(false) }, 0)
        }
        _ => (Ok(false), 0),
    };
    if let Ok(true) = moved {
        chain.writable.write(memory, room, &VIRTIO_BLK_S_OK.to_le_bytes()[..1])?;
    }
    Ok(moved.map(|is_done| is_done.then_some(written + 1)))
}

/// A request's type, and its offset in bytes.
fn read_header(memory: &GuestMemoryMmap, chain: &Chain) -> Result<(u32, u64), ProtocolError> {
    let [kind, sector] = read_two_u64s(memory, chain, 0)?;
    Ok(((kind & 0xffff_ffff) as u32, sector.saturating_mul(SECTOR)))
}

fn read_two_u64s(
    memory: &GuestMemoryMmap,
    chain: &Chain,
    at: usize,
) -> Result<[u64; 2], ProtocolError> {
    let mut words = [[0; 8]; 2];
    chain.readable.read(memory, at, words.as_flattened_mut())?;
    Ok(words.map(u64::from_le_bytes))
}

/// Does a request's I/O through a bounce buffer, and returns how many bytes of data it gave the
/// guest. The chain's writable buffers have room for `data_len` bytes.
fn execute(
    disk: &dyn BlockBackend,
    memory: &GuestMemoryMmap,
    chain: &Chain,
    access: &BufferAccess,
    data_len: usize,
) -> Result<usize, Failure> {
    let ((kind, offset), mut buffer) = (access.copy(|| read_header(memory, chain))?, Vec::new());
    match kind {
        VIRTIO_BLK_T_IN => {
            for step in steps(disk, offset, data_len)? {
                buffer.resize(step.len(), 0);
                disk.read(offset + step.start as u64, &mut buffer)?;
                access.copy(|| chain.writable.write(memory, step.start, &buffer))?;
            }
            return Ok(data_len);
        }
        VIRTIO_BLK_T_OUT => {
            for step in steps(disk, offset, chain.readable.len() - HEADER)? {
                buffer.resize(step.len(), 0);
                access.copy(|| chain.readable.read(memory, HEADER + step.start, &mut buffer))?;
                disk.write(offset + step.start as u64, &buffer)?;
            }
        }
        VIRTIO_BLK_T_FLUSH => disk.flush()?,
        VIRTIO_BLK_T_DISCARD => match access.copy(|| read_two_u64s(memory, chain, HEADER))? {
            // The second word's upper 32 bits are flags, and none is defined for a discard.
            [sector, count @ ..=0xffff_ffff] if chain.readable.len() == 2 * HEADER => {
                disk.discard(sector.saturating_mul(SECTOR), count * SECTOR)?;
            }
            _ => return Err(Failure::Unsupported),
        },
        _ => return Err(Failure::Unsupported),
    }
    Ok(0)
}

/// Whether a transfer is whole sectors within the disk.
fn is_valid_range(disk: &dyn BlockBackend, offset: u64, len: usize) -> bool {
    (len as u64).is_multiple_of(SECTOR) && offset.saturating_add(len as u64) <= disk.bytes()
}

/// Cuts a transfer into ranges of at most `BOUNCE_BUFFER_SIZE` bytes. Fails for an invalid range.
fn steps(
    disk: &dyn BlockBackend,
    offset: u64,
    len: usize,
) -> Result<impl Iterator<Item = Range<usize>>, Failure> {
    if !is_valid_range(disk, offset, len) {
        return Err(Failure::Disk);
    }
    Ok((0..len)
        .step_by(BOUNCE_BUFFER_SIZE)
        .map(move |start| start..len.min(start + BOUNCE_BUFFER_SIZE)))
}
