//! Handles on other processes, and process-wide settings that mvm's programs share.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use serde::{Deserialize, Serialize};

use crate::Fd;

/// A pidfd. Unlike a pid, it can never refer to another process after this one has ended. Its
/// descriptor becomes readable when the process ends.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process(Fd);

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::SRCH)?;
        Ok(Self(Fd::new(process::pidfd_open(pid, PidfdFlags::empty())?)))
    }

    /// Sends SIGKILL. It also succeeds if the process has already ended.
    pub fn kill(&self) -> io::Result<()> {
        match process::pidfd_send_signal(&self.0, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.wait(Duration::ZERO)
    }

    /// Waits up to `timeout` for the process to end, and returns whether it did.
    pub fn wait(&self, timeout: Duration) -> bool {
        let timeout = timeout.try_into().unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }

    /// Reaps the process, and describes how it ended, as in "was killed by SIGKILL". Returns `None`
    /// if it is still running, or is not a child of this process.
    pub fn reap(&self) -> Option<String> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
        let status = process::waitid(WaitId::PidFd(self.0.as_fd()), options).ok()??;
        match status.terminating_signal().map(nix::sys::signal::Signal::try_from) {
            Some(signal) => Some(format!("was killed by {}", signal.ok()?)),
            None => Some(format!("exited with status {}", status.exit_status()?)),
        }
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Makes a panic on any thread abort the process. A supervisor notices a process that dies, whereas
/// a process that has only lost a thread would leave its VMs hanging.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        report(info);
        std::process::abort();
    }));
}

/// Lifts the usual soft limit of 1024 descriptors, which a few hundred VMs would reach.
pub fn raise_descriptor_limit() -> io::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}
