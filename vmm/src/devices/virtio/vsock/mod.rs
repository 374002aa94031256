//! virtio-vsock, for stream connections. Only the host opens them, unless there is a
//! [`HybridVsock`].
//!
//! No connection survives into a clone. The saved state lists the connections, and a restored
//! device resets each one before it sends anything else. A new connection therefore works at once,
//! which it would not after a reset of the whole transport. The host's ports are never reused.

mod connection;
mod hybrid;
mod outbox;
pub(super) mod packet;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

use self::connection::{Connection, Phase};
pub use self::hybrid::{ConnectRequest, HybridVsock};
use self::outbox::Outbox;
use self::packet::{GUEST_CID, Header, Ports, REQUEST, RESET};
use super::mmio::TransportState;
use super::{DeviceContext, ProtocolError, Ring, VirtioDevice};
use crate::devices::DeviceConfig;
use crate::devices::clients::{ClientCounters, OpenClient};
use crate::devices::events::Events;
use crate::devices::limits::NetworkLimiters;
use crate::devices::sockets::{self, MAX_FORWARDED};
use crate::disk::DiskShape;
use crate::error::Result;
use crate::layout::Slot;
use crate::parts::StatePart;

/// While this many resets wait to be sent, the device reads no more packets from the guest.
const MAX_RESETS: usize = 4 * MAX_FORWARDED;
const HEADER: usize = size_of::<Header>();
/// The most data in one packet.
const MAX_DATA: usize = 64 << 10;
/// The lowest port on the host that a connection gets.
const FIRST_PORT: u32 = 1024;
/// The event token of all listeners. A connection's token is its key, which is at least `FIRST_PORT`.
const LISTENERS: u32 = 0;

/// The vsock device, which joins sockets on the host to ports in the guest.
pub(in crate::devices) struct Vsock {
    slot: Slot,
    events: Arc<Events>,
    limiters: NetworkLimiters,
    clients: ClientCounters,
    hybrid_vsock: Option<HybridVsock>,
    /// The open connections. The key of one that the host has opened is its port on the host.
    connections: HashMap<u32, Connection>,
    /// The keys of the connections that the guest has opened. Several of them may share a port on
    /// the host, so each gets an unused port number as its key.
    guest_initiated: HashMap<Ports, u32>,
    /// The keys of the connections that may have a packet for the guest. They are served
    /// round-robin.
    ready: BTreeSet<u32>,
    /// The key from which the search of `ready` goes on.
    cursor: u32,
    /// The connections for which the guest is still to be sent a reset.
    resets: VecDeque<Ports>,
    /// The port on the host that was handed out last.
    last_port: u32,
    forwards: Vec<Forward>,
    /// Holds the data of the packet that is being taken from the guest. It never shrinks.
    inbox: Vec<u8>,
    outbox: Outbox,
}

/// A published port. Each connection to `listener` is joined to `port` in the guest, which receives
/// `greeting` first.
pub(crate) struct Forward {
    pub listener: TcpListener,
    pub port: u32,
    pub greeting: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
pub(in crate::devices) struct VsockState {
    transport: TransportState,
    last_port: u32,
    /// The connections that the guest knew of, which a clone must reset.
    connections: VecDeque<Ports>,
}

impl StatePart for VsockState {
    const KIND: &str = "virtio-vsock";
    const VERSION: u32 = 1;
}

impl Vsock {
    pub fn new(
        state: &VsockState,
        slot: Slot,
        hybrid_vsock: Option<HybridVsock>,
        limiters: NetworkLimiters,
        clients: ClientCounters,
        events: Arc<Events>,
    ) -> Self {
        Self {
            slot,
            events,
            limiters,
            clients,
            hybrid_vsock,
            connections: HashMap::new(),
            guest_initiated: HashMap::new(),
            ready: BTreeSet::new(),
            cursor: 0,
            resets: state.connections.clone(),
            last_port: state.last_port,
            forwards: Vec::new(),
            inbox: Vec::new(),
            outbox: Outbox::default(),
        }
    }

