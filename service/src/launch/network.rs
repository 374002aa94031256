//! What a VM's network device is plugged into: passt, or an operator's tap.

use std::path::Path;
use std::sync::Arc;

use mvm_agent::protocol::Network;
use mvm_vmm::{Uplink, open_tap};
use mvm_wire::Fd;

use super::{outbound, passt, ports};
use crate::error::{Error, Result};
use crate::types::{Instance, Net};
use crate::vm::Vm;

/// Whether the VM is to have outbound access, through passt.
pub(super) fn is_outbound(instance: &Instance) -> bool {
    instance.net == Some(Net::Out) || !instance.allow.is_empty()
}

pub(super) fn check(instance: &Instance) -> Result<()> {
    let Instance { net, allow, tap, ip, gateway, dns, .. } = instance;
    let problem = if tap.is_some() && (net.is_some() || !allow.is_empty()) {
        "--tap takes the place of --net and --allow"
    } else if *net == Some(Net::None) && !allow.is_empty() {
        "--allow needs outbound access, which --net none turns off"
    } else if tap.is_none() && (ip.is_some() || !dns.is_empty()) {
        "--ip and --dns go with --tap"
    } else if gateway.is_some_and(|gateway| ip.is_none_or(|ip| !ip.contains(&gateway))) {
        "--gateway must lie in the network that --ip gives"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(problem.to_owned()))
}

/// Gives the VMM's end of the link, and the guest's settings for it. `held_tap` is the tap, if
/// another VM has opened it.
pub(super) async fn connect(
    instance: &Instance,
    mac: [u8; 6],
    log: &Path,
    held_tap: Option<Fd>,
) -> Result<Option<(Uplink, Network)>> {
    if let Some(name) = &instance.tap {
        let opened = open_tap(name, held_tap)
            .map_err(|cause| Error::Invalid(format!("cannot use the tap {name:?}: {cause}")));
        let ((tap, mtu), resolvers) = (opened?, instance.dns.clone());
        let network =
            Network { mac, mtu, address: instance.ip, gateway: instance.gateway, resolvers };
        return Ok(Some((Uplink::Tap(tap), network)));
    }
    if !is_outbound(instance) {
        return Ok(None);
    }
    Ok(Some((passt::start(mac, &instance.allow, log).await?, passt::guest_settings(mac))))
}

/// Takes over the network and the published ports of a VM that an earlier service started.
pub(crate) fn adopt(vm: &Arc<Vm>) {
    if vm.has_ended() {
        return;
    }
    outbound::supervise(vm);
    let vm = vm.clone();
    // A guest that is paused or stalled must not hold the service up.
    tokio::spawn(async move {
        if let Err(error) = ports::republish_remote(&vm).await {
            tracing::error!(vm = %vm.name, "cannot publish its ports anew: {error}");
        }
    });
}
