//! virtio-blk. Requests run on worker threads, since they may wait for a page from the store or
//! for the host's disk. Small ones that need neither are carried out at once, in `inline.rs`.

mod inline;
mod request;
mod workers;

use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use self::inline::{INLINE_BYTES, Inline};
use self::request::BufferAccess;
use self::workers::Workers;
use super::mmio::{Mmio, TransportState};
use super::{Chain, DeviceContext, ProtocolError, QUEUE_SIZE, Ring, VirtioDevice};
use crate::devices::DeviceConfig;
use crate::devices::limits::{IoCount, Limiter};
use crate::disk::{BlockBackend, DiskShape};
use crate::error::{Error, Result};
use crate::layout::Slot;
use crate::memory::PAGE_SIZE;
use crate::parts::StatePart;
use crate::vm::Vm;

const SECTOR: u64 = 512;

/// One block device.
pub(in crate::devices) struct Block {
    pub disk: Arc<dyn BlockBackend>,
    /// The counts of reads and of writes.
    pub usage: [IoCount; 2],
    vm: Arc<Vm>,
    /// The device's own lock, which a worker takes to finish a request.
    handle: Weak<Mutex<Mmio<Block>>>,
    workers: Workers,
    inline: Inline,
    limiter: Limiter,
    /// How many requests the workers have not finished.
    in_flight: usize,
    /// Notified each time that a worker finishes a request.
    idle: Arc<Condvar>,
    /// The workers' right to touch the driver's buffers. A reset revokes it, and makes a new one.
    access: Arc<BufferAccess>,
    /// The chains to give back to the driver: each one's head, and how many bytes were written to
    /// it.
    finished: Vec<Result<(u16, usize), ProtocolError>>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::devices) struct BlockState {
    pub shape: DiskShape,
    transport: TransportState,
}

impl StatePart for BlockState {
    const KIND: &str = "virtio-blk";
    const VERSION: u32 = 1;
}

impl Block {
    /// Hands a request to a worker.
    fn submit(&mut self, chain: Chain) -> Result<(), ProtocolError> {
        // A driver cannot have more requests than the queue has entries, unless it offers one chain
        // again and again.
        if self.in_flight >= usize::from(QUEUE_SIZE) {
            return Err(ProtocolError);
        }
        let (disk, vm, handle, access) =
            (self.disk.clone(), self.vm.clone(), self.handle.clone(), self.access.clone());
        let job = move || {
            let written = request::serve(&*disk, &vm.ram, &chain, &access);
            let Some(shared) = handle.upgrade() else { return };
            let mut mmio = shared.lock();
            mmio.device.in_flight -= 1;
            if Arc::ptr_eq(&mmio.device.access, &access) {
                mmio.device.finished.push(written.map(|len| (chain.head, len)));
                mmio.process_queues();
            }
            mmio.device.idle.notify_all();
        };
        self.workers.run(Box::new(job)).map_err(|_| ProtocolError)?;
        self.in_flight += 1;
        Ok(())
    }
}

impl VirtioDevice for Block {
    const ID: u32 = VIRTIO_ID_BLOCK;
    const QUEUES: usize = 1;

    type State = BlockState;

    fn power_on(_: &DeviceConfig, disks: &[DiskShape]) -> Vec<BlockState> {
        let state = |&shape: &DiskShape| BlockState { shape, transport: TransportState::default() };
        disks.iter().map(state).collect()
    }

    fn restore(
        state: BlockState,
        _: Slot,
        context: &mut DeviceContext,
    ) -> Result<(Self, TransportState)> {
        let missing = || Error::BadState("its disks do not fit".to_owned());
        let (disk, limiter) = context.disks.next().ok_or_else(missing)?;
        let block = Self {
            disk,
            usage: Default::default(),
            vm: context.vm.clone(),
            handle: Weak::new(),
            workers: Workers::default(),
            inline: Inline::new(),
            limiter,
            in_flight: 0,
            idle: Arc::default(),
            access: Arc::default(),
            finished: Vec::new(),
        };
        Ok((block, state.transport))
    }

    fn set_handle(&mut self, handle: Weak<Mutex<Mmio<Self>>>) {
        self.handle = handle;
    }

    /// Waits until every request that the device has taken is answered. The wait lets go of the
    /// lock, since the workers need it to answer.
    fn freeze(mmio: &mut MutexGuard<'_, Mmio<Self>>, deadline: Instant) -> bool {
        let idle = mmio.device.idle.clone();
        idle.wait_while_until(mmio, |mmio| mmio.device.in_flight > 0, deadline);
        mmio.device.in_flight == 0
    }

    fn save(&self, transport: TransportState) -> BlockState {
        BlockState { shape: self.disk.shape(), transport }
    }

    fn features(&self) -> u64 {
        let mode = match self.disk.shape().read_only {
            true => 1 << VIRTIO_BLK_F_RO,
            false => self.disk.features(),
        };
        1 << VIRTIO_BLK_F_SEG_MAX | mode
    }

    /// `struct virtio_blk_config`, up to the limits on discards.
    fn config(&self) -> Vec<u8> {
        // The header and the status take a descriptor each.
        let segments = u32::from(QUEUE_SIZE) - 2;
        let (discard_sectors, discard_segments, discard_alignment) = (1 << 22, 1, 8);
        let words =
            [0, segments, 0, 0, 0, 0, 0, discard_sectors, discard_segments, discard_alignment];
        [&(self.disk.bytes() / SECTOR).to_le_bytes(), words.map(u32::to_le_bytes).as_flattened()]
            .concat()
    }

    fn process_queues(&mut self, rings: &mut [Ring], _: u64) -> Result<(), ProtocolError> {
        let ring = &mut rings[0];
        for finished in self.finished.drain(..) {
            ring.add_used(&[finished?])?;
        }
        let mut taken = 0;
        while self.limiter.has_tokens()
            && let Some(chain) = ring.pop()?
        {
            let len = request::data_len(&chain);
            self.limiter.charge(len);
            self.usage[usize::from(chain.writable.len() <= 1)].add(1, len);
            taken = len.max(PAGE_SIZE).saturating_add(taken);
            // A request in flight may hold the file's lock for long.
            if taken <= INLINE_BYTES
                && self.in_flight == 0
                && let Some(written) = self.inline.try_serve(&*self.disk, &self.vm.ram, &chain)?
            {
                ring.add_used(&[(chain.head, written)])?;
            } else {
                self.submit(chain)?;
            }
        }
        Ok(())
    }

    fn reset(&mut self) {
        std::mem::take(&mut self.access).revoke();
        self.finished.clear();
    }
}
