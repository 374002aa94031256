//! Counts what a VM's users do with it, so that the daemon can tell when the VM is idle.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};

/// A VM was idle between two readings if they are equal, and have no open connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clients {
    /// How many vsock connections are open for users: to published TCP ports, commands, copies and
    /// services. The daemon's own connections do not count.
    pub open: u32,
    /// Grows when such a connection opens or closes, a UDP datagram passes, console input arrives,
    /// or the network device carries an IP unicast frame.
    pub events: u64,
}

/// The source of [`Clients`]. It takes no lock, so it can be read while the devices are frozen.
#[derive(Clone, Default)]
pub(super) struct ClientCounters(Arc<Counters>);

#[derive(Default)]
struct Counters {
    open: AtomicU32,
    events: AtomicU64,
}

/// A guard that counts as one open connection.
pub(super) struct OpenClient(ClientCounters);

impl ClientCounters {
    pub fn read(&self) -> Clients {
        // A connection changes `events` before `open`, and this reads `open` first. So a connection that
        // `open` does not show has changed `events`, or will show in the next reading.
        Clients { open: self.0.open.load(SeqCst), events: self.0.events.load(SeqCst) }
    }

    pub fn note_event(&self) {
        self.0.events.fetch_add(1, SeqCst);
    }

    /// Counts an Ethernet frame if it is IP unicast. An idle network still carries ARP, broadcasts,
    /// and IPv6's neighbour discovery, which is ICMP.
    pub fn note_frame(&self, frame: &[u8]) {
        const ICMPV6: u8 = 58;
        let is_traffic = match frame.get(12..) {
            Some([0x08, 0x00, ..]) => true,
            Some([0x86, 0xdd, header @ ..]) => header.get(6).is_some_and(|&next| next != ICMPV6),
            _ => false,
        };
        if is_traffic && frame[0] & 1 == 0 {
            self.note_event();
        }
    }

    pub fn open(&self) -> OpenClient {
        self.note_event();
        self.0.open.fetch_add(1, SeqCst);
        OpenClient(self.clone())
    }
}

impl Drop for OpenClient {
    fn drop(&mut self) {
        self.0.note_event();
        self.0.0.open.fetch_sub(1, SeqCst);
    }
}
