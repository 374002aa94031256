//! virtio devices, on the MMIO transport.
//!
//! A device and its transport share one lock, and whoever has news for it calls `Mmio::process_queues`: a
//! vCPU for a notification, the event thread for a socket, a disk's worker for a finished request.
//! There is no ioeventfd or irqfd, so whoever holds the lock knows that nothing is on its way.

pub(super) mod balloon;
pub(super) mod block;
pub(super) mod mmio;
#[cfg(any(test, feature = "fuzzing"))]
pub mod mock;
pub(super) mod net;
mod ring;
pub(super) mod rng;
pub(super) mod vsock;

#[cfg(test)]
mod tests;

use self::ring::{Chain, ProtocolError, Ring};

const QUEUE_SIZE: u16 = 256;

pub(super) trait VirtioDevice: Send + 'static {
    const ID: u32;
    const QUEUES: usize;

    /// Its own feature bits, without the transport's.
    fn features(&self) -> u64;

    fn config(&self) -> Vec<u8>;

    /// Does all that can be done without waiting for the guest or the host's I/O. It may be called
    /// at any time while the driver is ready. `features` are those that the driver has accepted.
    fn process_queues(&mut self, rings: &mut [Ring], features: u64) -> Result<(), ProtocolError>;

    /// The driver has let go of all its buffers.
    fn reset(&mut self);
}
