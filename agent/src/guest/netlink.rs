//! Changes routes and routing rules for single addresses. No ioctl can add a local route or a rule.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};

const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();

/// Does what `ip route replace KIND ADDRESS dev lo table TABLE` does.
pub(super) fn set_loopback_route(address: IpAddr, kind: u8, table: u8) -> io::Result<()> {
    const LOOPBACK_INDEX: u32 = 1;
    let scope = if kind == libc::RTN_LOCAL { libc::RT_SCOPE_HOST } else { libc::RT_SCOPE_LINK };
    let device = attribute(libc::RTA_OIF, &LOOPBACK_INDEX.to_le_bytes());
    let body = [body(address, [table, libc::RTPROT_BOOT, scope, kind]), device].concat();
    Ok(request(libc::RTM_NEWROUTE, libc::NLM_F_CREATE | libc::NLM_F_REPLACE, &body)?)
}

/// Does what `ip route del ADDRESS table TABLE` does, if there is such a route.
pub(super) fn delete_route(address: IpAddr, table: u8) -> io::Result<()> {
    match request(libc::RTM_DELROUTE, 0, &body(address, [table, 0, libc::RT_SCOPE_NOWHERE, 0])) {
        Err(Errno::ESRCH) => Ok(()),
        other => Ok(other?),
    }
}

/// Does what `ip rule add to ADDRESS lookup TABLE priority 1` does, unless that rule exists.
pub(super) fn add_rule(address: IpAddr, table: u8) -> io::Result<()> {
    const FR_ACT_TO_TBL: u8 = 1;
    const FRA_PRIORITY: u16 = 6;
    let priority = attribute(FRA_PRIORITY, &1u32.to_le_bytes());
    let body = [body(address, [table, 0, 0, FR_ACT_TO_TBL]), priority].concat();
    match request(libc::RTM_NEWRULE, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &body) {
        Err(Errno::EEXIST) => Ok(()),
        other => Ok(other?),
    }
}

/// A `struct rtmsg` or a `struct fib_rule_hdr`, with `address` as the destination. The two have the
/// same layout, and `fields` are their bytes from the table to the type or the action.
fn body(address: IpAddr, fields: [u8; 4]) -> Vec<u8> {
    let (family, octets) = match address {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    // x86-64 is little-endian, so the first bytes of a number are its narrower form.
    let (family, prefix_len) = (family.to_le_bytes()[0], (8 * octets.len()).to_le_bytes()[0]);
    [&[family, prefix_len, 0, 0][..], &fields, &[0; 4], &attribute(libc::RTA_DST, &octets)].concat()
}

fn attribute(name: u16, value: &[u8]) -> Vec<u8> {
    [&(4 + value.len()).to_le_bytes()[..2], &name.to_le_bytes(), value].concat()
}

fn request(kind: u16, flags: i32, body: &[u8]) -> nix::Result<()> {
    let flags = libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags;
    // A `struct nlmsghdr`, with no sequence number or sender.
    let len = (HEADER_LEN + body.len()).to_le_bytes();
    let message = [&len[..4], &kind.to_le_bytes(), &flags.to_le_bytes()[..2], &[0; 8], body];

    let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute);
    let kernel = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
    socket::send(kernel.as_raw_fd(), &message.concat(), MsgFlags::empty())?;
    // After its header, the answer has zero or a negated errno.
    let mut answer = [0; HEADER_LEN + 4];
    socket::recv(kernel.as_raw_fd(), &mut answer, MsgFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_le_bytes([a, b, c, d]) {
        0 => Ok(()),
        code => Err(Errno::from_raw(-code)),
    }
}
