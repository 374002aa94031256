//! A damaged store is named, and never shows through to a guest.

use std::fs;
use std::path::Path;

use crate::support::*;

fn is_named_and_stops_the_vm(damage: impl FnOnce(&Path), cause: &str, needs_deep: bool) {
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.ok("snapshot copy s --to spare");
    let pack = files(&host.path("home/store/packs")).remove(0);
    damage(&pack);
    let problem = format!("{} {cause}", pack.display());

    let report = host.output("store verify --deep");
    assert_eq!(report.status.code(), Some(1));
    assert_has(&String::from_utf8_lossy(&report.stdout), &problem);
    assert_has(&String::from_utf8_lossy(&report.stdout), "used by: s\n");
    assert_eq!(host.output("store verify").status.success(), needs_deep);
    assert_has(&host.fails("snapshot copy s --to elsewhere"), &problem);
    assert_has(&host.fails("snapshot restore s --eager"), &problem);

    // If the guest needs the damaged part at once, even the restore fails.
    let restore = host.output("snapshot restore s --name vm");
    if restore.status.success() {
        assert_has(&host.fails(&Host::asking("vm", "v")), &problem);
        let vm = host.inspect("vm");
        assert_eq!((vm.text("state"), vm.number("exit_code")), ("failed", 1));
        assert_has(vm.text("exit_reason"), &problem);
        assert_eq!(host.ok("logs vm"), "");
    } else {
        assert_has(&String::from_utf8_lossy(&restore.stderr), &problem);
    }

    host.ok("snapshot rm s");
    host.ok("snapshot copy s --store spare --to home/store");
    host.restore("s", "mended");
    assert_eq!(host.ask("mended", "v"), "OK 2");
}

#[test]
fn a_flipped_bit() {
    needs_kvm!();
    is_named_and_stops_the_vm(flip_a_bit, "is damaged: chunk", true);
}

#[test]
fn a_missing_pack() {
    needs_kvm!();
    is_named_and_stops_the_vm(|pack| fs::remove_file(pack).unwrap(), "is missing", false);
}

#[test]
fn a_pack_that_is_cut_off() {
    needs_kvm!();
    let cut = |pack: &Path| {
        fs::File::options().write(true).open(pack).unwrap().set_len(scaled(4 << 20)).unwrap()
    };
    is_named_and_stops_the_vm(cut, "is damaged: it is cut off", false);
}

#[test]
fn the_cause_is_kept_when_no_daemon_is_there_to_hear_it() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    let pid = host.restore("s", "vm").number("pid");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    let vmm = mvm_vmm::Vmm::new(host.path("home/run/vms/vm/control.sock"));
    host.ok("shutdown --keep-vms");
    host.remove("home/store/packs");
    assert!(vmm.console_input(b"v".to_vec()).unwrap());
    wait_until("the VM is stopped", || !is_alive(pid));
    assert_has(host.inspect("vm").text("exit_reason"), "is missing");
}

#[test]
fn a_damaged_manifest_is_named_and_can_be_removed() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("good", SMALL);
    host.snapshot("bad", SMALL);
    flip_a_bit(&host.path("home/store/names/bad"));
    assert_has(&host.fails("snapshot restore bad"), "names/bad is damaged");
    assert_has(&host.exits(0, "snapshot list"), "names/bad is damaged");
    assert_eq!(host.names("snapshot list"), ["good"]);
    host.exits(1, "store verify");
    host.ok("snapshot rm bad");
    host.ok("store verify --deep");
}

#[test]
fn a_vm_is_not_stopped_for_a_snapshot_that_leans_on_damage() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    host.ok("snapshot create vm old");
    flip_a_bit(&files(&host.path("home/store/packs"))[0]);
    host.ok("snapshot create vm new --stop");
    host.restore("new", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 1");
}

#[test]
fn a_store_that_is_away_for_a_while_only_stalls_its_vms() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.ok("snapshot restore s --name vm --fault-timeout 1h");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    fs::rename(host.path("home/store"), host.path("away")).unwrap();
    let verifying = host.spawn(&Host::asking("vm", "v"));
    assert_has(host.wait_for_state("vm", "stalled").text("stall_reason"), "unmounted or moved");
    assert_has(&host.fails("store verify"), "is gone");
    assert_has(&host.fails("snapshot create vm child"), "is gone");
    fs::rename(host.path("away"), host.path("home/store")).unwrap();
    assert_eq!(verifying.wait_with_output().unwrap().stdout, b"OK 3\n");
}
