//! Sleep and wake, with the witness, which counts its requests and checks its memory.

use std::fs;

use super::{cut_power, vmm_count};
use crate::support::*;

#[test]
fn a_sleeping_vm_has_no_process_and_wakes_whole_with_its_settings_and_its_log() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.ok("snapshot restore s --name clone --ttl 1h");
    host.boot("booted", SMALL);
    assert_eq!(host.ask("booted", "r"), "OK 1");
    host.ok("update clone --net-ops 100");
    for vm in ["clone", "booted"] {
        let (before, mut count) = (host.inspect(vm), 1);
        // After `r` the VM keeps its base. After `w` it has too many changes for that.
        for request in ["r", "w", "r", "r"] {
            assert_eq!(host.ask(vm, request), format!("OK {}", count + 1));
            let pid = host.inspect(vm).number("pid");
            assert_eq!(host.json(&format!("sleep {vm}"))[0]["state"], "asleep");
            assert!(!is_alive(pid));
            assert!(host.json(&format!("wake {vm}"))[0]["woken"].is_object());
            count += 2;
            assert_eq!(host.ask(vm, "v"), format!("OK {count}"));
        }
        let after = host.inspect(vm);
        for field in ["created", "expires", "snapshot", "limits", "memory_bytes", "state"] {
            assert_eq!(before[field], after[field], "{field}");
        }
        assert_has(&host.ok(&format!("logs {vm}")).replace('\r', ""), "OK 2\nOK 3\nOK 4\n");
    }

    // What needs the guest wakes it, and its forks and snapshots have what it wrote before its sleep.
    host.ok("sleep clone booted");
    host.ok("sleep clone");
    assert_eq!(vmm_count(&host), 0);
    assert_has(&host.fails("pause clone"), "is asleep; run `mvm wake clone`");
    assert_has(&host.fails("rm clone"), "has not ended");
    host.ok("fork clone --name child");
    host.ok("snapshot create booted later --stop");
    host.restore("later", "grandchild");
    assert_eq!(["clone", "child", "grandchild"].map(|vm| host.ask(vm, "v")), ["OK 10"; 3]);
    assert!(host.json("wake clone")[0]["woken"].is_null());
}

#[test]
fn a_sleeping_vm_outlasts_a_power_cut_and_a_collection_and_leaves_nothing_once_stopped() {
    needs_kvm!();
    let bucket = Bucket::new();
    let [mut host, mut collector] = [(); 2].map(|()| Host::on(&bucket));
    host.ok("key generate key");
    host.set("MVM_KEY", host.path("key"));
    collector.set("MVM_KEY", host.path("key"));
    host.snapshot("s", TINY);
    host.restore("s", "clone");
    host.boot("booted", TINY);
    assert_eq!(["clone", "booted"].map(|vm| host.ask(vm, "w")), ["OK 2", "OK 1"]);
    // The daemon and its handler end, and with them the leases.
    host.ok("shutdown");
    assert_eq!(vmm_count(&host), 0);
    collector.ok("snapshot rm s");
    collector.ok("store gc --grace 0");
    assert_eq!(collector.json("store verify --deep").number("vms"), 2);
    assert!(
        collector.names("snapshot list").is_empty() && collector.names("image list").is_empty()
    );

    assert_eq!(host.inspect("clone")["state"], "asleep");
    cut_power(&host);
    host.remove("home/cache");
    assert_eq!(["clone", "booted"].map(|vm| host.ask(vm, "v")), ["OK 3", "OK 2"]);
    host.ok("sleep clone");
    host.ok("shutdown --discard");
    assert!(host.names("ps").is_empty());
    collector.ok("store gc --grace 0");
    assert_eq!(collector.json("store stats").number("packs"), 0);
}

