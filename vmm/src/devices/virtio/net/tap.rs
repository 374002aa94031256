//! Opens an operator's tap device. The process that starts a VMM does this, since the VMM can open
//! no path.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use mvm_wire::Fd;
use nix::errno::Errno;
use nix::libc;

/// Opens the tap `name`, and returns it with its MTU. If the caller has it `already_open`, only the
/// MTU is read.
pub fn open_tap(name: &str, already_open: Option<Fd>) -> io::Result<(Fd, u16)> {
    // Check that the tap exists, because for root `TUNSETIFF` would create it.
    if name.len() >= libc::IFNAMSIZ || nix::net::if_::if_nametoindex(name).is_err() {
        return Err(io::Error::other("there is none of that name; make it with `ip tuntap add`"));
    }
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI).try_into().map_err(io::Error::other)?;
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: flags };
    let mut request = libc::ifreq { ifr_name: [0; libc::IFNAMSIZ], ifr_ifru };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from.cast_signed());
    let tap = already_open.map_or_else(|| attach_tap(request), Ok)?;
    let any_socket = std::os::unix::net::UnixDatagram::unbound()?;
    // SAFETY: the request takes an `ifreq`, and sets the field that is read.
    let mtu = unsafe {
        Errno::result(libc::ioctl(any_socket.as_raw_fd(), libc::SIOCGIFMTU, &mut request))?;
        request.ifr_ifru.ifru_mtu
    };
    Ok((tap, mtu.try_into().unwrap_or(u16::MAX)))
}

fn attach_tap(mut request: libc::ifreq) -> io::Result<Fd> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: the request takes an `ifreq`.
    match Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &mut request) }) {
        Err(Errno::EBUSY) => return Err(io::Error::other("another VM has it")),
        Err(Errno::EINVAL) => return Err(io::Error::other("it is not a tap with one queue")),
        other => other?,
    };
    // The tap remembers the offloads of its last user, and this guest is offered none.
    // SAFETY: the request takes a number.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, 0) })?;
    Ok(Fd::new(tap))
}
