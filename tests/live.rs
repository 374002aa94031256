//! Snapshots of a VM that runs on, and rolling one back.

use std::fs;

use crate::support::*;

#[test]
fn snapshots_taken_while_the_guest_rewrites_its_heap_restore_whole() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("origin", SMALL);
    host.boot("booted", SMALL);
    host.restore("origin", "restored");
    for vm in ["booted", "restored"] {
        // Far more than it can get through, so every capture is in the middle of one.
        host.ok(&format!("console {vm} --send {}", "w".repeat(3000)));
        let answers = || host.ok(&format!("logs {vm}")).matches("OK").count();
        wait_until("it is at work", || answers() > 0);
        for number in 0..3 {
            host.ok(&format!("snapshot create {vm} {vm}-{number}"));
        }
        assert!(answers() < 3000 && !host.ok(&format!("logs {vm}")).contains("BAD"));
        host.ok(&format!("stop {vm}"));
        // Each `w` checks the heap as it goes. The second to be answered has begun in the clone.
        for number in 0..3 {
            host.restore(&format!("{vm}-{number}"), "clone");
            wait_until("it has gone through the heap", || {
                host.ok("logs clone").lines().count() > 3
            });
            let log = host.ok("logs clone");
            assert!(log.matches("OK").count() >= 2 && !log.contains("BAD"), "{log}");
            host.ok("stop clone");
        }
    }
}

#[test]
fn a_booted_guest_that_is_in_its_only_rewrite_loses_no_write_to_its_first_snapshot() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", STANDARD);
    host.ok("console vm --send w");
    host.ok("snapshot create vm s");
    host.restore("s", "clone");
    for vm in ["vm", "clone"] {
        host.ok(&format!("console {vm} --send v --expect '^(OK 2|BAD.*)$' --timeout 4m"));
        assert!(!host.ok(&format!("logs {vm}")).contains("BAD"));
    }
}

#[test]
fn the_guest_answers_and_writes_while_the_store_takes_nothing() {
    needs_kvm!();
    let proxy = Proxy::new(&Bucket::new());
    let host = Host::on(&proxy.bucket);
    host.boot("vm", STANDARD);
    proxy.hold_uploads_after(scaled(1 << 20));
    let mut create = host.spawn("snapshot create vm s");
    proxy.wait_until_reached();
    assert_eq!([host.ask("vm", "w"), host.ask("vm", "v")], ["OK 1", "OK 2"]);
    host.ok("fork vm --name child");
    assert!(create.try_wait().unwrap().is_none());
    host.ok("stop vm");
    proxy.release();
    assert!(create.wait().unwrap().success());
    host.restore("s", "clone");
    assert_eq!([host.ask("clone", "v"), host.ask("child", "v")], ["OK 1", "OK 3"]);
}

#[test]
fn a_later_snapshot_reads_only_what_was_written_since_the_last_that_still_exists() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    let captured =
        |line: &str| host.json(&format!("snapshot create vm {line}")).number("captured_bytes");
    assert!(captured("first") > scaled(40 << 20));
    host.ask("vm", "w");
    assert!(captured("second") > scaled(40 << 20));
    host.ask("vm", "r");
    // Neither a failure nor a fork may take the changes away from the next snapshot.
    host.fails("snapshot create vm first");
    host.ok("fork vm");
    host.ok("shutdown --keep-vms");
    let after_request = captured("third");
    println!("after one request, {after_request} bytes were captured");
    assert!(after_request >= scaled(512 << 10));
    assert_eq!(after_request < scaled(5 << 20), tracks_writes(), "{after_request}");

    host.ask("vm", "r");
    assert!(captured("elsewhere --store other") > scaled(40 << 20));
    host.ok("snapshot rm elsewhere --store other");
    assert!(captured("again --store other") > scaled(40 << 20));
    for (snapshot, answer) in
        [("first", "OK 1"), ("third", "OK 3"), ("again --store other", "OK 4")]
    {
        host.restore(snapshot, "clone");
        assert_eq!(host.ask("clone", "v"), answer);
        host.ok("stop clone");
    }
}

