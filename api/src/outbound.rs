//! What a guest may reach, and the secrets that the host adds to its requests.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `out` opens all public addresses, and `restricted` only what `allow` lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Net {
    None,
    Out,
    Restricted,
}

impl FromStr for Net {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "none" => Ok(Self::None),
            "out" => Ok(Self::Out),
            "restricted" => Ok(Self::Restricted),
            _ => Err("it is one of none, out and restricted"),
        }
    }
}

impl fmt::Display for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A header that the host sets in the guest's HTTPS requests to a domain. The guest never has its value.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BoundSecret {
    /// A host name, or `*.` and a domain.
    pub domain: String,
    pub header: String,
    pub value: String,
}

impl fmt::Debug for BoundSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoundSecret").field("domain", &self.domain).finish_non_exhaustive()
    }
}

/// New rules for a VM that has outbound access. Each field that is given replaces the old value.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpdateOutbound {
    pub net: Option<Net>,
    pub allow: Option<Vec<String>>,
    pub deny: Option<Vec<String>>,
    pub secrets: Option<Vec<BoundSecret>>,
}

/// The rules of a VM that has outbound access.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct OutboundInfo {
    pub net: Net,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub secrets: Vec<SecretInfo>,
}

/// A bound secret, without its value.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecretInfo {
    pub domain: String,
    pub header: String,
}
