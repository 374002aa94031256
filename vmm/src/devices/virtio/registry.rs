//! Builds, freezes and saves all of a machine's virtio devices, without knowing their types.
//!
//! [`VirtioDevice`] has constants and an associated type, so it cannot be a trait object. The three
//! private traits here wrap it: for a saved state, for a running device and for a frozen one.

use std::any::Any;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::mmio::Mmio;
use super::net::Net;
use super::{DeviceContext, REGISTRY, VirtioDevice};
use crate::devices::DeviceConfig;
use crate::devices::bus::Bus;
use crate::disk::DiskShape;
use crate::error::{Error, Result};
use crate::layout::{self, Slot};
use crate::parts::{Parts, StatePart};

/// The mailbox's part is stored between the virtio devices below this slot and the others. A
/// snapshot's id depends on the order of its parts, so the order stays as 0.1.0 had it.
const FIRST_SLOT_AFTER_MAILBOX: u32 = 13;

type StateList = Vec<Box<dyn AnyState>>;

/// One kind of device in the registry: its slots, and the two ways to get its states.
pub(super) struct Registration {
    slots: &'static [u32],
    is_hidden: fn(&DeviceConfig) -> bool,
    power_on: fn(&DeviceConfig, &[DiskShape], &'static [u32]) -> StateList,
    take_from: fn(&mut Parts, &'static [u32]) -> Result<StateList>,
}

/// The saved states of a machine's virtio devices, in the order of the registry.
pub(in crate::devices) struct VirtioStates(StateList);

/// A machine's virtio devices, in the order of the registry.
pub(in crate::devices) struct VirtioDevices(Vec<(Slot, Arc<dyn AnyDevice>)>);

/// The locks of all virtio devices. None of them touches memory or a disk until this is dropped.
pub(in crate::devices) struct FrozenVirtio<'a>(Vec<Box<dyn AnyFrozenDevice + 'a>>);

/// The saved state of the device in one slot.
struct SlotState<D: VirtioDevice> {
    slot: Slot,
    state: D::State,
}

trait AnyState: Any + Send + Sync {
    fn slot(&self) -> Slot;

    fn push_to(&self, parts: &mut Parts);

    /// Builds the device, and puts its registers on `bus`.
    fn restore(
        self: Box<Self>,
        context: &mut DeviceContext,
        bus: &mut Bus,
    ) -> Result<Arc<dyn AnyDevice>>;
}

trait AnyDevice: Any + Send + Sync {
    fn on_ready(&self, token: u32);

    fn on_timer(&self, round: usize);

    /// Returns `None` if the device is still busy at `deadline`.
    fn freeze(&self, deadline: Instant) -> Option<Box<dyn AnyFrozenDevice + '_>>;
}

trait AnyFrozenDevice {
    fn save_state(&self) -> Box<dyn AnyState>;
}

impl Registration {
    /// Registers `D`. A machine can have as many such devices as there are `slots`.
    pub const fn of<D: VirtioDevice>(slots: &'static [u32]) -> Self {
        Self {
            slots,
            is_hidden: D::is_hidden,
            power_on: power_on_states::<D>,
            take_from: take_states::<D>,
        }
    }
}

fn power_on_states<D: VirtioDevice>(
    config: &DeviceConfig,
    disks: &[DiskShape],
    slots: &'static [u32],
) -> StateList {
    assign_slots::<D>(D::power_on(config, disks), slots)
}

fn take_states<D: VirtioDevice>(parts: &mut Parts, slots: &'static [u32]) -> Result<StateList> {
    let (states, kind) = (D::take_parts(parts)?, <D::State as StatePart>::KIND);
    if states.is_empty() && D::IS_REQUIRED {
        return Err(Error::BadState(format!("it lacks a {kind} part")));
    }
    if states.len() > slots.len() {
        return Err(Error::BadState(format!("it has too many {kind} parts")));
    }
    Ok(assign_slots::<D>(states, slots))
}

fn assign_slots<D: VirtioDevice>(states: Vec<D::State>, slots: &'static [u32]) -> StateList {
    let mut list = StateList::new();
    for (&number, state) in slots.iter().zip(states) {
        list.push(Box::new(SlotState::<D> { slot: Slot(number), state }));
    }
    list
}

/// The slots of the devices that a new machine's ACPI tables describe.
pub(in crate::devices) fn visible_slots(config: &DeviceConfig, disks: &[DiskShape]) -> Vec<Slot> {
    let visible = REGISTRY.iter().filter(|kind| !(kind.is_hidden)(config));
    let states = visible.flat_map(|kind| (kind.power_on)(config, disks, kind.slots));
    states.map(|state| state.slot()).collect()
}

impl VirtioStates {
    /// The states with which a new machine boots.
    pub fn at_power_on(config: &DeviceConfig, disks: &[DiskShape]) -> Self {
        let states = |kind: &Registration| (kind.power_on)(config, disks, kind.slots);
        Self(REGISTRY.iter().flat_map(states).collect())
    }

