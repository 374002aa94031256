//! The services that the VMM itself gives a guest on its network device: DHCP, the host's connections
//! to the guest's TCP ports, and the metadata service.
//!
//! They need no link, no other process and no privilege. A frame for one of them never reaches the
//! link, and no other frame is touched.

mod dhcp;
mod metadata;
mod metadata_server;
mod relay;
mod stack;

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use etherparse::{ArpEthIpv4Packet, ArpOperation, ArpPacket, PacketBuilder};
use serde::{Deserialize, Serialize};

pub use self::dhcp::Lease;
pub use self::metadata::MetadataService;
pub(in crate::devices) use self::metadata::MetadataStore;
use self::metadata_server::MetadataServer;
use self::relay::Relay;
use self::stack::{ETHERNET_HEADER, Stack};
use crate::devices::clients::{ClientCounters, OpenClient};
use crate::devices::events::Events;
use crate::devices::sockets::{self, MAX_FORWARDED};
use crate::layout::Slot;

/// The address from which the guest sees the host's clients come, and that of its DHCP server.
const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 4);
/// The MAC address of all these services. passt's gateway has it too, so a clone's ARP cache is right
/// whether or not it has outbound access.
pub const HOST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// How many bytes of a frame `takes` looks at: up to the end of an ARP packet.
pub(super) const FRAME_PREFIX: usize = 42;
/// How often a guest that has not answered yet is asked for its MAC address.
const ARP_INTERVAL: Duration = Duration::from_millis(25);
/// The event token of all listeners. A connection's token is its port on the host's side.
const LISTENERS: u32 = 1;
const FIRST_PORT: u16 = 1024;

/// Which of the services a network device has.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalServices {
    /// What DHCP tells the guest. The host can connect only to a guest that has a lease.
    pub lease: Option<Lease>,
    pub metadata: Option<MetadataService>,
}

/// The two ports of a connection from the host: the host's, and the guest's.
pub(super) type Ports = (u16, u16);

/// A published port. Each client of `listener` is connected to `port` in the guest.
struct Forward {
    listener: TcpListener,
    port: u16,
}

/// The running services of one network device.
pub(in crate::devices) struct LocalNetwork {
    lease: Option<Lease>,
    metadata: Option<MetadataServer>,
    stack: Stack,
    /// The host's connections, by their ports on its side.
    relays: BTreeMap<u16, Relay>,
    /// The connections that the guest had with an earlier VMM, and is still to be told the end of.
    stale: Vec<Ports>,
    last_port: u16,
    forwards: Vec<Forward>,
    /// Whether a listener may have a client.
    may_accept: bool,
    events: Arc<Events>,
    slot: Slot,
    clients: ClientCounters,
}

impl LocalNetwork {
    /// Returns `None` if there are no `services`.
    pub(super) fn new(
        services: LocalServices,
        store: &MetadataStore,
        stale: Vec<Ports>,
        (events, slot): (&Arc<Events>, Slot),
        clients: &ClientCounters,
    ) -> io::Result<Option<Self>> {
        if services == LocalServices::default() {
            return Ok(None);
        }
        let (LocalServices { lease, metadata }, seed) = (services, getrandom::u64()?);
        let addresses = [Some(HOST_ADDRESS), metadata.as_ref().map(|it| it.address)];
        Ok(Some(Self {
            stack: Stack::new(addresses.into_iter().flatten(), seed),
            lease,
            metadata: metadata.map(|service| MetadataServer::new(service, store.clone())),
            relays: BTreeMap::new(),
            stale,
            // A clone must not repeat its parent's ports, which the guest may still hold in TIME-WAIT.
            last_port: (seed >> 48) as u16,
            forwards: Vec::new(),
            may_accept: false,
            events: events.clone(),
            slot,
            clients: clients.clone(),
        }))
    }

