//! The filter by address on a guest's outbound traffic, which the daemon sends to a VMM and also applies
//! itself. It keeps no state: each frame is classified by itself.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use etherparse::icmpv4::DestUnreachableHeader::FilterProhibited;
use etherparse::{EtherType, Ethernet2Header, Icmpv4Type, IpNumber, Ipv4Slice, PacketBuilder};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

/// The address ranges that are not the public internet.
const RESERVED: &[Ipv4Net] = &[
    net(0, 0, 0, 0, 8),
    net(10, 0, 0, 0, 8),
    net(100, 64, 0, 0, 10),
    net(127, 0, 0, 0, 8),
    // Azure's host agent, which is to a VM there what a link-local address is elsewhere.
    net(168, 63, 129, 16, 32),
    net(169, 254, 0, 0, 16),
    net(172, 16, 0, 0, 12),
    net(192, 0, 0, 0, 24),
    net(192, 168, 0, 0, 16),
    net(198, 18, 0, 0, 15),
    net(224, 0, 0, 0, 3),
];

const fn net(a: u8, b: u8, c: u8, d: u8, prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

/// The rules for outbound traffic. A guest may reach public addresses, its resolver, and what
/// `allowed` lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Egress {
    /// The address that stands for the host's loopback in the guest's network.
    pub gateway: Ipv4Addr,
    /// The guest's DNS server, whose port 53 is always open.
    pub resolver: Ipv4Addr,
    /// The host's own addresses. They are closed even if they are public, because other VMs' ports
    /// may be published on them.
    pub host_addresses: Vec<Ipv4Addr>,
    pub allowed: Vec<Allow>,
}

/// A range of destinations in a rule. It is written `ADDRESS[/PREFIX][:PORT]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Allow {
    network: Ipv4Net,
    port: Option<u16>,
}

/// What happens to a frame that the guest sends.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    /// The frame is dropped, and the guest gets this ICMP error, so that it need not wait for a
    /// timeout.
    Refuse(Vec<u8>),
    Drop,
}

impl Egress {
    pub fn classify(&self, frame: &[u8]) -> Verdict {
        self.classify_by(frame, |address, port| self.permits(address, port))
    }

    /// Like `classify`, with another test of a packet's address and port. An ARP frame passes untested.
    pub fn classify_by(
        &self,
        frame: &[u8],
        permits: impl FnOnce(Ipv4Addr, Option<u16>) -> bool,
    ) -> Verdict {
        let Ok((ethernet, packet)) = Ethernet2Header::from_slice(frame) else {
            return Verdict::Drop;
        };
        match ethernet.ether_type {
            EtherType::ARP => Verdict::Pass,
            EtherType::IPV4 => {
                self.classify_ip(&ethernet, packet, permits).unwrap_or(Verdict::Drop)
            }
            _ => Verdict::Drop,
        }
    }

    /// Classifies an IPv4 packet. Returns `None` for one that is malformed or ambiguous.
    fn classify_ip(
        &self,
        ethernet: &Ethernet2Header,
        packet: &[u8],
        permits: impl FnOnce(Ipv4Addr, Option<u16>) -> bool,
    ) -> Option<Verdict> {
        let ip = Ipv4Slice::from_slice(packet).ok()?;
        let (header, payload) = (ip.header(), ip.payload().payload);
        // With fragments or options, this filter and the link's far end could disagree on where a
        // packet goes.
        if header.is_fragmenting_payload() || !header.options().is_empty() {
            return None;
        }
        let port = match header.protocol() {
            IpNumber::TCP | IpNumber::UDP => {
                Some(u16::from_be_bytes(*payload.get(2..)?.first_chunk()?))
            }
            IpNumber::ICMP => None,
            _ => return None,
        };
        if permits(header.destination_addr(), port) {
            return Some(Verdict::Pass);
        }
        let mut answer = Vec::new();
        PacketBuilder::ethernet2(ethernet.destination, ethernet.source)
            .ipv4(self.gateway.octets(), header.source(), 64)
            .icmpv4(Icmpv4Type::DestinationUnreachable(FilterProhibited))
            .write(&mut answer, packet.get(..header.slice().len() + 8)?)
            .ok()?;
        Some(Verdict::Refuse(answer))
    }

    fn permits(&self, address: Ipv4Addr, port: Option<u16>) -> bool {
        if address == self.resolver {
            return port == Some(53);
        }
        self.is_public(address) || self.is_allowed(address, port)
    }

    /// Whether `address` is on the public internet, and is not the host's own.
    pub fn is_public(&self, address: Ipv4Addr) -> bool {
        !RESERVED.iter().any(|network| network.contains(&address))
            && !self.host_addresses.contains(&address)
    }

    /// Whether a rule in `allowed` opens this destination.
    pub fn is_allowed(&self, address: Ipv4Addr, port: Option<u16>) -> bool {
        // Linux takes 0.0.0.0 for loopback too.
        let is_host = address == self.gateway || address.is_unspecified();
        let reached = if is_host { Ipv4Addr::LOCALHOST } else { address };
        let is_named = |rule: &Allow| rule.network == address.into() && rule.covers(address, port);
        self.allowed.iter().any(|rule| rule.covers(reached, port) || is_named(rule))
    }
}

