//! The size of a machine: its memory and its number of vCPUs.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::memory::PAGE_SIZE;
use crate::parts::StatePart;

const MIB: u64 = 1 << 20;

/// A memory size and a vCPU count that are within mvm's limits. A clone inherits both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(u64, u32)", into = "(u64, u32)")]
pub struct MachineConfig {
    memory_mib: u32,
    cpus: u8,
}

/// How a machine is built on this host. The saved state does not have these options, so whoever restores
/// a machine must give them again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineOptions {
    /// Whether the guest is shown two threads for each core.
    pub has_smt: bool,
    /// Whether the RAM comes from the host's pool of 2 MiB pages.
    pub has_huge_pages: bool,
    /// Whether a guest boots in anonymous memory. A memfd counts against `RLIMIT_FSIZE`.
    #[serde(default)]
    pub avoids_memfd: bool,
}

impl MachineConfig {
    const MIN_MEMORY_MIB: u32 = 16;
    const MAX_MEMORY_MIB: u32 = 256 << 10;
    const MAX_CPUS: u8 = 32;

    /// Fails, with a message for the user, if either value is outside the limits.
    pub fn new(memory_bytes: u64, cpus: u32) -> Result<Self> {
        let (min, max) = (Self::MIN_MEMORY_MIB, Self::MAX_MEMORY_MIB);
        let memory_mib = u32::try_from(memory_bytes / MIB).unwrap_or(u32::MAX);
        let problem = match u8::try_from(cpus) {
            _ if memory_mib < min => format!("too little memory: a VM needs at least {min} MiB"),
            _ if memory_mib > max => format!("too much memory: a VM has at most {} GiB", max >> 10),
            _ if !memory_bytes.is_multiple_of(MIB) => {
                "a VM's memory must be a whole number of MiB".to_owned()
            }
            Ok(cpus @ 1..=Self::MAX_CPUS) => return Ok(Self { memory_mib, cpus }),
            _ => format!("a VM has 1 to {} vCPUs, not {cpus}", Self::MAX_CPUS),
        };
        Err(Error::Limit(problem))
    }

    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) * MIB
    }

    /// The size of the RAM in pages.
    pub fn pages(self) -> u32 {
        (self.memory_bytes() / PAGE_SIZE as u64).try_into().expect("memory is within the limit")
    }

    /// How wide a physical address must be to reach the end of the RAM.
    pub fn address_bits(self) -> u32 {
        let ends = crate::layout::ram_ranges(self.memory_bytes()).map(|(start, len)| start.0 + len);
        ends.max().unwrap_or(1).next_power_of_two().ilog2()
    }

    pub fn cpus(self) -> u8 {
        self.cpus
    }
}

impl TryFrom<(u64, u32)> for MachineConfig {
    type Error = Error;

    fn try_from((memory_bytes, cpus): (u64, u32)) -> Result<Self> {
        Self::new(memory_bytes, cpus)
    }
}

impl From<MachineConfig> for (u64, u32) {
    fn from(config: MachineConfig) -> Self {
        (config.memory_bytes(), config.cpus.into())
    }
}

impl StatePart for MachineConfig {
    const KIND: &str = "machine";
    const VERSION: u32 = 1;
}
