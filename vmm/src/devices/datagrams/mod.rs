//! Published UDP ports. Each port's datagrams travel on one vsock connection to the agent.
//!
//! A port has a thread for each direction, and no queue of its own. While the guest does not read,
//! or the rate limit is used up, the host's socket fills and the kernel drops what arrives.

mod flows;
mod socket;

use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use mvm_wire::Fd;
use mvm_wire::datagram;
use parking_lot::Mutex;

use self::flows::Flows;
use self::socket::Socket;
use super::Devices;
use super::virtio::vsock::Vsock;
use crate::confine::ThreadRole;
use crate::error::{Context, Result};

/// What the two threads of a port share.
struct Relay {
    devices: Arc<Devices>,
    socket: Socket,
    flows: Mutex<Flows>,
    /// The guest's vsock port, and what it receives first on each connection.
    port: u32,
    greeting: Vec<u8>,
}

impl Devices {
    /// Starts to pass the datagrams of a UDP socket on to a vsock port in the guest, and back.
    pub fn forward_datagrams(
        self: &Arc<Self>,
        socket: Fd,
        port: u32,
        greeting: Vec<u8>,
    ) -> Result<()> {
        let (devices, socket, flows) = (self.clone(), Socket(socket), Mutex::default());
        let relay = Arc::new(Relay { devices, socket, flows, port, greeting });
        // Only this role's system call filter allows sending a datagram to an address.
        ThreadRole::Control.spawn("udp-in", move || relay.pass_to_guest()).map(drop)
    }
}

impl Relay {
    fn pass_to_guest(self: Arc<Self>) {
        let limiter = &self.devices.limiters.network.to_guest;
        let (mut buffer, mut agent) = (vec![0; datagram::MAX_LEN], None);
        loop {
            limiter.wait_for_tokens();
            if self.socket.wait_until_readable().is_err() {
                thread::sleep(mvm_wire::ACCEPT_RETRY_DELAY);
                continue;
            }
            // A frozen machine leaves the datagram in the socket, for the VMM that may follow it.
            let thawed = self.devices.virtio.required::<Vsock>().lock();
            self.devices.clients.note_event();
            let Some((len, endpoints)) = self.socket.receive(&mut buffer) else { continue };
            drop(thawed);
            limiter.charge(len);
            let flow = self.flows.lock().number_of(endpoints, Instant::now());
            let Some(bytes) = datagram::encode(flow, &buffer[..len]) else { continue };
            let send = |agent: &Arc<UnixStream>| (&**agent).write_all(&bytes).is_ok();
            // The first datagram opens the connection, and so does the first after its end.
            agent = agent.filter(send).or_else(|| self.connect().ok().filter(send));
        }
    }

    /// Opens a connection to the agent, and starts the thread that reads it.
    fn connect(self: &Arc<Self>) -> Result<Arc<UnixStream>> {
        let (ours, theirs) = UnixStream::pair().context("make a socket")?;
        self.devices.connect(theirs.into(), self.port, self.greeting.clone())?;
        let ours = Arc::new(ours);
        let (relay, agent) = (self.clone(), ours.clone());
        ThreadRole::Control.spawn("udp-out", move || {
            let _ = relay.pass_to_clients(&agent);
            let _ = agent.shutdown(Shutdown::Both);
        })?;
        Ok(ours)
    }

    /// Returns when the connection ends.
    fn pass_to_clients(&self, agent: &UnixStream) -> io::Result<()> {
        let limiter = &self.devices.limiters.network.from_guest;
        let mut agent = BufReader::new(agent);
        loop {
            let (flow, bytes) = datagram::read(&mut agent)?;
            limiter.wait_for_tokens();
            limiter.charge(bytes.len());
            let endpoints = self.flows.lock().endpoints_of(flow, Instant::now());
            if endpoints.is_some_and(|endpoints| self.socket.send(&bytes, endpoints).is_ok()) {
                self.devices.clients.note_event();
            }
        }
    }
}
