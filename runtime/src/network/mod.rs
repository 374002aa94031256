//! What a VM's network device is connected to: passt for outbound access, or an operator's tap.
//! Published ports are here too, though they lead to an agent over vsock.

pub(crate) mod local;
mod outbound;
mod passt;
pub(crate) mod ports;
mod udp;
pub(crate) mod waiting;

use mvm_agent::protocol::Network;
use mvm_api::{Instance, Net};
use mvm_vmm::{Allow, Links, LocalServices, Uplink, open_plain_tap, open_tap};

pub(crate) use self::outbound::keep_outbound_up;
use crate::error::{Error, Result};
use crate::vmm::{VmDir, VmmProcess};

/// Whether the VM is to have outbound access, through passt.
pub(crate) fn is_outbound(instance: &Instance) -> bool {
    instance.net == Some(Net::Out) || !instance.allow.is_empty()
}

/// Refuses network settings that are malformed, or that contradict each other.
pub(crate) fn check(instance: &Instance) -> Result<()> {
    let Instance { net, allow, tap, ip, gateway, dns, .. } = instance;
    parse_allowed(allow)?;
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

/// Opens the VM's link, if it is to have one. Returns the VMM's end, and the guest's settings for it.
/// `inherited_tap` is the tap's descriptor, if the VM that is being replaced has it open.
pub(crate) async fn connect(
    instance: &Instance,
    mac: [u8; 6],
    dir: &VmDir,
    inherited_tap: Option<Uplink>,
) -> Result<Option<(Uplink, Network)>> {
    if let Some(name) = &instance.tap {
        let opened = open_tap(name, inherited_tap).map_err(|cause| tap_error(name, &cause));
        let ((tap, mtu), resolvers) = (opened?, instance.dns.clone());
        let network =
            Network { mac, mtu, address: instance.ip, gateway: instance.gateway, resolvers };
        return Ok(Some((tap, network)));
    }
    if !is_outbound(instance) {
        return Ok(None);
    }
    let uplink = passt::start(mac, parse_allowed(&instance.allow)?, dir).await?;
    Ok(Some((uplink, passt::guest_settings(mac))))
}

fn parse_allowed(rules: &[String]) -> Result<Vec<Allow>> {
    let parse = |rule: &String| rule.parse().map_err(|why| Error::Invalid(format!("allow: {why}")));
    rules.iter().map(parse).collect()
}

/// Makes `links` fit a VMM that is running already. One from before revision 2, which a pool keeps
/// across an upgrade, cannot use a tap with offloads, and one from before revision 4 has no local services.
pub(crate) async fn fit_links(
    links: &mut Links,
    instance: &Instance,
    vmm: &VmmProcess,
) -> Result<()> {
    let LocalServices { lease, metadata } = &links.local;
    let needs_local = lease.is_some() && (metadata.is_some() || !instance.ports.is_empty());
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
