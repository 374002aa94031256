//! Carries TCP connections from the lab's loopback to this machine's, over a virtio port of their own.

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

/// Each is sent with the number of its connection.
#[derive(Serialize, Deserialize)]
enum Message {
    Open(u16),
    Data(ByteBuf),
    /// The sender's socket has no more to say.
    End,
    /// The sender's socket takes no more.
    Reset,
    /// It is of no connection, and is ignored.
    Pulse,
}

struct Connection {
    socket: Weak<TcpStream>,
    /// It has no bound, so that a slow reader holds up no other connection.
    queue: Option<mpsc::Sender<ByteBuf>>,
}

pub(crate) struct Tunnel {
    port: Mutex<File>,
    connections: Mutex<HashMap<u64, Connection>>,
    opened: AtomicU64,
}

impl Tunnel {
    /// The far end may connect to the `reachable` ports of this end's loopback, and to no others.
    pub fn start(port: File, reachable: BTreeSet<u16>) -> io::Result<Arc<Self>> {
        let mut incoming = BufReader::new(port.try_clone()?);
        let (connections, opened) = Default::default();
        let tunnel = Arc::new(Self { port: Mutex::new(port), connections, opened });
        let shared = tunnel.clone();
        thread::spawn(move || {
            while let Ok((number, message)) = protocol::receive(&mut incoming) {
                shared.receive(number, message, &reachable);
            }
        });
        Ok(tunnel)
    }

    /// Leads a port of this end's loopback to the same one at the far end.
    pub fn listen(self: Arc<Self>, port: u16) -> io::Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        thread::spawn(move || {
            while let Ok((socket, _)) = mvm_wire::accept_with_retry(|| listener.accept()) {
                self.attach(self.opened.fetch_add(1, Relaxed), socket, Some(Message::Open(port)));
            }
        });
        Ok(())
    }

    /// Interrupts the lab ten times a second, until it ends.
    ///
    /// QEMU can overlook an interrupt that arrives while it enters or leaves a nested guest, until
    /// the next one comes. If that was the timer's, there would be no next one.
    pub fn pulse(self: Arc<Self>) {
        thread::spawn(move || {
            while protocol::send(&self.port, &(0, Message::Pulse)).is_ok() {
                thread::sleep(Duration::from_millis(100));
            }
        });
    }

    fn receive(self: &Arc<Self>, number: u64, message: Message, reachable: &BTreeSet<u16>) {
        // Each of these fails only for a connection that has ended already.
        match message {
            Message::Open(port) => self.open(number, port, reachable),
            Message::Data(bytes) => self.with(number, |it| it.queue.as_ref()?.send(bytes).ok()),
            Message::End => self.with(number, |it| it.queue.take().map(drop)),
            Message::Reset => {
                self.with(number, |it| it.socket.upgrade()?.shutdown(Shutdown::Read).ok());
            }
            Message::Pulse => {}
        }
    }

    fn open(self: &Arc<Self>, number: u64, port: u16, reachable: &BTreeSet<u16>) {
        let connect = || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok();
        match reachable.contains(&port).then(connect).flatten() {
            Some(socket) => self.attach(number, socket, None),
            None => [Message::End, Message::Reset].into_iter().for_each(|it| self.send(number, it)),
        }
    }

    fn with(&self, number: u64, act: impl FnOnce(&mut Connection) -> Option<()>) {
        self.connections.lock().get_mut(&number).and_then(act);
    }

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
            protocol::forward(&*source, &tunnel.port, |bytes| (number, Message::Data(bytes)));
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
        let _ = protocol::send(&self.port, &(number, message));
    }
}
