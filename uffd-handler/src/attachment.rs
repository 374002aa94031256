use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use mvm_store::PageNo;
use mvm_wire::{ExitRecord, Process};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::Source;
use crate::uffd::GuestMemory;

/// All that a handler, or its successor, needs to serve one VM.
pub struct Attachment {
    pub pid: u32,
    pub source: Source,
    /// Where the memory starts in the VMM.
    pub address: u64,
    /// How long one page may take before the VM is stopped.
    pub fault_timeout: Duration,
    pub uffd: OwnedFd,
    pub base: File,
    pub process: Process,
    /// Takes the reason, if the handler has to stop the VM.
    pub exit: File,
}

impl Attachment {
    /// Whether a fault is unanswered, for use while no handler runs. A fault that a dead handler
    /// had read shows from the second call on.
    pub fn is_waiting(&self) -> bool {
        let unread =
            poll(&mut [PollFd::new(self.uffd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO);
        let pages = self.source.map.pages();
        let wake = || -> io::Result<()> {
            GuestMemory::new(self.uffd.try_clone()?, self.address, pages)?
                .wake(PageNo(0)..PageNo(pages))
        };
        // If that fails, the next call tries again.
        let _ = wake();
        unread == Ok(1)
    }

    pub fn stop(&self, reason: &str) {
        stop(&self.process, &self.exit, reason);
    }
}

/// A guest must never get a wrong page, so one that cannot get the right page ends here.
pub(crate) fn stop(process: &Process, exit: &File, reason: &str) {
    if process.has_ended() {
        return;
    }
    tracing::error!("stopping a VM: {reason}");
    if let Err(error) = ExitRecord::failure(reason).append_to(exit).and(process.kill()) {
        tracing::error!("while stopping a VM: {error}");
    }
}
