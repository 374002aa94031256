//! The saved state of all devices.

use super::mailbox::MailboxState;
use super::uart::UartState;
use super::virtio::block::BlockState;
use super::virtio::mmio::TransportState;
use super::virtio::net::NetState;
use super::virtio::rng::RngState;
use super::virtio::vsock::VsockState;
use crate::disk::{Disk, DiskShape};
use crate::error::Result;
use crate::state::Parts;

#[derive(Default)]
pub(crate) struct DevicesState {
    pub(super) uart: UartState,
    pub(super) rng: RngState,
    pub(super) vsock: VsockState,
    pub(super) net: NetState,
    pub(super) blocks: Vec<BlockState>,
    pub(super) mailbox: Option<MailboxState>,
}

impl DevicesState {
    pub fn at_power_on(disks: &[Disk], has_agent: bool) -> Self {
        let block =
            |disk: &Disk| BlockState { shape: disk.shape(), transport: TransportState::default() };
        let (blocks, mailbox) =
            (disks.iter().map(block).collect(), has_agent.then_some(MailboxState));
        Self { blocks, mailbox, ..Self::default() }
    }

    pub fn disks(&self) -> Vec<DiskShape> {
        self.blocks.iter().map(|block| block.shape).collect()
    }

    pub fn has_agent(&self) -> bool {
        self.mailbox.is_some()
    }

    pub fn push_to(&self, parts: &mut Parts) {
        parts.push(&self.uart);
        parts.push(&self.rng);
        parts.push(&self.vsock);
        parts.push(&self.net);
        self.blocks.iter().for_each(|block| parts.push(block));
        self.mailbox.iter().for_each(|mailbox| parts.push(mailbox));
    }

    pub fn take_from(parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            uart: parts.take()?,
            rng: parts.take()?,
            vsock: parts.take()?,
            net: parts.take()?,
            blocks: parts.take_all()?,
            mailbox: parts.take_all()?.pop(),
        })
    }
}
