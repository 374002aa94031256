//! Joins the guest's serial console to standard input and output.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use mvm_vmm::{MAX_LOG, Vmm};
use mvm_wire::Process;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// How long to wait before input is offered again to a guest whose queue is full.
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// Copies standard input to the guest's console, until the input or the VMM has ended.
pub fn forward_input(vmm: &Vmm) {
    let mut buffer = [0; 4096];
    while let Ok(len @ 1..) = io::stdin().read(&mut buffer) {
        // `false` means that the guest's input queue is full.
        while let Ok(false) = vmm.console_input(buffer[..len].to_vec()) {
            thread::sleep(RETRY_DELAY);
        }
    }
}

/// Copies the console's log to standard output, until the VMM has ended and all of the log is
/// written. A reader that falls more than `MAX_LOG` behind loses the part between.
pub fn forward_output(log: &File, notifier: &OwnedFd, vmm: &Process) {
    let (mut offset, mut buffer) = (0, [0; 16 << 10]);
    loop {
        let has_ended = vmm.has_ended();
        // Clear the eventfd first, so that any output which the reads below miss signals it again.
        let _ = nix::unistd::read(notifier, &mut [0; 8]);
        let oldest_kept_offset = || log.metadata().map_or(0, |it| it.len().saturating_sub(MAX_LOG));
        offset = offset.max(oldest_kept_offset());
        while let Ok(len @ 1..) = log.read_at(&mut buffer, offset) {
            // Errors are ignored, since the guest should run on when no one reads its output.
            let _ = io::stdout().write_all(&buffer[..len]).and_then(|()| io::stdout().flush());
            offset = (offset + len as u64).max(oldest_kept_offset());
        }
        if has_ended {
            return;
        }
        let mut watched =
            [notifier.as_fd(), vmm.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut watched, PollTimeout::NONE);
    }
}
