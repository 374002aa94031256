//! Firecracker's rate limiters, and their translation to the VMM's limits.

use mvm_vmm::{Limit, Rate};
use serde::{Deserialize, Serialize};

/// The `rate_limiter` of a drive, or of one direction of a network interface.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimiter {
    bandwidth: Option<TokenBucket>,
    ops: Option<TokenBucket>,
}

/// A bucket that gains `size` tokens in each `refill_time`. If either is zero, it limits nothing.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TokenBucket {
    size: u64,
    one_time_burst: Option<u64>,
    /// The period, in milliseconds.
    refill_time: u64,
}

impl RateLimiter {
    pub fn limit(limiter: Option<Self>) -> Limit {
        let Self { bandwidth, ops } = limiter.unwrap_or_default();
        Limit {
            operations: ops.and_then(TokenBucket::rate),
            bytes: bandwidth.and_then(TokenBucket::rate),
        }
    }

    /// Applies a `PATCH`. A bucket that `new` leaves out stays as it is.
    pub fn merge(old: Option<Self>, new: Option<Self>) -> Option<Self> {
        let both = old.zip(new).map(|(old, new)| Self {
            bandwidth: new.bandwidth.or(old.bandwidth),
            ops: new.ops.or(old.ops),
        });
        both.or(new).or(old)
    }
}

impl TokenBucket {
    fn rate(self) -> Option<Rate> {
        let (amount, period_ms) = (self.size.try_into().ok()?, self.refill_time.try_into().ok()?);
        Some(Rate { amount, period_ms, burst: amount, bonus: self.one_time_burst.unwrap_or(0) })
    }
}
