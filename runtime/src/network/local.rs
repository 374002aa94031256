//! Chooses the services that a VMM itself gives its guest's network: DHCP, and the metadata service.

use mvm_api::{Instance, Protocol};
use mvm_vmm::{Lease, LocalServices, MetadataService};

use super::passt;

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

/// An image's guest has its metadata in a file, which no snapshot holds. What it reads over HTTP can
/// reach one, so it gets that service only on request.
pub(crate) fn services(instance: &Instance, has_agent: bool, has_metadata: bool) -> LocalServices {
    let address = MetadataService::DEFAULT_ADDRESS;
    let metadata = (has_metadata && (!has_agent || instance.metadata_service))
        .then_some(MetadataService { address, needs_token: true, is_always_text: false });
    LocalServices { lease: lease(instance).filter(|_| !has_agent), metadata }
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
    fn an_images_guest_gets_the_metadata_service_only_on_request() {
        for metadata_service in [false, true] {
            let instance =
                Instance { net: Some(Net::Out), metadata_service, ..Instance::default() };
            let has = |agent, metadata| services(&instance, agent, metadata).metadata.is_some();
            let found = [has(true, true), has(false, true), has(false, false)];
            assert_eq!(found, [metadata_service, true, false]);
        }
    }
}
