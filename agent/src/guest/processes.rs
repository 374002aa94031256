//! Reads the states of the guest's threads from the agent's own `/proc`.

use std::fs;
use std::path::Path;

/// The flag of a thread that has begun to exit.
const PF_EXITING: u32 = 4;

/// The fields of a thread's `stat` file that the agent uses.
#[derive(Debug, PartialEq, Eq)]
struct Stat {
    name: String,
    /// The letter that `ps` shows.
    state: char,
    flags: u32,
}

impl Stat {
    fn read(thread_folder: impl AsRef<Path>) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(thread_folder.as_ref().join("stat")).ok()?))
    }

    fn parse(stat: &str) -> Option<Self> {
        // The name may itself hold spaces and brackets.
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let mut fields = fields.split_whitespace();
        let (state, flags) = (fields.next()?.parse().ok()?, fields.nth(5)?.parse().ok()?);
        Some(Self { name: name.to_owned(), state, flags })
    }

    /// Whether this is a kernel worker that runs an item of the system's unbound work queue, or has
    /// been woken and may be about to. The name of a worker ends in `+QUEUE` while it runs an item.
    fn may_run_unbound_work(&self) -> bool {
        self.name.starts_with("kworker/u")
            && match self.name.split_once('+') {
                Some((_, queue)) => queue == "events_unbound",
                None => self.state == 'R',
            }
    }
}

/// Whether a process has ended, or all of its threads are exiting.
pub(super) fn is_exiting(pid: i32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| Stat::read(thread.path())).all(|it| it.flags & PF_EXITING != 0)
}

/// Whether the kernel is still busy with its unbound work queue.
pub(super) fn is_unbound_work_running() -> bool {
    // The root cgroup has only the kernel's threads and the agent.
    let pids = fs::read_to_string("/sys/fs/cgroup/cgroup.procs").unwrap_or_default();
    let mut threads = pids.lines().filter_map(|pid| Stat::read(format!("/proc/{pid}")));
    threads.any(|thread| thread.may_run_unbound_work())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_counts_while_it_runs_unbound_work_or_has_just_been_woken() {
        for (name, state, counts) in [
            ("kworker/u4:1+events_unbound", 'D', true),
            ("kworker/u4:1-flush-254:16", 'R', true),
            ("kworker/u4:1-events_unbound", 'I', false),
            ("kworker/u4:1+flush-254:16", 'R', false),
            ("a) S (b", 'R', false),
        ] {
            let stat = Stat::parse(&format!("7 ({name}) {state} 2 0 0 0 -1 68 0 0")).unwrap();
            assert_eq!(stat, Stat { name: name.to_owned(), state, flags: 68 });
            assert_eq!(stat.may_run_unbound_work(), counts, "{name}");
        }
    }

    #[test]
    fn a_process_is_exiting_only_once_it_has_begun_to() {
        assert!(!is_exiting(std::process::id().cast_signed()));
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        assert!(is_exiting(child.id().cast_signed()));
    }
}
