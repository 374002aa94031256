//! Sets the network interfaces up, with the ioctls that need no netlink.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::{io, mem};

use nix::errno::Errno;
use nix::libc::{self, c_char, c_short, c_ulong, ifreq, rtentry, sockaddr};

use crate::Context;
use crate::protocol::Network;

const ETHERNET: &CStr = c"eth0";

type Argument = libc::__c_anonymous_ifr_ifru;

struct Interfaces(UdpSocket);

pub(super) fn start_loopback() -> io::Result<()> {
    Interfaces::open()?.set_up(c"lo", true).context("start the loopback interface")
}

/// Leaves nothing of the network that a parent was on.
pub(super) fn configure(network: Option<&Network>) -> io::Result<()> {
    Interfaces::open()?.configure(network).context("set up eth0")
}

impl Interfaces {
    fn open() -> io::Result<Self> {
        UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).map(Self)
    }

    fn configure(&self, network: Option<&Network>) -> io::Result<()> {
        let set_address =
            |request, address| self.set(ETHERNET, request, Argument { ifru_addr: inet(address) });
        self.set_up(ETHERNET, false)?;
        set_address(libc::SIOCSIFADDR, Ipv4Addr::UNSPECIFIED)?;
        let Some(network) = network else { return Ok(()) };

        let mac = socket_address(libc::ARPHRD_ETHER, 0, &network.mac);
        self.set(ETHERNET, libc::SIOCSIFHWADDR, Argument { ifru_hwaddr: mac })?;
        self.set(ETHERNET, libc::SIOCSIFMTU, Argument { ifru_mtu: network.mtu.into() })?;
        if let Some(address) = network.address {
            set_address(libc::SIOCSIFADDR, address.addr())?;
            set_address(libc::SIOCSIFNETMASK, address.netmask())?;
        }
        self.set_up(ETHERNET, true)?;
        network.gateway.map_or(Ok(()), |gateway| self.add_default_route(gateway))
    }

    fn set_up(&self, name: &CStr, up: bool) -> io::Result<()> {
        let flags = libc::IFF_MULTICAST | if up { libc::IFF_UP } else { 0 };
        self.set(
            name,
            libc::SIOCSIFFLAGS,
            Argument { ifru_flags: c_short::try_from(flags).map_err(io::Error::other)? },
        )
    }

    fn set(&self, name: &CStr, request: c_ulong, argument: Argument) -> io::Result<()> {
        let mut message = ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: argument };
        fill(&mut message.ifr_name, name.to_bytes());
        // SAFETY: each request that is passed here takes an `ifreq` with no pointer in it.
        Ok(Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &mut message) })
            .map(drop)?)
    }

    fn add_default_route(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let route = rtentry {
            rt_dst: inet(Ipv4Addr::UNSPECIFIED),
            rt_genmask: inet(Ipv4Addr::UNSPECIFIED),
            rt_gateway: inet(gateway),
            rt_flags: libc::RTF_UP | libc::RTF_GATEWAY,
            // SAFETY: the rest are numbers, and a pointer that may be null.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the request takes an `rtentry`.
        Ok(Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCADDRT, &route) })
            .map(drop)?)
    }
}

/// A `sockaddr_in`, whose address follows its port.
fn inet(address: Ipv4Addr) -> sockaddr {
    const AF_INET: u16 = 2;
    socket_address(AF_INET, 2, &address.octets())
}

fn socket_address(family: u16, offset: usize, bytes: &[u8]) -> sockaddr {
    let mut address = sockaddr { sa_family: family, sa_data: [0; 14] };
    fill(&mut address.sa_data[offset..], bytes);
    address
}

fn fill(target: &mut [c_char], bytes: &[u8]) {
    target.iter_mut().zip(bytes).for_each(|(to, from)| *to = from.cast_signed());
}
