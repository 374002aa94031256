//! Carries out one block request.

use std::io;
use std::ops::Range;
use std::sync::Once;

use parking_lot::RwLock;
use virtio_bindings::virtio_blk::*;
use vm_memory::GuestMemoryMmap;

use super::{Chain, ProtocolError, SECTOR};
use crate::disk::BlockBackend;

/// The size of a request's header: its type, four reserved bytes and its sector. A discard's range
/// has the same size.
const HEADER: usize = 16;
/// How much of a request is in the VMM's memory at a time.
const BOUNCE_BUFFER_SIZE: usize = 256 << 10;

/// The right to read and write the driver's buffers, which lasts until the device is reset. The
/// driver may reuse the buffers as soon as the reset returns, even while a worker still waits for
/// its disk.
#[derive(Default)]
pub(super) struct BufferAccess {
    is_revoked: RwLock<bool>,
}

impl BufferAccess {
    /// Ends all access. It waits for the copies that are under way, but not for any disk I/O.
    pub fn revoke(&self) {
        *self.is_revoked.write() = true;
    }

    /// Runs `copy`, unless access has been revoked.
    fn copy(&self, copy: impl FnOnce() -> Result<(), ProtocolError>) -> Result<(), ProtocolError> {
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
    memory: &GuestMemoryMmap,
    chain: &Chain,
    access: &BufferAccess,
) -> Result<usize, ProtocolError> {
    let data_len = chain.writable.len().checked_sub(1).ok_or(ProtocolError)?;
    let (status, written) = match execute(disk, memory, chain, access, data_len) {
        Ok(written) => (VIRTIO_BLK_S_OK, written),
        Err(Failure::Disk) => (VIRTIO_BLK_S_IOERR, 0),
        Err(Failure::Unsupported) => (VIRTIO_BLK_S_UNSUPP, 0),
        Err(Failure::ProtocolError) => return Err(ProtocolError),
    };
    access.copy(|| chain.writable.write(memory, data_len, &status.to_le_bytes()[..1]))?;
    Ok(written + 1)
}

/// Does a request's I/O, and returns how many bytes of data it gave the guest. The chain's writable
/// buffers have room for `data_len` bytes.
fn execute(
    disk: &dyn BlockBackend,
    memory: &GuestMemoryMmap,
    chain: &Chain,
    access: &BufferAccess,
    data_len: usize,
) -> Result<usize, Failure> {
    let read_two_u64s = |at: usize| {
        let mut words = [[0; 8]; 2];
        access.copy(|| chain.readable.read(memory, at, words.as_flattened_mut()))?;
        Ok::<_, ProtocolError>(words.map(u64::from_le_bytes))
    };
    let [kind, sector] = read_two_u64s(0)?;
    let (mut buffer, offset) = (Vec::new(), sector.saturating_mul(SECTOR));
    match (kind & 0xffff_ffff) as u32 {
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
        VIRTIO_BLK_T_DISCARD => match read_two_u64s(HEADER)? {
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

/// Cuts a transfer into ranges of at most `BOUNCE_BUFFER_SIZE` bytes. Fails unless it is whole sectors within the
/// disk.
fn steps(
    disk: &dyn BlockBackend,
    offset: u64,
    len: usize,
) -> Result<impl Iterator<Item = Range<usize>>, Failure> {
    if !(len as u64).is_multiple_of(SECTOR) || offset.saturating_add(len as u64) > disk.bytes() {
        return Err(Failure::Disk);
    }
    Ok((0..len)
        .step_by(BOUNCE_BUFFER_SIZE)
        .map(move |start| start..len.min(start + BOUNCE_BUFFER_SIZE)))
}
