//! Opens the host's socket of a published UDP port, and gives it to a VMM.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use mvm_agent::protocol::Request;
use mvm_api::Port;
use mvm_wire::Fd;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};

use crate::error::{Error, Result};
use crate::guest::{agent_port, encode_request};
use crate::vmm::VmmProcess;

/// Binds a socket that reports which of the host's addresses each datagram was sent to. With
/// `reuses_port`, it can be bound beside others that have `SO_REUSEPORT`.
pub(super) fn bind(address: SocketAddr, reuses_port: bool) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(family, SockType::Datagram, flags, None)?;
    match address {
        SocketAddr::V4(_) => socket::setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        SocketAddr::V6(_) => socket::setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
    }
    socket::setsockopt(&socket, sockopt::ReusePort, &reuses_port)?;
    socket::bind(socket.as_raw_fd(), &SockaddrStorage::from(address))?;
    socket::setsockopt(&socket, sockopt::ReusePort, &false)?;
    Ok(socket.into())
}

/// Has the VMM relay the datagrams of `socket` to the guest, and the guest's answers back.
pub(super) async fn publish(vmm: &VmmProcess, port: Port, socket: Fd) -> Result<()> {
    if !vmm.call("reach", |vmm| vmm.status()).await?.relays_datagrams() {
        return Err(Error::Invalid(format!(
            "cannot publish {port}: the pool made this VM before mvm was upgraded, and its VMM has \
             no UDP ports; remove the pool and create it again"
        )));
    }
    let greeting = encode_request(&Request::Datagrams { port: port.guest })?;
    let agent_port = agent_port(port.address);
    vmm.call("publish a port of", move |vmm| vmm.forward_datagrams(socket, agent_port, greeting))
        .await
}
