//! The daemon itself.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The daemon, which is the process of `mvm serve`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ServerInfo {
    pub version: String,
    pub pid: u32,
    /// Whether a command started it. `mvm serve` takes the place of such a one.
    #[serde(default)]
    pub on_demand: bool,
    /// How long it waits for requests under way when it leaves.
    #[serde(default)]
    pub drain_timeout_ms: u64,
}

/// Unless a field is set, the VMs are put to sleep.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Shutdown {
    /// Leaves the VMs running.
    #[serde(default)]
    pub keep_vms: bool,
    /// Stops every VM, and discards its memory and files.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub discard: bool,
}

/// Anyone may read it, so it gives no causes.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub ok: bool,
    /// Any of `draining`, `config`, `kvm`, `userfaultfd`, `vmm` and `handler`.
    pub problems: Vec<String>,
}
