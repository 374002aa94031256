//! The addresses between which the agent carries a published port's traffic inside the guest.
//!
//! Many servers trust clients on loopback: Redis's protected mode and PostgreSQL's `trust` rules
//! both do. So only a client on the host's loopback may appear on the guest's loopback. The host
//! sends any other client to the agent's remote port, and it appears from an address that is not
//! the guest's.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};

use super::network::{self, HOST_NAME_LOOPBACK, REMOTE_V4, REMOTE_V6};

/// Where a published port's client is, as the host sees it.
#[derive(Clone, Copy)]
pub(super) enum Client {
    Local,
    Remote,
}

/// One way to reach a server in the guest.
pub(super) struct Route {
    /// The address from which a remote client appears. For a local client, the kernel chooses.
    source: Option<IpAddr>,
    pub server: IpAddr,
}

impl Client {
    /// The routes to try, in order. Both kinds of client reach a server that listens on all
    /// addresses or on the address of the host name. Only a local one reaches `localhost`.
    pub fn routes(self) -> impl Iterator<Item = Route> {
        let (first, source) = match self {
            Self::Local => {
                let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
                (loopback.map(|server| Route { source: None, server }), None)
            }
            Self::Remote => {
                let remote = [REMOTE_V4, REMOTE_V6]
                    .map(|it| Route { source: Some(it.client), server: it.server });
                (remote, Some(REMOTE_V4.client))
            }
        };
        let own = [HOST_NAME_LOOPBACK].into_iter().chain(network::ethernet_address());
        first.into_iter().chain(own.map(move |server| Route { source, server: server.into() }))
    }
}

impl Route {
    /// Opens a socket whose traffic will come from this route's source.
    pub fn open(&self, kind: SockType) -> nix::Result<OwnedFd> {
        let family = if self.server.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let socket = socket::socket(family, kind, SockFlag::SOCK_CLOEXEC, None)?;
        if let Some(source) = self.source {
            // This lets the socket take an address that no interface has.
            socket::setsockopt(&socket, sockopt::IpTransparent, &true)?;
            // With these two options, source ports are chosen and reused as freely as on 127.0.0.1.
            socket::setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
            // The packet filter of a container engine may send the connection elsewhere than `lo`.
            if !(source.is_ipv4() && is_forwarding() && network::route_forwarded_replies().is_ok())
            {
                socket::setsockopt(&socket, sockopt::BindToDevice, &"lo".into())?;
            }
            socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(source, 0)))?;
        }
        Ok(socket)
    }
}

/// Whether the guest forwards IPv4 packets, as it does once a container engine has made a bridge.
fn is_forwarding() -> bool {
    fs::read("/proc/sys/net/ipv4/ip_forward").is_ok_and(|value| value.starts_with(b"1"))
}
