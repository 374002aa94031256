//! The virtio devices, which all use the MMIO transport.
//!
//! To add a device, write a module here that implements [`VirtioDevice`], and add one line to
//! `register_devices!` below. Booting, ACPI, events, freezing, saving and restoring all follow from
//! that line. `rng.rs` is the smallest example.
//!
//! A device and its transport share one lock. Any thread with work for the device takes that lock
//! and calls `Mmio::process_queues`: a vCPU after a notification, the event thread when a socket is
//! ready, or a disk's worker after a request. There is no ioeventfd or irqfd, so the thread that
//! holds the lock knows that no notification or interrupt is in flight. Only the registers that the
//! guest's interrupt handler uses lie outside that lock, in `interrupt.rs`.

pub(super) mod balloon_stats;
mod device;
mod interrupt;
pub(super) mod mmio;
#[cfg(any(test, feature = "fuzzing"))]
pub mod mock;
pub(super) mod registry;
mod ring;

#[cfg(test)]
mod tests;

pub(super) use self::device::{DeviceContext, VirtioDevice};
use self::registry::Registration;
use self::ring::{Chain, ProtocolError, Ring};

/// How many descriptors each virtqueue has at most.
const QUEUE_SIZE: u16 = 256;

/// Declares each device's module, and lists the device in `REGISTRY` with the slots that it may use.
macro_rules! register_devices {
    ($($module:ident::$device:ident => $slots:expr,)*) => {
        $(pub(super) mod $module;)*

        /// Every kind of virtio device, in the order in which their states are stored.
        const REGISTRY: &[Registration] = &[$(Registration::of::<$module::$device>($slots)),*];
    };
}

// A slot fixes a device's address and interrupt, and saved guests remember both. So never move a
// device. There are interrupts for the slots up to 17, so a new kind needs one of the disks' slots.
// Further network devices take those from the end.
register_devices! {
    rng::Rng => &[0],
    vsock::Vsock => &[1],
    net::Net => &net::SLOTS,
    block::Block => &[3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 15, 16, 17],
    balloon::Balloon => &[13],
}
