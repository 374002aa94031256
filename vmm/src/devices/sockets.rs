//! What the vsock and the network device both do with the host's sockets of their clients.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::fd::OwnedFd;

use nix::libc::linger;
use nix::sys::socket::{MsgFlags, setsockopt, sockopt};

use super::events::Events;

/// The most connections that a device has at a time. Further clients of a published port wait in its
/// listener's backlog.
pub(super) const MAX_FORWARDED: usize = 1024;
pub(super) const NO_WAIT: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

/// Takes the next client of a listener that does not block. After a failure it arms the timer, since
/// the listener is edge-triggered, and no event would report that client again.
pub(super) fn accept(listener: &TcpListener, events: &Events) -> Option<OwnedFd> {
    loop {
        match listener.accept() {
            Ok((socket, _)) => {
                // A failure only delays small writes.
                let _ = socket.set_nodelay(true);
                return Some(socket.into());
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(_) => {
                events.wake_after(mvm_wire::ACCEPT_RETRY_DELAY);
                return None;
            }
        }
    }
}

/// Sets whether closing the socket resets it. That is on until the guest has ended its stream, so
/// that a TCP client cannot mistake the end of the VMM for the end of the data.
pub(super) fn reset_on_close(socket: &OwnedFd, on: bool) {
    // It works on any socket, and means nothing to a Unix one.
    let _ = setsockopt(socket, sockopt::Linger, &linger { l_onoff: on.into(), l_linger: 0 });
}
