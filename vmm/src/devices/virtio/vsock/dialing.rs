//! Connections that the guest opens. A confined VMM can connect to nothing, so it passes each call on,
//! and is given a socket or a refusal in return.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;

use mvm_wire::Fd;
use nix::sys::socket::{self, MsgFlags};
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Makes the vsock one that both sides can dial. The host's socket then gets `OK PORT` and a newline
/// when the guest has taken its connection.
#[derive(Clone, Serialize, Deserialize)]
pub struct Dialing {
    pub guest_cid: u32,
    /// A datagram socket, which is sent each [`Call`].
    pub calls: Fd,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, Serialize, Deserialize)]
#[repr(C)]
pub struct Call {
    pub host_port: u32,
    pub(super) guest_port: u32,
    pub(super) buffer_size: u32,
}

impl Dialing {
    /// Says whether there was room.
    pub(super) fn pass_on(&self, call: Call) -> bool {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        socket::send(self.calls.as_fd().as_raw_fd(), call.as_bytes(), flags).is_ok()
    }
}

impl Call {
    /// Waits on the other end of [`Dialing::calls`].
    pub fn receive(calls: &UnixDatagram) -> io::Result<Self> {
        let mut call = Self::new_zeroed();
        calls.recv(call.as_mut_bytes()).map(|_| call)
    }
}
