//! The virtio-mmio transport, version 2: the registers through which a driver finds a device,
//! negotiates its features and sets up its queues.

use std::sync::Arc;

use acpi_tables::{Aml, AmlSink, aml};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueState, QueueT};

use super::interrupt::Interrupt;
use super::{ProtocolError, QUEUE_SIZE, Ring, VirtioDevice};
use crate::devices::PowerEvent;
use crate::devices::bus::{BusDevice, read_from};
use crate::error::{Error, Result};
use crate::layout::{self, Slot};
use crate::vm::Vm;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VENDOR: u32 = u32::from_le_bytes(*b"mvm ");
const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// A virtio device together with its transport.
pub(in crate::devices) struct Mmio<D> {
    pub device: D,
    pub slot: Slot,
    pub(super) interrupt: Interrupt,
    vm: Arc<Vm>,
    registers: Registers,
    queues: Vec<Queue>,
}

/// The transport's registers that the driver can change.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    /// The unacknowledged causes, in a saved state. A running device has them in its `Interrupt`.
    interrupts: u32,
    /// The feature bits that the driver has accepted.
    features: u64,
    /// Which 32 bits of the offered features the driver reads next.
    device_features_half: u32,
    /// Which 32 bits of the accepted features the driver writes next.
    driver_features_half: u32,
    /// The queue to which the queue registers refer.
    queue: u32,
}

/// The saved registers and queues of a transport, which each virtio device's saved state includes.
/// The default is the state at power-on.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::devices) struct TransportState {
    registers: Registers,
    queues: Vec<SavedQueue>,
}

impl TransportState {
    /// The features that the driver has accepted.
    pub fn features(&self) -> u64 {
        self.registers.features
    }
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

/// Writes a slot's entry in the ACPI namespace.
pub(in crate::devices) fn describe(slot: Slot, sink: &mut dyn AmlSink) {
    let range = aml::Memory32Fixed::new(true, slot.address(), layout::SLOT_SIZE);
    let irq = aml::Interrupt::new(true, true, false, false, slot.irq());
    let hid = aml::Name::new("_HID".into(), &"LNRO0005");
    let uid = aml::Name::new("_UID".into(), &slot.0);
    let crs = aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&range, &irq]));
    let path = format!("_SB_.V{:03}", slot.0);
    aml::Device::new(path.as_str().into(), vec![&hid, &uid, &crs]).to_aml_bytes(sink);
}

impl<D: VirtioDevice> Mmio<D> {
    /// Puts `device` behind a transport in `state`, and raises an interrupt that the driver had not
    /// acknowledged.
    pub fn new(vm: &Arc<Vm>, slot: Slot, device: D, state: TransportState) -> Result<Self> {
        let bad = |cause: &dyn std::fmt::Display| Error::BadState(format!("a virtqueue: {cause}"));
        let queues: Result<Vec<Queue>, _> = match state.queues.len() {
            0 => (0..device.queue_count()).map(|_| Queue::new(QUEUE_SIZE)).collect(),
            count if count == device.queue_count() => {
                state.queues.iter().map(|q| q.0.try_into()).collect()
            }
            _ => return Err(bad(&"it is missing, or one too many")),
        };
        let (queues, registers) = (queues.map_err(|cause| bad(&cause))?, state.registers);
        let interrupt = Interrupt::new(vm, slot);
        interrupt.raise(registers.interrupts)?;
        Ok(Self { device, slot, interrupt, vm: vm.clone(), registers, queues })
    }

    pub fn save(&self) -> TransportState {
        let queues = self.queues.iter().map(|queue| SavedQueue(queue.state())).collect();
        let registers = Registers { interrupts: self.interrupt.causes(), ..self.registers };
        TransportState { registers, queues }
    }

