//! Forwards TCP connections between the lab's loopback and the host's. All connections are
//! multiplexed over the second virtio serial port, with a [`Tunnel`] at each end.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::protocol;

/// A message between the two ends. Each is sent together with the number of its connection.
#[derive(Serialize, Deserialize)]
enum Message {
    /// Asks the other end to connect to this port on its loopback.
    Open(u16),
    Data(ByteBuf),
    /// The sender's socket has reached the end of its input.
    End,
    /// The sender can no longer write to its socket.
    Reset,
    /// Belongs to no connection, and is ignored. See [`Tunnel::start_heartbeat`].
    Heartbeat,
}

/// One forwarded TCP connection.
struct Connection {
    socket: Weak<TcpStream>,
    /// The data that is waiting to be written to the socket, or `None` after `End`. The queue is
    /// unbounded, so that a slow reader does not block other connections.
    queue: Option<mpsc::Sender<ByteBuf>>,
}

#[derive(Clone, Copy)]
pub(crate) enum End {
    Lab = 0,
    Host = 1,
}

/// One end of the tunnel.
pub(crate) struct Tunnel {
    serial: Mutex<File>,
    connections: Mutex<HashMap<u64, Connection>>,
    /// The number of the next connection that this end accepts. One end has the odd numbers.
    next_number: AtomicU64,
}

impl Tunnel {
    /// Starts the thread that receives messages from `serial`. The other end may connect only to the
    /// `reachable` ports on this end's loopback.
    pub fn start(serial: File, end: End, reachable: BTreeSet<u16>) -> io::Result<Arc<Self>> {
        let mut incoming = BufReader::new(serial.try_clone()?);
        let (connections, next_number) = (Mutex::default(), AtomicU64::new(end as u64));
        let tunnel = Arc::new(Self { serial: Mutex::new(serial), connections, next_number });
        let shared = tunnel.clone();
        thread::spawn(move || {
            while let Ok((number, message)) = protocol::receive(&mut incoming) {
                shared.receive(number, message, &reachable);
            }
        });
        Ok(tunnel)
    }

    /// Listens on a loopback port, and forwards its connections to the same port at the other end.
    pub fn listen(self: Arc<Self>, port: u16) -> io::Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        thread::spawn(move || {
            while let Ok((socket, _)) = mvm_wire::accept_with_retry(|| listener.accept()) {
                self.attach(
                    self.next_number.fetch_add(2, Relaxed),
                    socket,
                    Some(Message::Open(port)),
                );
            }
        });
        Ok(())
    }

    /// Sends a message ten times a second until the lab ends, in order to raise an interrupt in the
    /// lab.
    ///
    /// QEMU can miss an interrupt that arrives while it enters or leaves a nested guest, until the
    /// next interrupt comes. If the missed one was the timer's, there would be no next one, and the
    /// lab would hang.
    pub fn start_heartbeat(self: Arc<Self>) {
        thread::spawn(move || {
            while protocol::send(&self.serial, &(0, Message::Heartbeat)).is_ok() {
                thread::sleep(Duration::from_millis(100));
            }
        });
    }

    fn receive(self: &Arc<Self>, number: u64, message: Message, reachable: &BTreeSet<u16>) {
        // Each of these fails only for a connection that has ended already.
        match message {
            Message::Open(port) => self.open(number, port, reachable),
            Message::Data(bytes) => {
                self.with_connection(number, |it| it.queue.as_ref()?.send(bytes).ok())
            }
            Message::End => self.with_connection(number, |it| it.queue.take().map(drop)),
            Message::Reset => {
                self.with_connection(number, |it| {
                    it.socket.upgrade()?.shutdown(Shutdown::Read).ok()
                });
            }
            Message::Heartbeat => {}
        }
    }

    fn open(self: &Arc<Self>, number: u64, port: u16, reachable: &BTreeSet<u16>) {
        let connect = || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok();
        match reachable.contains(&port).then(connect).flatten() {
            Some(socket) => self.attach(number, socket, None),
            None => [Message::End, Message::Reset].into_iter().for_each(|it| self.send(number, it)),
        }
    }

    fn with_connection(&self, number: u64, action: impl FnOnce(&mut Connection) -> Option<()>) {
        self.connections.lock().get_mut(&number).and_then(action);
    }

    /// Registers a connection, and starts a thread for each direction. `first` is sent before any
    /// data.
    fn attach(self: &Arc<Self>, number: u64, socket: TcpStream, first: Option<Message>) {
        let _only_for_speed = socket.set_nodelay(true);
        let (socket, (queue, queued)) = (Arc::new(socket), mpsc::channel::<ByteBuf>());
        let mut connections = self.connections.lock();
        connections.retain(|_, connection| connection.socket.strong_count() > 0);
        connections
            .insert(number, Connection { socket: Arc::downgrade(&socket), queue: Some(queue) });

        let (tunnel, source) = (self.clone(), socket.clone());
        thread::spawn(move || {
            first.into_iter().for_each(|message| tunnel.send(number, message));
            protocol::forward(&*source, &tunnel.serial, |bytes| (number, Message::Data(bytes)));
            tunnel.send(number, Message::End);
        });
        let tunnel = self.clone();
        thread::spawn(move || {
            let written = queued.iter().try_for_each(|bytes| (&*socket).write_all(&bytes));
            if written.and(socket.shutdown(Shutdown::Write)).is_err() {
                tunnel.send(number, Message::Reset);
            }
        });
    }

    fn send(&self, number: u64, message: Message) {
        // It fails only when the lab has ended.
        let _ = protocol::send(&self.serial, &(number, message));
    }
}
