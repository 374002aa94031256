//! Rolls a VM back. The clone gets ready backstage, and only then is the old VM touched.

use std::sync::Arc;
use std::time::SystemTime;

use mvm_vmm::{Links, Uplink};

use super::instance::Settings;
use super::vmm::Blueprint;
use super::{clones, network, outbound, ports};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::stopwatch::Stopwatch;
use crate::types::{Instance, Restored};
use crate::vm::Vm;

/// The old VM's settings, but for those that are `given`.
pub(super) async fn settings(
    host: &Host,
    old: &Vm,
    given: Instance,
    has_agent: bool,
) -> Result<Settings> {
    network::check(&given)?;
    let record = old.record();
    if record.is_starting && !old.has_ended() {
        return Err(Error::Booting(old.name.clone()));
    }
    let (links, listeners) = match old.call("reach", |vmm| vmm.links()).await {
        Err(Error::VmEnded { .. }) => (Links::default(), Vec::new()),
        other => other?,
    };
    let own = record.instance;
    let has_network = given.net.is_some() || given.tap.is_some() || !given.allow.is_empty();
    let instance = Instance {
        name: None,
        ports: ports::merge(&own.ports, &given.ports),
        metadata_base64: given.metadata_base64.clone(),
        ttl_ms: given.ttl_ms,
        ready_timeout_ms: given.ready_timeout_ms.or(own.ready_timeout_ms),
        hook_timeout_ms: given.hook_timeout_ms.or(own.hook_timeout_ms),
        fault_timeout_ms: given.fault_timeout_ms.or(own.fault_timeout_ms),
        guest_snapshot: given.guest_snapshot.clone().or(own.guest_snapshot.clone()),
        guest_forks: given.guest_forks.or(own.guest_forks),
        ..if has_network { given } else { own.clone() }
    };
    let mut settings = Settings::new(instance, 1, has_agent, &host.home)?;
    if settings.instance.metadata_base64.is_none() {
        settings.metadata = links.metadata;
    }
    let left = record.expires.map(|end| end.duration_since(SystemTime::now()).unwrap_or_default());
    settings.ttl = settings.ttl.or(left);
    settings.held_ports = ports::take_over(&settings.instance.ports, &listeners)?;
    if let Some(Uplink::Tap(tap)) = links.uplink {
        settings.held_tap = (settings.instance.tap == own.tap).then_some(tap);
    }
    Ok(settings)
}

pub(super) async fn replace(
    host: &Arc<Host>,
    old: &Arc<Vm>,
    blueprint: &Blueprint,
    settings: &Settings,
    watch: Stopwatch,
) -> Result<Restored> {
    let (backstage, name) = (host.backstage.reserve_like("replacement")?, old.name.clone());
    let (new, restored) =
        clones::start(host, backstage, blueprint, settings, watch, Some(name)).await?;
    let vm = host.vms.exchange(old, new).await?;
    outbound::supervise(&vm);
    crate::wishes::listen(host, &vm);
    host.metrics.note_start("restore", &restored);
    Ok(restored)
}
