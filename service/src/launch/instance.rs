//! What one VM has for itself: checked once for a request, and then set up for each of its VMs.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_agent::protocol::{Identity, Network};
use mvm_wire::Fd;
use mvm_wire::mailbox::MAX_METADATA;

use super::network;
use crate::error::{Error, Result};
use crate::types::{self, Instance, Port};
use crate::{Config, Home};

const MAX_PORTS: usize = 64;
const READY_TIMEOUT: Duration = Duration::from_secs(60);
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Settings {
    pub instance: Instance,
    pub metadata: Vec<u8>,
    pub ttl: Option<Duration>,
    pub ready_timeout: Duration,
    pub hook_timeout: Duration,
    pub fault_timeout: Duration,
}

/// What is left to do for a VM once it runs.
pub(super) struct Pending {
    pub network: Option<Network>,
    pub listeners: Vec<(Port, Fd)>,
}

impl Settings {
    /// For `count` VMs.
    pub fn new(instance: Instance, count: u32, has_agent: bool, home: &Home) -> Result<Self> {
        network::check(&instance)?;
        let metadata =
            BASE64_STANDARD.decode(instance.metadata_base64.as_deref().unwrap_or_default());
        let metadata =
            metadata.map_err(|_| Error::Invalid("metadata_base64 is not Base64".to_owned()))?;
        let Instance { ports, tap, ip, dns, metadata_base64, .. } = &instance;
        let problem = if metadata.len() > MAX_METADATA {
            format!("metadata is limited to {} KiB", MAX_METADATA >> 10)
        } else if ports.len() > MAX_PORTS {
            format!("a VM can publish at most {MAX_PORTS} ports")
        } else if ports.iter().any(|port| port.guest == 0) {
            "a guest has no port 0".to_owned()
        } else if count > 1 && ports.iter().any(|port| port.host != 0) {
            "several VMs cannot share a port on the host; give 0, and each picks a free one"
                .to_owned()
        } else if count > 1 && tap.is_some() {
            "several VMs cannot share a tap; restore each with its own".to_owned()
        } else if !has_agent
            && (!ports.is_empty() || metadata_base64.is_some() || ip.is_some() || !dns.is_empty())
        {
            "-p, --metadata, --ip and --dns need a VM that runs an image".to_owned()
        } else {
            let duration = types::duration;
            return Ok(Self {
                ttl: duration("ttl_ms", instance.ttl_ms)?,
                ready_timeout: duration("ready_timeout_ms", instance.ready_timeout_ms)?
                    .unwrap_or(READY_TIMEOUT),
                hook_timeout: duration("hook_timeout_ms", instance.hook_timeout_ms)?
                    .unwrap_or(HOOK_TIMEOUT),
                fault_timeout: match duration("fault_timeout_ms", instance.fault_timeout_ms)? {
                    Some(given) => given,
                    None => Config::load(home)?.fault_timeout,
                },
                instance,
                metadata,
            });
        };
        Err(Error::Invalid(problem))
    }

    /// Connections wait in the listeners until the VM is ready for them.
    pub fn listen(&self) -> Result<Vec<(Port, Fd)>> {
        let listen = |port: &Port| {
            let address = SocketAddr::new(port.address, port.host);
            let bound = TcpListener::bind(address).and_then(|listener| {
                Ok((Port { host: listener.local_addr()?.port(), ..*port }, Fd::new(listener)))
            });
            bound.map_err(|cause| Error::Port { address, cause })
        };
        self.instance.ports.iter().map(listen).collect()
    }

    pub fn identity(&self, host_name: String, network: Option<Network>) -> Result<Identity> {
        Ok(Identity {
            entropy: random::<32>()?.into(),
            host_name,
            network,
            hook_timeout: self.hook_timeout,
        })
    }
}

/// One that is locally administered, and no group's.
pub(super) fn random_mac() -> Result<[u8; 6]> {
    random().map(|[_, b, c, d, e, f]| [0x06, b, c, d, e, f])
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(io::Error::from)
        .map_err(Error::system("draw random bytes"))?;
    Ok(bytes)
}