    /// Takes each registered device's parts out of a saved machine.
    pub fn take_from(parts: &mut Parts) -> Result<Self> {
        let mut states = StateList::new();
        for kind in REGISTRY {
            states.extend((kind.take_from)(parts, kind.slots)?);
        }
        Ok(Self(states))
    }

    /// Appends the parts of the devices that are stored before the mailbox's part, or with `is_late` after it.
    pub fn push_to(&self, parts: &mut Parts, is_late: bool) {
        for state in &self.0 {
            // The order of a kind's parts gives their slots, and the slots of network devices descend.
            let is_net = (&**state as &dyn Any).is::<SlotState<Net>>();
            if is_late == (state.slot().0 >= FIRST_SLOT_AFTER_MAILBOX && !is_net) {
                state.push_to(parts);
            }
        }
    }

    /// The states of the devices of one kind.
    pub fn all<D: VirtioDevice>(&self) -> impl Iterator<Item = &D::State> {
        self.0.iter().filter_map(|state| {
            let state: &dyn Any = &**state;
            state.downcast_ref::<SlotState<D>>().map(|found| &found.state)
        })
    }

    /// Builds every device, and puts its registers on `bus`.
    pub fn restore(self, context: &mut DeviceContext, bus: &mut Bus) -> Result<VirtioDevices> {
        let mut devices = Vec::with_capacity(self.0.len());
        for state in self.0 {
            let slot = state.slot();
            if devices.iter().any(|(taken, _)| *taken == slot) {
                return Err(Error::Limit("it has too many disks and network devices".to_owned()));
            }
            devices.push((slot, state.restore(context, bus)?));
        }
        Ok(VirtioDevices(devices))
    }
}

impl VirtioDevices {
    /// The devices of one kind, for a request that only this kind understands.
    pub fn all<D: VirtioDevice>(&self) -> impl Iterator<Item = &Mutex<Mmio<D>>> {
        self.0.iter().filter_map(|(_, device)| {
            let device: &dyn Any = &**device;
            device.downcast_ref::<Mutex<Mmio<D>>>()
        })
    }

    /// The device of a kind that every machine has.
    pub fn required<D: VirtioDevice>(&self) -> &Mutex<Mmio<D>> {
        const { assert!(D::IS_REQUIRED) };
        self.all::<D>().next().expect("a state without this device is refused")
    }

    /// Tells the device in `slot` that the descriptor which it watches under `token` is ready.
    pub fn on_ready(&self, slot: Slot, token: u32) {
        if let Some((_, device)) = self.0.iter().find(|(own, _)| *own == slot) {
            device.on_ready(token);
        }
    }

    /// Lets every device retry what a rate limit held up. The first device to try may empty a token
    /// bucket that others share, so the order is reversed on every other `tick`.
    pub fn on_timer(&self, tick: usize) {
        if tick.is_multiple_of(2) {
            self.0.iter().for_each(|(_, device)| device.on_timer(tick / 2));
        } else {
            self.0.iter().rev().for_each(|(_, device)| device.on_timer(tick / 2));
        }
    }

