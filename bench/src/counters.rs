//! Counts what a VMM process makes the host do: KVM exits, page faults and system calls.
//!
//! Unlike times, these counts carry over from the lab to real hardware. The kernel keeps them, so
//! they are read in the same way for any VMM.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::report::Sample;

/// KVM's statistics, in a folder `THREAD-DESCRIPTOR` for each VM. Only a VM's own process can get
/// them through `KVM_GET_STATS_FD`.
const KVM_STATISTICS: &str = "/sys/kernel/debug/kvm";
const TRACE_INSTANCES: &str = "/sys/kernel/tracing/instances";

/// The counts of one VMM since it started. KVM's are `None` unless debugfs is mounted and this
/// process may read it, as in the lab.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Exits from the guest for any reason, including those that KVM handles by itself.
    pub kvm_exits: Option<u64>,
    /// Faults on guest memory that KVM's page tables did not map, or did not map for writing.
    pub kvm_faults: Option<u64>,
    /// Faults in the VMM's own page tables, including those that KVM caused for the guest.
    pub host_faults: u64,
}

impl Counters {
    pub fn of(pid: u32) -> Result<Self> {
        let read = || {
            let folder = kvm_folder(&threads(pid)?);
            let kvm = |name| read_number(&folder.as_ref()?.join(name));
            let host_faults = page_faults(&fs::read_to_string(format!("/proc/{pid}/stat"))?)?;
            anyhow::Ok(Self { kvm_exits: kvm("exits"), kvm_faults: kvm("pf_taken"), host_faults })
        };
        read().with_context(|| format!("cannot read the counters of process {pid}"))
    }

    /// Returns what has been counted since `earlier`, when the process may have had no VM yet.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        let since = |now: Option<u64>, then: Option<u64>| now?.checked_sub(then.unwrap_or(0));
        Self {
            kvm_exits: since(self.kvm_exits, earlier.kvm_exits),
            kvm_faults: since(self.kvm_faults, earlier.kvm_faults),
            host_faults: self.host_faults.saturating_sub(earlier.host_faults),
        }
    }

    /// Adds the counts that are known to a sample's details.
    pub fn add_to(self, sample: &mut Sample) {
        sample.count("kvm_exits", self.kvm_exits);
        sample.count("kvm_faults", self.kvm_faults);
        sample.count("host_faults", self.host_faults);
    }
}

/// Counts the system calls of a process's threads, and of the threads that they start, until it is
/// dropped. Tracing slows every system call on the host, so take no times meanwhile.
pub struct SystemCalls {
    /// A tracefs instance, which has a trace buffer of its own.
    instance: PathBuf,
}

impl SystemCalls {
    /// Starts counting. It fails unless tracefs is mounted and this process may write to it.
    pub fn start(pid: u32) -> Result<Self> {
        let instance = TempDir::with_prefix_in("mvm-bench-", TRACE_INSTANCES);
        let instance = instance.context("counting system calls needs root, and tracefs mounted")?;
        let counter = Self { instance: instance.keep() };
        // The events are only counted, so the buffer may be small and overflow.
        for (file, value) in [
            ("buffer_size_kb", "16"),
            ("options/overwrite", "1"),
            ("options/event-fork", "1"),
            ("set_event_pid", &threads(pid)?.join(" ")),
            ("events/raw_syscalls/sys_enter/enable", "1"),
        ] {
            let path = counter.instance.join(file);
            fs::write(&path, value).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(counter)
    }

    /// Returns how many system calls have begun since the start.
    pub fn count(&self) -> Result<u64> {
        let of_cpu = |cpu: fs::DirEntry| events(&fs::read_to_string(cpu.path().join("stats"))?);
        fs::read_dir(self.instance.join("per_cpu"))?.map(|cpu| of_cpu(cpu?)).sum()
    }
}

impl Drop for SystemCalls {
    fn drop(&mut self) {
        // The files in an instance cannot be removed. They go with their folder.
        if let Err(error) = fs::remove_dir(&self.instance) {
            crate::print_status(format_args!("Cannot remove {}: {error}", self.instance.display()));
        }
    }
}

/// Returns the ids of a process's threads.
fn threads(pid: u32) -> Result<Vec<String>> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))?;
    entries.map(|entry| Ok(entry?.file_name().display().to_string())).collect()
}

/// Finds the statistics of the VM that one of `threads` created.
fn kvm_folder(threads: &[String]) -> Option<PathBuf> {
    let is_creator = |name: &str| {
        name.split_once('-').is_some_and(|(creator, _)| threads.iter().any(|id| id == creator))
    };
    let mut entries = fs::read_dir(KVM_STATISTICS).ok()?.flatten();
    entries.find(|entry| is_creator(&entry.file_name().to_string_lossy())).map(|entry| entry.path())
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Returns the sum of the minor and major faults in the text of `/proc/PID/stat`.
fn page_faults(stat: &str) -> Result<u64> {
    // The program's name may hold spaces and brackets. The field after it is the third.
    let (_, rest) = stat.rsplit_once(") ").context("there is no program name")?;
    let field = |number: usize| -> Result<u64> {
        Ok(rest.split(' ').nth(number - 3).context("there are too few fields")?.parse()?)
    };
    Ok(field(10)? + field(12)?)
}

/// Returns how many events one CPU's trace buffer holds or has overwritten, from its `stats`.
fn events(stats: &str) -> Result<u64> {
    let field = |name: &str| -> Result<u64> {
        let value = stats.lines().find_map(|line| line.strip_prefix(name));
        Ok(value.with_context(|| format!("a trace buffer has no `{name}`"))?.trim().parse()?)
    };
    Ok(field("entries:")? + field("overrun:")?)
}

#[cfg(test)]
mod tests {
    use std::{hint, process};

    use super::*;

    #[test]
    fn touching_new_memory_counts_as_host_faults() {
        let before = Counters::of(process::id()).unwrap();
        hint::black_box(vec![1_u8; 64 << 20]);
        let counted = Counters::of(process::id()).unwrap().since(before);
        // Even with huge pages, there is a fault for every 2 MiB.
        assert!(counted.host_faults >= 32, "{counted:?}");
        assert_eq!(counted.kvm_exits, None);
    }

    #[test]
    fn faults_are_found_behind_any_program_name() {
        assert_eq!(
            page_faults("7 (a) (b 1) S 1 7 7 0 -1 4194560 100 2000 3 40000 5").unwrap(),
            103
        );
        assert!(page_faults("7 (a) S 1").is_err());
    }

    #[test]
    fn overwritten_events_count() {
        assert_eq!(events("entries: 250\noverrun: 9000\ncommit overrun: 1\n").unwrap(), 9250);
    }
}
