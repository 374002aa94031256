//! virtio-vsock, for stream connections. Only the host opens them, unless there is [`Dialing`].
//!
//! No connection survives into a clone. The saved state lists them, and a restored device resets
//! each before it sends anything else. So a new connection works at once, which it would not after
//! a reset of the whole transport, and ports are never reused.

mod connection;
mod dialing;
pub(super) mod packet;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::{FromBytes, IntoBytes};

use self::connection::{Connection, Phase};
pub use self::dialing::{Call, Dialing};
use self::packet::{GUEST_CID, Header, Ports, REQUEST, RESET};
use super::mmio::TransportState;
use super::{Broken, Ring, VirtioDevice};
use crate::devices::events::{Events, Source};
use crate::devices::limits::NetworkLimiters;
use crate::state::Saved;

/// Further connections to a forwarded port wait in its listener's backlog.
const MAX_FORWARDED: usize = 1024;
/// The guest's packets wait while this many resets do.
const MAX_RESETS: usize = 4 * MAX_FORWARDED;
const HEADER: usize = size_of::<Header>();
const MAX_PACKET: usize = HEADER + (64 << 10);
const FIRST_PORT: u32 = 1024;

pub(in crate::devices) struct Vsock {
    events: Arc<Events>,
    limiters: NetworkLimiters,
    dialing: Option<Dialing>,
    /// By their ports on the host. Those that the guest has opened may share one, and so have a
    /// number of their own in `answered`.
    connections: HashMap<u32, Connection>,
    answered: HashMap<Ports, u32>,
    /// Those that may have a packet for the guest. They take turns, from `turn` upwards.
    busy: BTreeSet<u32>,
    turn: u32,
    resets: VecDeque<Ports>,
    last_port: u32,
    forwards: Vec<Forward>,
    buffer: Vec<u8>,
}

/// Each connection to `listener` becomes one to `port` in the guest, which gets `greeting` first.
pub(crate) struct Forward {
    pub listener: TcpListener,
    pub port: u32,
    pub greeting: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
pub(in crate::devices) struct VsockState {
    pub transport: TransportState,
    last_port: u32,
    connections: VecDeque<Ports>,
}

impl Saved for VsockState {
    const KIND: &str = "virtio-vsock";
    const VERSION: u32 = 1;
}

impl Vsock {
    pub fn new(
        state: &VsockState,
        dialing: Option<Dialing>,
        limiters: NetworkLimiters,
        events: Arc<Events>,
    ) -> Self {
        Self {
            events,
            limiters,
            dialing,
            connections: HashMap::new(),
            answered: HashMap::new(),
            busy: BTreeSet::new(),
            turn: 0,
            resets: state.connections.clone(),
            last_port: state.last_port,
            forwards: Vec::new(),
            buffer: Vec::new(),
        }
    }

    pub fn save(&self, transport: TransportState) -> VsockState {
        let known = self.connections.values().filter(|one| one.phase != Phase::New);
        let connections = self.resets.iter().copied().chain(known.map(|one| one.ports)).collect();
        VsockState { transport, last_port: self.last_port, connections }
    }

    /// If the guest refuses, `socket` is closed.
    pub fn connect(&mut self, socket: OwnedFd, port: u32, greeting: Vec<u8>) -> io::Result<()> {
        let is_acknowledged = self.dialing.is_some();
        self.add(|own| Connection::new(socket, (own, port), greeting))?.is_acknowledged =
            is_acknowledged;
        Ok(())
    }

    /// Without a socket, the guest is refused.
    pub fn answer(&mut self, call: Call, socket: Option<OwnedFd>) {
        let ports = (call.host_port, call.guest_port);
        let has_room =
            self.connections.len() < MAX_FORWARDED && !self.answered.contains_key(&ports);
        let socket = socket.filter(|_| has_room);
        if socket.is_some_and(|socket| self.add(|_| Connection::answering(socket, call)).is_ok()) {
            self.answered.insert(ports, self.last_port);
        } else {
            self.resets.push_back(ports);
        }
    }

    fn cid(&self) -> u64 {
        self.dialing.as_ref().map_or(GUEST_CID, |it| it.guest_cid.into())
    }

    /// `make` is given a port on the host that is free.
    fn add(&mut self, make: impl FnOnce(u32) -> Connection) -> io::Result<&mut Connection> {
        loop {
            // The highest number means any port.
            self.last_port = (self.last_port.saturating_add(1) % u32::MAX).max(FIRST_PORT);
            if !self.connections.contains_key(&self.last_port) {
                break;
            }
        }
        let (own, connection) = (self.last_port, make(self.last_port));
        self.events.watch(&connection.socket, Source::Connection(own))?;
        self.busy.insert(own);
        Ok(self.connections.entry(own).or_insert(connection))
    }

    pub fn forward(&mut self, forward: Forward) -> io::Result<()> {
        forward.listener.set_nonblocking(true)?;
        self.events.watch(&forward.listener, Source::Listener)?;
        self.forwards.push(forward);
        Ok(())
    }

    pub fn on_socket_event(&mut self, port: u32) {
        if let Some(connection) = self.connections.get_mut(&port) {
            connection.on_socket_event();
            self.busy.insert(port);
        }
    }

