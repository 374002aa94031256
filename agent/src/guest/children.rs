//! Child processes. As PID 1 inherits every orphan, one thread reaps them all.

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

/// Where to report each child's status. A pid is freed only under this lock, and is entered before
/// the lock that its spawn took is let go. So no status is lost, and no signal goes astray.
static WATCHED: Mutex<BTreeMap<i32, PipeWriter>> = Mutex::new(BTreeMap::new());
static SPAWNED: Condvar = Condvar::new();

/// The leader of a process group. Its descriptor becomes readable when it has ended.
pub(super) struct Child {
    pid: i32,
    status: PipeReader,
}

impl Child {
    /// Takes `command`, so that the child alone holds the descriptors in it.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let (status, reporter) = io::pipe()?;
        freezer::while_thawed(|| {
            let mut watched = WATCHED.lock();
            let pid = command.spawn()?.id().cast_signed();
            watched.insert(pid, reporter);
            SPAWNED.notify_one();
            Ok(Self { pid, status })
        })
    }

    /// Goes to its whole group, as a terminal's signals do.
    pub fn signal(&self, number: i32) {
        let watched = WATCHED.lock();
        if watched.contains_key(&self.pid)
            && let (Some(pid), Some(signal)) =
                (process::Pid::from_raw(self.pid), Signal::from_named_raw(number))
        {
            let _ = process::kill_process_group(pid, signal);
        }
    }

    pub fn kill(&self) {
        self.signal(libc::SIGKILL);
    }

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

    /// The status that a shell would report. It is given once.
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

/// The body of the reaper's thread.
pub(super) fn reap() {
    loop {
        let _ = process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let mut watched = WATCHED.lock();
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                let status = status.exit_status().or(status.terminating_signal().map(|n| 128 + n));
                if let Some(mut reporter) = watched.remove(&pid.as_raw_pid()) {
                    let _ = reporter.write_all(&status.unwrap_or(1).to_le_bytes()[..1]);
                }
            }
            Err(rustix::io::Errno::CHILD) => SPAWNED.wait(&mut watched),
            _ => {}
        }
    }
}
