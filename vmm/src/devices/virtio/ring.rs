//! A virtqueue as a device sees it: descriptor chains to pop, and to give back as used.
//!
//! A chain is copied out of guest memory and checked once, so a guest that changes its descriptors
//! afterwards changes nothing here.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};

const MAX_DESCRIPTORS: usize = 1024;

/// The driver has broken the virtio protocol. Its device does nothing more until it is reset.
#[derive(Debug)]
pub(in crate::devices) struct ProtocolError;

impl From<virtio_queue::Error> for ProtocolError {
    fn from(_: virtio_queue::Error) -> Self {
        Self
    }
}

impl From<vm_memory::GuestMemoryError> for ProtocolError {
    fn from(_: vm_memory::GuestMemoryError) -> Self {
        Self
    }
}

/// One virtqueue, borrowed for one call of `process_queues`.
pub(in crate::devices) struct Ring<'a> {
    queue: &'a mut Queue,
    pub memory: &'a GuestMemoryMmap,
    /// How many chains `add_used` has given back.
    added: usize,
}

/// One descriptor chain, with its buffers split by whether the device reads or writes them.
pub(in crate::devices) struct Chain {
    /// The index of the first descriptor, by which the chain is given back.
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

/// Pieces of guest memory, which are read and written as one run of bytes.
#[derive(Default)]
pub(in crate::devices) struct Buffers {
    pieces: Vec<(GuestAddress, usize)>,
    len: usize,
}

impl<'a> Ring<'a> {
    pub fn new(queue: &'a mut Queue, memory: &'a GuestMemoryMmap) -> Self {
        Self { queue, memory, added: 0 }
    }

    /// Takes the next available chain. If there is none, it asks the driver to notify the device of
    /// the next.
    pub fn pop(&mut self) -> Result<Option<Chain>, ProtocolError> {
        let mut descriptors = self.queue.iter(self.memory)?.next();
        if descriptors.is_none() && self.queue.enable_notification(self.memory)? {
            descriptors = Some(self.queue.iter(self.memory)?.next().ok_or(ProtocolError)?);
        }
        let Some(descriptors) = descriptors else { return Ok(None) };
        let (readable, writable) = Default::default();
        let mut chain = Chain { head: descriptors.head_index(), readable, writable };
        // The iterator reports no error for a descriptor that is out of range, or for a loop. It
        // just stops, so check that the last descriptor ends the chain.
        let mut unfinished = true;
        for descriptor in descriptors.take(MAX_DESCRIPTORS) {
            let (address, len) = (descriptor.addr(), descriptor.len() as usize);
            if len > 0 && !self.memory.check_range(address, len) {
                return Err(ProtocolError);
            }
            let side =
                if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            side.pieces.push((address, len));
            side.len += len;
            unfinished = descriptor.has_next();
        }
        if unfinished { Err(ProtocolError) } else { Ok(Some(chain)) }
    }

    /// Undoes the last `count` calls of `pop` that gave a chain.
    pub fn undo_pop(&mut self, count: usize) {
        (0..count).for_each(|_| self.queue.go_to_previous_position());
    }

    /// Gives chains back to the driver, each as its head and the number of bytes written to it. The
    /// driver sees all of them at once.
    pub fn add_used(&mut self, chains: &[(u16, usize)]) -> Result<(), ProtocolError> {
        let Some((&(last, last_len), others)) = chains.split_last() else { return Ok(()) };
        let small = |len: usize| u32::try_from(len).map_err(|_| ProtocolError);
        // virtio-queue publishes each entry as it adds it, so the entries before the last are
        // written directly.
        for &(head, len) in others {
            let slot = u64::from(self.queue.next_used() % self.queue.size());
            let address = GuestAddress(self.queue.used_ring().saturating_add(4 + 8 * slot));
            self.memory.write_obj([head.into(), small(len)?], address)?;
            self.queue.set_next_used(self.queue.next_used().wrapping_add(1));
        }
        self.added += chains.len();
        Ok(self.queue.add_used(self.memory, last, small(last_len)?)?)
    }

    /// Whether the driver is to be interrupted for the chains that were given back.
    /// virtio-queue cannot tell, since it has not counted the entries that were written directly.
    pub(super) fn wants_interrupt(&self) -> bool {
        if self.added == 0 || !self.queue.event_idx_enabled() {
            return self.added > 0;
        }
        // The driver writes `used_event` and then reads the used index, and this does the reverse.
        fence(Ordering::SeqCst);
        let offset = 4 + 2 * u64::from(self.queue.size());
        let used_event = GuestAddress(self.queue.avail_ring().saturating_add(offset));
        self.memory.load(used_event, Ordering::Relaxed).map_or(true, |awaited: u16| {
            usize::from(self.queue.next_used().wrapping_sub(awaited).wrapping_sub(1)) < self.added
        })
    }
}

impl Buffers {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The guest address and the length of each piece.
    pub fn ranges(&self) -> impl Iterator<Item = (u64, u64)> {
        self.pieces.iter().map(|&(address, len)| (address.0, len as u64))
    }

    pub fn read(
        &self,
        memory: &GuestMemoryMmap,
        at: usize,
        to: &mut [u8],
    ) -> Result<(), ProtocolError> {
        self.walk(at, to.len(), |address, part| memory.read_slice(&mut to[part], address))
    }

    pub fn write(
        &self,
        memory: &GuestMemoryMmap,
        at: usize,
        from: &[u8],
    ) -> Result<(), ProtocolError> {
        self.walk(at, from.len(), |address, part| memory.write_slice(&from[part], address))
    }

    /// The guest memory that holds the `len` bytes from `at` on, for vectored I/O.
    pub fn slices<'a>(
        &self,
        memory: &'a GuestMemoryMmap,
        at: usize,
        len: usize,
    ) -> Result<Vec<VolatileSlice<'a>>, ProtocolError> {
        let mut slices = Vec::with_capacity(self.pieces.len());
        self.walk(at, len, |address, part| {
            let mut found = memory.get_slices(address, part.len());
            found.try_for_each(|slice| slice.map(|slice| slices.push(slice)))
        })?;
        Ok(slices)
    }

    /// Copies all bytes out. Fails if there are more than `limit`.
    pub fn to_vec(&self, memory: &GuestMemoryMmap, limit: usize) -> Result<Vec<u8>, ProtocolError> {
        let mut bytes = vec![0; self.len.min(limit)];
        self.read(memory, 0, &mut bytes)?;
        if self.len > limit { Err(ProtocolError) } else { Ok(bytes) }
    }

    /// Calls `copy` for each piece that holds some of the `len` bytes after the first `skip`.
    fn walk(
        &self,
        mut skip: usize,
        len: usize,
        mut copy: impl FnMut(GuestAddress, Range<usize>) -> Result<(), vm_memory::GuestMemoryError>,
    ) -> Result<(), ProtocolError> {
        let mut done = 0;
        for &(address, size) in &self.pieces {
            let count = size.saturating_sub(skip).min(len - done);
            if count > 0 {
                copy(GuestAddress(address.0 + skip as u64), done..done + count)?;
            }
            (skip, done) = (skip.saturating_sub(size), done + count);
        }
        if done == len { Ok(()) } else { Err(ProtocolError) }
    }
}
