//! virtio-blk. Requests run on worker threads, since any of them may wait for the store.

mod request;
mod workers;

use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use self::request::Loan;
use self::workers::Workers;
use super::mmio::{Mmio, TransportState};
use super::{Broken, Chain, QUEUE_SIZE, Ring, VirtioDevice};
use crate::devices::limits::{Count, Limiter};
use crate::disk::{DiskShape, Medium};
use crate::error::Result;
use crate::layout::Slot;
use crate::state::Saved;
use crate::vm::Vm;

const SECTOR: u64 = 512;

pub(in crate::devices) struct Block {
    pub disk: Arc<dyn Medium>,
    /// What it has read, and what it has written.
    pub usage: [Count; 2],
    vm: Arc<Vm>,
    own: Weak<Mutex<Mmio<Block>>>,
    workers: Workers,
    limiter: Limiter,
    in_flight: usize,
    idle: Arc<Condvar>,
    loan: Arc<Loan>,
    /// Chains to give back, each with how much was written to it.
    finished: Vec<Result<(u16, usize), Broken>>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::devices) struct BlockState {
    pub shape: DiskShape,
    pub transport: TransportState,
}

impl Saved for BlockState {
    const KIND: &str = "virtio-blk";
    const VERSION: u32 = 1;
}

impl Block {
    pub fn attach(
        vm: &Arc<Vm>,
        slot: Slot,
        (disk, limiter): (Arc<dyn Medium>, Limiter),
        state: TransportState,
    ) -> Result<Arc<Mutex<Mmio<Self>>>> {
        let block = Self {
            disk,
            usage: Default::default(),
            vm: vm.clone(),
            own: Weak::new(),
            workers: Workers::default(),
            limiter,
            in_flight: 0,
            idle: Arc::default(),
            loan: Arc::default(),
            finished: Vec::new(),
        };
        let shared = Arc::new(Mutex::new(Mmio::new(vm, slot, block, state)?));
        shared.lock().device.own = Arc::downgrade(&shared);
        Ok(shared)
    }

    /// Locks the device once every request that it has taken is answered.
    pub fn drain(
        shared: &Mutex<Mmio<Self>>,
        deadline: Instant,
    ) -> Option<MutexGuard<'_, Mmio<Self>>> {
        let mut mmio = shared.try_lock_until(deadline)?;
        let idle = mmio.device.idle.clone();
        idle.wait_while_until(&mut mmio, |mmio| mmio.device.in_flight > 0, deadline);
        (mmio.device.in_flight == 0).then_some(mmio)
    }

    fn submit(&mut self, chain: Chain) -> Result<(), Broken> {
        // A driver cannot have more than that, unless it offers one chain again and again.
        if self.in_flight >= usize::from(QUEUE_SIZE) {
            return Err(Broken);
        }
        let (disk, vm, own, loan) =
            (self.disk.clone(), self.vm.clone(), self.own.clone(), self.loan.clone());
        let job = move || {
            let written = request::serve(&*disk, vm.ram.guest(), &chain, &loan);
            let Some(shared) = own.upgrade() else { return };
            let mut mmio = shared.lock();
            mmio.device.in_flight -= 1;
            if Arc::ptr_eq(&mmio.device.loan, &loan) {
                mmio.device.finished.push(written.map(|len| (chain.head, len)));
                mmio.work();
            }
            mmio.device.idle.notify_all();
        };
        self.workers.run(Box::new(job)).map_err(|_| Broken)?;
        self.in_flight += 1;
        Ok(())
    }
}

impl VirtioDevice for Block {
    const ID: u32 = VIRTIO_ID_BLOCK;
    const QUEUES: usize = 1;

    fn features(&self) -> u64 {
        let access = match self.disk.shape().read_only {
            true => 1 << VIRTIO_BLK_F_RO,
            false => self.disk.features(),
        };
        1 << VIRTIO_BLK_F_SEG_MAX | access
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

    fn work(&mut self, rings: &mut [Ring], _: u64) -> Result<(), Broken> {
        let ring = &mut rings[0];
        for finished in self.finished.drain(..) {
            ring.finish(&[finished?])?;
        }
        while self.limiter.is_open()
            && let Some(chain) = ring.take()?
        {
            let len = request::data_len(&chain);
            self.limiter.charge(len);
            self.usage[usize::from(chain.writable.len() <= 1)].add(len);
            self.submit(chain)?;
        }
        Ok(())
    }

    fn reset(&mut self) {
        std::mem::take(&mut self.loan).end();
        self.finished.clear();
    }
}
