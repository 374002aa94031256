//! Starts child processes, and collects their exit statuses.
//!
//! One thread reaps all of the agent's children. It passes the status of each child that the agent
//! started to that child's [`Child`].

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Condvar, Mutex};
use rustix::process::{self, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

use super::{freezer, sys};

/// The reaper's end of each [`Child`], by pid.
///
/// Children are spawned, signalled and reaped only under this lock. So a child cannot be reaped
/// before it has an entry, and a signal cannot reach another process that has reused its pid.
static RUNNING: Mutex<BTreeMap<i32, Notifier>> = Mutex::new(BTreeMap::new());
/// Wakes the reaper, which sleeps while the agent has no children.
static SPAWNED: Condvar = Condvar::new();

/// Where the reaper puts a child's status, and the pipe that it then closes.
type Notifier = (Arc<OnceLock<WaitStatus>>, PipeWriter);

/// Who gets the signals for a child.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SignalTarget {
    /// The child alone, which is the PID 1 of a namespace.
    Process,
    /// The process group that the child leads, as on a terminal.
    Group,
}

/// A child process. Its descriptor becomes ready when it ends.
pub(super) struct Child {
    pid: i32,
    target: SignalTarget,
    status: Arc<OnceLock<WaitStatus>>,
    ended: PipeReader,
}

impl Child {
    /// Starts `command`, once the guest is not frozen. The command is consumed, so that only the
    /// child keeps its descriptors open.
    pub fn spawn(mut command: Command, target: SignalTarget) -> io::Result<Self> {
        let ((ended, notifier), status) = (io::pipe()?, Arc::<OnceLock<_>>::default());
        freezer::while_thawed(|| {
            let mut running = RUNNING.lock();
            let pid = command.spawn()?.id().cast_signed();
            running.insert(pid, (status.clone(), notifier));
            SPAWNED.notify_one();
            Ok(Self { pid, target, status, ended })
        })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Sends a signal, unless the child has ended.
    pub fn signal(&self, number: i32) {
        let _running = RUNNING.lock();
        if self.status.get().is_none() {
            sys::kill(
                if self.target == SignalTarget::Group { -self.pid } else { self.pid },
                number,
            );
        }
    }

    pub fn kill(&self) {
        self.signal(libc::SIGKILL);
    }

    /// Waits up to `timeout` for the child to end, and returns whether it did.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        let began = Instant::now();
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            // `poll` counts whole milliseconds.
            let wait = (left + Duration::from_millis(1)).try_into().unwrap_or(PollTimeout::MAX);
            let ended = poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], wait) == Ok(1);
            if ended || left.is_zero() {
                return ended;
            }
        }
    }

    /// Waits for the child to end, and returns its status as a shell would report it.
    pub fn wait(&self) -> u8 {
        let status = self.status.wait();
        let status = match status.terminating_signal() {
            // A namespace's PID 1 dies of these only when a process there halts or reboots, which is
            // how an init system ends well.
            Some(libc::SIGINT | libc::SIGHUP) if self.target == SignalTarget::Process => 0,
            Some(signal) => 128 + signal,
            None => status.exit_status().unwrap_or(1),
        };
        status.to_le_bytes()[0]
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ended.as_fd()
    }
}

/// Reaps children forever. This is the body of the reaper's thread.
pub(super) fn reap() {
    loop {
        // Wait without reaping, because the pid may be freed only under the lock.
        let _ = process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let mut running = RUNNING.lock();
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                if let Some((slot, _notifier)) = running.remove(&pid.as_raw_pid()) {
                    slot.get_or_init(|| status);
                }
            }
            Err(rustix::io::Errno::CHILD) => SPAWNED.wait(&mut running),
            _ => {}
        }
    }
}
