//! One connection between a socket on the host and a TCP port of the guest.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{self, Shutdown};
use smoltcp::iface::SocketHandle;
use smoltcp::socket::tcp::{RecvError, Socket, State};

use super::stack::Stack;
use crate::devices::clients::OpenClient;
use crate::devices::sockets::{NO_WAIT, reset_on_close};

/// The size of the window in each direction. With a larger one, smoltcp scales the window that it has
/// given in its SYN too, and panics if the guest uses that.
const BUFFER_SIZE: usize = u16::MAX as usize;
/// How long the guest has to accept. It is shorter than the daemon waits for an answer.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(40);

pub(super) struct Relay {
    socket: OwnedFd,
    pub guest_port: u16,
    /// The stack's socket, once the guest's MAC address is known.
    tcp: Option<SocketHandle>,
    /// Present until the guest has accepted.
    handshake: Option<Handshake>,
    /// Whether the socket may have data. It is false from a read that found nothing until the next event.
    may_read: bool,
    /// The end of the guest's stream, once the stack has finished with the connection. smoltcp would drop
    /// those bytes after TIME-WAIT.
    rest: Option<Vec<u8>>,
    /// Whether the end of the guest's stream has been passed on.
    guest_has_ended: bool,
    has_failed: bool,
    _client: Option<OpenClient>,
}

struct Handshake {
    deadline: Instant,
    outcome: Option<Sender<()>>,
}

impl Relay {
    pub fn new(
        socket: OwnedFd,
        guest_port: u16,
        client: Option<OpenClient>,
        outcome: Option<Sender<()>>,
    ) -> Self {
        reset_on_close(&socket, true);
        Self {
            socket,
            guest_port,
            tcp: None,
            handshake: Some(Handshake { deadline: Instant::now() + CONNECT_TIMEOUT, outcome }),
            may_read: true,
            rest: None,
            guest_has_ended: false,
            has_failed: false,
            _client: client,
        }
    }

    pub fn on_socket_event(&mut self) {
        self.may_read = true;
    }

    /// Connects from `own` to the guest if that is due, and then moves data in both directions.
    pub fn advance(&mut self, stack: &mut Stack, own: SocketAddrV4, guest: Ipv4Addr) {
        if self.tcp.is_none() && stack.has_guest_mac() {
            let handle = *self.tcp.insert(stack.add_socket(BUFFER_SIZE));
            stack.connect(handle, own, SocketAddrV4::new(guest, self.guest_port));
            // It makes the stack's timer fire at the deadline.
            stack.socket(handle).set_timeout(Some(CONNECT_TIMEOUT.into()));
        }
        self.has_failed |= self.handshake.as_ref().is_some_and(|it| it.deadline < Instant::now());
        let Some(tcp) = self.tcp.map(|handle| stack.socket(handle)) else { return };
        if !self.has_failed && tcp.state() != State::SynSent {
            if let Some(Handshake { outcome, .. }) = self.handshake.take_if(|_| tcp.is_open()) {
                // A paused guest keeps its connections.
                tcp.set_timeout(None);
                let _ = outcome.map(|outcome| outcome.send(()));
            }
            self.has_failed =
                self.pass_to_host(tcp).and_then(|()| self.pass_to_guest(tcp)).is_err();
        }
        if self.has_failed {
            tcp.abort();
        }
    }

    /// Frees the stack's socket and returns true, if nothing more can pass. Call it after the stack has
    /// sent the last segment.
    pub fn remove_if_ended(&self, stack: &mut Stack) -> bool {
        let Some(handle) = self.tcp else { return self.has_failed };
        let tcp = stack.socket(handle);
        let has_ended = match tcp.state() {
            // A socket keeps its peer until its reset has been sent.
            State::Closed if tcp.remote_endpoint().is_some() => false,
            State::Closed | State::TimeWait => self.has_failed || self.guest_has_ended,
            _ => false,
        };
        if has_ended {
            stack.remove_socket(handle);
        }
        has_ended
    }

    /// Writes what the guest has sent to the socket, and then the end of its stream.
    fn pass_to_host(&mut self, tcp: &mut Socket) -> nix::Result<()> {
        if tcp.state() == State::TimeWait && self.rest.is_none() {
            let rest = self.rest.insert(vec![0; tcp.recv_queue()]);
            let _ = tcp.recv_slice(rest);
        }
        let socket = self.socket.as_raw_fd();
        // While the socket cannot be read, sending no bytes shows whether the client has reset it.
        let is_unread = self.may_read && !tcp.can_send();
        let send = |data: &mut [u8]| {
            let sent = socket::send(socket, data, NO_WAIT);
            (sent.unwrap_or(0), sent)
        };
        while !self.guest_has_ended {
            let sent = match &mut self.rest {
                Some(rest) if rest.is_empty() => Err(RecvError::Finished),
                Some(rest) => Ok(send(rest).1.inspect(|&len| drop(rest.drain(..len)))),
                None if tcp.can_recv() || !tcp.may_recv() || is_unread => tcp.recv(send),
                None => break,
            };
            match sent {
                Ok(Ok(0) | Err(Errno::EAGAIN)) => break,
                Ok(Ok(_)) => {}
                Ok(Err(errno)) => return Err(errno),
                Err(RecvError::InvalidState) => return Err(Errno::ECONNRESET),
                Err(RecvError::Finished) => {
                    reset_on_close(&self.socket, false);
                    self.guest_has_ended = true;
                    socket::shutdown(socket, Shutdown::Write)?;
                }
            }
        }
        Ok(())
    }

    /// Reads from the socket as far as the guest's window allows, up to the end of the stream.
    fn pass_to_guest(&mut self, tcp: &mut Socket) -> nix::Result<()> {
        while self.may_read && tcp.can_send() {
            let receive = |room: &mut [u8]| {
                let read = socket::recv(self.socket.as_raw_fd(), room, NO_WAIT);
                (read.unwrap_or(0), read)
            };
            match tcp.send(receive).or(Err(Errno::EPIPE))? {
                Ok(0) => tcp.close(),
                Ok(_) => {}
                Err(Errno::EAGAIN) => self.may_read = false,
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }
}
