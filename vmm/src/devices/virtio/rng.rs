//! virtio-rng: bytes from the host's generator.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::mmio::TransportState;
use super::{ProtocolError, Ring, VirtioDevice};
use crate::state::StatePart;

const MAX_REQUEST: usize = 4096;

pub(in crate::devices) struct Rng;

#[derive(Default, Serialize, Deserialize)]
pub(in crate::devices) struct RngState(pub TransportState);

impl StatePart for RngState {
    const KIND: &str = "virtio-rng";
    const VERSION: u32 = 1;
}

impl VirtioDevice for Rng {
    const ID: u32 = VIRTIO_ID_RNG;
    const QUEUES: usize = 1;

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn process_queues(&mut self, rings: &mut [Ring], _: u64) -> Result<(), ProtocolError> {
        let ring = &mut rings[0];
        while let Some(chain) = ring.pop()? {
            let mut bytes = vec![0; chain.writable.len().min(MAX_REQUEST)];
            getrandom::fill(&mut bytes).map_err(|_| ProtocolError)?;
            chain.writable.write(ring.memory, 0, &bytes)?;
            ring.add_used(&[(chain.head, bytes.len())])?;
        }
        Ok(())
    }

    fn reset(&mut self) {}
}
