//! The daemon and the page handler keep nothing of a VM that has gone.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::*;

const CYCLES: usize = 1000;
const STRETCH: usize = 100;
/// The most that the second half may add to the first. It is under 1 KiB for each cycle.
const GROWTH: u64 = 400 << 10;

#[derive(Debug, PartialEq)]
struct Counts {
    descriptors: [usize; 2],
    threads: [usize; 2],
    children: [usize; 2],
    files: usize,
}

impl Counts {
    fn of(host: &Host, pids: [u64; 2]) -> Self {
        let entries =
            |pid, folder| fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().flatten();
        let children = |task: fs::DirEntry| fs::read_to_string(task.path().join("children"));
        let children = |pid| entries(pid, "task").flat_map(children).collect::<String>();
        Self {
            descriptors: pids.map(|pid| entries(pid, "fd").count()),
            threads: pids.map(|pid| entries(pid, "task").count()),
            children: pids.map(|pid| children(pid).split_whitespace().count()),
            files: run(std::process::Command::new("find")
                .arg(host.path("home"))
                .arg("-ignore_readdir_race"))
            .lines()
            .count(),
        }
    }
}

/// The counts once the handler has let go of the snapshot, which is a minute after its last clone.
fn at_rest(host: &Host, pids: [u64; 2]) -> Counts {
    let began = Instant::now();
    let mut last = None;
    loop {
        assert!(began.elapsed() < TIMEOUT, "it does not come to rest: {last:?}");
        sleep(Duration::from_millis(2300));
        let is_idle = pids.iter().all(|&pid| open_files(pid, "mvm-base").is_empty());
        let now = Counts::of(host, pids);
        if is_idle && last.as_ref() == Some(&now) {
            return now;
        }
        last = Some(now);
    }
}

/// The daemon keeps its last 8192 events, so it grows until it has had that many.
fn fill_event_history(host: &Host) {
    host.restore("s", "filler");
    for action in ["pause", "resume"].repeat(4096) {
        assert_eq!(host.http("POST", &format!("/v1/vms/filler/{action}"), "").0, 200);
    }
    host.ok("stop filler");
}

#[test]
fn a_thousand_restores_and_stops_leave_nothing_behind() {
    let host = Host::on(&Bucket::new());
    host.snapshot("s", TINY);
    let cycle = |number: usize| {
        // Each has a name of its own, so that nothing kept under a name is overwritten.
        let name = format!("vm-{number}");
        host.restore("s", &name);
        assert_eq!(host.ask(&name, "r"), "OK 2");
        let handler = host.inspect(&name).number("handler_pid");
        host.ok(&format!("stop {name}"));
        handler
    };
    fill_event_history(&host);
    let pids = [host.daemon_pid(), cycle(0)];
    let before = at_rest(&host, pids);

    let mut memory = Vec::new();
    for number in 1..=CYCLES {
        assert_eq!(cycle(number), pids[1]);
        if number % STRETCH == 0 {
            memory.push(pids.map(|pid| memory_figure(pid, "Anonymous:")));
        }
    }
    let after = at_rest(&host, pids);
    println!("daemon and handler before: {before:?}\nafter: {after:?}");
    assert_eq!(after, before);

    for (index, name) in ["daemon", "handler"].into_iter().enumerate() {
        let bytes: Vec<u64> = memory.iter().map(|both| both[index]).collect();
        println!("the {name}'s KiB: {:?}", bytes.iter().map(|it| it >> 10).collect::<Vec<_>>());
        let (early, late) = bytes.split_at(bytes.len() / 2);
        assert!(*late.last().unwrap() <= early.iter().max().unwrap() + GROWTH, "the {name} grows");
    }
}
