//! The slow tests: databases on volumes, a Linux guest's files, a lost host, and many kills.

pub mod databases;
mod files;
mod losses;

use std::fs;

use super::{cut_power, get};
use crate::long::fixture;
use crate::support::*;

#[test]
fn hundreds_of_kills_of_the_daemon_leave_a_vm_running_or_asleep_and_whole() {
    needs_kvm!();
    super::crashes::kill_the_daemon_during_sleeps_and_wakes(lab_or(20, 400));
}

#[test]
fn a_host_that_comes_back_after_an_unlock_saves_its_writes_under_another_name() {
    with_linux(|| {
        let (mut lost, mut other) = (Host::for_images(), Host::for_images());
        let (store, key) = (lost.path("home/store"), lost.path("key"));
        lost.ok("key generate key");
        lost.set("MVM_KEY", &key);
        other.set("MVM_STORE", &store);
        lost.ok(&format!("image import '{}' busybox", busybox_image()));
        lost.ok("volume create data --size 64M");
        lost.run_image("busybox --name vm -v data:/data");
        lost.sh("vm", "echo lost > /data/file; echo root > /file; sync");
        fs::create_dir(lost.path("site")).unwrap();
        assert_has(
            &lost.fails(&format!(
                "run -d --memory 256 {} busybox -v ./site:/blob:ro",
                Host::timeout_flags()
            )),
            "/blob",
        );
        wait_until("its image is pinned", || lost.json("store stats").number("vms") == 1);
        cut_power(&lost);
        // As if they had run out.
        fs::remove_dir_all(store.join("leases")).unwrap();

        assert_has(&other.fails("volume unlock data"), "is encrypted");
        other.set("MVM_KEY", &key);
        assert_has(&other.fails("run -d busybox -v data:/data"), "in use by the VM vm on ");
        other.ok("volume unlock data");
        other.run_image("busybox --name vm -v data:/data");
        assert_eq!(other.sh("vm", "ls /data; echo other > /data/file"), "");
        other.ok("stop vm");
        other.ok("image rm busybox");
        other.ok("shutdown");
        other.ok("store gc --grace 0");

        lost.ok("cp vm:/file file");
        assert_eq!(fs::read_to_string(lost.path("file")).unwrap(), "root\n");
        wait_until("its writes are saved", || other.names("volume list").len() == 3);
        other.ok(&format!("image import '{}' busybox", busybox_image()));
        let recovered =
            other.names("volume list").into_iter().find(|it| it.starts_with("data-recovered-"));
        other.run_image(&format!("busybox --name vm -v data:/a -v {}:/b", recovered.unwrap()));
        assert_eq!(other.sh("vm", "cat /a/file /b/file"), "other\nlost");
    });
}

#[test]
fn a_service_puts_an_idle_vm_to_sleep_and_wakes_it_for_the_next_request() {
    with_linux(|| {
        let host = Host::with_booted();
        let create = format!(
            "service create web --snapshot booted --port 80 --listen 0 {}",
            Host::timeout_flags()
        );
        assert_has(&host.fails(&format!("{create} --sleep-after 2m")), "longer than --sleep-after");
        let address =
            host.ok(&format!("{create} --sleep-after 2s --idle-timeout 1h --queue-timeout 4m"));
        let port = address.trim().rsplit(':').next().unwrap().parse().unwrap();
        assert_eq!(get(port, "/"), "hello\n");
        let vm = host.names("ps").remove(0);
        host.sh(&vm, "echo kept > /www/index.html");
        for _ in 0..2 {
            host.wait_for_state(&vm, "asleep");
            assert_eq!(get(port, "/"), "kept\n");
        }
        host.wait_for_state(&vm, "asleep");
        host.ok("service rm web");
        assert!(host.names("ps").is_empty());
    });
}

#[test]
fn the_released_collector_stops_rather_than_delete_a_volume() {
    let (host, mut old) = (Host::new(), Host::new());
    host.ok("volume create data");
    old.program = fixture("released/bin/mvm");
    let store = host.path("home/store");
    let refusal = old.fails(&format!("store gc --grace 0 --store '{}'", store.display()));
    assert_has(&refusal, "upgrade mvm");
    assert_eq!(host.json("store verify --deep").number("volumes"), 1);
    old.ok("shutdown");
    old.program = MVM.into();
}
