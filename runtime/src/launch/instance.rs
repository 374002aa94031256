//! What each VM has for itself: its ports, network, metadata and timeouts. These settings are checked
//! once for a request, and then set up for each of the request's VMs.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_agent::protocol::{GuestAction, Identity, Network, REVISION};
use mvm_api::{Instance, MAX_COUNT, Name, Port};
use mvm_vmm::{Links, Uplink};
use mvm_wire::Fd;
use mvm_wire::mailbox::MAX_METADATA;

use crate::error::{Error, Result};
use crate::network::{self, ports};
use crate::record::{Confinement, Record, VmSource};
use crate::settings::{HostSettings, optional_duration};
use crate::vm::Vm;
use crate::vmm::VmDir;

const MAX_PORTS: usize = 64;
const READY_TIMEOUT: Duration = Duration::from_secs(60);
const MIN_SLEEP_AFTER: Duration = Duration::from_secs(1);
const HOOK_TIMEOUT: Duration = Duration::from_secs(30);

/// A checked [`Instance`] with its defaults filled in, and the host's settings at the time.
pub(super) struct InstanceSettings {
    pub instance: Instance,
    pub has_agent: bool,
    pub metadata: Vec<u8>,
    pub ttl: Option<Duration>,
    pub ready_timeout: Duration,
    pub hook_timeout: Duration,
    pub fault_timeout: Option<Duration>,
    pub host: HostSettings,
    /// For a replacement: the listeners and the tap of the old VM, which could not be opened again.
    pub inherited_ports: Vec<(Port, Fd)>,
    pub inherited_tap: Option<Uplink>,
    pub managed_by: Option<Name>,
    /// For a wake or a new start: the record from which the VM goes on.
    pub previous: Option<Arc<Record>>,
}

/// The parts of a VM's connections that can be set up only once its guest runs.
pub(super) struct PendingConnections {
    /// How the agent is to configure the guest's interface.
    pub network: Option<Network>,
    /// Clients wait in these listeners until the ports are published.
    pub listeners: Vec<(Port, Fd)>,
}

impl InstanceSettings {
    /// Checks the settings for `count` VMs. `has_agent` says whether they run an image.
    pub fn new(
        instance: Instance,
        count: u32,
        has_agent: bool,
        host: HostSettings,
    ) -> Result<Self> {
        network::check(&instance)?;
        network::check_guest(&instance, has_agent)?;
        let metadata =
            BASE64_STANDARD.decode(instance.metadata_base64.as_deref().unwrap_or_default());
        let metadata =
            metadata.map_err(|_| Error::Invalid("metadata_base64 is not Base64".to_owned()))?;
        if metadata.len() > MAX_METADATA {
            return Err(Error::Invalid(format!(
                "metadata is limited to {} KiB",
                MAX_METADATA >> 10
            )));
        }
        check(&instance, count, has_agent).map_err(Error::Invalid)?;
        if optional_duration("sleep_after_ms", instance.sleep_after_ms)?
            .is_some_and(|it| it < MIN_SLEEP_AFTER)
        {
            return Err(Error::Invalid("--sleep-after is at least 1 s".to_owned()));
        }
        let ready_timeout = optional_duration("ready_timeout_ms", instance.ready_timeout_ms)?;
        let hook_timeout = optional_duration("hook_timeout_ms", instance.hook_timeout_ms)?;
        let fault_timeout = optional_duration("fault_timeout_ms", instance.fault_timeout_ms)?;
        Ok(Self {
            ttl: optional_duration("ttl_ms", instance.ttl_ms)?,
            ready_timeout: ready_timeout.unwrap_or(READY_TIMEOUT),
            hook_timeout: hook_timeout.unwrap_or(HOOK_TIMEOUT),
            fault_timeout: fault_timeout.or(host.fault_timeout),
            host,
            instance,
            has_agent,
            metadata,
            inherited_ports: Vec::new(),
            inherited_tap: None,
            managed_by: None,
            previous: None,
        })
    }

    /// Opens one VM's ports and network. Returns the VMM's part, and what is left for later.
    pub async fn connect(&self, dir: &VmDir) -> Result<(Links, PendingConnections)> {
        let sleep = self.previous.as_ref().and_then(|record| record.sleep.as_ref());
        let (listeners, mac) = (self.listen()?, sleep.map_or_else(random_mac, |it| Ok(it.mac))?);
        let (uplink, network) =
            network::connect(&self.instance, mac, dir, self.inherited_tap.clone()).await?;
        let metadata = self.metadata.clone();
        let local = network::local::services(&self.instance, self.has_agent, !metadata.is_empty());
        let links = Links { mac, uplink, local, metadata, ..Links::default() };
        Ok((links, PendingConnections { network, listeners }))
    }