    /// Locks every device once it has no request in flight. Returns `None` if `deadline` comes first.
    pub fn freeze(&self, deadline: Instant) -> Option<FrozenVirtio<'_>> {
        let mut frozen = Vec::with_capacity(self.0.len());
        // The last slot goes first, so that the network and the vsock run on while the disks drain.
        for (_, device) in self.0.iter().rev() {
            frozen.push(device.freeze(deadline)?);
        }
        frozen.reverse();
        Some(FrozenVirtio(frozen))
    }
}

impl FrozenVirtio<'_> {
    pub fn save(&self) -> VirtioStates {
        VirtioStates(self.0.iter().map(|device| device.save_state()).collect())
    }
}

impl<D: VirtioDevice> AnyState for SlotState<D> {
    fn slot(&self) -> Slot {
        self.slot
    }

    fn push_to(&self, parts: &mut Parts) {
        D::push_parts(&self.state, parts);
    }

    fn restore(
        self: Box<Self>,
        context: &mut DeviceContext,
        bus: &mut Bus,
    ) -> Result<Arc<dyn AnyDevice>> {
        let Self { slot, state } = *self;
        let (device, transport) = D::restore(state, slot, context)?;
        let shared = Arc::new(Mutex::new(Mmio::new(&context.vm, slot, device, transport)?));
        let handle = Arc::downgrade(&shared);
        shared.lock().device.set_handle(handle);
        shared.lock().interrupt.attach(slot, bus);
        bus.insert(slot.address().into(), layout::SLOT_SIZE.into(), shared.clone());
        Ok(shared)
    }
}

impl<D: VirtioDevice> AnyDevice for Mutex<Mmio<D>> {
    fn on_ready(&self, token: u32) {
        let mut mmio = self.lock();
        mmio.device.on_ready(token);
        mmio.process_queues();
    }

    fn on_timer(&self, round: usize) {
        let mut mmio = self.lock();
        mmio.device.on_timer(round);
        mmio.process_queues();
    }

    fn freeze(&self, deadline: Instant) -> Option<Box<dyn AnyFrozenDevice + '_>> {
        let mut mmio = self.try_lock_until(deadline)?;
        if !D::freeze(&mut mmio, deadline) {
            return None;
        }
        Some(Box::new(mmio))
    }
}

impl<D: VirtioDevice> AnyFrozenDevice for MutexGuard<'_, Mmio<D>> {
    fn save_state(&self) -> Box<dyn AnyState> {
        let mmio: &Mmio<D> = self;
        Box::new(SlotState::<D> { slot: mmio.slot, state: mmio.device.save(mmio.save()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::generation::GenerationIrq;
    use crate::{BalloonSettings, MAX_DISKS};

    #[test]
    fn only_further_network_devices_share_slots_and_each_slot_has_an_interrupt_of_its_own() {
        let mut slots: Vec<u32> = REGISTRY.iter().flat_map(|kind| kind.slots).copied().collect();
        for shared in &super::super::net::SLOTS[1..] {
            slots.remove(slots.iter().position(|slot| slot == shared).unwrap());
        }
        slots.sort_unstable();
        assert!(slots.is_sorted_by(|one, next| one < next), "{slots:?}");
        assert!(slots.iter().all(|&number| Slot(number).irq() < GenerationIrq::number(None)));
    }

    #[test]
    fn the_guest_is_shown_each_device_that_is_not_hidden_in_its_released_slot() {
        let numbers = |config: &DeviceConfig, disks: usize| -> Vec<u32> {
            let disks = vec![DiskShape { pages: 1, read_only: true }; disks];
            visible_slots(config, &disks).into_iter().map(|slot| slot.0).collect()
        };
        assert_eq!(
            numbers(&DeviceConfig::default(), MAX_DISKS),
            Vec::from_iter((0..13).chain(14..18))
        );
        let balloon = BalloonSettings { pages: 0, deflate_on_oom: true, free_page_reporting: true };
        let config =
            DeviceConfig { balloon: Some(balloon), hides_vsock: true, ..DeviceConfig::default() };
        assert_eq!(numbers(&config, 2), [0, 2, 3, 4, 13]);
    }
}
