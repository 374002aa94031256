//! The handle on one guest's filter, and the state that its link and its proxy share.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use mvm_wire::egress::Egress;
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::refusals::Refusals;
use crate::{Authority, Refusal, Rules, link};

/// The host's side of a guest's network.
#[derive(Clone, Copy)]
pub struct GuestNetwork {
    pub gateway: Ipv4Addr,
    pub resolver: Ipv4Addr,
    /// The address that the guest is given for each name that goes through the proxy.
    pub proxy: Ipv4Addr,
    /// The MAC address of all three.
    pub mac: [u8; 6],
    pub mtu: u16,
}

/// One guest's filter. Its clones are handles on the same filter.
#[derive(Clone)]
pub struct Filter(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub network: GuestNetwork,
    pub policy: watch::Sender<Policy>,
    pub authority: Arc<Authority>,
    pub refusals: Refusals,
}

/// The parts of a filter that change while it runs.
pub(crate) struct Policy {
    pub rules: Rules,
    pub egress: Egress,
}

impl Filter {
    /// `report` gets what is refused, up to a limited rate. It must not block.
    pub fn new(
        network: GuestNetwork,
        rules: Rules,
        authority: Arc<Authority>,
        report: impl Fn(Refusal) + Send + Sync + 'static,
    ) -> Self {
        let GuestNetwork { gateway, resolver, .. } = network;
        let egress =
            Egress { gateway, resolver, host_addresses: Vec::new(), allowed: rules.ranges() };
        let policy = watch::Sender::new(Policy { rules, egress });
        Self(Arc::new(Shared { network, policy, authority, refusals: Refusals::new(report) }))
    }

    /// The new rules hold for each later packet and request. The proxy closes the connections that they
    /// do not permit.
    pub fn set_rules(&self, rules: Rules) {
        self.0.policy.send_modify(|policy| {
            policy.egress.allowed = rules.ranges();
            policy.rules = rules;
        });
    }

    /// Sets the host's own addresses, which do not count as public. Call it before `run`.
    pub fn set_host_addresses(&self, addresses: Vec<Ipv4Addr>) {
        self.0.policy.send_modify(|policy| policy.egress.host_addresses = addresses);
    }

    /// Serves the link `guest`, on which each frame follows its length, until that is closed.
    /// `start_passt` is called once a packet needs passt, and again if passt has ended.
    pub async fn run<F: Future<Output = Option<UnixStream>>>(
        &self,
        guest: UnixStream,
        start_passt: impl Fn() -> F,
    ) -> io::Result<()> {
        link::run(&self.0, guest, start_passt).await
    }
}
