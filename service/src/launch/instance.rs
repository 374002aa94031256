//! What one VM has for itself: checked once for a request, and then set up for each of its VMs.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_agent::protocol::{Identity, Network, REVISION, Wish};
use mvm_store::Name;
use mvm_vmm::{Links, MachineConfig};
use mvm_wire::Fd;
use mvm_wire::mailbox::MAX_METADATA;

use super::network;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::types::{self, Instance, MAX_COUNT, Port};
use crate::vm::{Confinement, Descent, Record, VmDir};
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
    pub fault_timeout: Option<Duration>,
    pub config: Config,
    /// What the VM that is being replaced has open, and no other could open anew.
    pub held_ports: Vec<(Port, Fd)>,
    pub held_tap: Option<Fd>,
    pub service: Option<Name>,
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
        } else if !(1..=MAX_COUNT).contains(&count) {
            format!("the count must lie between 1 and {MAX_COUNT}")
        } else if instance.guest_forks > Some(MAX_COUNT) {
            format!("a guest can be allowed at most {MAX_COUNT} forks")
        } else if !has_agent && !allowed_wishes(&instance).is_empty() {
            "--guest-snapshot and --guest-forks need a VM that runs an image".to_owned()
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
            let (duration, config) = (types::duration, Config::load(home)?);
            return Ok(Self {
                ttl: duration("ttl_ms", instance.ttl_ms)?,
                ready_timeout: duration("ready_timeout_ms", instance.ready_timeout_ms)?
                    .unwrap_or(READY_TIMEOUT),
                hook_timeout: duration("hook_timeout_ms", instance.hook_timeout_ms)?
                    .unwrap_or(HOOK_TIMEOUT),
                fault_timeout: duration("fault_timeout_ms", instance.fault_timeout_ms)?
                    .or(config.fault_timeout),
                config,
                instance,
                metadata,
                held_ports: Vec::new(),
                held_tap: None,
                service: None,
            });
        };
        Err(Error::Invalid(problem))
    }

    pub fn check_room(&self, host: &Host, count: u32, machine: MachineConfig) -> Result<()> {
        host.ledger.check(u64::from(count) * machine.memory_bytes(), self.config.guest_memory)
    }

    /// Opens one VM's ports and network.
    pub async fn connect(&self, dir: &VmDir) -> Result<(Links, Pending)> {
        let (listeners, mac, log) = (self.listen()?, random_mac()?, dir.network_log());
        let (uplink, network) =
            network::connect(&self.instance, mac, &log, self.held_tap.clone()).await?.unzip();
        Ok((
            Links { mac, uplink, dialing: None, metadata: self.metadata.clone() },
            Pending { network, listeners },
        ))
    }

    pub fn record(
        &self,
        (pid, confinement): (u32, Confinement),
        descent: Descent,
        pending: &Pending,
    ) -> Record {
        let (created, ports) =
            (SystemTime::now(), pending.listeners.iter().map(|it| it.0).collect());
        Record {
            pid,
            created,
            instance: Instance { ports, metadata_base64: None, ..self.instance.clone() },
            expires: self.ttl.map(|ttl| created + ttl),
            fault_timeout: self.fault_timeout,
            hook_timeout: self.hook_timeout,
            is_starting: descent.layout.has_agent,
            pool: None,
            service: self.service.clone(),
            confinement,
            descent,
        }
    }

    /// Connections wait in the listeners until the VM is ready for them.
    fn listen(&self) -> Result<Vec<(Port, Fd)>> {
        let listen = |port: &Port| {
            let address = SocketAddr::new(port.address, port.host);
            let is_same =
                |held: &&(Port, Fd)| SocketAddr::new(held.0.address, held.0.host) == address;
            if let Some((_, listener)) = self.held_ports.iter().find(is_same) {
                return Ok((*port, listener.clone()));
            }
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
            allowed: allowed_wishes(&self.instance),
            revision: REVISION,
        })
    }
}

fn allowed_wishes(instance: &Instance) -> Vec<Wish> {
    let snapshot = instance.guest_snapshot.as_ref().map(|_| Wish::Snapshot);
    snapshot.into_iter().chain(instance.guest_forks.map(|_| Wish::Fork)).collect()
}

/// One that is locally administered, and no group's.
fn random_mac() -> Result<[u8; 6]> {
    random().map(|[_, b, c, d, e, f]| [0x06, b, c, d, e, f])
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(io::Error::from)
        .map_err(Error::system("draw random bytes"))?;
    Ok(bytes)
}