#[test]
fn a_vm_sleeps_in_its_own_store_under_its_own_key_until_that_is_changed() {
    needs_kvm!();
    let host = Host::new();
    ["old", "new", "other"].iter().for_each(|key| drop(host.ok(&format!("key generate {key}"))));
    let kernel = format!("--kernel '{}' --memory 32 --cmdline witness.heap=1", witness());
    host.ok(&format!("--store own --key old run -d --name vm {kernel} --ready-line READY"));
    for caller in ["", "--store own", "--store own --key other"] {
        host.ok(&format!("{caller} sleep vm"));
        assert_eq!(host.json("--store own --key old store verify").number("locked"), 0);
        host.ok(&format!("{caller} wake vm"));
    }
    assert!(!host.path("home/store").exists());

    host.ok("sleep vm");
    assert_eq!(host.json("--store own --key old key change new").number("vms"), 1);
    host.remove("old");
    host.ok("--store own --key new wake vm");
    host.ok("shutdown");
    assert_eq!(host.ask("vm", "v"), "OK 1");
    host.ok("kill vm");
    wait_until("its memory is freed", || host.json("--store own store stats").number("vms") == 0);
}

#[test]
fn a_foreground_run_says_that_its_vm_has_been_put_to_sleep() {
    needs_kvm!();
    let host = Host::new();
    let run =
        format!("run --name vm --kernel '{}' --memory 32 --cmdline witness.heap=1", witness());
    assert_has(&host.fails(&format!("{run} --sleep-after 1s")), "need -d");
    let run = host.spawn(&run);
    wait_until("it runs", || host.names("ps") == ["vm"] && host.ok("logs vm").contains("READY"));
    host.ok("sleep vm");
    let stderr = run.wait_with_output().unwrap().stderr;
    assert_has(&String::from_utf8_lossy(&stderr), "the VM vm was put to sleep");
}

#[test]
fn a_failed_sleep_or_wake_leaves_the_vm_as_it_was() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
    let (store, away) = (host.path("home/store"), host.path("away"));
    fs::rename(&store, &away).unwrap();
    assert_has(&host.fails("sleep vm"), "store");
    assert_eq!(host.ask("vm", "p"), "OK 3");
    let pid = host.inspect("vm").number("pid");
    assert_has(&host.fails("shutdown"), "left running: vm");
    assert!(is_alive(pid));

    fs::rename(&away, &store).unwrap();
    host.ok("shutdown");
    host.remove("home/cache");
    fs::rename(&store, &away).unwrap();
    assert_has(&host.fails("wake vm"), "store");
    assert_eq!(host.inspect("vm")["state"], "asleep");
    fs::rename(&away, &store).unwrap();
    assert_eq!(host.ask("vm", "v"), "OK 4");
}

#[test]
fn an_idle_vm_goes_to_sleep_and_wait_and_logs_go_on_until_it_ends() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    assert_has(&host.fails("snapshot restore s --sleep-after 10ms"), "at least 1 s");
    host.ok("snapshot restore s --name vm --sleep-after 1s");
    let (mut wait, log) = (host.spawn("wait vm"), host.spawn("logs --follow vm"));
    for count in 2..4 {
        host.wait_for_state("vm", "asleep");
        assert_eq!(host.ask("vm", "v"), format!("OK {count}"));
    }
    host.wait_for_state("vm", "asleep");
    assert_eq!(wait.try_wait().unwrap(), None);
    host.ok("kill vm");
    assert_eq!(wait.wait_with_output().unwrap().stdout, b"137\n");
    assert_eq!(log.wait_with_output().unwrap().stdout, host.ok("logs vm").as_bytes());
    let events = host.ok("--json events --until 0s --filter vm=vm");
    let action = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["action"].clone();
    assert_eq!(
        Vec::from_iter(events.lines().map(action)),
        ["create", "start", "sleep", "wake", "sleep", "wake", "sleep", "kill", "wake", "die"]
    );
}

#[test]
fn a_rollback_replaces_a_sleeping_vm_and_frees_what_it_had_saved() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "w"), "OK 2");
    host.ok("sleep vm");
    host.ok("snapshot restore s --replace vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
    wait_until("its pin is gone", || host.json("store stats").number("vms") == 0);
}

#[test]
fn a_vm_that_must_never_be_saved_is_not_copied_and_a_shutdown_removes_it() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    let request = r#"{"name": "vm", "never_save": true}"#;
    assert!(host.http("POST", "/v1/snapshots/s/restore", request).0 < 300);
    for line in ["sleep vm", "fork vm", "snapshot create vm copy"] {
        assert_has(&host.fails(line), "must never be saved");
    }
    assert_eq!(host.inspect("vm").text("state"), "running");
    host.ok("shutdown");
    assert_eq!(host.names("ps -a"), [""; 0]);
}
