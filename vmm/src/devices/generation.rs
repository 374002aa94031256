//! The VMGenID device: a random number that is new in every clone, and an interrupt that announces
//! the change. Linux reseeds its random generator on that interrupt.
//!
//! The guest reads the number through MMIO. If it were in RAM, each restore would have to fault a
//! page in to write it.

use acpi_tables::{Aml, AmlSink, aml};
use serde::{Deserialize, Serialize};

use super::PowerEvent;
use super::bus::{BusDevice, read_from};
use crate::error::{Context, Result};
use crate::layout;
use crate::parts::StatePart;

/// The 128-bit generation id.
#[derive(Clone, Copy)]
pub(super) struct Generation(pub [u8; 16]);

/// An empty part, which says that the guest was told `layout::GENERATION_IRQ`. mvm 0.1.0 would raise
/// another line, and this part makes it refuse the snapshot.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct GenerationIrq;

impl StatePart for GenerationIrq {
    const KIND: &str = "generation-irq";
    const VERSION: u32 = 1;
}

impl GenerationIrq {
    /// The line of a guest whose state has this part or lacks it.
    pub fn number(part: Option<Self>) -> u32 {
        const IN_0_1_0: u32 = 23;
        part.map_or(IN_0_1_0, |Self| layout::GENERATION_IRQ)
    }
}

impl Generation {
    pub fn new() -> Result<Self> {
        let mut id = [0; 16];
        getrandom::fill(&mut id).map_err(std::io::Error::other).context("draw a generation id")?;
        Ok(Self(id))
    }

    /// Writes the device's entries in the ACPI namespace.
    pub fn describe(sink: &mut dyn AmlSink) {
        const CHANGED: u8 = 0x80;
        const PATH: &str = "\\_SB_.VGEN";
        let hid = aml::Name::new("_HID".into(), &"MVM0001");
        let cid = aml::Name::new("_CID".into(), &"VM_Gen_Counter");
        let ddn = aml::Name::new("_DDN".into(), &"VM_Gen_Counter");
        let address = aml::Package::new(vec![&layout::GENERATION, &aml::ZERO]);
        let address = aml::Name::new("ADDR".into(), &address);
        aml::Device::new(PATH.into(), vec![&hid, &cid, &ddn, &address]).to_aml_bytes(sink);

        // Hardware-reduced ACPI has its events come through a generic event device.
        let hid = aml::Name::new("_HID".into(), &"ACPI0013");
        let irq = aml::Interrupt::new(true, true, false, false, layout::GENERATION_IRQ);
        let crs = aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&irq]));
        let path = aml::Path::new(PATH);
        let notify = aml::Notify::new(&path, &CHANGED);
        let on_event = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
        aml::Device::new("_SB_.GED_".into(), vec![&hid, &crs, &on_event]).to_aml_bytes(sink);
    }
}

impl BusDevice for Generation {
    fn read(&mut self, offset: u64, data: &mut [u8]) {
        read_from(&self.0, offset, data);
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Option<PowerEvent> {
        None
    }
}
