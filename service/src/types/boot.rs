use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a kernel is entered. `auto` takes PVH if the kernel has that entry and is not Linux.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BootProtocol {
    #[default]
    Auto,
    Linux,
    Pvh,
}

impl FromStr for BootProtocol {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "linux" => Ok(Self::Linux),
            "pvh" => Ok(Self::Pvh),
            _ => Err("it is one of auto, linux and pvh"),
        }
    }
}

impl From<BootProtocol> for mvm_vmm::BootProtocol {
    fn from(protocol: BootProtocol) -> Self {
        match protocol {
            BootProtocol::Auto => Self::Auto,
            BootProtocol::Linux => Self::Linux,
            BootProtocol::Pvh => Self::Pvh,
        }
    }
}
