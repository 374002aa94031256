//! The body of `/machine-config`.

use anyhow::{Result, ensure};
use mvm_vmm::{MachineConfig, MachineOptions, PAGE_SIZE};
use serde::{Deserialize, Serialize};

use super::cpu::StaticTemplate;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MachineSettings {
    vcpu_count: u32,
    mem_size_mib: u32,
    #[serde(default)]
    smt: bool,
    /// It has no effect, because mvm always tracks writes.
    #[serde(default)]
    track_dirty_pages: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) cpu_template: Option<StaticTemplate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub huge_pages: Option<HugePages>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HugePages {
    None,
    #[serde(rename = "2M")]
    TwoMib,
}

impl Default for MachineSettings {
    fn default() -> Self {
        let (smt, track_dirty_pages, cpu_template, huge_pages) = Default::default();
        Self { vcpu_count: 1, mem_size_mib: 128, smt, track_dirty_pages, cpu_template, huge_pages }
    }
}

impl MachineSettings {
    /// Fails if a setting is out of range, or does not fit another.
    pub fn config(&self) -> Result<MachineConfig> {
        let Self { vcpu_count, mem_size_mib, smt, .. } = *self;
        ensure!(
            !smt || vcpu_count == 1 || vcpu_count.is_multiple_of(2),
            "with smt, vcpu_count must be 1 or even"
        );
        ensure!(
            !self.options().has_huge_pages || mem_size_mib.is_multiple_of(2),
            "with huge_pages, mem_size_mib must be even"
        );
        Ok(MachineConfig::new(u64::from(mem_size_mib) << 20, vcpu_count)?)
    }

    pub fn options(&self) -> MachineOptions {
        let has_huge_pages = self.huge_pages == Some(HugePages::TwoMib);
        MachineOptions { has_smt: self.smt, has_huge_pages, avoids_memfd: false }
    }

    /// Converts a balloon's size to pages. Fails if it is larger than the memory.
    pub fn balloon_pages(&self, amount_mib: u32) -> Result<u32> {
        ensure!(
            amount_mib <= self.mem_size_mib,
            "the balloon's amount_mib is more than mem_size_mib"
        );
        Ok(u32::try_from((u64::from(amount_mib) << 20) / PAGE_SIZE as u64)?)
    }
}
