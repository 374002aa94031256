//! Services, which are HTTP proxies that start VMs of a snapshot on demand.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{MAX_COUNT, Name, Net, Prefetch, SnapshotId, present};

/// The most requests that one VM of a service may have at once.
pub const MAX_CONCURRENCY: u32 = 10_000;
/// The longest that a service's queue may be.
pub const MAX_QUEUE: u32 = 10_000;

// It may hold secrets, so it has no `Debug`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateService {
    pub name: Name,
    pub snapshot: Name,
    /// Where the guest's HTTP server listens.
    pub port: u16,
    /// `ADDRESS:PORT` on the host. Port 0 picks a free one.
    pub listen: SocketAddr,
    /// The load balancers whose `Forwarded` and `X-Forwarded-*` headers reach the guest.
    #[serde(default)]
    pub trusted_proxies: Vec<AddressRange>,
    /// A path that each pooled VM is asked for before it is paused.
    pub warm: Option<String>,
    #[serde(default)]
    pub prefetch: Prefetch,
    pub net: Option<Net>,
    #[serde(default)]
    pub allow: Vec<String>,
    pub metadata_base64: Option<String>,
    pub ready_timeout_ms: Option<u64>,
    pub hook_timeout_ms: Option<u64>,
    pub fault_timeout_ms: Option<u64>,
    /// Puts a VM to sleep once it has been idle for this long. The next request wakes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sleep_after_ms: Option<u64>,
    #[serde(flatten)]
    pub scaling: ScalingChange,
}

/// What is left out stays as it is.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpdateService {
    pub snapshot: Option<Name>,
    pub port: Option<u16>,
    pub metadata_base64: Option<String>,
    /// Replaces the whole list.
    pub trusted_proxies: Option<Vec<AddressRange>>,
    #[serde(flatten)]
    pub scaling: ScalingChange,
}

/// An IPv4 or IPv6 address, or a range as `ADDRESS/PREFIX`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct AddressRange(#[schemars(with = "String")] IpNet);

impl AddressRange {
    /// An IPv4 client of a listener on `[::]` has an IPv4-mapped address, which counts as IPv4.
    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address.to_canonical())
    }
}

impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let single = text.trim().parse().map(|address: IpAddr| address.to_canonical().into());
        single.or_else(|_| text.trim().parse()).map(Self).map_err(|_| {
            format!("{text:?} is no address or range; write it like 10.0.0.7 or 10.0.0.0/8")
        })
    }
}

impl TryFrom<String> for AddressRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The fields of `Scaling` that are to change. Null lifts the last two limits.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(description = "")]
pub struct ScalingChange {
    #[schemars(range(max = MAX_COUNT))]
    pub pool: Option<u32>,
    #[schemars(range(min = 1, max = MAX_CONCURRENCY))]
    pub concurrency: Option<u32>,
    #[schemars(range(min = 1, max = MAX_COUNT))]
    pub max_vms: Option<u32>,
    #[schemars(range(max = MAX_QUEUE))]
    pub queue: Option<u32>,
    pub idle_timeout_ms: Option<u64>,
    pub queue_timeout_ms: Option<u64>,
    pub response_timeout_ms: Option<u64>,
    /// With 1, each request has a fresh VM. Null lifts the limit.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub requests_per_vm: Option<Option<u64>>,
    /// Null lifts the limit.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub max_age_ms: Option<Option<u64>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Scaling {
    /// How many VMs are kept restored and paused. They do not count towards `max_vms`.
    pub pool: u32,
    /// How many requests a VM has at once.
    pub concurrency: u32,
    pub max_vms: u32,
    /// How many requests may wait beyond what `max_vms` VMs could take.
    pub queue: u32,
    pub idle_timeout_ms: u64,
    /// How long a request may wait for a VM, its start included.
    pub queue_timeout_ms: u64,
    /// How long a VM may take to begin its response.
    pub response_timeout_ms: u64,
    pub requests_per_vm: Option<u64>,
    pub max_age_ms: Option<u64>,
}

impl Default for Scaling {
    fn default() -> Self {
        Self {
            pool: 0,
            concurrency: 1,
            max_vms: 100,
            queue: 1000,
            idle_timeout_ms: 60_000,
            queue_timeout_ms: 60_000,
            response_timeout_ms: 300_000,
            requests_per_vm: None,
            max_age_ms: None,
        }
    }
}

impl ScalingChange {
    /// Returns `old` with these changes.
    pub fn apply_to(self, old: Scaling) -> Scaling {
        Scaling {
            pool: self.pool.unwrap_or(old.pool),
            concurrency: self.concurrency.unwrap_or(old.concurrency),
            max_vms: self.max_vms.unwrap_or(old.max_vms),
            queue: self.queue.unwrap_or(old.queue),
            idle_timeout_ms: self.idle_timeout_ms.unwrap_or(old.idle_timeout_ms),
            queue_timeout_ms: self.queue_timeout_ms.unwrap_or(old.queue_timeout_ms),
            response_timeout_ms: self.response_timeout_ms.unwrap_or(old.response_timeout_ms),
            requests_per_vm: self.requests_per_vm.unwrap_or(old.requests_per_vm),
            max_age_ms: self.max_age_ms.unwrap_or(old.max_age_ms),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ServiceInfo {
    pub name: Name,
    pub snapshot: Name,
    pub snapshot_id: SnapshotId,
    pub port: u16,
    pub listen: SocketAddr,
    #[serde(default)]
    pub trusted_proxies: Vec<AddressRange>,
    #[serde(flatten)]
    pub scaling: Scaling,
    #[serde(flatten)]
    pub load: Load,
    /// How many VMs wait in its pool.
    pub pooled: usize,
    /// Why it does not listen, or why the last start of a VM failed.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Load {
    /// Those that are starting or stopping included.
    pub vms: usize,
    /// Requests that a VM is answering, and open WebSockets.
    pub active: usize,
    /// Requests that have no VM yet.
    pub waiting: usize,
}
