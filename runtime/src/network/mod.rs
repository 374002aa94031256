//! What a VM's network device is connected to: passt for outbound access, or an operator's tap.
//! Published ports are here too, though they lead to an agent over vsock.

pub(crate) mod filtered;
pub(crate) mod local;
mod outbound;
mod passt;
pub(crate) mod ports;
mod udp;
pub(crate) mod waiting;

use mvm_agent::protocol::Network;
use mvm_api::{Instance, Name, OutboundInfo, SecretInfo};
use mvm_egress::Rules;
use mvm_vmm::{Links, LocalServices, Uplink, open_plain_tap, open_tap};

pub(crate) use self::outbound::keep_outbound_up;
pub(crate) use self::passt::GUEST_NETWORK;
use crate::error::{Error, Result};
use crate::guest::AGENT_REVISION_3;
use crate::vmm::{VmDir, VmmProcess};

/// The VM's rules, if it is to have outbound access.
pub(crate) fn rules(instance: &Instance) -> Result<Option<Rules>> {
    Rules::of(instance).map_err(Error::Invalid)
}

/// What the API shows of those rules.
pub(crate) fn describe_rules(instance: &Instance) -> Option<OutboundInfo> {
    let Instance { allow, deny, secrets, .. } = instance;
    let secrets = secrets
        .iter()
        .map(|it| SecretInfo { domain: it.domain.clone(), header: it.header.clone() });
    let net = rules(instance).ok()??.net();
    Some(OutboundInfo { net, allow: allow.clone(), deny: deny.clone(), secrets: secrets.collect() })
}

/// Refuses network settings that are malformed, or that contradict each other.
pub(crate) fn check(instance: &Instance) -> Result<()> {
    let Instance { net, tap, ip, gateway, dns, .. } = instance;
    let has_rules = rules(instance)?.is_some();
    let problem = if tap.is_some() && (net.is_some() || has_rules) {
        "--tap takes the place of --net and --allow"
    } else if tap.is_none() && (ip.is_some() || !dns.is_empty()) {
        "--ip and --dns go with --tap"
    } else if gateway.is_some_and(|gateway| ip.is_none_or(|ip| !ip.contains(&gateway))) {
        "--gateway must lie in the network that --ip gives"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(problem.to_owned()))
}

/// Refuses secrets for a guest that could not be made to trust the proxy.
pub(crate) fn check_guest(instance: &Instance, has_agent: bool) -> Result<()> {
    if instance.secrets.is_empty() || has_agent {
        return Ok(());
    }
    Err(Error::Invalid("--secret needs a VM that runs an image".to_owned()))
}

/// Like `check_guest`, once the revision of the guest's agent is known.
pub(crate) fn check_agent(name: &Name, instance: &Instance, revision: u32) -> Result<()> {
    if instance.secrets.is_empty() || revision >= AGENT_REVISION_3 {
        return Ok(());
    }
    Err(Error::OldGuest { name: name.clone(), lacks: "have a secret" })
}

/// Opens the VM's link, if it is to have one. Returns the VMM's end, and the guest's settings. A VM that
/// needs a filter gets its link from its owner. `inherited_tap` is the tap's descriptor, if the VM that
/// is being replaced has it open.
pub(crate) async fn connect(
    instance: &Instance,
    mac: [u8; 6],
    dir: &VmDir,
    inherited_tap: Option<Uplink>,
) -> Result<(Option<Uplink>, Option<Network>)> {
    if let Some(name) = &instance.tap {
        let opened = open_tap(name, inherited_tap).map_err(|cause| tap_error(name, &cause));
        let ((tap, mtu), resolvers) = (opened?, instance.dns.clone());
        let network =
            Network { mac, mtu, address: instance.ip, gateway: instance.gateway, resolvers };
        return Ok((Some(tap), Some(network)));
    }
    let Some(rules) = rules(instance)? else { return Ok((None, None)) };
    let uplink = match rules.need_filter() {
        true => None,
        false => Some(passt::start(mac, rules.ranges(), dir).await?),
    };
    Ok((uplink, Some(passt::guest_settings(mac))))
}

/// Makes `links` fit a VMM that is running already. One from before revision 2, which a pool keeps
/// across an upgrade, cannot use a tap with offloads, and one from before revision 4 has no local services.
pub(crate) async fn fit_links(
    links: &mut Links,
    instance: &Instance,
    vmm: &VmmProcess,
) -> Result<()> {
    let LocalServices { lease, metadata } = &links.local;
    let needs_local = metadata.is_some()
        || lease.is_some() && !instance.ports.is_empty()
        || rules(instance)?.is_some_and(|rules| rules.need_filter());
    if needs_local && !vmm.call("reach", |vmm| vmm.status()).await?.has_local_services() {
        return Err(Error::Invalid(
            "the pool made this VM before mvm was upgraded; remove the pool and create it again"
                .to_owned(),
        ));
    }
    if let Some(name) = &instance.tap
        && !vmm.call("reach", |vmm| vmm.status()).await?.has_offload_taps()
    {
        // A tap can be open only once.
        links.uplink = None;
        links.uplink = Some(open_plain_tap(name).map_err(|cause| tap_error(name, &cause))?);
    }
    Ok(())
}

fn tap_error(name: &str, cause: &std::io::Error) -> Error {
    Error::Invalid(format!("cannot use the tap {name:?}: {cause}"))
}
