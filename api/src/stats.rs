//! What a VM uses of its host.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Name;

/// One reading of a VM. The totals count from the start of its current process.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct VmStats {
    pub name: Name,
    pub time: String,
    /// Its use of the CPU since the previous reading. 100 is one core.
    pub cpu_percent: f64,
    pub cpu_ms: u64,
    /// The host's memory that it holds for itself.
    pub memory_used_bytes: u64,
    /// The memory that it maps besides, and shares with its snapshot's other clones or its forks.
    pub memory_shared_bytes: u64,
    /// The size of its RAM.
    pub memory_bytes: u64,
    /// It is left out while the VMM has not answered.
    #[serde(flatten)]
    pub io: Option<IoStats>,
}

/// The traffic of a VM's network device and published ports, and of its disks.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct IoStats {
    pub net_received_bytes: u64,
    pub net_sent_bytes: u64,
    pub disk_read_bytes: u64,
    pub disk_written_bytes: u64,
}
