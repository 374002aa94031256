//! Configures the guest's network interfaces and routes.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::{fs, io, mem};

use nix::errno::Errno;
use nix::libc::{self, c_char, c_short, c_ulong, ifreq, rtentry, sockaddr};
use parking_lot::Mutex;

use super::netlink;
use crate::Context;
use crate::protocol::Network;

/// The folder with a link to the VM's network device.
const DRIVER: &str = "/sys/bus/virtio/drivers/virtio_net";

/// The two addresses of a remote client's connection, as a server in the guest sees them.
///
/// Both are routed over `lo`, so the guest needs no network. Neither is assigned to an interface,
/// so a rule such as PostgreSQL's `samehost` does not match, and no program mistakes one for the
/// guest's own address.
#[derive(Clone, Copy)]
pub(super) struct RemoteAddresses {
    pub client: IpAddr,
    pub server: IpAddr,
}

/// The addresses for IPv4. The client has the IPv4 dummy address, which lies outside the network of
/// `--net out`.
pub(super) const REMOTE_V4: RemoteAddresses = RemoteAddresses {
    client: IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8)),
    server: IpAddr::V4(Ipv4Addr::new(192, 0, 0, 4)),
};
/// The addresses for a server that accepts only IPv6. Both lie in the discard prefix, which no real
/// host uses.
pub(super) const REMOTE_V6: RemoteAddresses = RemoteAddresses {
    client: IpAddr::V6(Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 8)),
    server: IpAddr::V6(Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 4)),
};

/// The address of the guest's host name, unless other machines can reach the guest. It is the same in
/// every clone, so a server that is bound to it keeps working.
pub(super) const HOST_NAME_LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// The address that the agent has given to `eth0`.
static ETHERNET_ADDRESS: Mutex<Option<Ipv4Addr>> = Mutex::new(None);

/// The union in `struct ifreq`.
type IoctlArgument = libc::__c_anonymous_ifr_ifru;

/// A socket that exists only to make the ioctls that configure interfaces.
struct Interfaces(UdpSocket);

/// Brings `lo` up, and adds the routes for remote clients.
pub(super) fn start_loopback() -> io::Result<()> {
    Interfaces::open()?.set_link_up(c"lo", true).context("start the loopback interface")?;
    add_remote_routes()
}

/// Lets the replies of a server in a nested container reach [`REMOTE_V4`]'s client.
///
/// With the unicast route, the kernel would forward them over `lo` in a circle. A local route in a table
/// of its own delivers them, and still lets no program bind the address.
pub(super) fn route_forwarded_replies() -> io::Result<()> {
    const TABLE: u8 = 108;
    netlink::set_loopback_route(REMOTE_V4.client, libc::RTN_LOCAL, TABLE)?;
    netlink::add_rule(REMOTE_V4.client, TABLE)?;
    netlink::delete_route(REMOTE_V4.client, libc::RT_TABLE_LOCAL)
}

/// Routes [`REMOTE_V4`] and [`REMOTE_V6`]. The loopback interface must be up.
pub(super) fn add_remote_routes() -> io::Result<()> {
    // The IPv4 client gets a unicast route. A local route would let programs bind its address,
    // which some use as a test of whether a client is local. IPv6 has no such side effect, and
    // accepts only local routes over `lo`.
    netlink::set_loopback_route(REMOTE_V4.client, libc::RTN_UNICAST, libc::RT_TABLE_LOCAL)
        .and_then(|()| {
            netlink::set_loopback_route(REMOTE_V4.server, libc::RTN_LOCAL, libc::RT_TABLE_LOCAL)
        })
        .context("add the routes for remote clients")?;
    // A kernel without IPv6 has no server that would need these.
    for address in [REMOTE_V6.client, REMOTE_V6.server] {
        let _ = netlink::set_loopback_route(address, libc::RTN_LOCAL, libc::RT_TABLE_LOCAL);
    }
    Ok(())
}

