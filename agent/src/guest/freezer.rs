//! Stops all of the workload's processes, with the cgroup v2 freezer.
//!
//! Unlike `SIGSTOP`, the freezer is not reported to a process's parent, and no signal undoes it. A
//! cgroup that the workload itself has frozen stays frozen after the thaw.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::cgroup::WORKLOAD;
use crate::Context;

/// Whether a [`FreezeGuard`] exists.
static IS_FROZEN: Mutex<bool> = Mutex::new(false);
/// How often the workload has been frozen or thawed.
static CHANGES: AtomicU64 = AtomicU64::new(0);
static THAWED: Condvar = Condvar::new();

/// While this guard exists, no process of the workload returns to user mode. Dropping it thaws them.
pub(super) struct FreezeGuard {
    /// The cgroup's `cgroup.freeze`. It is kept open, so that thawing needs no free descriptor.
    control_file: File,
}

/// Calls `spawn` once the workload is not frozen, and delays a freeze until it has returned. A new
/// process would otherwise be frozen before its `exec`, while the agent waits for that with a lock.
pub(super) fn while_thawed<T>(spawn: impl FnOnce() -> T) -> T {
    let mut is_frozen = IS_FROZEN.lock();
    THAWED.wait_while(&mut is_frozen, |is_frozen| *is_frozen);
    spawn()
}

/// Freezes the workload's processes. One that is in a system call may still be finishing it.
pub(super) fn freeze() -> io::Result<FreezeGuard> {
    let mut is_frozen = IS_FROZEN.lock();
    THAWED.wait_while(&mut is_frozen, |is_frozen| *is_frozen);
    let control_file = File::options().write(true).open(format!("{WORKLOAD}/cgroup.freeze"));
    let control_file = control_file.and_then(|file| file.write_all_at(b"1", 0).map(|()| file));
    let control_file = control_file.context("freeze the guest's processes")?;
    *is_frozen = true;
    CHANGES.fetch_add(1, Relaxed);
    Ok(FreezeGuard { control_file })
}

/// A number that changes whenever the workload is frozen or thawed.
pub(super) fn change_count() -> u64 {
    CHANGES.load(Relaxed)
}

impl FreezeGuard {
    /// Waits until no process is in the middle of a system call, and returns false on a timeout.
    /// That can happen when a call waits for a slow disk, or for a FUSE server that is itself
    /// frozen.
    pub fn wait_until_frozen(&self, timeout: Duration) -> bool {
        let events = format!("{WORKLOAD}/cgroup.events");
        // The kernel sends at most one notification of this file in 10 ms, so polling is quicker.
        let began = Instant::now();
        while fs::read_to_string(&events).is_ok_and(|events| events.contains("frozen 0")) {
            if began.elapsed() > timeout {
                return false;
            }
            sleep((began.elapsed() / 4).max(Duration::from_micros(100)));
        }
        true
    }
}

impl Drop for FreezeGuard {
    fn drop(&mut self) {
        if let Err(error) = self.control_file.write_all_at(b"0", 0) {
            super::report(format_args!("cannot thaw the guest's processes: {error}"));
        }
        CHANGES.fetch_add(1, Relaxed);
        *IS_FROZEN.lock() = false;
        THAWED.notify_all();
    }
}
