//! The mailbox: an MMIO range from which the agent reads its VM's generation and metadata, and to
//! which it writes its command's exit status.
//!
//! The metadata comes this way because a socket would leave copies in the guest's kernel, where the
//! agent could not wipe them before a snapshot. The mailbox also works while no daemon runs.

use serde::{Deserialize, Serialize};

use super::PowerEvent;
use super::bus::{BusDevice, read_from};
use super::generation::Generation;
use crate::parts::StatePart;

/// The bytes that the agent reads: the generation id, the metadata's length, and the metadata.
pub(super) struct Mailbox(Vec<u8>);

/// An empty part whose presence says that the guest runs the agent. The content is not saved,
/// because each clone gets its own.
#[derive(Serialize, Deserialize)]
pub(super) struct MailboxState;

impl StatePart for MailboxState {
    const KIND: &str = "mailbox";
    const VERSION: u32 = 1;
}

impl Mailbox {
    pub fn new(generation: Generation, metadata: &[u8]) -> Self {
        Self([&generation.0[..], &metadata.len().to_le_bytes(), metadata].concat())
    }
}

impl BusDevice for Mailbox {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        read_from(&self.0, offset, data);
    }

    fn write(&mut self, offset: u64, data: &[u8]) -> Option<PowerEvent> {
        let (0, &[status]) = (offset, data) else { return None };
        Some(PowerEvent::Exit(status))
    }
}
