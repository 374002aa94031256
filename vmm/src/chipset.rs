//! The saved state of the interrupt controllers and of kvmclock, which KVM emulates in the kernel.
//!
//! There is no PIT or RTC. Guests keep time with kvmclock, the TSC and the local APIC's timer.

use kvm_bindings::kvm_irqchip;
use kvm_bindings::{KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use crate::cpu::TscReference;
use crate::error::{Context, Result};
use crate::parts::StatePart;

/// The two PICs, the I/O APIC and kvmclock.
#[derive(Serialize, Deserialize)]
pub(crate) struct ChipsetState {
    pub irqchips: [kvm_irqchip; 3],
    /// What kvmclock read at the moment when the first vCPU's TSC was saved.
    pub clock_ns: u64,
}

impl StatePart for ChipsetState {
    const KIND: &str = "chipset";
    const VERSION: u32 = 1;
}

impl ChipsetState {
    pub fn save(vm: &VmFd, clock_ns: u64) -> Result<Self> {
        let mut irqchips = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
            .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        for chip in &mut irqchips {
            vm.get_irqchip(chip).context("save an interrupt controller")?;
        }
        Ok(Self { irqchips, clock_ns })
    }

    /// Restores the clock and the controllers. Restore the vCPUs first, because the I/O APIC
    /// delivers its pending interrupts to them at once.
    pub fn restore(&self, vm: &VmFd, saved: &TscReference) -> Result<()> {
        saved.set_clock_ns(self.clock_ns)?;
        for chip in &self.irqchips {
            vm.set_irqchip(chip).context("restore an interrupt controller")?;
        }
        Ok(())
    }
}
