//! Any of mvm's processes may be killed at any moment.

use std::process::{Child, Command};
use std::thread::sleep;
use std::time::Duration;

use crate::support::*;

/// A clone in the middle of `v`, with its handler waiting for the store.
fn caught_mid_fault() -> (Host, Proxy, u64) {
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("s", SMALL);
    let proxy = Proxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    let handler = host.inspect("vm").number("handler_pid");
    proxy.hold_after(scaled(3 << 20));
    host.ok("console vm --send v");
    proxy.wait_until_reached();
    assert_eq!(host.ok("logs vm"), "OK 2\n");
    (host, proxy, handler)
}

/// Reads the log's file, so that waiting starts no daemon.
fn wait_for_ok(host: &Host) {
    let log = || std::fs::read_to_string(host.path("home/run/vms/vm/console.log")).unwrap();
    wait_until("the guest answers", || log().matches('\n').count() == 2);
    assert_eq!(log(), "OK 2\nOK 3\n");
}

#[test]
fn a_handler_killed_mid_fault_is_replaced() {
    needs_kvm!();
    let (host, proxy, handler) = caught_mid_fault();
    let before = host.inspect("vm").number("faults");
    signal(handler, SIGKILL);
    proxy.release();
    wait_for_ok(&host);
    let vm = host.inspect("vm");
    assert!(vm.number("handler_pid") != handler && vm.number("faults") > before);
}

#[test]
fn a_handler_that_is_stopped_shows_as_a_stall_and_is_replaced() {
    needs_kvm!();
    let (host, proxy, handler) = caught_mid_fault();
    signal(handler, Signal::SIGSTOP);
    proxy.release();
    assert_has(
        host.wait_for_state("vm", "stalled").text("stall_reason"),
        "handler does not answer",
    );
    wait_for_ok(&host);
    assert!(!is_alive(handler));
}

#[test]
fn a_daemon_that_runs_out_of_descriptors_leaves_its_handler_alive() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.restore("s", "vm");
    let (handler, daemon) = (host.inspect("vm").number("handler_pid"), host.daemon_pid());
    let limit = |count: u32| {
        run(Command::new("prlimit").args([format!("--pid={daemon}"), format!("--nofile={count}:")]))
    };
    limit(3);
    let log = || std::fs::read_to_string(host.path("home/run/service.log")).unwrap();
    wait_until("it has tried twice", || log().matches("cannot reach the page handler").count() > 1);
    limit(1024);
    assert_eq!(host.inspect("vm").number("handler_pid"), handler);
    assert_eq!(host.ask("vm", "v"), "OK 2");
}

#[test]
fn the_handler_can_be_killed_again_and_again_during_v() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", STANDARD);
    host.restore("s", "vm");
    let mut verifying = host.spawn(&Host::asking("vm", "v"));
    let mut kills = 0;
    while verifying.try_wait().unwrap().is_none() && kills < 30 {
        signal(host.inspect("vm").number("handler_pid"), SIGKILL);
        // A kill counts only if the guest had not answered by its end.
        kills += usize::from(host.ok("logs vm").is_empty());
    }
    assert_eq!(verifying.wait_with_output().unwrap().stdout, b"OK 2\n");
    assert!(kills > 0);
}

#[test]
fn when_no_handler_can_start_only_a_vm_that_needs_one_is_stopped() {
    needs_kvm!();
    let mut host = Host::new();
    host.install();
    host.snapshot("s", SMALL);
    host.ok("snapshot restore s --name vm --count 2 --fault-timeout 5s");
    assert_eq!([host.ask("vm-1", "p"), host.ask("vm-2", "p")], ["OK 2"; 2]);
    std::fs::rename(host.path("mvm-uffd-handler"), host.path("aside")).unwrap();
    signal(host.inspect("vm-1").number("handler_pid"), SIGKILL);

    assert_has(&host.fails(&Host::asking("vm-1", "v")), "no handler can serve its memory");
    assert_has(&host.fails("snapshot restore s"), "mvm-uffd-handler: No such file");
    std::fs::rename(host.path("aside"), host.path("mvm-uffd-handler")).unwrap();
    assert_eq!(host.ask("vm-2", "v"), "OK 3");
}

