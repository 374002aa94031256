//! Children that run while their parent's pages are still being copied.
//!
//! Each test stops the holder process in the middle of its copy, so that the event under test
//! surely comes before the copy is complete.

use std::fs;

use crate::support::*;

/// A fork whose holder process is stopped.
struct HalfCopied {
    holder: u64,
    /// The child's answer to its first request.
    answer: String,
}

/// A host whose VM `parent` has a base under it, and has answered one request. A booted VM has a
/// frozen base, and a clone has a stored one, whose faults go to the page handler.
fn host_with_parent(is_clone: bool) -> Host {
    let host = Host::new();
    if is_clone {
        host.snapshot("s", SMALL);
        host.ok("snapshot restore s --name parent --no-prefetch");
    } else {
        host.boot("parent", SMALL);
        host.ask("parent", "p");
        host.ok("fork parent --name first");
    }
    host
}

fn children_of(pid: u64) -> Vec<u64> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// Whether a process has a layer whose copy is not complete.
fn is_copying(pid: u64) -> bool {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|fd| fd.path());
    let is_progress =
        |link: &_| fs::read_link(link).is_ok_and(|to| to.to_string_lossy().contains("progress"));
    links.filter(is_progress).any(|link| fs::read(link).is_ok_and(|flags| flags[1..].contains(&0)))
}

/// Has `parent` rewrite its heap, and forks `child`. It tries again if the holder was too quick.
fn fork_half_copied(host: &Host, flags: &str) -> HalfCopied {
    let parent = host.inspect("parent").number("pid");
    // A holder first closes the VMM's descriptors.
    let is_ready =
        |pid: &u64| fs::read_dir(format!("/proc/{pid}/fd")).is_ok_and(|it| it.count() == 2);
    for _ in 0..50 {
        wait_until("the last holder has ended", || children_of(parent).is_empty());
        let answered: u32 = host.ask("parent", "w")[3..].parse().unwrap();
        let (mut fork, mut holder) =
            (host.spawn(&format!("fork parent --name child {flags}")), None);
        while holder.is_none() && (fork.try_wait().unwrap().is_none() || is_copying(parent)) {
            holder = children_of(parent).into_iter().find(is_ready);
        }
        let is_stopped = holder.is_some_and(|pid| try_signal(pid, Signal::SIGSTOP));
        assert!(fork.wait().unwrap().success());
        match holder {
            Some(holder) if is_stopped && is_copying(parent) => {
                return HalfCopied { holder, answer: format!("OK {}", answered + 1) };
            }
            Some(holder) => drop(try_signal(holder, Signal::SIGCONT)),
            None => {}
        }
        host.ok("stop child");
    }
    panic!("no holder was caught in the middle of its copy");
}

#[test]
fn a_child_has_its_instant_though_the_parent_rewrites_it_and_the_daemon_and_handler_die() {
    needs_kvm!();
    for is_clone in [false, true] {
        let host = host_with_parent(is_clone);
        let HalfCopied { holder, answer } = fork_half_copied(&host, "");
        assert_eq!(host.ask("parent", "w"), answer);
        host.ok("console child --send v");
        let handler = host.inspect("child")["handler_pid"].as_u64();
        signal(host.daemon_pid(), SIGKILL);
        handler.into_iter().for_each(|pid| signal(pid, SIGKILL));
        signal(holder, Signal::SIGCONT);
        wait_until("the child has answered", || host.ok("logs child").contains('\n'));
        assert_eq!(host.ok("logs child").trim(), answer);
    }
}

#[test]
fn a_child_outlives_a_parent_that_is_stopped_or_killed_during_the_copy() {
    needs_kvm!();
    for (is_clone, is_killed) in [(false, true), (true, false)] {
        let host = host_with_parent(is_clone);
        let HalfCopied { holder, answer } = fork_half_copied(&host, "");
        match is_killed {
            true => signal(host.inspect("parent").number("pid"), SIGKILL),
            false => drop(host.ok("stop parent")),
        }
        // The kernel may have continued it already, since its process group has lost its leader.
        try_signal(holder, Signal::SIGCONT);
        assert_eq!(host.ask("child", "v"), answer);
    }
}

#[test]
fn a_child_can_be_forked_and_saved_at_once_and_its_parent_forked_again() {
    needs_kvm!();
    for is_clone in [false, true] {
        let host = host_with_parent(is_clone);
        let HalfCopied { holder, answer } = fork_half_copied(&host, "");
        let captures = ["fork child --name grandchild", "snapshot create child saved"];
        let captures = captures.map(|line| host.spawn(line));
        let later = host.ask("parent", "r")[3..].parse::<u32>().unwrap() + 1;
        host.ok("fork parent --name sibling");
        signal(holder, Signal::SIGCONT);
        assert!(captures.into_iter().all(|mut capture| capture.wait().unwrap().success()));
        host.restore("saved", "clone");
        for name in ["child", "grandchild", "clone"] {
            assert_eq!(host.ask(name, "v"), answer, "{name}");
        }
        assert_eq!(host.ask("sibling", "v"), format!("OK {later}"));
    }
}

#[test]
fn a_child_stalls_while_its_holder_is_stopped_and_fails_if_that_is_killed() {
    needs_kvm!();
    for is_clone in [false, true] {
        let host = host_with_parent(is_clone);
        let HalfCopied { holder, answer } = fork_half_copied(&host, "");
        host.ok("console child --send v");
        let stalled = host.wait_for_state("child", "stalled");
        assert_has(stalled.text("stall_reason"), "a page of its parent's memory");
        signal(holder, SIGKILL);
        let ended = host.wait_for_state("child", "failed");
        assert_has(&ended.to_string(), "the process that held its parent's memory was killed");
        assert_eq!(host.ok("logs child"), "");
        host.ok("fork parent --name next");
        assert_eq!(host.ask("next", "v"), answer);
    }
}

#[test]
fn a_child_waits_for_its_holder_no_longer_than_its_fault_timeout() {
    needs_kvm!();
    let host = host_with_parent(true);
    let HalfCopied { holder, answer } = fork_half_copied(&host, "--fault-timeout 2s");
    host.ok("console child --send v");
    let ended = host.wait_for_state("child", "failed");
    assert_has(ended.text("exit_reason"), "holds its parent's memory gave no page for 2s");
    signal(holder, Signal::SIGCONT);
    assert_eq!(host.ask("parent", "v"), answer);
}
