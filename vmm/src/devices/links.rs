//! A VM's identity and its connections to the host. No snapshot holds them, so each clone gets its own.

use serde::{Deserialize, Serialize};

use super::{HybridVsock, Limit, LocalServices, Uplink};

/// What a machine's devices are connected to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Links {
    /// This field and the next two belong to the network device that every machine has.
    pub mac: [u8; 6],
    /// Where the network device's frames go. Without an uplink they are dropped.
    pub uplink: Option<Uplink>,
    #[serde(default)]
    pub local: LocalServices,
    /// One for each of [`super::DeviceConfig::more_interfaces`].
    #[serde(default)]
    pub more_interfaces: Vec<Interface>,
    /// Set if the guest may open vsock connections too.
    #[serde(rename = "dialing")]
    pub hybrid_vsock: Option<HybridVsock>,
    /// What the agent reads from the mailbox, and what the metadata service gives.
    #[serde(with = "serde_bytes")]
    pub metadata: Vec<u8>,
    #[serde(default)]
    pub entropy_limit: Limit,
}

/// What a further network device is connected to. The fields are as in [`Links`].
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Interface {
    pub mac: [u8; 6],
    pub uplink: Option<Uplink>,
    pub local: LocalServices,
    /// The limit towards the guest, and the limit from it.
    pub limits: [Limit; 2],
}
