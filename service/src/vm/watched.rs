//! Descriptors of other processes, as things to await.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use mvm_wire::Process;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Error, Result};

#[allow(unsafe_code)]
pub(super) fn watch_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Waits for a peer's answer. That wakes one thread, where a blocking read on another wakes three.
pub(crate) async fn readable(socket: impl AsFd) -> io::Result<()> {
    watch_readable(socket.as_fd().try_clone_to_owned()?)?.readable().await.map(drop)
}

/// A process whose end can be awaited, whether or not it is this one's child.
pub(crate) struct Watched {
    pub pid: u32,
    process: Process,
    end: AsyncFd<OwnedFd>,
}

impl Watched {
    pub fn new(pid: u32, process: Process) -> Result<Self> {
        let end = process.as_fd().try_clone_to_owned().and_then(watch_readable);
        Ok(Self { pid, process, end: end.map_err(Error::system("watch a process"))? })
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    pub async fn ended(&self) {
        // It fails only when the runtime is shutting down.
        let _ = self.end.readable().await;
    }

    /// Returns once the process is gone.
    pub async fn kill(&self) {
        match self.process().kill() {
            Ok(()) => self.ended().await,
            Err(error) => tracing::error!("cannot kill process {}: {error}", self.pid),
        }
    }
}
