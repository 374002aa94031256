//! Ends the VM when its main command has ended, without losing data that is still on its way.

use std::fs;
use std::os::fd::AsRawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, VsockAddr};
use parking_lot::Mutex;

use super::state::Guest;
use super::{disks, forward, mailbox, output, session};

/// How long to wait for a caller or a TCP peer that accepts no more data, and for killed processes to end.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The host's vsock address.
const HOST_CID: u32 = 2;

/// Held from the first call of [`exit`] on, so that its status is the one that counts.
static EXITING: Mutex<()> = Mutex::new(());

/// Kills the workload, waits until all that it has written is on its disks, in the log and with its
/// TCP peers, and ends the VM.
pub(super) fn exit(guest: &Guest, status: u8) {
    std::mem::forget(EXITING.lock());
    // PID 1 of a namespace ends only after all other processes there.
    guest.workload.first_process().kill();
    guest.workload.first_process().ends_within(STALL_TIMEOUT);
    // This also reaches the file systems that the workload has mounted, such as on a loop device.
    nix::unistd::sync();
    output::flush_for_exit();
    disks::close_all(&guest.settings.boot.mounts);
    guest.layer.close().unwrap_or_else(super::report);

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

/// Ends the VM after SIGKILL, unless it ends by itself. It does not while an attached caller leaves the
/// main command's last output unread, and the host would then stop it with its disks unsynced.
pub(super) fn exit_after_kill(guest: &Guest) {
    sleep(STALL_TIMEOUT);
    exit(guest, session::KILLED);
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
