//! Ends the guest's TCP connections to the proxy's address, and gives each to a task as a stream.
//!
//! It is smoltcp on the guest's link. So the proxy has no port on the host, where another process or
//! another guest could use this guest's secrets.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddrV4;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use etherparse::{Ethernet2Header, IpNumber, Ipv4Slice, TcpHeaderSlice};
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Sleep, sleep};

use crate::GuestNetwork;

/// The size of each buffer of a connection. With a larger window, smoltcp would have to scale it.
const BUFFER_SIZE: usize = u16::MAX as usize;
/// Further connections are reset.
const MAX_CONNECTIONS: usize = 512;

pub(crate) struct TcpServer {
    interface: Interface,
    wire: Wire,
    sockets: SocketSet<'static>,
    /// By the guest's end, and the port that it has connected to.
    connections: HashMap<(SocketAddrV4, u16), Connection>,
    tasks: JoinSet<()>,
    timer: Pin<Box<Sleep>>,
    /// The zero of smoltcp's clock.
    epoch: std::time::Instant,
}

struct Connection {
    socket: SocketHandle,
    /// This end of the stream that `task` serves.
    stream: DuplexStream,
    task: AbortHandle,
    /// Whether the end of the task's output has been passed on to the guest.
    has_sent_all: bool,
}

impl TcpServer {
    pub fn new(network: GuestNetwork) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = RandomState::new().hash_one(0);
        let mut wire = Wire { network, inbound: None, guest_mac: [0; 6], outbound: Vec::new() };
        let mut interface = Interface::new(config, &mut wire, Instant::ZERO);
        // With a prefix of 0, any address that the guest gives itself is on the link.
        interface.update_ip_addrs(|own| own.extend([IpCidr::new(network.proxy.into(), 0)]));
        Self {
            interface,
            wire,
            sockets: SocketSet::new(Vec::new()),
            connections: HashMap::new(),
            tasks: JoinSet::new(),
            timer: Box::pin(sleep(Duration::ZERO)),
            epoch: std::time::Instant::now(),
        }
    }

    /// Handles a frame for the proxy's address. For a new connection it spawns `serve`, with the stream
    /// and the port.
    pub fn receive<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        frame: &[u8],
        serve: impl FnOnce(DuplexStream, u16) -> F,
    ) -> Option<()> {
        let (ethernet, packet) = Ethernet2Header::from_slice(frame).ok()?;
        let ip = Ipv4Slice::from_slice(packet).ok()?;
        let segment = TcpHeaderSlice::from_slice(ip.payload().payload).ok();
        let segment = segment.filter(|_| ip.header().protocol() == IpNumber::TCP)?;
        let guest = SocketAddrV4::new(ip.header().source_addr(), segment.source_port());
        let (port, now) = (segment.destination_port(), self.now());
        while self.tasks.try_join_next().is_some() {}
        let is_new = segment.syn() && !self.connections.contains_key(&(guest, port));
        let has_room = self.connections.len().max(self.tasks.len()) < MAX_CONNECTIONS;
        let listener = (is_new && has_room).then(|| self.sockets.add(listen(port)));
        (self.wire.guest_mac, self.wire.inbound) = (ethernet.source, Some(packet.to_vec()));
        self.interface.poll_ingress_single(now, &mut self.wire, &mut self.sockets);
        let socket = listener?;
        if !self.sockets.get::<Socket>(socket).is_active() {
            self.sockets.remove(socket);
            return None;
        }
        let (stream, theirs) = tokio::io::duplex(BUFFER_SIZE);
        let task = self.tasks.spawn(serve(theirs, port));
        self.connections
            .insert((guest, port), Connection { socket, stream, task, has_sent_all: false });
        Some(())
    }

    /// Moves data between the sockets and their tasks, and returns the frames that are due for the guest.
    pub fn poll_frames(&mut self, context: &mut Context) -> Poll<Vec<Vec<u8>>> {
        for connection in self.connections.values_mut() {
            connection.advance(self.sockets.get_mut(connection.socket), context);
        }
        let now = self.now();
        while self.interface.poll_egress(now, &mut self.wire, &mut self.sockets) != PollResult::None
        {
        }
        self.connections.retain(|_, connection| !connection.remove_if_ended(&mut self.sockets));
        if !self.wire.outbound.is_empty() {
            return Poll::Ready(std::mem::take(&mut self.wire.outbound));
        }
        if let Some(delay) = self.interface.poll_delay(now, &self.sockets) {
            self.timer.as_mut().reset(tokio::time::Instant::now() + Duration::from(delay));
            if self.timer.as_mut().poll(context).is_ready() {
                context.waker().wake_by_ref();
            }
        }
        Poll::Pending
    }

    fn now(&self) -> Instant {
        Instant::ZERO + self.epoch.elapsed().into()
    }
}