impl Allow {
    /// Whether the rule opens any port of `address`.
    pub fn contains(&self, address: Ipv4Addr) -> bool {
        self.network.contains(&address)
    }

    /// Whether the rule is about this destination. ICMP has no port.
    pub fn covers(&self, address: Ipv4Addr, port: Option<u16>) -> bool {
        self.contains(address) && self.port.is_none_or(|only| port == Some(only))
    }

    pub fn has_public_address(&self) -> bool {
        !RESERVED.iter().any(|reserved| reserved.contains(&self.network))
    }
}

impl FromStr for Allow {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (network, port) = match text.trim().split_once(':') {
                Some((network, port)) => (network, Some(port.parse().ok().filter(|&p| p > 0)?)),
                None => (text.trim(), None),
            };
            let network = network.parse().or_else(|_| network.parse::<Ipv4Addr>().map(Into::into));
            Some(Self { network: network.ok()?, port })
        };
        parse().ok_or_else(|| {
            format!("{text:?} is no IPv4 range; write it like 10.0.0.0/8 or 10.1.2.3:5432")
        })
    }
}

impl fmt::Display for Allow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.network.fmt(f)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for Allow {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Allow> for String {
    fn from(rule: Allow) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddrV4;

    use super::*;

    fn egress(allowed: &[&str]) -> Egress {
        Egress {
            gateway: [192, 0, 0, 1].into(),
            resolver: [192, 0, 0, 3].into(),
            host_addresses: vec![[203, 0, 113, 9].into()],
            allowed: allowed.iter().map(|rule| rule.parse().unwrap()).collect(),
        }
    }

    fn syn(target: &str) -> Vec<u8> {
        let (target, mut frame): (SocketAddrV4, _) = (target.parse().unwrap(), Vec::new());
        let ip =
            PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([192, 0, 0, 2], target.ip().octets(), 64);
        ip.tcp(40000, target.port(), 1, 1000).syn().write(&mut frame, &[]).unwrap();
        frame
    }

    fn passing<'a>(egress: &Egress, targets: &'a str) -> Vec<&'a str> {
        targets.split(' ').filter(|target| egress.classify(&syn(target)) == Verdict::Pass).collect()
    }

    #[test]
    fn only_public_addresses_and_the_resolver_are_open() {
        let closed = "0.0.0.0:80 0.1.2.3:80 10.0.0.0:80 10.255.255.255:80 100.64.0.0:80 \
                      100.127.255.255:80 127.0.0.1:80 127.255.0.9:80 168.63.129.16:80 \
                      169.254.169.254:80 172.16.0.0:80 172.31.255.255:80 192.0.0.1:53 192.0.0.2:80 \
                      192.0.0.3:80 192.168.1.1:53 198.19.0.1:80 203.0.113.9:80 224.0.0.1:80 \
                      255.255.255.255:67";
        assert_eq!(passing(&egress(&[]), closed), [""; 0]);
        let open = "9.255.255.255:80 11.0.0.0:80 100.128.0.0:1 172.15.255.255:80 172.32.0.0:80 \
                    192.0.0.3:53 192.169.0.0:80 203.0.113.10:443 223.255.255.255:80";
        assert_eq!(passing(&egress(&[]), open).join(" "), open);
    }

    #[test]
    fn an_exception_opens_its_range_and_port_and_no_more() {
        let egress = egress(&[
            "10.1.0.0/16",
            "172.16.0.5:5432",
            "127.0.0.1:9000",
            "0.0.0.0/8",
            "192.0.0.1:9002",
        ]);
        let targets = "10.1.2.3:1 10.2.0.0:1 172.16.0.5:5432 172.16.0.5:5433 172.16.0.6:5432 \
                       192.0.0.1:9000 192.0.0.1:9001 0.0.0.0:9001 192.0.0.1:9002";
        assert_eq!(
            passing(&egress, targets),
            ["10.1.2.3:1", "172.16.0.5:5432", "192.0.0.1:9000", "192.0.0.1:9002"]
        );
    }

    #[test]
    fn what_could_be_read_in_two_ways_is_dropped() {
        let frame = syn("203.0.113.10:80");
        // IPv6, a VLAN tag, IP options, more fragments, a later fragment, and IP in IP.
        for (offset, bytes) in [
            (12, &[0x86, 0xdd][..]),
            (12, &[0x81, 0]),
            (14, &[0x46]),
            (20, &[0x20]),
            (21, &[1]),
            (23, &[4]),
        ] {
            let mut frame = frame.clone();
            frame[offset..offset + bytes.len()].copy_from_slice(bytes);
            assert_eq!(egress(&[]).classify(&frame), Verdict::Drop, "{offset}");
        }
        assert!((0..frame.len()).all(|len| egress(&[]).classify(&frame[..len]) == Verdict::Drop));
    }

    #[test]
    fn what_is_no_range_is_refused() {
        for text in
            ["", "10.0.0/8", "10.0.0.0/33", "10.0.0.1:0", "10.0.0.1:http", "::1", "example.org"]
        {
            assert!(text.parse::<Allow>().is_err(), "{text}");
        }
    }
}
