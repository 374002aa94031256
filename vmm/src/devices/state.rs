//! The saved state of all devices.

use serde::{Deserialize, Serialize};

use super::limits::RateLimits;
use super::mailbox::MailboxState;
use super::uart::UartState;
use super::virtio::balloon::{BalloonSettings, BalloonState, PoisonState};
use super::virtio::block::BlockState;
use super::virtio::mmio::TransportState;
use super::virtio::net::NetState;
use super::virtio::rng::RngState;
use super::virtio::vsock::VsockState;
use crate::disk::DiskShape;
use crate::error::Result;
use crate::layout::Slot;
use crate::state::Parts;

/// What a machine is booted with, besides its disks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceConfig {
    pub has_agent: bool,
    pub balloon: Option<BalloonSettings>,
    pub limits: RateLimits,
    /// Every machine has these devices, but its guest need not be told.
    pub hides_rng: bool,
    pub hides_vsock: bool,
    pub hides_net: bool,
}

impl DeviceConfig {
    /// The virtio devices that the guest is told of.
    pub(crate) fn slots(&self, disks: usize) -> Vec<Slot> {
        let fixed = [
            (Slot::RNG, self.hides_rng),
            (Slot::VSOCK, self.hides_vsock),
            (Slot::NET, self.hides_net),
        ];
        let fixed = fixed.into_iter().filter_map(|(slot, is_hidden)| (!is_hidden).then_some(slot));
        fixed.chain(Slot::disks().take(disks)).chain(self.balloon.map(|_| Slot::BALLOON)).collect()
    }
}

#[derive(Default)]
pub(crate) struct DevicesState {
    pub(super) uart: UartState,
    pub(super) rng: RngState,
    pub(super) vsock: VsockState,
    pub(super) net: NetState,
    pub(super) blocks: Vec<BlockState>,
    pub(super) mailbox: Option<MailboxState>,
    pub(super) balloon: Option<BalloonState>,
    pub(super) limits: RateLimits,
}

impl DevicesState {
    pub fn at_power_on(disks: Vec<DiskShape>, device_config: DeviceConfig) -> Self {
        let DeviceConfig { has_agent, balloon, limits, .. } = device_config;
        let balloon =
            balloon.map(|settings| BalloonState { settings, transport: TransportState::default() });
        let block = |shape| BlockState { shape, transport: TransportState::default() };
        let (blocks, mailbox) =
            (disks.into_iter().map(block).collect(), has_agent.then_some(MailboxState));
        Self { blocks, mailbox, balloon, limits, ..Self::default() }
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
        self.balloon.iter().for_each(|balloon| parts.push(balloon));
        self.balloon.iter().filter_map(BalloonState::poison).for_each(|part| parts.push(&part));
        if !self.limits.is_unlimited() {
            parts.push(&self.limits);
        }
    }

    pub fn take_from(parts: &mut Parts) -> Result<Self> {
        // It only repeats a feature bit that the balloon's transport has.
        parts.take_all::<PoisonState>()?;
        Ok(Self {
            uart: parts.take()?,
            rng: parts.take()?,
            vsock: parts.take()?,
            net: parts.take()?,
            blocks: parts.take_all()?,
            mailbox: parts.take_all()?.pop(),
            balloon: parts.take_all()?.pop(),
            limits: parts.take_all()?.pop().unwrap_or_default(),
        })
    }
}
