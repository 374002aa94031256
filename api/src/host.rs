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

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Shutdown {
    #[serde(default)]
    pub keep_vms: bool,
}

/// Anyone may read it, so it gives no causes.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub ok: bool,
    /// Any of `draining`, `config`, `kvm`, `userfaultfd`, `vmm` and `handler`.
    pub problems: Vec<String>,
}