/// Linux does from 6.7 on.
fn tracks_writes() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse::<u32>().unwrap());
    (numbers.next(), numbers.next()) >= (Some(6), Some(7))
}

#[test]
fn a_replacement_takes_the_name_and_the_time_to_live_and_a_failed_one_changes_nothing() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    let before = host.json("snapshot restore s --name vm --ttl 1h").number("pid");
    assert_eq!(host.ask("vm", "w"), "OK 2");
    host.ok("snapshot copy s --to broken");
    host.remove("broken/packs");
    assert_has(&host.fails("snapshot restore s --replace vm --store broken --eager"), "is missing");
    assert_has(&host.fails("snapshot restore s --replace vm --tap no-such-tap"), "no-such-tap");
    assert_has(&host.fails("snapshot restore s --replace other"), "no VM named other");
    assert_eq!((host.inspect("vm").number("pid"), host.ask("vm", "v")), (before, "OK 3".into()));

    let waiter = host.spawn("wait vm");
    assert_eq!(host.json("snapshot restore s --replace vm")["name"], "vm");
    assert!(!is_alive(before) && host.inspect("vm")["expires"].is_string());
    assert_eq!(host.ask("vm", "v"), "OK 2");
    // One that has ended can be brought back too.
    host.ok("console vm --send q");
    host.ok("wait vm");
    assert!(waiter.wait_with_output().unwrap().status.success());
    host.ok("snapshot restore s --replace vm");
    host.ok("shutdown --keep-vms");
    assert_eq!((host.names("ps"), host.ask("vm", "v")), (vec!["vm".to_owned()], "OK 2".into()));
}

#[test]
fn the_name_never_lacks_a_vm_through_rollbacks_and_shutdowns() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.restore("s", "vm");
    for round in 0..10 {
        let mut replacers = [(); 2].map(|()| host.spawn("snapshot restore s --replace vm"));
        while round % 2 == 0 && replacers[0].try_wait().unwrap().is_none() {
            host.inspect("vm");
        }
        if round % 2 == 1 {
            host.ok("shutdown --keep-vms");
        }
        for replacer in replacers {
            let output = replacer.wait_with_output().unwrap();
            assert!(output.status.success() || round % 2 == 1, "{output:?}");
        }
        assert!(host.ask("vm", "v").starts_with("OK"));
    }
    host.ok("shutdown --discard");
    wait_until("no process is left", || processes_logging_under(&host.path("home")).is_empty());
}

#[test]
fn a_slow_rollback_leaves_the_next_vm_of_that_name_alone() {
    needs_kvm!();
    let proxy = Proxy::new(&Bucket::new());
    let host = Host::on(&proxy.bucket);
    host.boot("vm", SMALL);
    host.ok("snapshot create vm s");
    proxy.hold_after(scaled(1 << 20));
    let replace = host.spawn("snapshot restore s --replace vm --eager");
    proxy.wait_until_reached();
    host.ok("stop vm");
    let pid = host.boot("vm", TINY).number("pid");
    proxy.release();
    let output = replace.wait_with_output().unwrap();
    assert_has(&String::from_utf8_lossy(&output.stderr), "it was stopped");
    assert_eq!((host.inspect("vm").number("pid"), host.ask("vm", "v")), (pid, "OK 1".into()));
}

#[test]
fn a_snapshot_that_outlasts_its_vm_leaves_the_next_of_that_name_alone() {
    needs_kvm!();
    for flag in ["", "--stop"] {
        let proxy = Proxy::new(&Bucket::new());
        let host = Host::on(&proxy.bucket);
        host.boot("vm", SMALL);
        host.ok("snapshot create vm s --store local");
        proxy.hold_uploads_after(scaled(1 << 20));
        let mut create = host.spawn(&format!("snapshot create vm late {flag}"));
        proxy.wait_until_reached();
        let pid = host.json("snapshot restore s --store local --replace vm").number("pid");
        proxy.release();
        assert!(create.wait().unwrap().success());
        host.ok("shutdown --keep-vms");
        assert_eq!(host.inspect("vm").number("pid"), pid);
        host.ok("console vm --send q");
        assert_eq!(host.json("wait vm")["state"], "exited");
    }
}
