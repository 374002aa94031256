//! The host's end of the guest's TCP connections: smoltcp, on a link whose only other end is the guest.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use etherparse::PacketBuilder;
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::wire::{HardwareAddress, IpCidr};

use super::HOST_MAC;

pub(super) const ETHERNET_HEADER: usize = 14;
const MTU: usize = 1500;
/// While this many frames wait for the guest's buffers, TCP sends no more.
const OUTBOX_LIMIT: usize = 256;
/// Answers are still queued up to this length, and then dropped.
const MAX_OUTBOX: usize = 4 * OUTBOX_LIMIT;

/// The TCP sockets, and the frames that wait for the guest.
pub(super) struct Stack {
    interface: Interface,
    sockets: SocketSet<'static>,
    outbox: Outbox,
    /// The zero of smoltcp's clock.
    epoch: Instant,
    last_asked: Option<Instant>,
    was_full: bool,
}

#[derive(Default)]
struct Outbox {
    frames: VecDeque<Vec<u8>>,
    guest_mac: Option<[u8; 6]>,
}

/// What smoltcp sees of the link during one call: at most one packet from the guest, and the outbox.
struct Wire<'a> {
    inbound: Option<&'a [u8]>,
    outbox: &'a mut Outbox,
}

struct Inbound<'a>(&'a [u8]);

impl Stack {
    /// The stack takes packets for up to two `addresses`.
    pub fn new(addresses: impl Iterator<Item = Ipv4Addr>, seed: u64) -> Self {
        let (mut config, mut outbox) = (Config::new(HardwareAddress::Ip), Outbox::default());
        config.random_seed = seed;
        let wire = &mut Wire { inbound: None, outbox: &mut outbox };
        let mut interface = Interface::new(config, wire, smoltcp::time::Instant::ZERO);
        // With a prefix of 0, any address that the guest gives itself is on the link.
        interface.update_ip_addrs(|own| own.extend(addresses.map(|it| IpCidr::new(it.into(), 0))));
        let (sockets, epoch) = (SocketSet::new(Vec::new()), Instant::now());
        Self { interface, sockets, outbox, epoch, last_asked: None, was_full: false }
    }

    pub fn has_guest_mac(&self) -> bool {
        self.outbox.guest_mac.is_some()
    }

    pub fn set_guest_mac(&mut self, mac: [u8; 6]) {
        self.outbox.guest_mac = Some(mac);
    }

    /// Whether the guest has read all frames, and `interval` has passed since this was last true.
    pub fn is_time_to_ask(&mut self, interval: Duration) -> bool {
        let is_due = self.outbox.frames.is_empty()
            && self.last_asked.is_none_or(|then| then.elapsed() >= interval);
        self.last_asked = is_due.then(Instant::now).or(self.last_asked);
        is_due
    }

    /// Adds a closed socket that buffers so many bytes in each direction.
    pub fn add_socket(&mut self, bytes: usize) -> SocketHandle {
        let [inward, outward] = [(); 2].map(|()| SocketBuffer::new(vec![0; bytes]));
        let mut socket = Socket::new(inward, outward);
        // Both only save packets, and each would hold up a short exchange.
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        self.sockets.add(socket)
    }

    pub fn socket(&mut self, handle: SocketHandle) -> &mut Socket<'static> {
        self.sockets.get_mut(handle)
    }

    pub fn remove_socket(&mut self, handle: SocketHandle) {
        self.sockets.remove(handle);
    }

    /// Begins a socket's handshake. If that fails, the socket stays closed.
    pub fn connect(&mut self, handle: SocketHandle, from: SocketAddrV4, to: SocketAddrV4) {
        let _ = self.sockets.get_mut::<Socket>(handle).connect(self.interface.context(), to, from);
    }

    /// Ends a connection that only the guest still knows. A reset needs the right sequence number, so
    /// this sends a SYN. The guest answers with the number (RFC 5961), and the stack resets that answer.
    pub fn provoke_reset(&mut self, from: SocketAddrV4, (guest, port): (Ipv4Addr, u16)) {
        let syn = PacketBuilder::ethernet2(HOST_MAC, self.outbox.guest_mac.unwrap_or_default())
            .ipv4(from.ip().octets(), guest.octets(), 64)
            .tcp(from.port(), port, 0, u16::MAX)
            .syn();
        let mut frame = Vec::new();
        if syn.write(&mut frame, &[]).is_ok() {
            self.outbox.frames.push_back(frame);
        }
    }

    /// Handles an IP packet from the guest.
    pub fn receive(&mut self, packet: &[u8]) {
        let (now, mut wire) =
            (self.now(), Wire { inbound: Some(packet), outbox: &mut self.outbox });
        self.interface.poll_ingress_single(now, &mut wire, &mut self.sockets);
    }

    /// Queues all segments that are due, and returns when the next one will be. Once the outbox is full,
    /// there is no such time until the guest has emptied it.
    pub fn transmit(&mut self) -> Option<Duration> {
        let (now, mut wire) = (self.now(), Wire { inbound: None, outbox: &mut self.outbox });
        while self.interface.poll_egress(now, &mut wire, &mut self.sockets) != PollResult::None {}
        let wait = self.interface.poll_delay(now, &self.sockets);
        self.was_full |= self.outbox.frames.len() >= OUTBOX_LIMIT;
        wait.filter(|_| !self.was_full).map(Into::into)
    }

    pub fn send_frame(&mut self, frame: Vec<u8>) {
        self.outbox.push(frame);
    }

    pub fn outbox(&self) -> &VecDeque<Vec<u8>> {
        &self.outbox.frames
    }

    /// Removes the next frame. Returns true if that empties an outbox which had been full.
    pub fn consume(&mut self) -> bool {
        self.outbox.frames.pop_front();
        self.outbox.frames.is_empty() && std::mem::take(&mut self.was_full)
    }

    fn now(&self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + self.epoch.elapsed().into()
    }
}

impl Outbox {
    fn push(&mut self, frame: Vec<u8>) {
        if self.frames.len() < MAX_OUTBOX {
            self.frames.push_back(frame);
        }
    }
}

impl Device for Wire<'_> {
    type RxToken<'a>
        = Inbound<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Outbox
    where
        Self: 'a;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Inbound<'_>, &mut Outbox)> {
        Some((Inbound(self.inbound.take()?), self.outbox))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut Outbox> {
        (self.outbox.frames.len() < OUTBOX_LIMIT).then_some(self.outbox)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, MTU);
        capabilities
    }
}

impl RxToken for Inbound<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for &mut Outbox {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut frame =
            [&self.guest_mac.unwrap_or_default()[..], &HOST_MAC, &[0x08, 0x00]].concat();
        frame.resize(ETHERNET_HEADER + len, 0);
        let result = write(&mut frame[ETHERNET_HEADER..]);
        self.push(frame);
        result
    }
}
