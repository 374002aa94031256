//! The trait that a virtio device implements, and what the device is given when it is built.

use std::sync::{Arc, Weak};
use std::time::Instant;
use std::vec;

use parking_lot::{Mutex, MutexGuard};

use super::mmio::{Mmio, TransportState};
use super::net::MetadataStore;
use super::{ProtocolError, Ring};
use crate::devices::clients::ClientCounters;
use crate::devices::events::Events;
use crate::devices::limits::{Limiter, NetworkLimiters};
use crate::devices::{DeviceConfig, Links};
use crate::disk::{BlockBackend, DiskShape};
use crate::error::Result;
use crate::layout::Slot;
use crate::parts::{Parts, StatePart};
use crate::vm::Vm;

/// The host's resources from which devices are built. Each device takes out what is meant for it.
pub(in crate::devices) struct DeviceContext {
    pub vm: Arc<Vm>,
    pub events: Arc<Events>,
    pub links: Links,
    pub metadata: MetadataStore,
    pub network_limiters: NetworkLimiters,
    pub clients: ClientCounters,
    /// The disks that have no block device yet, in order, each with its rate limiter.
    pub disks: vec::IntoIter<(Arc<dyn BlockBackend>, Limiter)>,
}

/// One kind of virtio device: its whole life cycle, and its side of the virtio protocol.
///
/// A boot is a restore of the state at power-on, so there is only one way to build a device.
pub(in crate::devices) trait VirtioDevice: Sized + Send + 'static {
    /// The device type's number in the virtio specification.
    const ID: u32;
    /// How many virtqueues the device has, unless it overrides `queue_count`.
    const QUEUES: usize;
    /// Whether a saved machine without this device is malformed. A new device must leave it false,
    /// because older snapshots lack that device.
    const IS_REQUIRED: bool = false;

    /// The saved state of one device. It includes the transport's state, and names no host resource.
    type State: StatePart + Send + Sync + 'static;

    /// The state at power-on of each device of this kind that a new machine gets.
    fn power_on(config: &DeviceConfig, disks: &[DiskShape]) -> Vec<Self::State>;

    /// Whether the ACPI tables leave the device out, so that the guest never finds it.
    fn is_hidden(_config: &DeviceConfig) -> bool {
        false
    }

    /// Builds the device for `slot`, and hands back the transport's share of `state`.
    ///
    /// A clone waits for this call, so it should make few system calls and must not touch guest
    /// memory. Threads that it starts, and all other methods, run under a seccomp filter.
    fn restore(
        state: Self::State,
        slot: Slot,
        context: &mut DeviceContext,
    ) -> Result<(Self, TransportState)>;

    /// Called once after `restore`, for a device whose own threads must lock it to finish requests.
    fn set_handle(&mut self, _handle: Weak<Mutex<Mmio<Self>>>) {}

    /// Waits until the device has no request in flight, and returns false if `deadline` comes first.
    /// The caller then keeps the lock, which freezes the device. Only a device that does work
    /// outside its lock has anything to wait for.
    fn freeze(_mmio: &mut MutexGuard<'_, Mmio<Self>>, _deadline: Instant) -> bool {
        true
    }

    /// Returns the state of the frozen device, with `transport` in it.
    fn save(&self, transport: TransportState) -> Self::State;

    /// Appends one device's state to a machine's parts. Override it to store more than one part.
    fn push_parts(state: &Self::State, parts: &mut Parts) {
        parts.push(state);
    }

    /// Takes all that `push_parts` stored out of a machine's parts.
    fn take_parts(parts: &mut Parts) -> Result<Vec<Self::State>> {
        parts.take_all()
    }

    fn queue_count(&self) -> usize {
        Self::QUEUES
    }

    /// The feature bits that the device offers, without the transport's.
    fn features(&self) -> u64;

    /// The device's configuration space.
    fn config(&self) -> Vec<u8>;

    /// Handles the driver's write of one word of the configuration space.
    fn set_config(&mut self, _offset: u32, _value: u32) {}

    /// Does all work that needs no wait for the guest or for the host's I/O. It may be called at any
    /// time while the driver is ready. `features` are the bits that the driver has accepted.
    fn process_queues(&mut self, rings: &mut [Ring], features: u64) -> Result<(), ProtocolError>;

    /// Called when the driver resets the device, which must then forget all of the driver's buffers.
    fn reset(&mut self) {}

    /// Called when a descriptor that the device watches under `token` has become ready.
    /// `process_queues` follows.
    fn on_ready(&mut self, _token: u32) {}

    /// Called when the event thread starts, and whenever its timer fires. `process_queues` follows.
    /// `round` grows over time, so that waiters within the device can take turns at going first.
    fn on_timer(&mut self, _round: usize) {}
}