    /// Lets the device do all the work that it can, and interrupts the driver if any was done. It
    /// does nothing until the driver is ready, or after a protocol error.
    pub fn process_queues(&mut self) {
        let state =
            self.registers.status & (VIRTIO_CONFIG_S_DRIVER_OK | VIRTIO_CONFIG_S_NEEDS_RESET);
        if state != VIRTIO_CONFIG_S_DRIVER_OK {
            return;
        }
        let memory = self.vm.ram.guest();
        let mut rings: Vec<Ring> = self.queues.iter_mut().map(|q| Ring::new(q, memory)).collect();
        let worked = self.device.process_queues(&mut rings, self.registers.features);
        let mut causes = 0;
        for ring in &rings {
            causes |= if ring.wants_interrupt() { VIRTIO_MMIO_INT_VRING } else { 0 };
        }
        if let Err(ProtocolError) = worked {
            self.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
            causes |= VIRTIO_MMIO_INT_CONFIG;
        }
        self.raise(causes);
    }

    /// Tells the driver to read the device's configuration again.
    pub fn notify_config_change(&mut self) {
        let is_driven = self.registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        self.raise(if is_driven { VIRTIO_MMIO_INT_CONFIG } else { 0 });
    }

    fn raise(&self, causes: u32) {
        // It fails only for a machine without an interrupt controller.
        let _ = self.interrupt.raise(causes);
    }

    fn offered(&self) -> u64 {
        COMMON_FEATURES | self.device.features()
    }

    fn register(&self, offset: u32) -> u32 {
        let (registers, queue) = (&self.registers, self.queues.get(self.registers.queue as usize));
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => D::ID,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let shift = registers.device_features_half.saturating_mul(32);
                (self.offered().unbounded_shr(shift) & 0xffff_ffff) as u32
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_STATUS => registers.status,
            // There is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn set_register(&mut self, offset: u32, value: u32) {
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_half = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_half = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 => {
                let shift = registers.driver_features_half.saturating_mul(32);
                registers.features &= !0xffff_ffff_u64.unbounded_shl(shift);
                registers.features |= u64::from(value).unbounded_shl(shift);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue = value,
            VIRTIO_MMIO_QUEUE_NOTIFY => self.process_queues(),
            VIRTIO_MMIO_STATUS => self.set_status(value),
            VIRTIO_MMIO_CONFIG.. => self.device.set_config(offset - VIRTIO_MMIO_CONFIG, value),
            // A device that runs may rely on its queues staying as they are.
            _ if registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0 => {}
            _ => self.set_queue_register(offset, value),
        }
    }

    fn set_queue_register(&mut self, offset: u32, value: u32) {
        let Some(queue) = self.queues.get_mut(self.registers.queue as usize) else { return };
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => queue.set_size(value.try_into().unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_READY => queue.set_ready(value == 1),
            VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }

    /// Handles a write to the status register. Zero resets the device, and any other value can only
    /// add bits.
    fn set_status(&mut self, value: u32) {
        if value == 0 {
            self.registers = Registers::default();
            self.interrupt.clear();
            self.queues.iter_mut().for_each(Queue::reset);
            return self.device.reset();
        }
        let features = self.registers.features;
        let agreed = features & !self.offered() == 0 && features & 1 << VIRTIO_F_VERSION_1 != 0;
        let refused =
            if agreed { 0 } else { VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK };
        self.registers.status |= value & !refused;
        for queue in &mut self.queues {
            queue.set_event_idx(features & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
        }
        self.process_queues();
    }
}

impl<D: VirtioDevice> BusDevice for Mmio<D> {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        match u32::try_from(offset) {
            Ok(register @ ..VIRTIO_MMIO_CONFIG) => {
                read_from(&self.register(register).to_le_bytes(), 0, data)
            }
            _ => read_from(&self.device.config(), offset - u64::from(VIRTIO_MMIO_CONFIG), data),
        }
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Option<PowerEvent> {
        self.set_register(offset.try_into().ok()?, u32::from_le_bytes(data.try_into().ok()?));
        None
    }
}