    /// Connects `socket` to a port of the guest. `outcome` gets a message once the guest has accepted,
    /// and is dropped without one if it refuses or does not answer.
    pub fn connect(
        &mut self,
        socket: OwnedFd,
        port: u16,
        client: Option<OpenClient>,
        outcome: Option<Sender<()>>,
    ) -> io::Result<()> {
        // The daemon's own connections may exceed the limit, but must leave free ports.
        if self.lease.is_none() || self.relays.len() >= 2 * MAX_FORWARDED {
            return Err(io::ErrorKind::HostUnreachable.into());
        }
        loop {
            self.last_port = self.last_port.wrapping_add(1).max(FIRST_PORT);
            if !self.relays.contains_key(&self.last_port) {
                break;
            }
        }
        self.events.watch(&socket, self.slot, self.last_port.into())?;
        self.relays.insert(self.last_port, Relay::new(socket, port, client, outcome));
        Ok(())
    }

    /// Starts to accept the clients of a published port.
    pub fn forward(&mut self, listener: TcpListener, port: u16) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        self.events.watch_input(&listener, self.slot, LISTENERS)?;
        self.forwards.push(Forward { listener, port });
        self.may_accept = true;
        Ok(())
    }

    /// The connections that a later VMM must end in the guest.
    pub(super) fn open_connections(&self) -> Vec<Ports> {
        let own = self.relays.iter().map(|(&port, relay)| (port, relay.guest_port));
        self.stale.iter().copied().chain(own).collect()
    }

    /// Whether the frame that starts with `prefix` is for these services. Without a link, they also
    /// answer for the gateway's MAC address, through which the guest reaches the metadata service.
    pub(super) fn takes(&self, prefix: &[u8; FRAME_PREFIX], has_link: bool) -> bool {
        const UDP: u8 = 17;
        let address =
            |at: usize| Ipv4Addr::from(std::array::from_fn::<_, 4, _>(|n| prefix[at + n]));
        let is_own = |address| {
            self.lease.is_some() && address == HOST_ADDRESS
                || self.metadata.as_ref().is_some_and(|it| it.address() == address)
        };
        let gateway = self.lease.as_ref().and_then(|it| it.gateway).filter(|_| !has_link);
        // The port is at this offset only in a packet without options that is no later fragment.
        let has_port = prefix[14] == 0x45 && [prefix[20] & 0x1f, prefix[21]] == [0, 0];
        let is_dhcp =
            has_port && prefix[23] == UDP && prefix[36..38] == dhcp::SERVER_PORT.to_be_bytes();
        match prefix[12..14] {
            [0x08, 0x06] => is_own(address(38)) || gateway == Some(address(38)),
            [0x08, 0x00] => is_own(address(30)) || is_dhcp && self.lease.is_some(),
            _ => false,
        }
    }

    /// Handles a frame that `takes` has chosen. One that is malformed is dropped.
    pub(super) fn receive(&mut self, frame: &[u8]) -> Option<()> {
        let (header, packet) = frame.split_first_chunk::<ETHERNET_HEADER>()?;
        if header[12..] == [0x08, 0x06] {
            return self.receive_arp(ArpPacket::from_slice(packet).ok()?.try_eth_ipv4().ok()?);
        }
        if let Some(answer) = self.lease.as_ref().and_then(|lease| lease.answer(packet)) {
            self.stack.send_frame(answer);
            return Some(());
        }
        self.stack.set_guest_mac(*header[6..].first_chunk()?);
        self.metadata.iter_mut().for_each(|server| server.listen(&mut self.stack));
        self.stack.receive(packet);
        Some(())
    }

    /// The next frame for the guest. It stays the next one until `consume` is called.
    pub(super) fn peek(&self) -> Option<&[u8]> {
        self.stack.outbox().front().map(Vec::as_slice)
    }

    pub(super) fn consume(&mut self) {
        // TCP has waited for room in the outbox.
        if self.stack.consume() {
            self.advance();
        }
    }

    /// Notes that the descriptor with this `token` is ready, or with `None` that the timer has fired.
    pub(super) fn on_event(&mut self, token: Option<u32>) {
        let port = token.and_then(|token| u16::try_from(token).ok());
        port.and_then(|port| self.relays.get_mut(&port))
            .into_iter()
            .for_each(Relay::on_socket_event);
        self.may_accept |= token.is_none_or(|token| token == LISTENERS);
    }

    /// Moves data between the sockets and the TCP stack as far as it can, and arms the timer for what
    /// has to wait.
    pub(super) fn advance(&mut self) {
        self.accept();
        if let Some(guest) = self.lease.as_ref().map(|lease| lease.address.addr()) {
            self.reach_guest(guest);
            for (&port, relay) in &mut self.relays {
                relay.advance(&mut self.stack, SocketAddrV4::new(HOST_ADDRESS, port), guest);
            }
        }
        self.metadata.iter_mut().for_each(|server| server.advance(&mut self.stack));
        let wait = self.stack.transmit();
        let before = self.relays.len();
        self.relays.retain(|_, relay| !relay.remove_if_ended(&mut self.stack));
        let has_room_again = before >= MAX_FORWARDED && self.relays.len() < MAX_FORWARDED;
        if let Some(wait) = has_room_again.then_some(Duration::ZERO).or(wait) {
            self.events.wake_after(wait.max(Duration::from_micros(1)));
        }
    }

    fn accept(&mut self) {
        if !std::mem::take(&mut self.may_accept) {
            return;
        }
        for index in 0..self.forwards.len() {
            while self.relays.len() < MAX_FORWARDED
                && let Some(socket) = sockets::accept(&self.forwards[index].listener, &self.events)
            {
                // On failure the socket is closed, which is all that can be done.
                let _ = self.connect(
                    socket,
                    self.forwards[index].port,
                    Some(self.clients.open()),
                    None,
                );
            }
        }
    }

    /// Asks for the guest's MAC address while a connection needs it, which also shows when the guest
    /// has its IP address. Once it is known, this ends the stale connections.
    fn reach_guest(&mut self, guest: Ipv4Addr) {
        if self.stack.has_guest_mac() {
            for (own, theirs) in self.stale.drain(..) {
                self.stack.provoke_reset(SocketAddrV4::new(HOST_ADDRESS, own), (guest, theirs));
            }
        } else if !(self.relays.is_empty() && self.stale.is_empty()) {
            if self.stack.is_time_to_ask(ARP_INTERVAL) {
                self.send_arp(ArpOperation::REQUEST, HOST_ADDRESS, ([0xff; 6], guest.octets()));
            }
            // A paused guest would be asked for ever. The stale connections can wait for its first frame.
            if !self.relays.is_empty() {
                self.events.wake_after(ARP_INTERVAL);
            }
        }
    }

    fn receive_arp(&mut self, arp: ArpEthIpv4Packet) -> Option<()> {
        if arp.operation == ArpOperation::REQUEST {
            let asker = (arp.sender_mac, arp.sender_ipv4);
            return self.send_arp(ArpOperation::REPLY, arp.target_ipv4.into(), asker);
        }
        self.stack.set_guest_mac(arp.sender_mac);
        Some(())
    }

    fn send_arp(
        &mut self,
        operation: ArpOperation,
        sender: Ipv4Addr,
        (target_mac, target_ipv4): ([u8; 6], [u8; 4]),
    ) -> Option<()> {
        let (sender_mac, sender_ipv4, mut frame) = (HOST_MAC, sender.octets(), Vec::new());
        let arp = ArpEthIpv4Packet { operation, sender_mac, sender_ipv4, target_mac, target_ipv4 };
        PacketBuilder::ethernet2(HOST_MAC, target_mac).arp(arp.into()).write(&mut frame).ok()?;
        self.stack.send_frame(frame);
        Some(())
    }
}
