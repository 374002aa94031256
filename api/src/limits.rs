//! Rate limits for a VM's disks and network.

use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::present;

/// Each disk has its own buckets, and so has each direction of the network. A field that is left out
/// changes nothing, and null lifts its limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub disk_ops: Option<Option<RateLimit>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub disk_bytes: Option<Option<RateLimit>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub net_ops: Option<Option<RateLimit>>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub net_bytes: Option<Option<RateLimit>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub per_second: NonZeroU64,
    /// Without one, a second's worth.
    pub burst: Option<NonZeroU64>,
}
