//! A virtio device's interrupt: its line, and the two registers that tell and acknowledge its causes.
//!
//! The registers have a lock of their own. The thread that raises an interrupt still holds the
//! device's lock, and may go on with I/O, for which the guest's interrupt handler must not wait.

use std::sync::Arc;

use parking_lot::Mutex;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INTERRUPT_STATUS};

use crate::devices::bus::{Bus, BusDevice, read_from};
use crate::devices::{IrqLine, PowerEvent};
use crate::error::Result;
use crate::layout::Slot;
use crate::vm::Vm;

/// The offset of the acknowledgement register from the status register.
const ACK: u64 = (VIRTIO_MMIO_INTERRUPT_ACK - VIRTIO_MMIO_INTERRUPT_STATUS) as u64;

pub(super) struct Interrupt {
    line: IrqLine,
    causes: Arc<Mutex<Causes>>,
}

/// The causes that the driver has not acknowledged.
struct Causes(u32);

impl Interrupt {
    pub fn new(vm: &Arc<Vm>, slot: Slot) -> Self {
        let line = IrqLine { vm: vm.clone(), number: slot.irq() };
        Self { line, causes: Arc::new(Mutex::new(Causes(0))) }
    }

    /// Puts the two registers on `bus`. Call it before the rest of the slot is put there.
    pub fn attach(&self, slot: Slot, bus: &mut Bus) {
        let address = slot.address() + VIRTIO_MMIO_INTERRUPT_STATUS;
        bus.insert(address.into(), ACK + 4, self.causes.clone());
    }

    /// Adds `causes` and interrupts the guest, unless there are none.
    pub fn raise(&self, causes: u32) -> Result<()> {
        if causes == 0 {
            return Ok(());
        }
        self.causes.lock().0 |= causes;
        self.line.pulse()
    }

    pub fn causes(&self) -> u32 {
        self.causes.lock().0
    }

    pub fn clear(&self) {
        self.causes.lock().0 = 0;
    }
}

impl BusDevice for Causes {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        read_from(&self.0.to_le_bytes(), offset, data);
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Option<PowerEvent> {
        if offset == ACK {
            self.0 &= !u32::from_le_bytes(data.try_into().ok()?);
        }
        None
    }
}
