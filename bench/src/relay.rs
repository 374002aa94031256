//! A loopback TCP relay that delays and counts requests. It makes a nearby S3 or cache server as
//! slow as a distant one.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// A running relay. Dropping it stops it from accepting connections.
pub struct Relay {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    target: String,
    delay: Duration,
    requests: AtomicU64,
    is_closed: AtomicBool,
}

impl Relay {
    /// Listens on a free loopback port, and relays each connection to `target`, which is
    /// `HOST:PORT`.
    pub fn start(target: String, delay: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let shared = Shared { target, delay, requests: 0.into(), is_closed: false.into() };
        let relay = Self { address: listener.local_addr()?, shared: Arc::new(shared) };
        let shared = relay.shared.clone();
        thread::spawn(move || {
            while let Ok((client, _)) = mvm_wire::accept_with_retry(|| listener.accept())
                && !shared.is_closed.load(SeqCst)
            {
                let shared = shared.clone();
                // A failure closes the connection, and the client reports that.
                thread::spawn(move || shared.relay(&client));
            }
        });
        Ok(relay)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns how many requests have begun since the last call.
    pub fn take_requests(&self) -> u64 {
        self.shared.requests.swap(0, SeqCst)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    /// Relays one connection. S3 clients do not pipeline, so a new request begins whenever the
    /// client sends after the server has sent.
    fn relay(&self, client: &TcpStream) -> io::Result<()> {
        let server = TcpStream::connect(&self.target)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let is_answered = AtomicBool::new(true);
        thread::scope(|scope| {
            scope.spawn(|| pump(&server, client, || is_answered.store(true, SeqCst)));
            pump(client, &server, || {
                if is_answered.swap(false, SeqCst) {
                    self.requests.fetch_add(1, SeqCst);
                    thread::sleep(self.delay);
                }
            });
        });
        Ok(())
    }
}

/// Copies until either side ends, and calls `before` each time it is about to pass bytes on.
fn pump(mut from: &TcpStream, mut to: &TcpStream, before: impl Fn()) {
    let mut buffer = vec![0; 256 << 10];
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        before();
        if to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    // Ends the copy in the other direction too.
    let _ = to.shutdown(Shutdown::Both);
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn each_request_is_delayed_and_counted_once_however_long_it_is() {
        const LEN: usize = 1 << 20;
        let (listener, delay) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Duration::from_millis(20));
        let relay = Relay::start(listener.local_addr().unwrap().to_string(), delay).unwrap();
        let echo = thread::spawn(move || {
            let (mut socket, mut request) = (listener.accept().unwrap().0, vec![0; LEN]);
            while socket.read_exact(&mut request).is_ok() {
                socket.write_all(&request).unwrap();
            }
        });
        let mut client = TcpStream::connect(relay.address()).unwrap();
        for byte in 1..=3 {
            let (began, mut reply) = (Instant::now(), vec![0; LEN]);
            client.write_all(&vec![byte; LEN]).unwrap();
            client.read_exact(&mut reply).unwrap();
            assert!(began.elapsed() >= delay);
            assert!(reply.iter().all(|&found| found == byte));
        }
        assert_eq!([relay.take_requests(), relay.take_requests()], [3, 0]);
        // The server must see the client leave.
        drop(client);
        echo.join().unwrap();
    }
}
