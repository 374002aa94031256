//! One connection between a socket on the host and a port in the guest.

use std::collections::VecDeque;
use std::num::Wrapping;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags, Shutdown};

use super::ConnectRequest;
use super::packet::*;
use crate::devices::clients::OpenClient;
use crate::devices::events::Events;
use crate::devices::limits::NetworkLimiters;
use crate::devices::sockets::{NO_WAIT, reset_on_close};
use crate::layout::Slot;

/// How much the guest may send before the host's socket has taken any of it.
const BUFFER_SIZE: u32 = 256 << 10;
/// The most bytes in one send. It bounds the debt that one connection can put a rate limit in.
const MAX_SEND: usize = 64 << 10;

/// The state of one connection, with its flow control.
pub(super) struct Connection {
    pub socket: OwnedFd,
    pub ports: Ports,
    pub phase: Phase,
    /// Bytes that go to the guest ahead of the socket's.
    greeting: Vec<u8>,
    /// Bytes from the guest that wait for room in the socket.
    backlog: VecDeque<u8>,
    /// Whether the socket may have data. It is false from a read that found nothing until the next
    /// event.
    may_read: bool,
    /// Whether the event thread is woken when the socket has room.
    watches_output: bool,
    host_has_ended: bool,
    /// The flags of the guest's shutdowns.
    guest_shutdown: u32,
    credit: Credit,
    /// The network's rate limiters, if this is a connection to a published port.
    pub limiters: Option<NetworkLimiters>,
    /// Set if this is a user's connection, and not one of the daemon's own.
    pub client: Option<OpenClient>,
    /// Whether the socket is sent `OK PORT` once the guest has accepted, as hybrid vsock has it.
    pub sends_ok_line: bool,
}

/// Where a connection is in its life.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// The host has opened the connection, and the guest has not been told yet.
    New,
    /// The guest has been sent the request, and has not answered yet.
    Requested,
    /// The host has accepted the guest's request, and the guest has not been told yet.
    Accepted,
    Open,
    /// Nothing more passes in either direction, and the guest is to be sent a reset.
    Closed,
}

/// The byte counters of vsock's flow control.
#[derive(Default)]
struct Credit {
    /// How much was sent to the guest.
    sent: Wrapping<u32>,
    /// How much of that the guest has taken out of its buffer.
    guest_consumed: Wrapping<u32>,
    guest_buffer: u32,
    /// How much of the guest's data the socket has taken.
    consumed: Wrapping<u32>,
    /// The value of `consumed` that the guest was last told.
    reported: Wrapping<u32>,
    /// Whether the guest has asked for a credit update.
    was_asked_for: bool,
}

impl Connection {
    /// A connection that the host opens.
    pub fn new(socket: OwnedFd, ports: Ports, greeting: Vec<u8>) -> Self {
        reset_on_close(&socket, true);
        Self {
            socket,
            ports,
            phase: Phase::New,
            greeting,
            backlog: VecDeque::new(),
            may_read: true,
            watches_output: false,
            host_has_ended: false,
            guest_shutdown: 0,
            credit: Credit::default(),
            limiters: None,
            client: None,
            sends_ok_line: false,
        }
    }

    /// A connection that the guest has asked for, and that the host has accepted.
    pub fn accepted(socket: OwnedFd, connect_request: ConnectRequest) -> Self {
        let credit = Credit { guest_buffer: connect_request.buffer_size, ..Credit::default() };
        let new =
            Self::new(socket, (connect_request.host_port, connect_request.guest_port), Vec::new());
        Self { phase: Phase::Accepted, credit, ..new }
    }

    pub fn backlog(&self) -> usize {
        if self.phase == Phase::Closed { 0 } else { self.backlog.len() }
    }

    pub fn on_socket_event(&mut self) {
        self.may_read = true;
        self.flush();
    }

    /// Has the socket reported for having room while there is a backlog, and only then.
    pub fn update_watch(&mut self, events: &Events, slot: Slot, token: u32) {
        let has_backlog = self.backlog() > 0;
        if std::mem::replace(&mut self.watches_output, has_backlog) != has_backlog
            && events.watch_output(&self.socket, slot, token, has_backlog).is_err()
        {
            self.phase = Phase::Closed;
        }
    }

    /// Handles a packet from the guest. One that does not fit the phase closes the connection.
    pub fn on_packet(&mut self, header: &Header, data: &[u8]) {
        self.credit.guest_buffer = header.buffer_size.get();
        self.credit.guest_consumed = Wrapping(header.consumed.get());
        let fits = self.backlog.len() + data.len() <= BUFFER_SIZE as usize;
        match (self.phase, header.operation.get()) {
            (Phase::Requested, RESPONSE) => self.open(),
            (Phase::Open, DATA) if fits && self.backlog.is_empty() => {
                let sent = self.send(data);
                return self.backlog.extend(&data[sent..]);
            }
            (Phase::Open, DATA) if fits => self.backlog.extend(data),
            (Phase::Open, SHUTDOWN) => self.guest_shutdown |= header.flags.get(),
            // What it sent before is still owed to the host.
            (Phase::Open, RESET) => self.guest_shutdown |= NO_RECEIVE | NO_SEND,
            (Phase::Open, CREDIT_UPDATE) => {}
            (Phase::Open, CREDIT_REQUEST) => self.credit.was_asked_for = true,
            _ => self.phase = Phase::Closed,
        }
        self.flush();
    }