    /// The record of a VM that starts now with these settings.
    pub fn record(
        &self,
        pid: u32,
        confinement: Confinement,
        source: VmSource,
        pending: &PendingConnections,
    ) -> Record {
        let (created, ports) =
            (SystemTime::now(), pending.listeners.iter().map(|(port, _)| *port).collect());
        let new = Record {
            pid,
            created,
            instance: Instance { ports, metadata_base64: None, ..self.instance.clone() },
            expires: self.ttl.map(|ttl| created + ttl),
            fault_timeout: self.fault_timeout,
            hook_timeout: self.hook_timeout,
            is_starting: self.has_agent || !pending.listeners.is_empty(),
            agent_revision: 0,
            standby_group: None,
            managed_by: self.managed_by.clone(),
            confinement,
            started: None,
            restarts: 0,
            sleep: None,
            source,
        };
        let Some(old) = &self.previous else { return new };
        let Record { created, expires, agent_revision, restarts, .. } = **old;
        let (managed_by, started) = (old.managed_by.clone(), Some(old.started()));
        Record {
            created,
            expires,
            is_starting: new.is_starting && old.sleep.is_none(),
            agent_revision,
            managed_by,
            started,
            restarts,
            ..new
        }
    }

    /// What the agent needs to make its guest distinct from every other clone.
    pub fn identity(
        &self,
        vm: &Vm,
        host_name: String,
        network: Option<Network>,
    ) -> Result<Identity> {
        let has_secrets = !self.instance.secrets.is_empty();
        Ok(Identity {
            authority: has_secrets.then(|| vm.authority_certificate()).transpose()?,
            entropy: random::<32>()?.into(),
            host_name,
            network,
            hook_timeout: self.hook_timeout,
            allowed: allowed_actions(&self.instance),
            revision: REVISION,
            records_output: false,
            is_wake: false,
        })
    }

    fn listen(&self) -> Result<Vec<(Port, Fd)>> {
        let listen = |&port: &Port| {
            let is_same =
                |old: &&(Port, Fd)| ports::host_address(old.0) == ports::host_address(port);
            match self.inherited_ports.iter().find(is_same) {
                Some((_, listener)) => Ok((port, listener.clone())),
                None => ports::listen(port),
            }
        };
        self.instance.ports.iter().map(listen).collect()
    }
}

fn check(instance: &Instance, count: u32, has_agent: bool) -> Result<(), String> {
    let Instance { ports, tap, .. } = instance;
    Err(if !(1..=MAX_COUNT).contains(&count) {
        format!("the count must lie between 1 and {MAX_COUNT}")
    } else if instance.guest_forks > Some(MAX_COUNT) {
        format!("a guest can be allowed at most {MAX_COUNT} forks")
    } else if !has_agent && !allowed_actions(instance).is_empty() {
        "--guest-snapshot and --guest-forks need a VM that runs an image".to_owned()
    } else if ports.len() > MAX_PORTS {
        format!("a VM can publish at most {MAX_PORTS} ports")
    } else if ports.iter().any(|port| port.guest == 0) {
        "a guest has no port 0".to_owned()
    } else if count > 1 && ports.iter().any(|port| port.host != 0) {
        "several VMs cannot share a port on the host; give 0, and each picks a free one".to_owned()
    } else if count > 1 && tap.is_some() {
        "several VMs cannot share a tap; restore each with its own".to_owned()
    } else if has_agent
        && instance.metadata_service
        && tap.is_none()
        && network::describe_rules(instance).is_none()
    {
        "--metadata-service needs a network, such as --net restricted".to_owned()
    } else if !has_agent {
        return network::local::check_without_agent(instance, false);
    } else {
        return Ok(());
    })
}

fn allowed_actions(instance: &Instance) -> Vec<GuestAction> {
    let snapshot = instance.guest_snapshot.as_ref().map(|_| GuestAction::Snapshot);
    snapshot.into_iter().chain(instance.guest_forks.map(|_| GuestAction::Fork)).collect()
}

/// A random MAC address that is unicast and locally administered.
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
