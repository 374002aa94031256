//! Starts child processes, and collects their exit statuses.
//!
//! PID 1 inherits every orphan, so one thread reaps all children. It passes the status of each
//! child that the agent started to that child's [`Child`], through a pipe.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Condvar, Mutex};
use rustix::process::{self, Signal, WaitId, WaitIdOptions, WaitOptions};

use super::freezer;

/// The pipe to which the reaper writes each child's status, by pid.
///
/// Children are spawned, signalled and reaped only under this lock. So a child cannot be reaped
/// before it has an entry, and a signal cannot reach another process that has reused its pid.
static STATUS_PIPES: Mutex<BTreeMap<i32, PipeWriter>> = Mutex::new(BTreeMap::new());
/// Wakes the reaper, which sleeps while the agent has no children.
static SPAWNED: Condvar = Condvar::new();

/// A child process that leads its own process group. Its descriptor becomes readable when it ends.
pub(super) struct Child {
    pid: i32,
    status: PipeReader,
}

impl Child {
    /// Starts `command`, once the guest is not frozen. The command is consumed, so that only the
    /// child keeps its descriptors open.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let (status, status_writer) = io::pipe()?;
        freezer::while_thawed(|| {
            let mut status_pipes = STATUS_PIPES.lock();
            let pid = command.spawn()?.id().cast_signed();
            status_pipes.insert(pid, status_writer);
            SPAWNED.notify_one();
            Ok(Self { pid, status })
        })
    }

    /// Sends a signal to the child's whole process group, as a terminal does.
    pub fn signal(&self, number: i32) {
        let status_pipes = STATUS_PIPES.lock();
        if status_pipes.contains_key(&self.pid)
            && let (Some(pid), Some(signal)) =
                (process::Pid::from_raw(self.pid), Signal::from_named_raw(number))
        {
            let _ = process::kill_process_group(pid, signal);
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

    /// Waits for the child to end, and returns its status as a shell would report it. Call this
    /// only once, because it consumes the status.
    pub fn wait(&self) -> u8 {
        let mut status = [1];
        let _ = (&self.status).read_exact(&mut status);
        status[0]
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.status.as_fd()
    }
}

/// Reaps children forever. This is the body of the reaper's thread.
pub(super) fn reap() {
    loop {
        // Wait without reaping, because the pid may be freed only under the lock.
        let _ = process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let mut status_pipes = STATUS_PIPES.lock();
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                let status = status.exit_status().or(status.terminating_signal().map(|n| 128 + n));
                if let Some(mut status_writer) = status_pipes.remove(&pid.as_raw_pid()) {
                    let _ = status_writer.write_all(&status.unwrap_or(1).to_le_bytes()[..1]);
                }
            }
            Err(rustix::io::Errno::CHILD) => SPAWNED.wait(&mut status_pipes),
            _ => {}
        }
    }
}
