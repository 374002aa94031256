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
pub struct HybridVsock {
    pub(super) guest_cid: u32,
    /// It is sent each [`ConnectRequest`].
    #[serde(rename = "calls")]
    connect_requests: Fd,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct ConnectRequest {
    pub host_port: u32,
    pub(super) guest_port: u32,
    pub(super) buffer_size: u32,
}

impl HybridVsock {
    /// Also gives the socket for [`ConnectRequest::receive`]. Unlike one for datagrams, it has only its one peer.
    pub fn new(guest_cid: u32) -> io::Result<(Self, UnixDatagram)> {
        let (ours, theirs) = socket::socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        Ok((Self { guest_cid, connect_requests: Fd::new(theirs) }, ours.into()))
    }

    /// Says whether there was room.
    pub(super) fn send_request(&self, connect_request: ConnectRequest) -> bool {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        socket::send(self.connect_requests.as_fd().as_raw_fd(), connect_request.as_bytes(), flags)
            .is_ok()
    }
}

impl ConnectRequest {
    /// Fails once the VMM has ended.
    pub fn receive(connect_requests: &UnixDatagram) -> io::Result<Self> {
        let mut connect_request = Self::new_zeroed();
        let is_whole = connect_requests.recv(connect_request.as_mut_bytes())? == size_of::<Self>();
        is_whole.then_some(connect_request).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}
