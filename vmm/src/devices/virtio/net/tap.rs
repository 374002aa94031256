//! Opens an operator's tap device, and sets its offloads. The process that starts a VMM opens it,
//! since the VMM can open no path.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use mvm_wire::Fd;
use nix::errno::Errno;
use nix::libc::{self, c_int, c_ulong};

use super::Uplink;
use super::offload::{HEADER, Offloads};

/// Opens the tap `name`, and returns it with its MTU. If the caller has it `already_open`, only the
/// MTU is read.
pub fn open_tap(name: &str, already_open: Option<Uplink>) -> io::Result<(Uplink, u16)> {
    let mut request = request_for(name)?;
    let tap = match already_open {
        Some(tap) => tap,
        None => Uplink::OffloadTap(attach_tap(request, libc::IFF_VNET_HDR)?),
    };
    let any_socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: the request takes an `ifreq`, and sets the field that is read.
    let mtu = unsafe {
        Errno::result(libc::ioctl(any_socket.as_raw_fd(), libc::SIOCGIFMTU, &mut request))?;
        request.ifr_ifru.ifru_mtu
    };
    Ok((tap, mtu.try_into().unwrap_or(u16::MAX)))
}

/// Opens the tap `name` for a VMM that does not know [`Uplink::OffloadTap`].
pub fn open_plain_tap(name: &str) -> io::Result<Uplink> {
    attach_tap(request_for(name)?, 0).map(Uplink::Tap)
}

/// Tells the host's kernel which unfinished frames it may put on the tap for the guest.
pub(super) fn set_offloads(tap: &File, offloads: Offloads) -> io::Result<()> {
    let flags = c_ulong::from(offloads.tap_flags());
    // SAFETY: the request takes a number.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, flags) })?;
    Ok(())
}

fn request_for(name: &str) -> io::Result<libc::ifreq> {
    // Check that the tap exists, because for root `TUNSETIFF` would create it.
    if name.len() >= libc::IFNAMSIZ || nix::net::if_::if_nametoindex(name).is_err() {
        return Err(io::Error::other("there is none of that name; make it with `ip tuntap add`"));
    }
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: 0 };
    let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from.cast_signed());
    Ok(request)
}

fn attach_tap(mut request: libc::ifreq, extra_flags: c_int) -> io::Result<Fd> {
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | extra_flags;
    request.ifr_ifru.ifru_flags = flags.try_into().map_err(io::Error::other)?;
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: the request takes an `ifreq`.
    match Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &mut request) }) {
        Err(Errno::EBUSY) => return Err(io::Error::other("another VM has it")),
        Err(Errno::EINVAL) => return Err(io::Error::other("it is not a tap with one queue")),
        other => other?,
    };
    let header_len = c_int::try_from(HEADER).map_err(io::Error::other)?;
    // SAFETY: the request reads an `int`.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &header_len) })?;
    // The tap remembers the offloads of its last user. The VMM turns on those that its guest takes.
    set_offloads(&tap, Offloads::default())?;
    Ok(Fd::new(tap))
}
