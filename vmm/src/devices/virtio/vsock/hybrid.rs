//! Hybrid vsock, as Firecracker has it: the guest can open connections too, and they lead to Unix
//! sockets on the host.
//!
//! A confined VMM cannot connect to anything. So it sends each of the guest's requests to the
//! process that started it, and gets a connected socket or a refusal in return.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;

use mvm_wire::Fd;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The settings that make a vsock device hybrid. With them, a socket that the host joins to the
/// guest is also sent `OK PORT` and a newline once the guest has accepted.
#[derive(Clone, Serialize, Deserialize)]
pub struct HybridVsock {
    pub(super) guest_cid: u32,
    /// The socket to which the VMM sends each [`ConnectRequest`].
    #[serde(rename = "calls")]
    connect_requests: Fd,
}

/// The guest's request to connect to a port on the host. Answer it with
/// [`crate::Vmm::complete_connect`].
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct ConnectRequest {
    pub host_port: u32,
    pub(super) guest_port: u32,
    /// The size of the guest's receive buffer, which is the connection's first credit.
    pub(super) buffer_size: u32,
}

impl HybridVsock {
    /// Returns the settings, and the socket for [`ConnectRequest::receive`]. That socket is of type
    /// `SOCK_SEQPACKET`, because a VMM could send to any path with a datagram socket.
    pub fn new(guest_cid: u32) -> io::Result<(Self, UnixDatagram)> {
        let (ours, theirs) = socket::socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        Ok((Self { guest_cid, connect_requests: Fd::new(theirs) }, ours.into()))
    }

    /// Sends a request without blocking. Returns false if the socket had no room for it.
    pub(super) fn send_request(&self, connect_request: ConnectRequest) -> bool {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        socket::send(self.connect_requests.as_fd().as_raw_fd(), connect_request.as_bytes(), flags)
            .is_ok()
    }
}

impl ConnectRequest {
    /// Waits for the guest's next request. Fails once the VMM has ended.
    pub fn receive(connect_requests: &UnixDatagram) -> io::Result<Self> {
        let mut connect_request = Self::new_zeroed();
        let is_whole = connect_requests.recv(connect_request.as_mut_bytes())? == size_of::<Self>();
        is_whole.then_some(connect_request).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}
