//! A VM outlasts what its host lacks for a while: the store, a page handler, descriptors or memory.

mod long;
mod memory;
mod records;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use crate::support::*;

/// Restores `s` as `vm`, and has it write pages that exist nowhere else.
fn restore_with_unsaved_writes(host: &Host) {
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "r"), "OK 2");
}

/// Returns once a new handler has the VM, and waits for the store in its turn.
fn kill_handler_of_stalled_vm(host: &Host) {
    let is_waiting = |vm: &serde_json::Value| {
        assert!(vm["exit_code"].is_null(), "it has ended: {vm}");
        vm["stall_reason"].as_str().is_some_and(|reason| reason.starts_with("waiting for page"))
    };
    wait_until("it waits for the store", || is_waiting(&host.inspect("vm")));
    let old = host.inspect("vm").number("handler_pid");
    signal(old, SIGKILL);
    wait_until("it waits under a new handler", || {
        let vm = host.inspect("vm");
        is_waiting(&vm) && vm["handler_pid"] != old
    });
}

fn answer(asking: Child) -> String {
    let output = asking.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn unsaved_writes_outlast_an_outage_in_which_the_handler_dies_and_the_lease_runs_out() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (proxy, collector) = (HttpProxy::new(&bucket), Host::on(&bucket));
    let host = Host::on(&proxy.bucket);
    collector.snapshot("s", SMALL);
    host.configure("lease_time = '4s'");
    host.ok("snapshot restore s --name vm --no-prefetch");
    assert_eq!(host.ask("vm", "r"), "OK 2");

    proxy.set_rule(|_| ProxyAction::Refuse(503, "ServiceUnavailable"));
    let verifying = host.spawn(&Host::asking("vm", "v"));
    kill_handler_of_stalled_vm(&host);
    collector.ok("snapshot rm s");
    wait_until("a collector takes its pages for dead", || {
        collector.json("store gc").number("expired_bytes") > 1 << 20
    });

    proxy.set_rule(|_| ProxyAction::Pass);
    assert_eq!(answer(verifying), "OK 3\n");
    wait_until("the lease is back, and a collector brings the pages back", || {
        collector.ok("store gc --clear-alarms");
        collector.json("store gc --dry-run --clear-alarms").number("leases") > 0
            && host.output("snapshot create vm child --stop").status.success()
    });
    collector.restore("child", "vm");
    assert_eq!(collector.ask("vm", "v"), "OK 4");
}

#[test]
fn vms_stall_while_a_new_handler_cannot_attach_and_only_a_users_deadline_ends_one() {
    needs_kvm!();
    let mut host = Host::on(&Bucket::new());
    host.snapshot("s", SMALL);
    let certificate = Path::new(env!("CARGO_MANIFEST_DIR")).join("../store/src/tests/ca.pem");
    fs::copy(certificate, host.path("ca.pem")).unwrap();
    host.set("AWS_CA_BUNDLE", host.path("ca.pem"));
    restore_with_unsaved_writes(&host);
    host.ok("snapshot restore s --name hasty --fault-timeout 3s --no-prefetch");

    fs::rename(host.path("ca.pem"), host.path("aside")).unwrap();
    signal(host.inspect("vm").number("handler_pid"), SIGKILL);
    let verifying = host.spawn(&Host::asking("vm", "v"));
    assert_has(&host.fails(&Host::asking("hasty", "v")), "no handler can serve its memory");
    assert_has(host.wait_for_state("vm", "stalled").text("stall_reason"), "AWS_CA_BUNDLE");

    fs::rename(host.path("aside"), host.path("ca.pem")).unwrap();
    assert_eq!(answer(verifying), "OK 3\n");
    host.wait_for_state("vm", "running");
}

#[test]
fn a_host_that_cannot_write_a_lease_starts_nothing_unless_the_user_accepts_the_risk() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (proxy, writer) = (HttpProxy::new(&bucket), Host::on(&bucket));
    let host = Host::on(&proxy.bucket);
    writer.snapshot("s", TINY);
    fs::write(writer.path("disk.img"), noise("disk", 1 << 20)).unwrap();
    let boot = format!("run -d --memory 32 --kernel '{}' --disk", witness());
    writer.ok(&format!("{boot} ./disk.img::ro"));
    let boot = format!("{boot} {}::ro", writer.names("image list")[0]);
    proxy.set_rule(|request| match request.line().starts_with("GET") {
        true => ProxyAction::Pass,
        false => ProxyAction::Refuse(403, "AccessDenied"),
    });

    for start in ["snapshot restore s", "pool create p --snapshot s --size 0", &boot] {
        let error = host.fails(start);
        assert!(error.contains("AccessDenied") && error.contains("allow_unleased"), "{error}");
    }
    assert_has(&host.fails("snapshot restore other"), "there is no snapshot other");
    assert!(host.names("ps").is_empty() && host.names("pool list").is_empty());

    host.configure("allow_unleased = true");
    restore_with_unsaved_writes(&host);
    host.configure("");
    assert_has(&host.fails("fork vm"), "allow_unleased");

    // The error's other remedies.
    host.ok("snapshot copy s --to local");
    host.ok("snapshot restore s --store local");
    proxy.set_rule(|_| ProxyAction::Pass);
    host.ok("fork vm --name child");
    assert_eq!(host.ask("child", "v"), "OK 3");
}

/// How often the threads that accept a process's connections have gone to sleep.
fn sleeps_of_acceptors(pid: u64) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let statuses = threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
    let sleeps = |status: String| {
        let (_, rest) = status.split_once("\nvoluntary_ctxt_switches:\t")?;
        rest.lines().next()?.parse::<u64>().ok()
    };
    statuses.filter(|status| status.starts_with("Name:\trequest\n")).filter_map(sleeps).sum()
}

#[test]
fn a_vmm_and_the_handler_outlast_a_shortage_of_descriptors() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    restore_with_unsaved_writes(&host);
    let before = host.inspect("vm");
    for (process, socket) in [("pid", "vms/vm/control.sock"), ("handler_pid", "handler.sock")] {
        let (pid, socket) = (before.number(process), host.path("home/run").join(socket));
        let owner = fs::metadata(format!("/proc/{pid}")).unwrap();
        let limit = |count: u32| {
            // Only the same user may set a limit without a capability, and a VMM can have its own.
            let mut prlimit = Command::new("prlimit");
            prlimit.uid(owner.uid()).gid(owner.gid());
            run(prlimit.args([format!("--pid={pid}"), format!("--nofile={count}:")]))
        };
        limit(3);
        // A thread that already waits in `accept` has reserved its descriptor.
        let callers: Vec<_> = (0..4).map(|_| mvm_wire::connect(&socket)).collect();
        let slept = sleeps_of_acceptors(pid);
        wait_until("it has backed off several times", || {
            assert!(is_alive(pid), "the process behind {} has ended", socket.display());
            sleeps_of_acceptors(pid) > slept + 10
        });
        limit(1024);
        drop(callers);
    }
    assert_eq!(host.ask("vm", "v"), "OK 3");
    assert_eq!(host.inspect("vm")["handler_pid"], before["handler_pid"]);
}
