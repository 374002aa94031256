//! Chooses the services that a VMM itself gives its guest's network: DHCP, and the metadata service.

use mvm_api::{Instance, Protocol};
use mvm_vmm::{Lease, LocalServices, MetadataService};

use super::{is_outbound, parse_allowed, passt};
use crate::error::Result;

/// Refuses the ports that a guest without an agent could not be given.
pub(crate) fn check_without_agent(instance: &Instance, has_ready_port: bool) -> Result<(), String> {
    let Instance { ports, tap, gateway, .. } = instance;
    Err(if ports.iter().any(|port| port.protocol == Protocol::Udp) {
        "a UDP port needs a VM that runs an image".to_owned()
    } else if tap.is_some() && gateway.is_none() && (has_ready_port || !ports.is_empty()) {
        "without an image, -p and --ready-port on a tap need --ip and --gateway".to_owned()
    } else {
        return Ok(());
    })
}

pub(crate) fn services(
    instance: &Instance,
    has_agent: bool,
    has_metadata: bool,
) -> Result<LocalServices> {
    let address = MetadataService::DEFAULT_ADDRESS;
    // An image's guest has the metadata in a file too. So it keeps its way to a cloud's own service, if
    // a tap or a rule gives it one.
    let is_address_free = || -> Result<bool> {
        Ok(is_outbound(instance)
            && !parse_allowed(&instance.allow)?.iter().any(|it| it.contains(address)))
    };
    let metadata = (has_metadata && (!has_agent || is_address_free()?))
        .then_some(MetadataService { address, needs_token: true, is_always_text: false });
    Ok(LocalServices { lease: lease(instance).filter(|_| !has_agent), metadata })
}

/// A VM without a network gets the addresses of `--net out` too, since a clone keeps its parent's lease.
fn lease(instance: &Instance) -> Option<Lease> {
    let Instance { tap, ip, gateway, dns, .. } = instance;
    match tap {
        Some(_) => Some(Lease { address: (*ip)?, gateway: *gateway, resolvers: dns.clone() }),
        None => Some(passt::lease()),
    }
}

#[cfg(test)]
mod tests {
    use mvm_api::Net;

    use super::*;

    #[test]
    fn an_images_guest_gets_the_metadata_service_only_where_it_hides_no_other() {
        let allowing =
            |rule: &str| Instance { allow: vec![rule.to_owned()], ..Instance::default() };
        for (instance, is_served) in [
            (Instance { net: Some(Net::Out), ..Instance::default() }, true),
            (allowing("10.0.0.0/8"), true),
            (allowing("169.254.0.0/16:80"), false),
            (Instance { tap: Some("tap0".to_owned()), ..Instance::default() }, false),
        ] {
            let has =
                |agent, metadata| services(&instance, agent, metadata).unwrap().metadata.is_some();
            assert_eq!(
                [has(true, true), has(false, true), has(false, false)],
                [is_served, true, false]
            );
        }
    }
}
