//! The CPU model that a guest is shown, and what this host can offer.

use serde::{Deserialize, Serialize};

use super::{CpuidLeaf, Register, cpuid, msr};
use crate::error::{Context, Result};
use crate::parts::StatePart;
use crate::vm::{create_vm, open_kvm};

/// The CPUID, MSRs and TSC rate that a guest may rely on. They are fixed at boot, and every clone
/// inherits them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuModel {
    pub cpuid: Vec<CpuidLeaf>,
    /// The MSRs that a snapshot holds.
    pub msrs: Vec<u32>,
    pub tsc_khz: u32,
}

impl StatePart for CpuModel {
    const KIND: &str = "cpu-model";
    const VERSION: u32 = 1;
}

impl CpuModel {
    /// The model with all that this host can offer. Finding it creates a VM, so keep the result.
    pub fn of_host() -> Result<Self> {
        let kvm = open_kvm()?;
        let vm = create_vm(&kvm)?;
        vm.create_irq_chip().context("create the interrupt controller")?;
        let vcpu = vm.create_vcpu(0).context("create a vCPU")?;
        let cpuid = cpuid::of_host(&kvm)?;
        vcpu.set_cpuid2(&cpuid::for_vcpu(&cpuid, 0, 1, false)?).context("set the CPUID")?;
        let tsc_khz = vcpu.get_tsc_khz().context("read the TSC's rate")?;
        Ok(Self { msrs: msr::saveable(&kvm, &vcpu)?, cpuid, tsc_khz })
    }

    /// Whether this host can run a guest's TSC at a rate other than its own.
    pub fn host_scales_tsc() -> Result<bool> {
        Ok(open_kvm()?.check_extension(kvm_ioctls::Cap::TscControl))
    }

    /// Whether this host's KVM has the `KVM_CAP_*` with this number.
    pub fn host_has_capability(number: u32) -> Result<bool> {
        Ok(open_kvm()?.check_extension_raw(number.into()) > 0)
    }

    /// What `IA32_ARCH_CAPABILITIES` reads as in a guest that boots on this host, or else zero.
    pub fn host_arch_capabilities() -> Result<u64> {
        msr::of_host(&open_kvm()?, msr::ARCH_CAPABILITIES)
    }

    /// Whether the model's TSC rate equals `khz`, within KVM's own tolerance for calibration
    /// errors.
    pub fn has_tsc_rate(&self, khz: u32) -> bool {
        u64::from(self.tsc_khz.abs_diff(khz)) * 1_000_000 < u64::from(khz) * 250
    }

    /// One register of a CPUID leaf, or zero if the model has no such leaf.
    pub fn register(&self, leaf: u32, subleaf: u32, register: Register) -> u32 {
        let found = self.cpuid.iter().find(|entry| entry.is(leaf, subleaf));
        found.map_or(0, |entry| entry.registers[register as usize])
    }

    /// The vendor string, such as `GenuineIntel`.
    pub fn vendor(&self) -> String {
        let words = [Register::Ebx, Register::Edx, Register::Ecx];
        let bytes = words.map(|register| self.register(0, 0, register).to_le_bytes());
        bytes.as_flattened().escape_ascii().to_string()
    }

    pub fn physical_address_bits(&self) -> u32 {
        self.register(0x8000_0008, 0, Register::Eax) & 0xff
    }
}