#[test]
fn a_fault_keeps_its_deadline_however_often_the_handler_is_replaced() {
    needs_kvm!();
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("s", SMALL);
    let proxy = Proxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    host.ok("snapshot restore s --name vm --fault-timeout 8s");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    proxy.hold_after(scaled(1 << 20));
    host.ok("console vm --send v");
    let mut kills = 0;
    wait_until("the VM is stopped", || {
        // Each handler lives until it has seen the stall, which is far short of the deadline.
        let vm = host.inspect("vm");
        if vm["stall_reason"].as_str().is_some_and(|reason| reason.starts_with("waiting")) {
            sleep(Duration::from_millis(500));
            signal(
                host.inspect("vm")["handler_pid"].as_u64().unwrap_or(vm.number("handler_pid")),
                SIGKILL,
            );
            kills += 1;
        }
        vm["state"] == "failed"
    });
    assert!(kills > 1);
    assert_has(host.inspect("vm").text("exit_reason"), "for 8 s");
}

#[test]
fn a_vm_is_left_running_if_its_record_is_unreadable_or_its_vmm_is_slow() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    let [garbled, slow] = ["garbled", "slow"].map(|name| host.restore("s", name).number("pid"));
    host.ok("shutdown --keep-vms");
    let path = host.path("home/run/vms/garbled/record.json");
    let record = std::fs::read(&path).unwrap();
    std::fs::write(&path, "{").unwrap();
    signal(slow, Signal::SIGSTOP);
    assert_eq!(host.names("ps"), ["slow"]);
    signal(slow, Signal::SIGCONT);
    assert_eq!(host.ask("slow", "v"), "OK 2");

    std::fs::write(&path, record).unwrap();
    host.ok("shutdown --keep-vms");
    assert_eq!(
        (host.inspect("garbled").number("pid"), host.ask("garbled", "v")),
        (garbled, "OK 2".into())
    );
}

#[test]
fn a_shutdown_that_keeps_the_vms_lets_a_snapshot_finish() {
    needs_kvm!();
    let proxy = Proxy::new(&Bucket::new());
    let host = Host::on(&proxy.bucket);
    let vmm = host.boot("vm", SMALL).number("pid");
    assert_eq!(host.ask("vm", "r"), "OK 1");
    let daemon = host.daemon_pid();
    proxy.hold_after(0);
    let create = host.spawn("snapshot create vm s");
    proxy.wait_until_reached();
    let mut shutdown = host.spawn("shutdown --keep-vms");
    wait_until("no VM may start", || {
        let output = host.output(&format!("run -d --kernel '{}' --memory 32", witness()));
        String::from_utf8_lossy(&output.stderr).contains("shutting down")
    });
    // A daemon that did not wait for the snapshot gets time to leave. One that waits always passes.
    sleep(Duration::from_secs(1));
    assert!(is_alive(daemon) && shutdown.try_wait().unwrap().is_none());
    proxy.release();
    assert!(succeeded(create) && shutdown.wait().unwrap().success());

    let vm = host.inspect("vm");
    assert_ne!(host.daemon_pid(), daemon);
    assert_eq!((vm.number("pid"), vm.text("state")), (vmm, "running"));
    assert_eq!(host.ask("vm", "v"), "OK 2");
    // Another host has no cache and no base of this VM, so it reads the whole snapshot from the store.
    let other = Host::on(&proxy.bucket);
    other.ok("store verify --deep");
    other.restore("s", "clone");
    assert_eq!(other.ask("clone", "v"), "OK 2");
}

#[test]
fn paging_goes_on_without_the_daemon() {
    needs_kvm!();
    let (host, proxy, handler) = caught_mid_fault();
    signal(host.daemon_pid(), SIGKILL);
    proxy.release();
    wait_for_ok(&host);
    assert_eq!(host.inspect("vm").number("handler_pid"), handler);
}

#[test]
fn the_next_command_revives_a_daemon_and_handler_that_died_together() {
    needs_kvm!();
    let (mut host, proxy, handler) = caught_mid_fault();
    signal(host.daemon_pid(), SIGKILL);
    signal(handler, SIGKILL);
    proxy.release();
    // The VM's credentials are those of its restore, whoever starts the new daemon.
    host.unset("AWS_SECRET_ACCESS_KEY");
    assert_eq!(host.names("ps"), ["vm"]);
    wait_for_ok(&host);
}

