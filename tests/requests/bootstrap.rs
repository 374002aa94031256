//! `deploy/bootstrap-pools`.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// Runs one round. Returns whether it succeeded, and all that it printed.
fn bootstrap(host: &Host) -> (bool, String) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/bootstrap-pools");
    let mut command = Command::new(script);
    command.env_clear().envs(host.environment.clone()).env("MVM", &host.program);
    let output = command.output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    (output.status.success(), String::from_utf8(printed).unwrap())
}

#[track_caller]
fn the_pool(host: &Host) -> Value {
    let pools = host.json("pool list");
    let [pool] = &pools.as_array().unwrap()[..] else { panic!("{pools}") };
    pool.clone()
}

#[test]
fn it_starts_no_daemon() {
    let host = Host::new();
    let (is_ok, printed) = bootstrap(&host);
    assert!(!is_ok && !host.path("home/run").exists(), "{printed}");
    assert_has(&printed, "no daemon listens");
}

#[test]
fn a_round_that_changes_nothing_pulls_nothing() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (builder, host) = (Host::on(&bucket), Host::on(&bucket));
    builder.boot("vm", TINY);
    let snapshot = builder.json("snapshot create vm s --stop --label pool=p --label pool-size=1");
    host.ok("ps");
    let cached = || -> u64 {
        files(&host.path("home/cache")).iter().flat_map(|it| it.metadata()).map(|it| it.len()).sum()
    };
    assert!(bootstrap(&host).0);
    let most_of_it = snapshot.number("stored_bytes") * 3 / 4;
    wait_until("the cache has the snapshot", || cached() > most_of_it);
    host.make_cold();
    host.ok("pool update p --wait");
    let (is_ok, printed) = bootstrap(&host);
    assert!(is_ok && !printed.contains("Pulled"), "{printed}");
    assert!(cached() < most_of_it);
}

#[test]
fn a_host_with_too_little_room_keeps_the_vms_that_fit_and_moves_them_on() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    host.ok("snapshot create vm v1 --label pool=p --label pool-size=4");
    host.ok("snapshot create vm unlabelled --stop");
    let make_room_for = |vms: u64| {
        // This limits the sum of the VMs' sizes, and leaves plenty of real memory.
        let ratio = (vms * TINY.memory) as f64 / 4096.0;
        host.configure(&format!("host_memory = 4096\noversubscription = {ratio}"));
    };
    let round = |snapshot: &str, ready: u64| {
        let (is_ok, printed) = bootstrap(&host);
        assert_eq!((is_ok, printed.contains("has no room")), (ready == 4, ready < 4), "{printed}");
        let pool = the_pool(&host);
        let counts = ["size", "ready", "outdated"].map(|field| pool.number(field));
        assert_eq!((pool.text("snapshot"), counts), (snapshot, [4, ready, 0]), "{printed}");
    };
    make_room_for(3);
    round("v1", 3);
    round("v1", 3);
    host.ok("snapshot tag unlabelled v2 --label pool=p --label pool-size=4");
    let id = host.json("snapshot inspect v2")["id"].clone();
    assert!(!bootstrap(&host).0);
    // The pool shows either name of that snapshot.
    let moved = the_pool(&host);
    assert_eq!(moved["snapshot_id"], id);
    round(moved.text("snapshot"), 3);
    make_room_for(4);
    round(moved.text("snapshot"), 4);
}

#[test]
fn a_snapshot_from_another_cpu_is_passed_over() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    host.ok("snapshot create vm old --label pool=p --label pool-size=1");
    host.ok("snapshot create vm s --label pool=p --label pool-size=1 --stop");
    forge(&host, |state| {
        state.cpu.cpuid.iter_mut().find(|entry| entry.leaf == 0).unwrap().registers[1] ^= 0x20;
    });
    host.ok("snapshot rm s");
    let (is_ok, printed) = bootstrap(&host);
    assert!(is_ok, "{printed}");
    assert_has(&printed, "another kind of CPU");
    let pool = the_pool(&host);
    assert_eq!((pool.text("snapshot"), pool.number("ready")), ("old", 1));
}
