//! What a pool or a service is told to be. This is what its file holds.

use std::net::SocketAddr;
use std::sync::Arc;

use mvm_api::{AddressRange, Instance, Scaling};
use mvm_runtime::StandbySpec;
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub(crate) struct PoolSpec {
    /// How its VMs are made. An update that changes this makes a new `Arc`, so pointers can be compared.
    pub standby: Arc<StandbySpec>,
    /// How many VMs it keeps ready.
    pub size: u32,
    /// The rest of a service's settings, if the pool belongs to one.
    pub service: Option<Arc<ServiceSettings>>,
}

/// The settings that a service has besides those of its pool. New fields need defaults.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ServiceSettings {
    /// Where the guest's HTTP server listens.
    pub port: u16,
    /// Where the proxy listens on the host.
    pub listen: SocketAddr,
    pub scaling: Scaling,
    /// The clients whose forwarding headers reach the guest.
    #[serde(default)]
    pub trusted_proxies: Vec<AddressRange>,
    /// The settings of each of its VMs.
    pub instance: Instance,
}
