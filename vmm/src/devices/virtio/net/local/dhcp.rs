//! A DHCP server for one client, which has one address to give and keeps no state.

use std::net::Ipv4Addr;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use smoltcp::wire::{DhcpMessageType as Kind, DhcpPacket, DhcpRepr};

use super::{HOST_ADDRESS, HOST_MAC};

pub(super) const SERVER_PORT: u16 = 67;
const CLIENT_PORT: u16 = 68;
/// A lease that never ends, so that no clone has to renew it.
const FOR_EVER: u32 = u32::MAX;
/// The most name servers that smoltcp writes into a message.
const MAX_RESOLVERS: usize = 3;
/// Some clients drop a message that is shorter than BOOTP's.
const MIN_MESSAGE: usize = 300;

/// The network settings that a guest gets by DHCP.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub address: Ipv4Net,
    pub gateway: Option<Ipv4Addr>,
    pub resolvers: Vec<Ipv4Addr>,
}

impl Lease {
    /// The frame that answers an IP packet, if that is a DHCP message which needs an answer.
    pub(super) fn answer(&self, packet: &[u8]) -> Option<Vec<u8>> {
        let TransportSlice::Udp(udp) = SlicedPacket::from_ip(packet).ok()?.transport? else {
            return None;
        };
        let message = Some(udp.payload()).filter(|_| udp.destination_port() == SERVER_PORT)?;
        let message = DhcpPacket::new_checked(message).ok()?;
        let request = DhcpRepr::parse(&message).ok()?;
        let (own, none) = (self.address.addr(), Ipv4Addr::UNSPECIFIED);
        let message_type = match request.message_type {
            Kind::Discover => Kind::Offer,
            Kind::Request if request.requested_ip.unwrap_or(request.client_ip) == own => Kind::Ack,
            Kind::Request => Kind::Nak,
            _ => return None,
        };
        let lease = Some(self).filter(|_| message_type != Kind::Nak);
        let resolvers = lease.map(|it| &it.resolvers).filter(|it| !it.is_empty());
        let reply = DhcpRepr {
            message_type,
            secs: 0,
            your_ip: lease.map_or(none, |_| own),
            server_ip: none,
            server_identifier: Some(HOST_ADDRESS),
            subnet_mask: lease.map(|it| it.address.netmask()),
            router: lease.and_then(|it| it.gateway),
            dns_servers: resolvers.map(|it| it.iter().copied().take(MAX_RESOLVERS).collect()),
            lease_duration: lease.map(|_| FOR_EVER),
            requested_ip: None,
            parameter_request_list: None,
            max_size: None,
            renew_duration: None,
            rebind_duration: None,
            additional_options: &[],
            ..request
        };
        let (mut bytes, mut frame) = (vec![0; reply.buffer_len().max(MIN_MESSAGE)], Vec::new());
        reply.emit(&mut DhcpPacket::new_unchecked(&mut bytes)).ok()?;
        PacketBuilder::ethernet2(HOST_MAC, [0xff; 6])
            .ipv4(HOST_ADDRESS.octets(), Ipv4Addr::BROADCAST.octets(), 64)
            .udp(SERVER_PORT, CLIENT_PORT)
            .write(&mut frame, &bytes)
            .ok()?;
        Some(frame)
    }
}
