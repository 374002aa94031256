//! `mvm firecracker`, with the witness.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::client::Machine;
use super::pages::{start_serving, state, summary};
use crate::support::*;

pub fn start(host: &Host, name: &str, flags: &str) -> Machine {
    Machine::start(host, host.command(&format!("firecracker {flags}")), name)
}

pub fn vmm_of(front: u32) -> u64 {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let parent = format!("PPid:\t{front}\n");
    let mut children = processes.filter(|it| {
        fs::read_to_string(it.path().join("status")).is_ok_and(|it| it.contains(&parent))
    });
    children.next().unwrap().file_name().to_str().unwrap().parse().unwrap()
}

#[test]
fn a_vm_boots_and_its_full_and_diff_snapshots_load() {
    needs_kvm!();
    let host = Host::new();
    let mut vm =
        start(&host, "first", "--id one --log-path log --show-level --metrics-path metrics");
    let state = |vm: &Machine| vm.call("GET /", Value::Null).1.text("state").to_owned();
    assert_eq!(state(&vm), "Not started");
    vm.boot_witness();
    assert_eq!((vm.ask("w"), state(&vm)), ("OK 1".to_owned(), "Running".to_owned()));
    vm.snapshot("Full", "s");
    assert_eq!(vm.ask("r"), "OK 2");
    vm.snapshot("Diff", "alone");
    let taken = |file: &str| host.path(file).metadata().unwrap().blocks();
    assert!(taken("alone.memory") * 8 < taken("s.memory"));
    vm.ok("PUT /actions", json!({"action_type": "FlushMetrics"}));
    let metrics: Value = serde_json::from_slice(&fs::read(host.path("metrics")).unwrap()).unwrap();
    assert_eq!(metrics["api_server"]["requests_count"], 11);
    assert_has(
        &fs::read_to_string(host.path("log")).unwrap(),
        "[one:main:INFO] PUT /snapshot/create\n",
    );
    vm.type_line("q");
    assert!(vm.process.wait().unwrap().success() && !host.path("first").exists());

    // Each writes over the files that it was loaded from.
    for (count, kind) in [(2, "Diff"), (4, "Full"), (6, "Diff"), (8, "Full")] {
        let mut clone = start(&host, &format!("clone{count}"), "");
        clone.load("s.state", "File", "s.memory");
        assert_eq!(
            [clone.ask("v"), clone.ask("r")],
            [count, count + 1].map(|it| format!("OK {it}"))
        );
        let mut sibling = start(&host, &format!("sibling{count}"), "");
        sibling.load("s.state", "File", "s.memory");
        clone.snapshot(kind, "s");
        assert_eq!(sibling.ask("v"), format!("OK {count}"));
        assert_eq!(
            [clone.ask("w"), clone.ask("v")],
            [count + 2, count + 3].map(|it| format!("OK {it}"))
        );
        let vmm = vmm_of(clone.process.id());
        assert_has(&fs::read_to_string(format!("/proc/{vmm}/status")).unwrap(), "Seccomp:\t2");
        drop(clone);
        wait_until("the VMM has ended with its parent", || !is_alive(vmm));
    }
}

