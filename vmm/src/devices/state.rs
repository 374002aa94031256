//! The saved state of all devices, and the settings from which a new machine's state is made.

use serde::{Deserialize, Serialize};

use super::generation::{Generation, GenerationIrq};
use super::keyboard::{Keyboard, KeyboardState};
use super::limits::RateLimits;
use super::mailbox::MailboxState;
use super::uart::{Uart, UartState};
use super::virtio::balloon::BalloonSettings;
use super::virtio::block::Block;
use super::virtio::mmio;
use super::virtio::registry::{self, VirtioStates};
use crate::MsrChange;
use crate::disk::DiskShape;
use crate::error::Result;
use crate::parts::Parts;

/// Which devices a machine boots with, besides its disks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceConfig {
    /// Whether the guest runs the agent, and so gets a mailbox.
    pub has_agent: bool,
    pub balloon: Option<BalloonSettings>,
    pub limits: RateLimits,
    /// Every machine has an rng, a vsock and a network device. These three flags leave them out of
    /// the ACPI tables, so that the guest does not find them.
    pub hides_rng: bool,
    pub hides_vsock: bool,
    pub hides_net: bool,
    /// How many network devices there are besides the first. Each takes the slot of a disk.
    #[serde(default)]
    pub more_interfaces: usize,
    /// How often the guest is asked for the balloon's statistics, in seconds. With 0 it has none.
    #[serde(default)]
    pub balloon_stats_interval: u32,
    #[serde(default)]
    pub has_keyboard: bool,
    /// What is changed in each vCPU before it first runs.
    #[serde(default)]
    pub msr_changes: Vec<MsrChange>,
}

impl DeviceConfig {
    /// The devices' entries in the ACPI namespace.
    pub(crate) fn describe(&self, disks: &[DiskShape]) -> Vec<u8> {
        let mut aml = Vec::new();
        Uart::describe(&mut aml);
        Generation::describe(&mut aml);
        if self.has_keyboard {
            Keyboard::describe(&mut aml);
        }
        registry::visible_slots(self, disks)
            .into_iter()
            .for_each(|it| mmio::describe(it, &mut aml));
        aml
    }
}

/// The saved state of every device of a machine.
pub(crate) struct DevicesState {
    pub(super) uart: UartState,
    pub(super) virtio: VirtioStates,
    pub(super) mailbox: Option<MailboxState>,
    pub(super) keyboard: Option<KeyboardState>,
    pub(super) generation_irq: Option<GenerationIrq>,
    pub(super) limits: RateLimits,
}

impl DevicesState {
    pub fn limits(&self) -> &RateLimits {
        &self.limits
    }

    /// The state with which a new machine boots.
    pub fn at_power_on(disks: &[DiskShape], config: DeviceConfig) -> Self {
        Self {
            uart: UartState::default(),
            virtio: VirtioStates::at_power_on(&config, disks),
            mailbox: config.has_agent.then_some(MailboxState),
            keyboard: config.has_keyboard.then(KeyboardState::default),
            generation_irq: Some(GenerationIrq),
            limits: config.limits,
        }
    }

    pub fn disks(&self) -> Vec<DiskShape> {
        self.virtio.all::<Block>().map(|block| block.shape).collect()
    }

    pub fn has_agent(&self) -> bool {
        self.mailbox.is_some()
    }

    /// Appends the devices' parts to a machine's.
    pub fn push_to(&self, parts: &mut Parts) {
        parts.push(&self.uart);
        self.virtio.push_to(parts, false);
        self.mailbox.iter().for_each(|mailbox| parts.push(mailbox));
        self.virtio.push_to(parts, true);
        self.keyboard.iter().for_each(|keyboard| parts.push(keyboard));
        self.generation_irq.iter().for_each(|marker| parts.push(marker));
        if !self.limits.is_unlimited() {
            parts.push(&self.limits);
        }
    }

    /// Takes the devices' parts out of a machine's, in whatever order they were stored.
    pub fn take_from(parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            uart: parts.take()?,
            virtio: VirtioStates::take_from(parts)?,
            mailbox: parts.take_all()?.pop(),
            keyboard: parts.take_all()?.pop(),
            generation_irq: parts.take_all()?.pop(),
            limits: parts.take_all()?.pop().unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::parts::to_bytes;

    /// The parts of a machine with an agent, two disks and a balloon.
    fn parts_at_power_on() -> Parts {
        let balloon =
            BalloonSettings { pages: 5, deflate_on_oom: true, free_page_reporting: false };
        let config =
            DeviceConfig { has_agent: true, balloon: Some(balloon), ..DeviceConfig::default() };
        let disks =
            [DiskShape { pages: 8, read_only: true }, DiskShape { pages: 9, read_only: false }];
        let mut parts = Parts::default();
        DevicesState::at_power_on(&disks, config).push_to(&mut parts);
        parts
    }

    #[test]
    fn the_parts_have_the_order_and_the_bytes_of_the_released_format() {
        let with_transport = |own: &[u8]| [own, &[0; 7][..]].concat();
        let expected = [
            ("virtio-rng", with_transport(&[])),
            ("virtio-vsock", vec![0; 9]),
            ("virtio-net", with_transport(&[])),
            ("virtio-blk", with_transport(&[8, 1])),
            ("virtio-blk", with_transport(&[9, 0])),
            ("mailbox", Vec::new()),
            ("virtio-balloon", with_transport(&[5, 1, 0])),
            ("generation-irq", Vec::new()),
        ];
        let parts = parts_at_power_on();
        let found: Vec<_> =
            parts.0.iter().map(|part| (part.kind.as_str(), part.data.to_vec())).collect();
        assert_eq!((found[0].0, &found[1..]), ("uart", &expected[..]));
        assert!(parts.0.iter().all(|part| part.version == 1));

        let mut again = Parts::default();
        DevicesState::take_from(&mut parts_at_power_on()).unwrap().push_to(&mut again);
        assert_eq!(to_bytes(&again), to_bytes(&parts));
    }

    #[test]
    fn each_network_device_keeps_its_state() {
        let config = DeviceConfig { more_interfaces: 7, ..DeviceConfig::default() };
        let (mut parts, mut again) = <(Parts, Parts)>::default();
        DevicesState::at_power_on(&[], config).push_to(&mut parts);
        let interfaces = parts.0.iter_mut().filter(|part| part.kind == "virtio-net");
        interfaces.zip(1..).for_each(|(part, status)| part.data[0] = status);
        let stored = to_bytes(&parts);
        DevicesState::take_from(&mut parts).unwrap().push_to(&mut again);
        assert_eq!(to_bytes(&again), stored);
    }

    #[test]
    fn a_state_that_lacks_a_required_device_or_has_one_twice_is_malformed() {
        let mut lacking = parts_at_power_on();
        lacking.0.retain(|part| part.kind != "virtio-net");
        let mut doubled = parts_at_power_on();
        doubled
            .0
            .extend(parts_at_power_on().0.into_iter().filter(|it| it.kind == "virtio-balloon"));
        for mut parts in [lacking, doubled] {
            assert!(matches!(DevicesState::take_from(&mut parts), Err(Error::BadState(_))));
        }
    }
}
