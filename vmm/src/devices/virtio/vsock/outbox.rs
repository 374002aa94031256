//! The packet that is on its way to the guest.
//!
//! Linux offers receive buffers of 4 KiB. One read from a socket can fill many of them, so its data
//! is held here, and given to the guest as a run of smaller packets.

use std::ops::Range;

use vm_memory::GuestMemoryMmap;
use zerocopy::IntoBytes;

use super::packet::Header;
use super::{HEADER, MAX_DATA};
use crate::devices::virtio::{Chain, ProtocolError};

/// The buffer starts at this size, and grows only for a guest that is sent more at a time.
const FIRST_SIZE: usize = 4096;

#[derive(Default)]
pub(super) struct Outbox {
    buffer: Vec<u8>,
    /// The packet's header, and the part of `buffer` that the guest has not been given yet.
    packet: Option<(Header, Range<usize>)>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.packet.is_none()
    }

    pub fn clear(&mut self) {
        self.packet = None;
    }

    /// Where the next packet's data is to be put.
    pub fn room(&mut self) -> &mut [u8] {
        self.buffer.resize(self.buffer.len().max(FIRST_SIZE), 0);
        &mut self.buffer
    }

    /// Takes a packet whose data is at the start of `room`.
    pub fn put(&mut self, header: Header) {
        let len = header.len.get() as usize;
        if len == self.buffer.len() {
            self.buffer.resize(MAX_DATA.min(4 * len), 0);
        }
        self.packet = Some((header, 0..len));
    }

    /// Moves as much of the packet as fits into `chain`, and returns how many bytes it wrote.
    pub fn deliver(
        &mut self,
        chain: &Chain,
        memory: &GuestMemoryMmap,
    ) -> Result<usize, ProtocolError> {
        let (header, rest) = self.packet.take().ok_or(ProtocolError)?;
        let len = chain.writable.len().saturating_sub(HEADER).min(rest.len());
        if len == 0 && !rest.is_empty() {
            return Err(ProtocolError);
        }
        let own = Header { len: u32::try_from(len).map_err(|_| ProtocolError)?.into(), ..header };
        chain.writable.write(memory, 0, own.as_bytes())?;
        chain.writable.write(memory, HEADER, &self.buffer[rest.start..][..len])?;
        self.packet = (len < rest.len()).then(|| (header, rest.start + len..rest.end));
        Ok(HEADER + len)
    }
}