#[test]
fn what_is_not_supported_or_not_in_order_is_refused_by_name() {
    needs_kvm!();
    let host = Host::new();
    let mut vm = start(&host, "api", "");
    fs::write(host.path("file"), noise("file", 4096)).unwrap();
    let refuses = |vm: &Machine, request: &str, body: Value, cause: &str| {
        let (status, answer) = vm.call(request, body);
        assert_eq!(status, 400, "{request}");
        assert_has(answer.text("fault_message"), cause);
    };
    let drive = |id: &str| json!({"drive_id": id, "path_on_host": "file", "is_root_device": true});
    let load = |kind: &str| json!({"snapshot_path": "file", "mem_backend": {"backend_type": kind, "backend_path": "file"}});
    for (request, body, cause) in [
        ("PUT /mmds/config", json!({"network_interfaces": ["a"]}), "no network interface \"a\""),
        (
            "PUT /mmds/config",
            json!({"network_interfaces": ["a"], "ipv4_address": "10.0.0.1"}),
            "between 169.254.1.0",
        ),
        ("PATCH /mmds", json!({}), "PUT it first"),
        ("GET /balloon/statistics", Value::Null, "no balloon"),
        ("PUT /nothing", json!({}), "no request PUT /nothing"),
        ("PATCH /machine-config", json!({"smt": true, "vcpu_count": 3}), "1 or even"),
        ("PATCH /machine-config", json!({"cpu_template": "V1N1"}), "V1N1"),
        ("PATCH /machine-config", json!({"huge_pages": "2M", "mem_size_mib": 33}), "must be even"),
        (
            "PUT /cpu-config",
            json!({"msr_modifiers": [{"addr": "0x10", "bitmap": "0b2"}]}),
            "no bitmap",
        ),
        ("PUT /cpu-config", json!({"kvm_capabilities": ["99999"]}), "lacks the capability"),
        ("PATCH /machine-config", json!({"vcpu_count": 33}), "1 to 32 vCPUs"),
        ("PATCH /machine-config", json!({"bogus": null}), "`bogus`"),
        (
            "PUT /balloon",
            json!({"amount_mib": 999, "deflate_on_oom": true}),
            "more than mem_size_mib",
        ),
        ("PUT /logger", json!({"module": "vmm"}), "`module`"),
        ("PUT /logger", json!({"log_path": "x".repeat(60_000)}), "at most 51200 bytes"),
        ("PUT /boot-source", json!({"kernel_image_path": "file"}), "not a kernel"),
        ("PUT /drives/a", drive("b"), "drive_id"),
        (
            "PUT /drives/a",
            json!({"drive_id": "a", "is_root_device": false, "socket": "s"}),
            "vhost-user",
        ),
        (
            "PUT /network-interfaces/a",
            json!({"iface_id": "a", "host_dev_name": "absent0"}),
            "ip tuntap add",
        ),
        (
            "PUT /balloon",
            json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_hinting": true}),
            "hinting",
        ),
        ("PUT /actions", json!({"action_type": "InstanceStart"}), "no boot source"),
        ("PUT /actions", json!({"action_type": "SendCtrlAltDel"}), "before the VM has started"),
        ("PATCH /vm", json!({"state": "Paused"}), "before the VM has started"),
        ("PUT /snapshot/load", load("Socket"), "Socket"),
        ("PUT /snapshot/load", load("File"), "cannot load Firecracker's"),
    ] {
        refuses(&vm, request, body, cause);
    }
    vm.ok("PUT /drives/a", drive("a"));
    refuses(&vm, "PUT /drives/b", drive("b"), "root device already");
    refuses(&vm, "PUT /snapshot/load", load("File"), "has been configured");
    vm.boot_witness();
    refuses(&vm, "PUT /drives/a", drive("a"), "once the VM has started");
    refuses(
        &vm,
        "PUT /snapshot/create",
        json!({"snapshot_path": "a", "mem_file_path": "b"}),
        "must be paused",
    );
    assert_has(&host.fails("firecracker --api-sock api"), "cannot listen on api");
    assert_eq!(vm.ask("v"), "OK 1");

    vm.ok("PATCH /vm", json!({"state": "Paused"}));
    for (state, memory, cause) in [
        ("a", "./a", "a file each"),
        ("", "b", "path is empty"),
        ("new/", "b", "names a folder"),
        ("a", "new/", "names a folder"),
        ("a", "no/b", "folder does not exist"),
        (".", "b", "not a regular file"),
    ] {
        let body = json!({"snapshot_path": state, "mem_file_path": memory});
        refuses(&vm, "PUT /snapshot/create", body, cause);
    }
    assert!(["a", "b", "new"].iter().all(|name| !host.path(name).exists()));
    host.fails("firecracker --api-sock other --key none");
    vm.snapshot("Full", "s");
    flip_a_bit(&host.path("s.state"));
    let body = json!({"snapshot_path": "s.state", "mem_file_path": "s.memory"});
    refuses(&start(&host, "other", ""), "PUT /snapshot/load", body, "is damaged");
    for (text, cause) in [
        (r#"{"mmds-config": {}}"#, "network_interfaces"),
        ("{", "line 1"),
        ("{}", "no boot source"),
        (
            r#"{"balloon": {"amount_mib": 256, "deflate_on_oom": false},
                "machine-config": {"vcpu_count": 1, "mem_size_mib": 512}}"#,
            "no boot source",
        ),
    ] {
        fs::write(host.path("vm.json"), text).unwrap();
        assert_has(&host.fails("firecracker --no-api --config-file vm.json"), cause);
    }
}