fn listen(port: u16) -> Socket<'static> {
    let [inward, outward] = [(); 2].map(|()| SocketBuffer::new(vec![0; BUFFER_SIZE]));
    let mut socket = Socket::new(inward, outward);
    // Both only save packets, and each would hold up a short exchange.
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    // Port 0 is refused, and the socket then stays closed.
    let _ = socket.listen(port);
    socket
}

impl Connection {
    fn advance(&mut self, socket: &mut Socket, context: &mut Context) {
        let mut stream = Pin::new(&mut self.stream);
        while socket.can_recv() {
            let write = |data: &mut [u8]| match stream.as_mut().poll_write(context, data) {
                Poll::Ready(Ok(len)) => (len, true),
                // The task has ended, and its last output must still reach the guest.
                Poll::Ready(Err(_)) => (data.len(), true),
                Poll::Pending => (0, false),
            };
            if socket.recv(write) != Ok(true) {
                break;
            }
        }
        if !socket.may_recv() && socket.state() != State::SynReceived {
            let _ = stream.as_mut().poll_shutdown(context);
        }
        while socket.can_send() {
            let read = |room: &mut [u8]| {
                let mut room = ReadBuf::new(room);
                let is_ready = stream.as_mut().poll_read(context, &mut room).is_ready();
                (room.filled().len(), is_ready.then_some(room.filled().len()))
            };
            match socket.send(read) {
                Ok(Some(0)) => {
                    socket.close();
                    self.has_sent_all = true;
                }
                Ok(Some(_)) => {}
                Ok(None) | Err(_) => break,
            }
        }
    }

    /// Frees the socket and returns true, if nothing more can pass.
    fn remove_if_ended(&self, sockets: &mut SocketSet) -> bool {
        let socket = sockets.get::<Socket>(self.socket);
        let has_ended = match socket.state() {
            // A reset during the handshake makes the socket listen again.
            State::Closed | State::Listen => true,
            State::TimeWait => !socket.can_recv(),
            _ => false,
        };
        if has_ended {
            sockets.remove(self.socket);
            if !self.has_sent_all {
                self.task.abort();
            }
        }
        has_ended
    }
}

/// What smoltcp sees of the link: at most one packet from the guest, and the frames for it.
struct Wire {
    network: GuestNetwork,
    inbound: Option<Vec<u8>>,
    guest_mac: [u8; 6],
    outbound: Vec<Vec<u8>>,
}

struct Inbound(Vec<u8>);

impl Device for Wire {
    type RxToken<'a> = Inbound;
    type TxToken<'a> = &'a mut Self;

    fn receive(&mut self, _: Instant) -> Option<(Inbound, &mut Self)> {
        Some((Inbound(self.inbound.take()?), self))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Self> {
        Some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = self.network.mtu.into();
        capabilities
    }
}

impl RxToken for Inbound {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl TxToken for &mut Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut frame = [&self.guest_mac[..], &self.network.mac, &[0x08, 0x00]].concat();
        frame.resize(Ethernet2Header::LEN + len, 0);
        let result = write(&mut frame[Ethernet2Header::LEN..]);
        self.outbound.push(frame);
        result
    }
}
