//! Kills the daemon at random moments of sleeps and wakes.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::vmm_count;
use crate::support::*;

/// The witness counts its requests, so a VM that went back to an earlier moment would show.
pub(super) fn kill_the_daemon_during_sleeps_and_wakes(rounds: u32) {
    let (host, mut random) = (Host::new(), fastrand::Rng::with_seed(rounds.into()));
    host.snapshot("s", TINY);
    host.restore("s", "vm");
    // How long each takes here, so that the kills cover all of it.
    let spans = ["sleep vm", "wake vm"].map(|command| {
        let began = Instant::now();
        host.ok(command);
        began.elapsed()
    });
    let (mut count, mut outcomes) = (1, BTreeSet::new());
    for round in 0..rounds {
        let is_wake = round % 2 == 1;
        if is_wake {
            host.ok("sleep vm");
        }
        let (daemon, span): (_, Duration) = (host.daemon_pid(), spans[usize::from(is_wake)]);
        let mut command = host.command(if is_wake { "wake vm" } else { "sleep vm" });
        let call = command.env("MVM_AUTOSTART", "off").spawn().unwrap();
        sleep(span.mul_f64(random.f64() * 1.3));
        signal(daemon, SIGKILL);
        let has_succeeded = call.wait_with_output().unwrap().status.success();

        let mut state = String::new();
        wait_until("it is no longer being captured", || {
            state = host.inspect("vm").text("state").to_owned();
            state != "stalled"
        });
        let wanted = if is_wake { "running" } else { "asleep" };
        assert!(
            state == wanted || !has_succeeded && ["running", "asleep"].contains(&&*state),
            "{state}"
        );
        assert_eq!(vmm_count(&host), usize::from(state == "running"));
        outcomes.insert((is_wake, state));
        count += 2;
        assert_eq!([host.ask("vm", "r"), host.ask("vm", "v")][1], format!("OK {count}"));
    }
    println!("outcomes, each with whether it was a wake: {outcomes:?}");
    host.ok("stop vm");
    assert_eq!(host.json("store verify --deep").number("vms"), 0);
}

#[test]
fn a_killed_daemon_leaves_a_vm_running_or_asleep_and_whole() {
    needs_kvm!();
    kill_the_daemon_during_sleeps_and_wakes(lab_or(4, 24));
}