#[test]
fn no_seccomp_drops_the_filter_and_no_other_layer() {
    needs_kvm!();
    let host = Host::new();
    let [confined, unfiltered] =
        [("confined", ""), ("unfiltered", "--no-seccomp")].map(|(name, flags)| {
            let mut vm = start(&host, name, flags);
            vm.boot_witness();
            vm.snapshot("Full", name);
            assert_eq!(vm.ask("v"), "OK 1");
            sandbox_of(&vmm_of(vm.process.id()).to_string())
        });
    let own = sandbox_of("self");
    assert!(confined.0 > own.0 && unfiltered.0 == own.0, "{confined:?}, {unfiltered:?}");
    assert_eq!(unfiltered.1, confined.1);
    assert_ne!(unfiltered.1, own.1);
}

/// How many seccomp filters a process has, and what can be seen of its other layers. Landlock shows
/// only as `NoNewPrivs`.
fn sandbox_of(pid: &str) -> (u32, String) {
    let field = |pid: &str, name: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().to_owned()
    };
    let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    let layers = (
        ["CapEff:", "CapBnd:", "NoNewPrivs:"].map(|name| field(pid, name)),
        field(pid, "Uid:") != field("self", "Uid:"),
        namespace(pid) != namespace("self"),
        fs::read_dir(format!("/proc/{pid}/root")).is_ok_and(|root| root.count() == 0),
    );
    (field(pid, "Seccomp_filters:").parse().unwrap(), format!("{layers:?}"))
}

#[test]
fn a_snapshot_syncs_the_drives() {
    needs_kvm!();
    let host = Host::new();
    let (mut vm, path) = (start(&host, "api", ""), host.path("drive"));
    fs::write(&path, noise("drive", 1 << 20)).unwrap();
    vm.ok(
        "PUT /drives/a",
        json!({"drive_id": "a", "path_on_host": "drive", "is_root_device": false}),
    );
    vm.boot_witness();
    // ext4, XFS and Btrfs give data no place on the disk until they write it out.
    let is_unwritten = || {
        let extents =
            std::process::Command::new("/usr/sbin/filefrag").arg("-v").arg(&path).output();
        String::from_utf8_lossy(&extents.unwrap().stdout).contains("delalloc")
    };
    if !is_unwritten() {
        return eprintln!("skipped, since this file system does not show unwritten data");
    }
    vm.snapshot("Full", "s");
    assert!(!is_unwritten());
}

#[test]
fn metadata_is_replaced_and_merged_up_to_its_limit() {
    needs_kvm!();
    let host = Host::new();
    fs::write(host.path("first.json"), "\u{feff}{\"a\": {\"b\": 1, \"c\": 2}}\r\n").unwrap();
    let vm = start(&host, "api", "--metadata first.json --mmds-size-limit 40");
    vm.ok("PATCH /mmds", json!({"a": {"b": null, "d": [3]}}));
    for request in ["PUT /mmds", "PATCH /mmds"] {
        assert_eq!(vm.call(request, json!({"long": "x".repeat(40)})).0, 413);
    }
    assert_eq!(vm.call("GET /mmds", Value::Null), (200, json!({"a": {"c": 2, "d": [3]}})));
    vm.ok("PUT /mmds", json!({"e": "f"}));
    assert_eq!(vm.call("GET /mmds", Value::Null), (200, json!({"e": "f"})));
}

#[test]
fn a_page_handler_serves_the_memory_of_a_snapshot() {
    needs_kvm!();
    let host = Host::new();
    let mut vm = start(&host, "first", "");
    vm.boot_witness();
    assert_eq!(vm.ask("w"), "OK 1");
    vm.snapshot("Full", "s");
    let backend = json!({"backend_type": "Uffd", "backend_path": "uffd.sock"});
    let mut clone = start(&host, "second", "");
    let (_, refusal) = clone
        .call("PUT /snapshot/load", json!({"snapshot_path": "s.state", "mem_backend": backend}));
    assert_has(refusal.text("fault_message"), "no page handler listens");

    fs::write(host.path("stand-in"), state("any")).unwrap();
    host.ok("snapshot import s --firecracker-state stand-in --firecracker-memory s.memory");
    let handler = start_serving(&host, "s");
    clone.load("s.state", "Uffd", "uffd.sock");
    assert_eq!(clone.ask("r"), "OK 2");
    // Its own snapshot has the pages that it has never touched too.
    clone.snapshot("Full", "t");
    clone.type_line("q");
    summary(handler);
    let mut next = start(&host, "third", "");
    next.load("t.state", "File", "t.memory");
    assert_eq!(next.ask("v"), "OK 3");
}