    /// Joins `socket` to a port in the guest. If the guest refuses, the socket is closed.
    pub fn connect(
        &mut self,
        socket: OwnedFd,
        port: u32,
        greeting: Vec<u8>,
        client: Option<OpenClient>,
    ) -> io::Result<()> {
        let sends_ok_line = self.hybrid_vsock.is_some();
        let added = self.add(|host_port| Connection::new(socket, (host_port, port), greeting))?;
        (added.sends_ok_line, added.client) = (sends_ok_line, client);
        Ok(())
    }

    /// Joins a connection that the guest has asked for to `socket`. Without a socket, the guest is
    /// refused.
    pub fn complete_connect(&mut self, connect_request: ConnectRequest, socket: Option<OwnedFd>) {
        let ports = (connect_request.host_port, connect_request.guest_port);
        let has_room =
            self.connections.len() < MAX_FORWARDED && !self.guest_initiated.contains_key(&ports);
        let socket = socket.filter(|_| has_room);
        if socket.is_some_and(|socket| {
            self.add(|_| Connection::accepted(socket, connect_request)).is_ok()
        }) {
            self.guest_initiated.insert(ports, self.last_port);
        } else {
            self.resets.push_back(ports);
        }
    }

    fn cid(&self) -> u64 {
        self.hybrid_vsock.as_ref().map_or(GUEST_CID, |it| it.guest_cid.into())
    }

    /// Adds the connection that `make` builds from a free port on the host.
    fn add(&mut self, make: impl FnOnce(u32) -> Connection) -> io::Result<&mut Connection> {
        loop {
            // The highest number means any port.
            self.last_port = (self.last_port.saturating_add(1) % u32::MAX).max(FIRST_PORT);
            if !self.connections.contains_key(&self.last_port) {
                break;
            }
        }
        let (host_port, connection) = (self.last_port, make(self.last_port));
        self.events.watch_input(&connection.socket, self.slot, host_port)?;
        self.ready.insert(host_port);
        Ok(self.connections.entry(host_port).or_insert(connection))
    }

    /// Starts to accept connections on a published port.
    pub fn forward(&mut self, forward: Forward) -> io::Result<()> {
        forward.listener.set_nonblocking(true)?;
        self.events.watch(&forward.listener, self.slot, LISTENERS)?;
        self.forwards.push(forward);
        Ok(())
    }

    fn on_socket_event(&mut self, port: u32) {
        if let Some(connection) = self.connections.get_mut(&port) {
            connection.on_socket_event();
            connection.update_watch(&self.events, self.slot, port);
            self.ready.insert(port);
        }
    }

    /// How much of what the guest has sent is waiting for the host's sockets.
    pub fn backlog(&self) -> usize {
        self.connections.values().map(Connection::backlog).sum()
    }

    /// Accepts the clients that wait on the published ports, as far as there is room.
    fn accept(&mut self) {
        for index in 0..self.forwards.len() {
            while self.connections.len() < MAX_FORWARDED
                && let Some(socket) = sockets::accept(&self.forwards[index].listener, &self.events)
            {
                let Forward { port, greeting, .. } = &self.forwards[index];
                let (port, greeting) = (*port, greeting.clone());
                let (limiters, client) = (self.limiters.clone(), self.clients.open());
                // On failure the socket is closed, which is all that can be done.
                if let Ok(added) = self.add(|own| Connection::new(socket, (own, port), greeting)) {
                    (added.limiters, added.client) = (Some(limiters), Some(client));
                }
            }
        }
    }

    /// Handles the packets that the guest has sent.
    fn receive(&mut self, ring: &mut Ring) -> Result<(), ProtocolError> {
        while self.resets.len() < MAX_RESETS
            && let Some(chain) = ring.pop()?
        {
            let mut header = Header::default();
            chain.readable.read(ring.memory, 0, header.as_mut_bytes())?;
            let len = Some(header.len.get() as usize).filter(|&len| len <= MAX_DATA);
            let len = len.ok_or(ProtocolError)?;
            self.inbox.resize(self.inbox.len().max(len), 0);
            let data = &mut self.inbox[..len];
            chain.readable.read(ring.memory, HEADER, data)?;
            let ports = (header.target_port.get(), header.source_port.get());
            let number = self.guest_initiated.get(&ports).copied().unwrap_or(ports.0);
            let connect_request = ConnectRequest {
                host_port: ports.0,
                guest_port: ports.1,
                buffer_size: header.buffer_size.get(),
            };
            let is_connect = header.operation == REQUEST && header.is_stream_to_host();
            match self.connections.get_mut(&number) {
                Some(connection) if connection.ports == ports && header.is_stream_to_host() => {
                    connection.on_packet(&header, data);
                    connection.update_watch(&self.events, self.slot, number);
                    self.ready.insert(number);
                }
                _ if header.operation == RESET => {}
                _ if is_connect
                    && self
                        .hybrid_vsock
                        .as_ref()
                        .is_some_and(|it| it.send_request(connect_request)) => {}
                _ => self.resets.push_back(ports),
            }
            ring.add_used(&[(chain.head, 0)])?;
        }
        Ok(())
    }

