//! The main job: what goes into a snapshot comes back out.

use crate::support::*;

#[test]
fn the_witness_carries_on_after_a_restore_from_a_directory() {
    needs_kvm!();
    let host = Host::new();
    let snapshot = host.snapshot("s", STANDARD);
    assert_eq!(host.names("ps"), [""; 0]);
    assert_eq!(snapshot.number("memory_bytes"), 512 << 20);
    assert!(snapshot.number("stored_bytes") < scaled(80 << 20));

    let restored = host.restore("s", "clone");
    assert_eq!(host.ask("clone", "v"), "OK 2");
    let vm = host.inspect("clone");
    assert_eq!((vm.text("state"), vm.number("pid")), ("running", restored.number("pid")));
    assert_eq!(vm["snapshot_id"], snapshot["id"]);
    assert!(
        vm.number("faults") > 0
            && vm.number("store_requests") > 0
            && is_alive(vm.number("handler_pid"))
    );
    assert!(vm.number("fetched_bytes") > snapshot.number("stored_bytes") * 9 / 10);
}

#[test]
fn five_generations_carry_on_and_need_none_of_their_ancestors_names() {
    needs_kvm!();
    let host = Host::new();
    let mut parent = host.snapshot("g0", SMALL);
    let mut count = 1;
    for (generation, requests) in (1..=5).zip([&["r"][..], &["p"], &["w", "r"], &[], &["r", "v"]]) {
        host.restore(&format!("g{}", generation - 1), "vm");
        host.ok(&format!("snapshot rm g{}", generation - 1));
        for request in requests {
            count += 1;
            assert_eq!(host.ask("vm", request), format!("OK {count}"));
        }
        let child = host.json(&format!("snapshot create vm g{generation} --stop"));
        assert_eq!(host.json("snapshot list")[0]["parent"], parent["id"]);

        host.restore(child.text("id"), "check");
        assert_eq!(host.ask("check", "v"), format!("OK {}", count + 1));
        host.ok("stop check");
        parent = child;
    }
    host.ok("store verify --deep");
}

#[test]
fn a_second_snapshot_of_an_idle_vm_adds_under_one_percent() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", STANDARD);
    let first = host.json("snapshot create vm first").number("stored_bytes");
    let before = host.json("store stats").number("stored_bytes");
    let second = host.json("snapshot create vm second").number("stored_bytes");
    println!("first {first} bytes, second {second}");
    assert!(second * scaled(100) < first);
    assert_eq!((before, host.json("store stats").number("stored_bytes")), (first, first + second));

    assert_eq!(host.ask("vm", "p"), "OK 1");
    host.restore("second", "clone");
    assert_eq!(host.ask("clone", "v"), "OK 1");
}

#[test]
fn a_clone_stores_what_it_wrote_only_once() {
    needs_kvm!();
    let host = Host::new();
    let full = host.snapshot("s", SMALL).number("stored_bytes");
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "w"), "OK 2");
    assert!(host.json("snapshot create vm first").number("stored_bytes") > full * 9 / 10);
    assert!(host.json("snapshot create vm second").number("stored_bytes") * scaled(100) < full);
}

#[test]
fn another_boot_of_the_same_guest_shares_its_pages() {
    needs_kvm!();
    let host = Host::new();
    let first = host.snapshot("first", SMALL).number("stored_bytes");
    assert!(host.snapshot("second", SMALL).number("stored_bytes") * scaled(100) < first);
    host.ok("snapshot rm first");
    host.restore("second", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
}

#[test]
fn a_snapshot_taken_while_the_guest_writes_finishes_the_request() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    let requests = lab_or(600, 200);
    host.ok(&format!("console vm --send {}", "w".repeat(requests)));
    wait_until("it is at work", || host.ok("logs vm").contains("OK 1\n"));
    host.ok("pause vm");
    let before = host.ok("logs vm");
    host.ok("snapshot create vm s");
    assert_eq!(host.inspect("vm")["state"], "paused");

    host.restore("s", "clone");
    let last = requests + 1;
    host.ok(&format!("console clone --send v --expect '^(OK {last}|BAD.*)$' --timeout 4m"));
    let expected: String = (1..=last).map(|count| format!("OK {count}\n")).collect();
    assert!(!before.contains(&format!("OK {requests}\n")), "the guest was not caught at work");
    assert_eq!(before + &host.ok("logs clone"), format!("READY\n{expected}"));
}

#[test]
fn a_machine_with_32_vcpus_and_ram_past_the_hole_is_inherited() {
    needs_kvm!();
    let host = Host::new();
    host.ok(&format!(
        "run -d --name vm --kernel '{}' --memory 64G --cpus 32 --ready-line READY",
        witness()
    ));
    host.ok("snapshot create vm s --stop");
    host.restore("s", "clone");
    assert_eq!(host.ask("clone", "v"), "OK 1");
    let vm = host.inspect("clone");
    assert_eq!((vm.number("cpus"), vm.number("memory_bytes")), (32, 64 << 30));
}

#[test]
fn an_eager_restore_needs_the_store_no_more() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.ok("snapshot restore s --eager --name vm");
    host.remove("home/store");
    assert_eq!(host.ask("vm", "v"), "OK 2");
}

#[test]
fn a_lazy_vm_saved_to_another_store_is_whole_there() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "r"), "OK 2");
    host.ok("snapshot create vm moved --stop --store elsewhere");
    host.remove("home/store");
    host.ok("snapshot restore moved --name vm --store elsewhere");
    assert_eq!(host.ask("vm", "v"), "OK 3");
}
