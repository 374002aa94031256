//! Awaits other processes and their sockets without blocking a thread, and reads their CPU time.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use mvm_wire::Process;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Error, Result};

/// Registers a descriptor with the async runtime.
#[allow(unsafe_code)]
pub(crate) fn watch_readable(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// Waits until a peer's answer can be read. This wakes one thread, where a blocking read on another
/// thread would wake three.
pub(crate) async fn readable(socket: impl AsFd) -> io::Result<()> {
    // An answer that has come already needs no registration with the runtime.
    if poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1) {
        return Ok(());
    }
    watch_readable(socket.as_fd().try_clone_to_owned()?)?.readable().await.map(drop)
}

/// A process whose end can be awaited, whether or not it is a child of this one.
pub(crate) struct AsyncProcess {
    pub pid: u32,
    pidfd: Process,
    end: AsyncFd<OwnedFd>,
}

impl AsyncProcess {
    pub fn new(pid: u32, pidfd: Process) -> Result<Self> {
        let end = pidfd.as_fd().try_clone_to_owned().and_then(watch_readable);
        Ok(Self { pid, pidfd, end: end.map_err(Error::system("watch a process"))? })
    }

    pub fn has_ended(&self) -> bool {
        self.pidfd.has_ended()
    }

    pub async fn ended(&self) {
        // It fails only when the async runtime is shutting down.
        let _ = self.end.readable().await;
    }

    /// Sends SIGKILL, and returns whether that worked. The process may live a moment longer.
    pub fn start_kill(&self) -> bool {
        let log = |error: &io::Error| tracing::error!("cannot kill process {}: {error}", self.pid);
        self.pidfd.kill().inspect_err(log).is_ok()
    }

    /// Kills the process, and returns once it is gone.
    pub async fn kill(&self) {
        if self.start_kill() {
            self.ended().await;
        }
    }

    /// Collects a child that has ended, and describes how it ended. For another's child it gives `None`.
    pub fn reap(&self) -> Option<String> {
        self.pidfd.reap()
    }
}

/// The time that all threads of a process have run, in a guest and on the host.
pub(crate) fn cpu_time(pid: u32) -> Option<Duration> {
    /// The unit of the times in `/proc/PID/stat`, which is fixed on x86-64.
    const TICK: Duration = Duration::from_millis(10);
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The process's name may hold spaces. After it, `utime` and `stime` are the 12th and 13th fields.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks = times.map(|field| field.parse::<u64>().ok()).sum::<Option<u64>>()?;
    Some(TICK.mul_f64(ticks as f64))
}