    /// Has the connections that a limit may have held up try again.
    pub fn on_timer(&mut self, turn: usize) {
        let limited = self.connections.iter().filter(|(_, it)| it.limiters.is_some());
        let mut ports: Vec<u32> = limited.map(|(&port, _)| port).collect();
        let first = turn.checked_rem(ports.len()).unwrap_or(0);
        ports.rotate_left(first);
        ports.into_iter().for_each(|port| self.on_socket_event(port));
    }

    /// How much of what the guest has sent is waiting for the host's sockets.
    pub fn backlog(&self) -> usize {
        self.connections.values().map(Connection::backlog).sum()
    }

    pub fn accept(&mut self) {
        for index in 0..self.forwards.len() {
            while self.connections.len() < MAX_FORWARDED {
                let Forward { listener, port, greeting } = &self.forwards[index];
                match listener.accept() {
                    Ok((socket, _)) => {
                        // On failure the socket is closed, which is all that can be done.
                        let _ = socket.set_nodelay(true);
                        let (port, greeting, limiters) =
                            (*port, greeting.clone(), self.limiters.clone());
                        let added =
                            self.add(|own| Connection::new(socket.into(), (own, port), greeting));
                        added.into_iter().for_each(|it| it.limiters = Some(limiters.clone()));
                    }
                    Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    // The listener is edge-triggered, so no event reports this connection again.
                    Err(_) => {
                        self.events.wake_after(mvm_wire::ACCEPT_RETRY_DELAY);
                        break;
                    }
                }
            }
        }
    }

    fn receive(&mut self, ring: &mut Ring) -> Result<(), Broken> {
        while self.resets.len() < MAX_RESETS
            && let Some(chain) = ring.take()?
        {
            let packet = chain.readable.to_vec(ring.memory, MAX_PACKET)?;
            let (header, rest) = Header::read_from_prefix(&packet).map_err(|_| Broken)?;
            let data = rest.get(..header.len.get() as usize).ok_or(Broken)?;
            let ports = (header.target_port.get(), header.source_port.get());
            let number = self.answered.get(&ports).copied().unwrap_or(ports.0);
            let call = Call {
                host_port: ports.0,
                guest_port: ports.1,
                buffer_size: header.buffer_size.get(),
            };
            let is_call = header.operation == REQUEST && header.is_stream_to_host();
            match self.connections.get_mut(&number) {
                Some(connection) if connection.ports == ports && header.is_stream_to_host() => {
                    connection.on_packet(&header, data);
                    self.busy.insert(number);
                }
                _ if header.operation == RESET => {}
                _ if is_call && self.dialing.as_ref().is_some_and(|it| it.pass_on(call)) => {}
                _ => self.resets.push_back(ports),
            }
            ring.finish(&[(chain.head, 0)])?;
        }
        Ok(())
    }

    fn send(&mut self, ring: &mut Ring) -> Result<(), Broken> {
        while !(self.resets.is_empty() && self.busy.is_empty())
            && let Some(chain) = ring.take()?
        {
            let room = chain.writable.len().min(MAX_PACKET).checked_sub(HEADER).ok_or(Broken)?;
            self.buffer.resize(room, 0);
            let Some(header) = self.next_packet() else {
                ring.put_back(1);
                break;
            };
            let header = Header { target_cid: self.cid().into(), ..header };
            let data = &self.buffer[..header.len.get() as usize];
            chain.writable.write(ring.memory, 0, header.as_bytes())?;
            chain.writable.write(ring.memory, HEADER, data)?;
            ring.finish(&[(chain.head, HEADER + data.len())])?;
        }
        Ok(())
    }

    /// Its data is left in `buffer`.
    fn next_packet(&mut self) -> Option<Header> {
        if let Some(ports) = self.resets.pop_front() {
            return Some(Header::to_guest(ports, RESET));
        }
        loop {
            let port = *self.busy.range(self.turn..).next().or(self.busy.first())?;
            self.turn = port + 1;
            let connection = self.connections.get_mut(&port);
            let Some(header) = connection.and_then(|one| one.next_packet(&mut self.buffer)) else {
                self.busy.remove(&port);
                continue;
            };
            if header.operation == RESET {
                self.connections.remove(&port).and_then(|old| self.answered.remove(&old.ports));
                if self.connections.len() == MAX_FORWARDED - 1 {
                    self.accept();
                }
            }
            return Some(header);
        }
    }
}

impl VirtioDevice for Vsock {
    const ID: u32 = VIRTIO_ID_VSOCK;
    /// To the guest, from it, and for events, of which there are none.
    const QUEUES: usize = 3;

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        self.cid().to_le_bytes().to_vec()
    }

    fn work(&mut self, rings: &mut [Ring], _: u64) -> Result<(), Broken> {
        loop {
            self.receive(&mut rings[1])?;
            let was_held_up = self.resets.len() >= MAX_RESETS;
            self.send(&mut rings[0])?;
            if !was_held_up || self.resets.len() >= MAX_RESETS {
                return Ok(());
            }
        }
    }

    fn reset(&mut self) {
        self.resets.clear();
        self.answered.clear();
        self.connections.retain(|_, connection| connection.phase == Phase::New);
        self.accept();
    }
}
