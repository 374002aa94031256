//! The saved state of a machine: all of it but its memory and its disks' content, as plain data.
//!
//! A snapshot stores it as its payload, in the format of [`crate::parts`].

use crate::chipset::ChipsetState;
use crate::cpu::{ARCH_CAPABILITIES, VcpuState, is_untouched};
use crate::devices::DevicesState;
use crate::error::Result;
use crate::parts::{Parts, from_bytes, to_bytes};
use crate::{CpuModel, DiskShape, MachineConfig, RateLimits};

/// Everything that a restore needs besides the content of the RAM and the disks.
pub struct MachineState {
    pub config: MachineConfig,
    pub cpu: CpuModel,
    pub(crate) vcpus: Vec<VcpuState>,
    pub(crate) chipset: ChipsetState,
    pub(crate) devices: DevicesState,
}

impl MachineState {
    /// Returns the stored form. Equal states give equal bytes, on which snapshot ids rely.
    pub fn encode(&self) -> Vec<u8> {
        let mut parts = Parts::default();
        parts.push(&self.config);
        parts.push(&self.cpu);
        self.vcpus.iter().for_each(|vcpu| parts.push(vcpu));
        parts.push(&self.chipset);
        self.devices.push_to(&mut parts);
        to_bytes(&parts)
    }

    /// Reads the stored form, and migrates older parts. The bytes come from a store, and are
    /// untrusted.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut parts: Parts = from_bytes(bytes)?;
        let config: MachineConfig = parts.take()?;
        let state = Self {
            config,
            cpu: parts.take()?,
            vcpus: (0..config.cpus()).map(|_| parts.take()).collect::<Result<_>>()?,
            chipset: parts.take()?,
            devices: DevicesState::take_from(&mut parts)?,
        };
        parts.finish().map(|()| state)
    }

    /// The size and the access mode of each disk, in the guest's order.
    pub fn disks(&self) -> Vec<DiskShape> {
        self.devices.disks()
    }

    pub fn limits(&self) -> &RateLimits {
        self.devices.limits()
    }

    /// Whether the guest runs mvm's agent.
    pub fn has_agent(&self) -> bool {
        self.devices.has_agent()
    }

    /// What the guest was told in `IA32_ARCH_CAPABILITIES`, if the state holds that MSR.
    pub fn arch_capabilities(&self) -> Option<u64> {
        self.vcpus.first()?.msr(ARCH_CAPABILITIES)
    }

    /// The MSRs whose saved values differ from their values at reset. A host that lacks one of them
    /// cannot run this machine.
    pub fn msrs_in_use(&self) -> impl Iterator<Item = u32> {
        let all = self.vcpus.iter().flat_map(|vcpu| &vcpu.msrs);
        all.filter(|&&msr| !is_untouched(msr)).map(|msr| msr.0)
    }
}
