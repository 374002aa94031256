use mvm_vmm::{Limit, Rate};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimiter {
    bandwidth: Option<TokenBucket>,
    ops: Option<TokenBucket>,
}

/// With a size or a time of zero, it limits nothing.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TokenBucket {
    size: u64,
    one_time_burst: Option<u64>,
    /// In milliseconds.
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

    /// A bucket that `new` leaves out stays.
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
