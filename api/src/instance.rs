//! The settings that each VM has for itself, whichever way it was started.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use ipnet::Ipv4Net;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{BoundSecret, Labels, Name, Net, RestartPolicy};

/// What belongs to one VM, and to none of its clones.
// It may hold secrets, so it has no `Debug` beyond its name.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Instance {
    pub name: Option<Name>,
    #[serde(
        deserialize_with = "Labels::deserialize_for_vm",
        skip_serializing_if = "Labels::is_empty"
    )]
    pub labels: Labels,
    pub ports: Vec<Port>,
    pub net: Option<Net>,
    /// Each is `DOMAIN[:PORT]`, `*.DOMAIN[:PORT]` or `[public:]ADDRESS[/PREFIX][:PORT]`.
    pub allow: Vec<String>,
    /// Each is `ADDRESS[/PREFIX][:PORT]`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<BoundSecret>,
    pub tap: Option<String>,
    /// The guest's address on the tap, as `ADDRESS/PREFIX`.
    #[schemars(with = "Option<String>")]
    pub ip: Option<Ipv4Net>,
    pub gateway: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
    pub metadata_base64: Option<String>,
    /// Whether a guest that runs an image can also read its metadata over HTTP.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub metadata_service: bool,
    /// Keeps its memory out of the store: it cannot sleep or be copied, and a shutdown removes it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub never_save: bool,
    pub ttl_ms: Option<u64>,
    pub ready_timeout_ms: Option<u64>,
    pub hook_timeout_ms: Option<u64>,
    pub fault_timeout_ms: Option<u64>,
    /// The name under which the guest may save itself.
    pub guest_snapshot: Option<Name>,
    /// How many more times the guest may fork itself.
    pub guest_forks: Option<u32>,
    /// Puts it to sleep once it has been idle for this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sleep_after_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart: Option<RestartPolicy>,
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Instance").field("name", &self.name).finish_non_exhaustive()
    }
}

/// A port on the host that leads to one in the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Port {
    #[serde(default = "loopback")]
    pub address: IpAddr,
    /// In a request, 0 picks a free one.
    pub host: u16,
    pub guest: u16,
    #[serde(default, skip_serializing_if = "Protocol::is_tcp")]
    pub protocol: Protocol,
}

/// What a published port carries. It is `tcp` where it is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
}

impl Protocol {
    pub fn is_tcp(&self) -> bool {
        *self == Self::Tcp
    }
}

impl Port {
    pub fn tcp(address: IpAddr, host: u16, guest: u16) -> Self {
        Self { address, host, guest, protocol: Protocol::Tcp }
    }
}

fn loopback() -> IpAddr {
    Ipv4Addr::LOCALHOST.into()
}

impl FromStr for Port {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let (text, protocol) = match text.split_once('/').unwrap_or((&text, "tcp")) {
            (text, "tcp") => (text, Protocol::Tcp),
            (text, "udp") => (text, Protocol::Udp),
            _ => return Err("only tcp and udp ports can be published"),
        };
        let parse = || {
            let (outer, guest) = text.rsplit_once(':')?;
            let outer: SocketAddr = match outer.strip_prefix("localhost:").unwrap_or(outer).parse()
            {
                Ok(port) => (loopback(), port).into(),
                Err(_) => outer.parse().ok()?,
            };
            Some(Self {
                address: outer.ip(),
                host: outer.port(),
                guest: guest.parse().ok()?,
                protocol,
            })
        };
        parse().ok_or("write it like 8080:80, 0:80, 0.0.0.0:8080:80 or 5353:53/udp")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.protocol.is_tcp() { "" } else { "/udp" };
        write!(f, "{}->{}{suffix}", SocketAddr::new(self.address, self.host), self.guest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_loopback_unless_it_says_otherwise() {
        let parse = |text: &str| text.parse::<Port>().map(|port| port.to_string());
        for text in ["8080:80", "127.0.0.1:8080:80", "LocalHost:8080:80/TCP"] {
            assert_eq!(parse(text).unwrap(), "127.0.0.1:8080->80");
        }
        assert_eq!(parse("[::]:0:80").unwrap(), "[::]:0->80");
        assert_eq!(parse("53:53/UDP").unwrap(), "127.0.0.1:53->53/udp");
        for text in ["", "80", ":80", "80:", "65536:80", "53:53/sctp", "host:1:2", "1-5:1-5"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