#[test]
fn a_new_daemon_manages_the_vms_of_one_that_was_killed() {
    needs_kvm!();
    for with_handler in [false, true] {
        let host = Host::new();
        host.snapshot("s", SMALL);
        host.restore("s", "lazy");
        for name in ["booted", "paused", "quitter", "victim"] {
            host.boot(name, SMALL);
        }
        host.ok("pause paused");
        let before = host.json("ps");
        signal(host.daemon_pid(), SIGKILL);
        if with_handler {
            signal(before[1].number("handler_pid"), SIGKILL);
        }
        signal(before[4].number("pid"), SIGKILL);

        let after = host.json("ps");
        for index in 0..4 {
            assert_eq!(after[index]["pid"], before[index]["pid"]);
            assert_eq!(after[index]["state"], before[index]["state"]);
        }
        assert_eq!(after[4]["state"], "failed");
        assert_eq!(host.ask("lazy", "v"), "OK 2");
        host.ok("resume paused");
        assert_eq!(host.ask("paused", "v"), "OK 1");
        host.ok("console quitter --send q");
        assert_eq!(host.wait_for_state("quitter", "exited")["exit_reason"], "the guest reset");
        host.ok("snapshot create lazy child");
        host.ok("stop booted lazy paused quitter victim");
        assert!((0..4).all(|index| !is_alive(before[index].number("pid"))));
    }
}

/// Runs `round` with delays that grow until the work was done before the delay was over.
fn at_every_point(mut round: impl FnMut(Duration) -> bool) {
    let mut delay = Duration::ZERO;
    let mut interrupted = 0;
    while !round(delay) || interrupted == 0 {
        interrupted += 1;
        delay = lab_or(
            delay * 2 + Duration::from_millis(20),
            delay * 9 / 8 + Duration::from_micros(500),
        );
        assert!(delay < TIMEOUT);
    }
    println!("interrupted {interrupted} times");
}

fn succeeded(command: Child) -> bool {
    command.wait_with_output().unwrap().status.success()
}

#[test]
fn a_vmm_killed_at_any_point_of_a_create_leaves_the_name_absent_or_whole() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("base", SMALL);
    let mut made = 0;
    at_every_point(|delay| {
        let pid = host.restore("base", "vm").number("pid");
        assert_eq!(host.ask("vm", "w"), "OK 2");
        let create = host.spawn(&format!("snapshot create vm s{made}"));
        sleep(delay);
        signal(pid, SIGKILL);
        let finished = succeeded(create);
        made += usize::from(finished);
        assert_eq!(host.names("snapshot list").len(), 1 + made);
        assert_eq!(host.json("store stats").number("unused_bytes"), 0);
        host.ok("stop vm");
        finished
    });
    host.restore("s0", "clone");
    assert_eq!(host.ask("clone", "v"), "OK 3");
}

#[test]
fn a_daemon_killed_at_any_point_of_a_restore_leaves_no_stray_process() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    at_every_point(|delay| {
        let daemon = host.daemon_pid();
        let restore = host.spawn("snapshot restore s --count 4");
        sleep(delay);
        signal(daemon, SIGKILL);
        let finished = succeeded(restore) && delay > Duration::from_millis(10);
        for name in host.names("ps") {
            // One that was cut short has failed, or is about to.
            let answer = host.output(&Host::asking(&name, "r"));
            assert!(
                answer.stdout == b"OK 2\n" || host.inspect(&name)["state"] == "failed",
                "{answer:?}"
            );
            host.ok(&format!("stop {name}"));
        }
        let vms = host.path("home/run/vms");
        wait_until("no VMM is left", || processes_logging_under(&vms).is_empty());
        assert_eq!(files(&vms), [""; 0].map(std::path::PathBuf::from));
        finished
    });
}

mod long {
    use super::*;

    #[test]
    fn a_daemon_killed_at_any_point_of_a_create_leaves_a_sound_store_and_a_running_vm() {
        needs_kvm!();
        for host in [Host::new(), Host::on(&Bucket::new())] {
            host.boot("vm", SMALL);
            let mut count = 0;
            at_every_point(|delay| {
                count += 1;
                assert_eq!(host.ask("vm", "w"), format!("OK {count}"));
                let daemon = host.daemon_pid();
                let create = host.spawn("snapshot create vm s --force");
                sleep(delay);
                signal(daemon, SIGKILL);
                // A command that came too late for the old daemon has started a new one.
                let finished = succeeded(create) && delay > Duration::from_millis(20);
                host.ok("store verify --deep");
                finished
            });
            host.restore("s", "clone");
            assert_eq!(host.ask("clone", "v"), format!("OK {}", count + 1));
        }
    }
}
