//! Ends the VM when its main command has ended, without losing data that is still being sent.

use std::fs;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{park, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, VsockAddr};
use nix::unistd::Pid;

use super::{forward, mailbox};

/// How long to wait for a TCP peer that accepts no more data.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The host's vsock address.
const HOST_CID: u32 = 2;

/// Set before the guest's processes are killed.
static IS_ENDING: AtomicBool = AtomicBool::new(false);

/// Blocks forever if `status` comes from the SIGKILL that [`exit`] sends to all processes.
///
/// The user of `exec` would otherwise mistake 137 for the command's own status. If no status is
/// sent, the stream ends with the VM, and the client reports why the VM ended.
pub(super) fn block_if_killed_by_exit(status: u8) {
    while i32::from(status) == 128 + Signal::SIGKILL as i32 && IS_ENDING.load(SeqCst) {
        park();
    }
}

/// Kills all other processes, waits until their TCP data has been delivered, and ends the VM.
pub(super) fn exit(status: u8) {
    IS_ENDING.store(true, SeqCst);
    // It fails if there is no other process.
    let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
    let (mut last_queues, mut last_progress) = (None, Instant::now());
    while last_progress.elapsed() < STALL_TIMEOUT {
        let (unsent, unread) = tcp_queues();
        if unsent == 0 && !forward::is_sending() {
            break;
        }
        if last_queues.replace((unsent, unread)) != Some((unsent, unread)) {
            last_progress = Instant::now();
        }
        sleep(Duration::from_millis(5));
    }
    // This connection is a barrier. Vsock packets leave in order, so once the VMM has refused it,
    // the VMM has received everything that was sent earlier.
    let barrier = socket::socket(AddressFamily::Vsock, SockType::Stream, SockFlag::empty(), None);
    let _ =
        barrier.and_then(|vsock| socket::connect(vsock.as_raw_fd(), &VsockAddr::new(HOST_CID, 0)));
    mailbox::exit(status);
}

/// The total bytes in the send queues and in the receive queues of all TCP sockets.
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
