//! Connections that the guest opens. A confined VMM can connect to nothing, so it passes each call on,
//! and is given a socket or a refusal in return.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;

use mvm_wire::Fd;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Makes the vsock one that both sides can dial. The host's socket then gets `OK PORT` and a newline
/// when the guest has taken its connection.
#[derive(Clone, Serialize, Deserialize)]
pub struct Dialing {
    pub(super) guest_cid: u32,
    /// It is sent each [`Call`].
    calls: Fd,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct Call {
    pub host_port: u32,
    pub(super) guest_port: u32,
    pub(super) buffer_size: u32,
}

impl Dialing {
    /// Also gives the socket for [`Call::receive`]. Unlike one for datagrams, it has only its one peer.
    pub fn new(guest_cid: u32) -> io::Result<(Self, UnixDatagram)> {
        let (ours, theirs) = socket::socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        Ok((Self { guest_cid, calls: Fd::new(theirs) }, ours.into()))
    }

    /// Says whether there was room.
    pub(super) fn pass_on(&self, call: Call) -> bool {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        socket::send(self.calls.as_fd().as_raw_fd(), call.as_bytes(), flags).is_ok()
    }
}

impl Call {
    /// Fails once the VMM has ended.
    pub fn receive(calls: &UnixDatagram) -> io::Result<Self> {
        let mut call = Self::new_zeroed();
        let is_whole = calls.recv(call.as_mut_bytes())? == size_of::<Self>();
        is_whole.then_some(call).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}
