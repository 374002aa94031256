//! What the service asks of the handler: one request on each connection.

use std::ops::Add;
use std::time::Duration;

use mvm_store::{MapRoot, StoreConfig, Traffic};
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with `Opening`, until that is `Done`.
    OpenBase { source: Source, eager: bool },
    /// Comes with the descriptors of an [`crate::Attachment`]. A VM that is being served is left alone.
    Attach(Terms),
    /// Answered with each VM's `VmStatus`, by its pid.
    Status,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Opening {
    Loading {
        done: u64,
        total: u64,
    },
    /// Comes with a read-only descriptor of the base.
    Done(Counters),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Terms {
    pub pid: u32,
    pub source: Source,
    pub address: u64,
    pub fault_timeout: Duration,
    /// What the VM had cost before this handler.
    pub counters: Counters,
}

/// Where a VM's memory comes from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    pub store: StoreConfig,
    pub map: MapRoot,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub faults: u64,
    /// Read from the store on this VM's behalf. The disk cache and the base cost nothing.
    pub fetched_bytes: u64,
    pub store_requests: u64,
}

impl From<&Traffic> for Counters {
    fn from(traffic: &Traffic) -> Self {
        Self { faults: 0, fetched_bytes: traffic.bytes(), store_requests: traffic.requests() }
    }
}

impl Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            faults: self.faults + other.faults,
            fetched_bytes: self.fetched_bytes + other.fetched_bytes,
            store_requests: self.store_requests + other.store_requests,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VmStatus {
    pub counters: Counters,
    /// Why the VM has been waiting for a page for long, if it has.
    pub stall: Option<String>,
}
