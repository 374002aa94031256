//! Ends the VM without losing what its processes had sent.

use std::fs;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{park, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, VsockAddr};
use nix::unistd::Pid;

use super::{forward, mailbox};

/// A peer that takes nothing for this long is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const HOST: u32 = 2;

/// Set before the guest's processes are killed.
static IS_ENDING: AtomicBool = AtomicBool::new(false);

/// Never returns if `status` is that of a command which [`exit`] has killed.
///
/// Its caller would take 137 for the command's own status. With no status, the stream ends when the
/// VM does, and the caller reports why the VM ended, as it does for one that was stopped.
pub(super) fn withhold_if_killed(status: u8) {
    while i32::from(status) == 128 + Signal::SIGKILL as i32 && IS_ENDING.load(SeqCst) {
        park();
    }
}

pub(super) fn exit(status: u8) {
    IS_ENDING.store(true, SeqCst);
    // It fails if there is no other process.
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    let (mut before, mut moved) = (None, Instant::now());
    while moved.elapsed() < STALL_TIMEOUT {
        let (unsent, unread) = tcp_queues();
        if unsent == 0 && !forward::is_sending() {
            break;
        }
        if before.replace((unsent, unread)) != Some((unsent, unread)) {
            moved = Instant::now();
        }
        sleep(Duration::from_millis(5));
    }
    // Packets leave in order, so when the VMM has refused this, it has all that went before.
    let barrier = socket::socket(AddressFamily::Vsock, SockType::Stream, SockFlag::empty(), None);
    let _ = barrier.and_then(|own| socket::connect(own.as_raw_fd(), &VsockAddr::new(HOST, 0)));
    mailbox::exit(status);
}

/// The bytes that all TCP sockets have yet to deliver, and have yet to be asked for.
fn tcp_queues() -> (u64, u64) {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .map(|path| fs::read_to_string(path).unwrap_or_default());
    let queues = |line: &str| {
        let (unsent, unread) = line.split_whitespace().nth(4)?.split_once(':')?;
        Some((u64::from_str_radix(unsent, 16).ok()?, u64::from_str_radix(unread, 16).ok()?))
    };
    let sockets = tables.iter().flat_map(|table| table.lines()).filter_map(queues);
    sockets.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
}