    /// The next packet for the guest, whose data is put at the start of `room`.
    pub fn next_packet(&mut self, room: &mut [u8]) -> Option<Header> {
        let (operation, len, flags) = match self.phase {
            Phase::New => {
                self.phase = Phase::Requested;
                (REQUEST, 0, 0)
            }
            Phase::Requested => return None,
            Phase::Accepted => {
                self.phase = Phase::Open;
                (RESPONSE, 0, 0)
            }
            Phase::Closed => (RESET, 0, 0),
            Phase::Open => match self.read(room) {
                Ok(0) => {
                    self.host_has_ended = true;
                    (SHUTDOWN, 0, NO_SEND)
                }
                Ok(len) => (DATA, u32::try_from(len).ok()?, 0),
                Err(Errno::EAGAIN) if self.credit.is_due() => (CREDIT_UPDATE, 0, 0),
                Err(Errno::EAGAIN) => return None,
                Err(_) => (RESET, 0, 0),
            },
        };
        self.credit.sent += len;
        (self.credit.reported, self.credit.was_asked_for) = (self.credit.consumed, false);
        Some(Header {
            len: len.into(),
            flags: flags.into(),
            buffer_size: BUFFER_SIZE.into(),
            consumed: self.credit.consumed.0.into(),
            ..Header::to_guest(self.ports, operation)
        })
    }

    fn open(&mut self) {
        let line = format!("OK {}\n", self.ports.0);
        // Nothing was sent before, so there is room for it.
        let tell = || socket::send(self.socket.as_raw_fd(), line.as_bytes(), NO_WAIT).is_ok();
        self.phase = if !self.sends_ok_line || tell() { Phase::Open } else { Phase::Closed };
    }

    /// Reads the next bytes for the guest, as far as its credit and the rate limit allow.
    fn read(&mut self, room: &mut [u8]) -> nix::Result<usize> {
        let len = room.len().min(self.credit.available() as usize);
        if len == 0 || self.host_has_ended || self.guest_shutdown & NO_RECEIVE != 0 {
            return Err(Errno::EAGAIN);
        }
        if !self.greeting.is_empty() {
            let len = len.min(self.greeting.len());
            room[..len].copy_from_slice(self.greeting.drain(..len).as_slice());
            return Ok(len);
        }
        let limiter = self.limiters.as_ref().map(|it| &it.to_guest);
        if !self.may_read || limiter.is_some_and(|it| !it.has_tokens()) {
            return Err(Errno::EAGAIN);
        }
        let read = socket::recv(self.socket.as_raw_fd(), &mut room[..len], MsgFlags::MSG_DONTWAIT);
        self.may_read = read != Err(Errno::EAGAIN);
        read.inspect(|&len| limiter.iter().for_each(|it| it.charge(len)))
    }

    /// Writes to the socket while it has room and the rate limit allows, and returns how much.
    fn send(&mut self, data: &[u8]) -> usize {
        let (limiter, mut sent) = (self.limiters.as_ref().map(|it| &it.from_guest), 0);
        while sent < data.len() && limiter.is_none_or(|it| it.has_tokens()) {
            let part = &data[sent..data.len().min(sent + MAX_SEND)];
            match socket::send(self.socket.as_raw_fd(), part, NO_WAIT) {
                Ok(len) => {
                    limiter.iter().for_each(|it| it.charge(len));
                    sent += len;
                }
                Err(Errno::EAGAIN) => break,
                Err(_) => {
                    self.phase = Phase::Closed;
                    break;
                }
            }
        }
        self.credit.consumed += u32::try_from(sent).expect("the backlog is bounded");
        sent
    }

    /// Writes the backlog to the socket, and then passes on the guest's shutdown, if it has sent
    /// one.
    fn flush(&mut self) {
        let socket = self.socket.as_raw_fd();
        while !self.backlog.is_empty() {
            let mut backlog = std::mem::take(&mut self.backlog);
            let waiting = backlog.as_slices().0;
            let (len, sent) = (waiting.len(), self.send(waiting));
            backlog.drain(..sent);
            self.backlog = backlog;
            if sent < len {
                return;
            }
        }
        if self.guest_shutdown & NO_SEND != 0 {
            reset_on_close(&self.socket, false);
            let passed_on = socket::shutdown(socket, Shutdown::Write).is_ok();
            if !passed_on || self.guest_shutdown & NO_RECEIVE != 0 {
                self.phase = Phase::Closed;
            }
        }
    }
}

impl Credit {
    fn available(&self) -> u32 {
        self.guest_buffer.saturating_sub((self.sent - self.guest_consumed).0)
    }

    fn is_due(&self) -> bool {
        // Each update costs the guest an interrupt, so one is sent for half a buffer. Linux sends no
        // more than its own buffer holds, whatever credit it has.
        let step = (BUFFER_SIZE.min(self.guest_buffer) / 2).max(1);
        self.was_asked_for || (self.consumed - self.reported).0 >= step
    }
}
