//! A TCP relay in front of MinIO that can hold traffic back, so that a test can act mid-fetch.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use super::{Bucket, TIMEOUT, wait_until};

/// A relay that passes all traffic until a test sets a limit, and then holds or cuts it at that limit.
pub struct Proxy {
    /// The same store, reached through the relay.
    pub bucket: Bucket,
    gate: Arc<Gate>,
}

/// The limit that all connections share.
#[derive(Default)]
struct Gate {
    state: Mutex<State>,
    opened: Condvar,
}

#[derive(Default)]
struct State {
    /// Whether the limit is on requests. If not, it is on replies.
    limits_requests: bool,
    /// The limit begins at a request with this text.
    trigger: Option<&'static str>,
    /// How many more bytes may pass, if there is a limit.
    allowance: Option<usize>,
    /// How many reads have reached the limit.
    held: usize,
    /// Whether to close the connection that reaches the limit, and then lift the limit.
    cut: bool,
}

impl Proxy {
    pub fn new(target: &Bucket) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let bucket = Bucket { address: listener.local_addr().unwrap(), ..target.clone() };
        let (gate, target) = (Arc::new(Gate::default()), target.address);
        let shared = gate.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, gate) = (TcpStream::connect(target).unwrap(), shared.clone());
                thread::spawn(move || gate.relay(&client, &server));
            }
        });
        Self { bucket, gate }
    }

    /// Holds all replies once this many more of their bytes have passed.
    pub fn hold_after(&self, bytes: usize) {
        self.gate.state.lock().unwrap().allowance = Some(bytes);
    }

    /// Holds all requests once this many more of their bytes have passed.
    pub fn hold_uploads_after(&self, bytes: usize) {
        *self.gate.state.lock().unwrap() =
            State { limits_requests: true, allowance: Some(bytes), ..State::default() };
    }

    /// Holds all requests from the first one that contains `text`.
    pub fn hold_request_with(&self, text: &'static str) {
        *self.gate.state.lock().unwrap() =
            State { limits_requests: true, trigger: Some(text), ..State::default() };
    }

    /// Closes one connection once this many more bytes of replies have passed.
    pub fn cut_after(&self, bytes: usize) {
        *self.gate.state.lock().unwrap() =
            State { allowance: Some(bytes), cut: true, ..State::default() };
    }

    /// Returns once a reply has been held or cut.
    pub fn wait_until_reached(&self) {
        wait_until("a reply reaches the limit", || self.gate.state.lock().unwrap().held > 0);
    }

    /// Lifts the limit, and lets the held traffic go on.
    pub fn release(&self) {
        *self.gate.state.lock().unwrap() = State::default();
        self.gate.opened.notify_all();
    }
}

impl Gate {
    fn relay(&self, client: &TcpStream, server: &TcpStream) {
        [client, server].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
        let pass = |mut from: &TcpStream, mut to: &TcpStream, is_request: bool| {
            let mut buffer = [0; 8192];
            while let Ok(len @ 1..) = from.read(&mut buffer) {
                if !self.admit(&buffer[..len], is_request) || to.write_all(&buffer[..len]).is_err()
                {
                    break;
                }
            }
            let _ = to.shutdown(Shutdown::Both);
        };
        thread::scope(|scope| {
            scope.spawn(|| pass(client, server, true));
            pass(server, client, false);
        });
    }

    /// Waits while the limit holds these bytes back. Returns false if their connection is to be cut.
    fn admit(&self, bytes: &[u8], is_request: bool) -> bool {
        let mut state = self.state.lock().unwrap();
        if state.limits_requests != is_request {
            return true;
        }
        if state.trigger.take_if(|text| String::from_utf8_lossy(bytes).contains(*text)).is_some() {
            state.allowance = Some(0);
        }
        state.allowance = state.allowance.map(|left| left.saturating_sub(bytes.len()));
        if state.allowance == Some(0) {
            state.held += 1;
            if state.cut {
                state.allowance = None;
                return false;
            }
            // A test that has failed never releases, and its host's shutdown waits for uploads.
            let held = self.opened.wait_timeout_while(state, TIMEOUT, |it| it.allowance.is_some());
            held.unwrap().0.allowance = None;
        }
        true
    }
}