/// Clears the configuration of `eth0` that a clone has inherited, and applies `network` if there is
/// one.
pub(super) fn configure(network: Option<&Network>) -> io::Result<()> {
    *ETHERNET_ADDRESS.lock() = network.and_then(|network| network.address).map(|it| it.addr());
    // A workload that has moved the interface to a namespace of its own configures it there.
    let Some(name) = ethernet_name().context("find eth0")? else { return Ok(()) };
    Interfaces::open()?.configure(&name, network).context("set up eth0")
}

/// The name of the VM's interface. It is `eth0`, unless the workload has renamed it.
fn ethernet_name() -> io::Result<Option<CString>> {
    let devices = fs::read_dir(DRIVER)?.flatten();
    let mut interfaces =
        devices.flat_map(|device| fs::read_dir(device.path().join("net"))).flatten();
    interfaces.next().map(|entry| Ok(CString::new(entry?.file_name().into_vec())?)).transpose()
}

pub(super) fn ethernet_address() -> Option<Ipv4Addr> {
    *ETHERNET_ADDRESS.lock()
}

/// The address that the guest's host name stands for.
pub(super) fn host_name_address() -> Ipv4Addr {
    // The network of `--net out` lies in this block, and no other machine can reach a guest there.
    let is_reachable = |address: &Ipv4Addr| !address.octets().starts_with(&[192, 0, 0]);
    ethernet_address().filter(is_reachable).unwrap_or(HOST_NAME_LOOPBACK)
}

impl Interfaces {
    fn open() -> io::Result<Self> {
        UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).map(Self)
    }

    fn configure(&self, name: &CStr, network: Option<&Network>) -> io::Result<()> {
        let set_address = |request, address| {
            self.ioctl_interface(name, request, IoctlArgument { ifru_addr: inet(address) })
        };
        self.set_link_up(name, false)?;
        set_address(libc::SIOCSIFADDR, Ipv4Addr::UNSPECIFIED)?;
        let Some(network) = network else { return Ok(()) };

        let mac = socket_address(libc::ARPHRD_ETHER, 0, &network.mac);
        self.ioctl_interface(name, libc::SIOCSIFHWADDR, IoctlArgument { ifru_hwaddr: mac })?;
        self.ioctl_interface(
            name,
            libc::SIOCSIFMTU,
            IoctlArgument { ifru_mtu: network.mtu.into() },
        )?;
        if let Some(address) = network.address {
            set_address(libc::SIOCSIFADDR, address.addr())?;
            set_address(libc::SIOCSIFNETMASK, address.netmask())?;
        }
        self.set_link_up(name, true)?;
        network.gateway.map_or(Ok(()), |gateway| self.add_default_route(gateway))
    }

    fn set_link_up(&self, name: &CStr, up: bool) -> io::Result<()> {
        let flags = libc::IFF_MULTICAST | if up { libc::IFF_UP } else { 0 };
        self.ioctl_interface(
            name,
            libc::SIOCSIFFLAGS,
            IoctlArgument { ifru_flags: c_short::try_from(flags).map_err(io::Error::other)? },
        )
    }

    fn ioctl_interface(
        &self,
        name: &CStr,
        request: c_ulong,
        argument: IoctlArgument,
    ) -> io::Result<()> {
        let mut message = ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru: argument };
        copy_to_c_chars(&mut message.ifr_name, name.to_bytes());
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

/// Builds a `sockaddr_in`, in which the address comes after a two-byte port.
fn inet(address: Ipv4Addr) -> sockaddr {
    const AF_INET: u16 = 2;
    socket_address(AF_INET, 2, &address.octets())
}

fn socket_address(family: u16, offset: usize, bytes: &[u8]) -> sockaddr {
    let mut address = sockaddr { sa_family: family, sa_data: [0; 14] };
    copy_to_c_chars(&mut address.sa_data[offset..], bytes);
    address
}

fn copy_to_c_chars(target: &mut [c_char], bytes: &[u8]) {
    target.iter_mut().zip(bytes).for_each(|(to, from)| *to = from.cast_signed());
}
