//! What the service asks of the handler: one request on each connection.

use std::ops::Add;
use std::time::Duration;

use mvm_store::{MapRoot, StoreConfig, Traffic};
use mvm_wire::Fd;
use serde::{Deserialize, Serialize};

use crate::Attachment;

pub(crate) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with `Opening`, until that is `Done`.
    OpenBases { store: StoreConfig, maps: Vec<MapRoot>, eager: bool },
    /// `counters` is what the VM has cost so far. A VM that is being served is left alone.
    Attach { vm: Attachment, counters: Counters },
    /// Answered with each VM's `VmStatus`, by its pid.
    Status,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Opening {
    Loading {
        done: u64,
        total: u64,
    },
    /// A read-only descriptor of each base.
    Done(Vec<Fd>, Counters),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub faults: u64,
    /// Read from the store on this VM's behalf. The disk cache and the base cost nothing.
    pub fetched_bytes: u64,
    pub store_requests: u64,
    /// For how long its oldest fault has been waiting. The next handler keeps to that deadline.
    pub waited: Duration,
}

impl From<&Traffic> for Counters {
    fn from(traffic: &Traffic) -> Self {
        Self {
            fetched_bytes: traffic.bytes(),
            store_requests: traffic.requests(),
            ..Self::default()
        }
    }
}

impl Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            faults: self.faults + other.faults,
            fetched_bytes: self.fetched_bytes + other.fetched_bytes,
            store_requests: self.store_requests + other.store_requests,
            waited: other.waited,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VmStatus {
    pub counters: Counters,
    /// Why the VM has been waiting for a page for long, if it has.
    pub stall: Option<String>,
}
