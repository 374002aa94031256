//! virtio-rng: gives the guest random bytes from the host's generator.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::mmio::TransportState;
use super::{DeviceContext, ProtocolError, Ring, VirtioDevice};
use crate::devices::DeviceConfig;
use crate::devices::limits::Limiter;
use crate::disk::DiskShape;
use crate::error::Result;
use crate::layout::Slot;
use crate::parts::StatePart;

/// The most bytes that one request gets.
const MAX_REQUEST: usize = 4096;

/// The device, which has only its rate limiter.
pub(in crate::devices) struct Rng(Limiter);

/// The saved state, which is only the transport's.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::devices) struct RngState(TransportState);

impl StatePart for RngState {
    const KIND: &str = "virtio-rng";
    const VERSION: u32 = 1;
}

impl VirtioDevice for Rng {
    const ID: u32 = VIRTIO_ID_RNG;
    const QUEUES: usize = 1;
    const IS_REQUIRED: bool = true;

    type State = RngState;

    fn power_on(_: &DeviceConfig, _: &[DiskShape]) -> Vec<RngState> {
        vec![RngState::default()]
    }

    fn is_hidden(config: &DeviceConfig) -> bool {
        config.hides_rng
    }

    fn restore(
        state: RngState,
        _: Slot,
        context: &mut DeviceContext,
    ) -> Result<(Self, TransportState)> {
        Ok((Self(Limiter::new(context.links.entropy_limit, &context.events)), state.0))
    }

    fn save(&self, transport: TransportState) -> RngState {
        RngState(transport)
    }

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn process_queues(&mut self, rings: &mut [Ring], _: u64) -> Result<(), ProtocolError> {
        let ring = &mut rings[0];
        while self.0.has_tokens()
            && let Some(chain) = ring.pop()?
        {
            let mut bytes = vec![0; chain.writable.len().min(MAX_REQUEST)];
            self.0.charge(bytes.len());
            getrandom::fill(&mut bytes).map_err(|_| ProtocolError)?;
            chain.writable.write(ring.memory, 0, &bytes)?;
            ring.add_used(&[(chain.head, bytes.len())])?;
        }
        Ok(())
    }
}
