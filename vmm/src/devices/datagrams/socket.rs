//! The host's socket of a published UDP port.
//!
//! A socket on all addresses must answer from the address that its client wrote to, or the client
//! drops the answer. The kernel reports that address if the socket was opened with `IP_PKTINFO` or
//! `IPV6_RECVPKTINFO`.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use mvm_wire::Fd;
use nix::libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage};

/// The two addresses of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Endpoints {
    pub client: SocketAddr,
    /// The address that the client wrote to. With `None`, the kernel picks the answer's source.
    pub local: Option<IpAddr>,
}

/// A bound UDP socket. Other processes may hold it too, so no call relies on its blocking mode.
pub(super) struct Socket(pub Fd);

impl Socket {
    pub fn wait_until_readable(&self) -> io::Result<()> {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
        Ok(())
    }

    /// Takes a datagram if there is one, and returns its length and its addresses.
    pub fn receive(&self, buffer: &mut [u8]) -> Option<(usize, Endpoints)> {
        let (mut data, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(in6_pktinfo));
        let (fd, flags) = (self.0.as_fd().as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        let message = socket::recvmsg(fd, &mut data, Some(&mut control), flags).ok()?;
        let source: SockaddrStorage = message.address?;
        let v4 = source.as_sockaddr_in().map(|&address| SocketAddr::from(address));
        let client = v4.or_else(|| source.as_sockaddr_in6().map(|&address| address.into()))?;
        let local = message.cmsgs().ok()?.find_map(|control| match control {
            ControlMessageOwned::Ipv4PacketInfo(info) => {
                Some(IpAddr::from(info.ipi_spec_dst.s_addr.to_ne_bytes()))
            }
            ControlMessageOwned::Ipv6PacketInfo(info) => {
                Some(Ipv6Addr::from(info.ipi6_addr.s6_addr).into())
            }
            _ => None,
        });
        let local = local.filter(|address| !address.to_canonical().is_multicast());
        Some((message.bytes, Endpoints { client, local }))
    }

    /// Sends a datagram, or fails if the socket has no room for it.
    pub fn send(&self, bytes: &[u8], Endpoints { client, local }: Endpoints) -> io::Result<()> {
        let (fd, client) = (self.0.as_fd().as_raw_fd(), SockaddrStorage::from(client));
        let send = |control: &[ControlMessage]| {
            let (data, flags) = ([IoSlice::new(bytes)], MsgFlags::MSG_DONTWAIT);
            socket::sendmsg(fd, &data, control, flags, Some(&client))
        };
        match local {
            Some(IpAddr::V4(address)) => send(&[ControlMessage::Ipv4PacketInfo(&in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: in_addr { s_addr: u32::from_ne_bytes(address.octets()) },
                ipi_addr: in_addr { s_addr: 0 },
            })]),
            Some(IpAddr::V6(address)) => send(&[ControlMessage::Ipv6PacketInfo(&in6_pktinfo {
                ipi6_addr: in6_addr { s6_addr: address.octets() },
                ipi6_ifindex: 0,
            })]),
            None => send(&[]),
        }?;
        Ok(())
    }
}
