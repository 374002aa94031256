use std::num::NonZeroU64;

use mvm_vmm::{Limit, Rate, RateLimits};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::given;

const SECOND_MS: NonZeroU64 = NonZeroU64::new(1000).unwrap();

/// Each disk has its own buckets, and so has each direction of the network. A field that is left out
/// changes nothing, and null lifts its limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub disk_ops: Option<Option<RateLimit>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub disk_bytes: Option<Option<RateLimit>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub net_ops: Option<Option<RateLimit>>,
    #[serde(deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    pub net_bytes: Option<Option<RateLimit>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub per_second: NonZeroU64,
    /// Without one, a second's worth.
    pub burst: Option<NonZeroU64>,
}

impl Limits {
    /// What `old` becomes in a machine with so many disks.
    pub(crate) fn over(self, old: &RateLimits, disks: usize) -> RateLimits {
        let rate = |RateLimit { per_second, burst }| Rate {
            amount: per_second,
            period_ms: SECOND_MS,
            burst: burst.unwrap_or(per_second),
            bonus: 0,
        };
        let change = |old: Limit, [operations, bytes]: [Option<Option<RateLimit>>; 2]| Limit {
            operations: operations.map_or(old.operations, |new| new.map(rate)),
            bytes: bytes.map_or(old.bytes, |new| new.map(rate)),
        };
        let disk = change(
            old.disks.first().copied().unwrap_or_default(),
            [self.disk_ops, self.disk_bytes],
        );
        let net = change(old.to_guest, [self.net_ops, self.net_bytes]);
        RateLimits { disks: vec![disk; disks], to_guest: net, from_guest: net }
    }

    /// Those that `over` has set.
    pub(crate) fn of(limits: &RateLimits) -> Self {
        let (disk, net) = (limits.disks.first().copied().unwrap_or_default(), limits.to_guest);
        let [disk_ops, disk_bytes, net_ops, net_bytes] =
            [disk.operations, disk.bytes, net.operations, net.bytes].map(|rate| {
                rate.map(|it| Some(RateLimit { per_second: it.amount, burst: Some(it.burst) }))
            });
        Self { disk_ops, disk_bytes, net_ops, net_bytes }
    }

    pub(crate) fn check(self, disks: usize) -> Result<Self, crate::Error> {
        if disks == 0 && self.disk_ops.flatten().or(self.disk_bytes.flatten()).is_some() {
            return Err(crate::Error::Invalid("the VM has no disk to limit".to_owned()));
        }
        Ok(self)
    }
}