    /// Fills the guest's buffers with the packets that wait for it.
    fn send(&mut self, ring: &mut Ring) -> Result<(), ProtocolError> {
        while !(self.outbox.is_empty() && self.resets.is_empty() && self.ready.is_empty())
            && let Some(chain) = ring.pop()?
        {
            if self.outbox.is_empty() {
                let Some(header) = self.next_packet() else {
                    ring.undo_pop(1);
                    break;
                };
                self.outbox.put(Header { target_cid: self.cid().into(), ..header });
            }
            let written = self.outbox.deliver(&chain, ring.memory)?;
            ring.add_used(&[(chain.head, written)])?;
        }
        Ok(())
    }

    /// The header of the next packet for the guest, with resets first. The packet's data is left in
    /// the outbox.
    fn next_packet(&mut self) -> Option<Header> {
        if let Some(ports) = self.resets.pop_front() {
            return Some(Header::to_guest(ports, RESET));
        }
        loop {
            let port = *self.ready.range(self.cursor..).next().or(self.ready.first())?;
            self.cursor = port + 1;
            let connection = self.connections.get_mut(&port);
            let Some(header) = connection.and_then(|one| one.next_packet(self.outbox.room()))
            else {
                self.ready.remove(&port);
                continue;
            };
            if header.operation == RESET {
                self.connections
                    .remove(&port)
                    .and_then(|old| self.guest_initiated.remove(&old.ports));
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
    /// The queues lead to the guest and from it. The third is for events, of which this device
    /// sends none.
    const QUEUES: usize = 3;
    const IS_REQUIRED: bool = true;

    type State = VsockState;

    fn power_on(_: &DeviceConfig, _: &[DiskShape]) -> Vec<VsockState> {
        vec![VsockState::default()]
    }

    fn is_hidden(config: &DeviceConfig) -> bool {
        config.hides_vsock
    }

    fn restore(
        state: VsockState,
        slot: Slot,
        context: &mut DeviceContext,
    ) -> Result<(Self, TransportState)> {
        let (limiters, events) = (context.network_limiters.clone(), context.events.clone());
        let (hybrid_vsock, clients) = (context.links.hybrid_vsock.take(), context.clients.clone());
        let vsock = Self::new(&state, slot, hybrid_vsock, limiters, clients, events);
        Ok((vsock, state.transport))
    }

    fn save(&self, transport: TransportState) -> VsockState {
        let known = self.connections.values().filter(|one| one.phase != Phase::New);
        let connections = self.resets.iter().copied().chain(known.map(|one| one.ports)).collect();
        VsockState { transport, last_port: self.last_port, connections }
    }

    fn on_ready(&mut self, token: u32) {
        match token {
            LISTENERS => self.accept(),
            port => self.on_socket_event(port),
        }
    }

    /// Retries an `accept` that failed, and the connections that a rate limit may have held up.
    fn on_timer(&mut self, round: usize) {
        self.accept();
        let limited = self.connections.iter().filter(|(_, it)| it.limiters.is_some());
        let mut ports: Vec<u32> = limited.map(|(&port, _)| port).collect();
        let first = round.checked_rem(ports.len()).unwrap_or(0);
        ports.rotate_left(first);
        ports.into_iter().for_each(|port| self.on_socket_event(port));
    }

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        self.cid().to_le_bytes().to_vec()
    }

    fn process_queues(&mut self, rings: &mut [Ring], _: u64) -> Result<(), ProtocolError> {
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
        self.outbox.clear();
        self.guest_initiated.clear();
        self.connections.retain(|_, connection| connection.phase == Phase::New);
        self.accept();
    }
}
