//! Stops all of the guest's processes but the agent, with the cgroup v2 freezer.
//!
//! Unlike `SIGSTOP`, the freezer is not reported to a process's parent, and no signal undoes it. The
//! root cgroup cannot be frozen. So the agent stays there, moves the other processes that it finds
//! there into a cgroup of their own, and freezes each child of the root. That also covers the
//! cgroups that the guest has made for itself.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::libc;
use parking_lot::{Condvar, Mutex};

use crate::Context;

const ROOT: &str = "/sys/fs/cgroup";
const AGENT_PID: u32 = 1;

/// Whether a [`FreezeGuard`] exists.
static IS_FROZEN: Mutex<bool> = Mutex::new(false);
static THAWED: Condvar = Condvar::new();

/// While this guard exists, no process but the agent returns to user mode. Dropping it thaws them.
pub(super) struct FreezeGuard {
    /// Each cgroup that this guard froze, with its `cgroup.freeze`. That file is kept open, so that
    /// thawing needs no path and no free descriptor.
    cgroups: BTreeMap<PathBuf, File>,
}

/// Calls `spawn` once the guest is not frozen, and delays a freeze until it has returned. A new
/// process starts in the agent's cgroup, so it would otherwise run while the others are frozen.
pub(super) fn while_thawed<T>(spawn: impl FnOnce() -> T) -> T {
    let mut is_frozen = IS_FROZEN.lock();
    THAWED.wait_while(&mut is_frozen, |is_frozen| *is_frozen);
    spawn()
}

/// Freezes the guest's processes. One that is in a system call may still be finishing it.
pub(super) fn freeze() -> io::Result<FreezeGuard> {
    let mut is_frozen = IS_FROZEN.lock();
    THAWED.wait_while(&mut is_frozen, |is_frozen| *is_frozen);
    *is_frozen = true;
    drop(is_frozen);

    let mut frozen = FreezeGuard { cgroups: BTreeMap::new() };
    frozen.freeze_all().context("freeze the guest's processes")?;
    Ok(frozen)
}

impl FreezeGuard {
    /// Waits until no process is in the middle of a system call, and returns false on a timeout.
    /// That can happen when a call waits for a slow disk, or for a FUSE server that is itself
    /// frozen.
    pub fn wait_until_frozen(&self, timeout: Duration) -> bool {
        let is_busy = |cgroup: &PathBuf| {
            let events = fs::read_to_string(cgroup.join("cgroup.events"));
            events.is_ok_and(|events| events.contains("frozen 0"))
        };
        // The kernel sends at most one notification of this file in 10 ms, so polling is quicker.
        let began = Instant::now();
        while self.cgroups.keys().any(is_busy) {
            if began.elapsed() > timeout {
                return false;
            }
            sleep((began.elapsed() / 4).max(Duration::from_micros(100)));
        }
        true
    }

    /// Moves every process out of the root cgroup, and freezes each child of the root. Processes
    /// can fork and create cgroups until they are frozen, so this repeats until it finds nothing
    /// new.
    fn freeze_all(&mut self) -> io::Result<()> {
        let mut seen = BTreeSet::from([AGENT_PID]);
        loop {
            let mut pids = members(Path::new(ROOT))?;
            if !pids.contains(&AGENT_PID) {
                return_agent_to_root()?;
            }
            pids.retain(|&pid| seen.insert(pid) && !is_kernel_thread(pid));
            pids.iter().try_for_each(|&pid| move_out_of_root(pid))?;

            let count = self.cgroups.len();
            for entry in fs::read_dir(ROOT)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    ignore_removed_cgroup(self.freeze_cgroup(entry.path()))?;
                }
            }
            if pids.is_empty() && self.cgroups.len() == count {
                return Ok(());
            }
        }
    }

    /// Freezes one cgroup. A cgroup that the guest itself has frozen is skipped, so that the thaw
    /// leaves it frozen.
    fn freeze_cgroup(&mut self, cgroup: PathBuf) -> io::Result<()> {
        let control_file =
            File::options().read(true).write(true).open(cgroup.join("cgroup.freeze"))?;
        if io::read_to_string(&control_file)?.trim_end() == "0" {
            control_file.write_all_at(b"1", 0)?;
            self.cgroups.insert(cgroup, control_file);
        }
        Ok(())
    }
}

impl Drop for FreezeGuard {
    fn drop(&mut self) {
        for control_file in self.cgroups.values() {
            // It fails only for a cgroup that has been removed.
            let _ = control_file.write_all_at(b"0", 0);
        }
        *IS_FROZEN.lock() = false;
        THAWED.notify_all();
    }
}

/// Moves a process to the cgroup `workload`, where it then stays: a move waits for an RCU grace
/// period, and moving it back would add that to each clone's start.
fn move_out_of_root(pid: u32) -> io::Result<()> {
    let mut cgroup = Path::new(ROOT).join("workload");
    for number in 2.. {
        fs::create_dir_all(&cgroup)?;
        match move_to(&cgroup, pid) {
            // The guest has enabled controllers for this cgroup's children, so the cgroup cannot
            // hold processes. Try another name.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                cgroup.set_file_name(format!("workload-{number}"));
            }
            other => return other,
        }
    }
    Err(ErrorKind::ResourceBusy.into())
}

/// Moves the agent and the kernel threads back to the root cgroup, after the guest has moved them
/// out, as Docker in Docker does. Otherwise the agent would freeze itself, and a cgroup that holds
/// a kernel thread would never count as frozen.
fn return_agent_to_root() -> io::Result<()> {
    let agent_cgroup = fs::read_to_string("/proc/self/cgroup")?;
    let agent_cgroup =
        agent_cgroup.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let mut kernel_threads = members(&Path::new(ROOT).join(agent_cgroup))?;
    kernel_threads.retain(|&pid| is_kernel_thread(pid));
    [AGENT_PID].into_iter().chain(kernel_threads).try_for_each(|pid| move_to(Path::new(ROOT), pid))
}

/// Moves a process to a cgroup. A process that has already exited is not an error.
fn move_to(cgroup: &Path, pid: u32) -> io::Result<()> {
    let written = fs::write(cgroup.join("cgroup.procs"), pid.to_string());
    match written {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
        other => other,
    }
}

/// The pids in a cgroup.
fn members(cgroup: &Path) -> io::Result<Vec<u32>> {
    let list = fs::read_to_string(cgroup.join("cgroup.procs"))?;
    Ok(list.lines().filter_map(|line| line.parse().ok()).collect())
}

fn is_kernel_thread(pid: u32) -> bool {
    const PF_KTHREAD: u32 = 0x0020_0000;
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The flags are the seventh field after the name, which may itself hold any byte.
    let fields = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let flags = String::from_utf8_lossy(fields).split_whitespace().nth(6).map(str::parse::<u32>);
    matches!(flags, Some(Ok(flags)) if flags & PF_KTHREAD != 0)
}

/// Ignores the error from a cgroup that no longer exists. The guest may remove an empty one at any
/// time.
fn ignore_removed_cgroup(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => Ok(()),
        other => other,
    }
}
