//! VMs that write more than their host has, and hosts that are a cgroup.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// Has each VM rewrite its heap. Returns the names of those that are paused once all have come to rest.
fn write_until_stalled(host: &Host, writers: &[String]) -> Vec<String> {
    writers.iter().for_each(|vm| drop(host.ok(&format!("console {vm} --send w"))));
    let mut stalled = Vec::new();
    wait_until("each VM has finished or is paused", || {
        let is_paused = |vm: &Value| {
            assert!(vm["exit_code"].is_null(), "it has ended: {vm}");
            vm["stall_reason"].as_str().is_some_and(|reason| reason.contains("short of memory"))
        };
        let vms = host.json("ps");
        let paused = vms.as_array().unwrap().iter().filter(|vm| is_paused(vm));
        stalled = paused.map(|vm| vm.text("name").to_owned()).collect();
        writers
            .iter()
            .all(|vm| stalled.contains(vm) || host.ok(&format!("logs {vm}")).contains("OK"))
    });
    stalled
}

/// Checks the heap of a VM that was caught in the middle of `w`.
fn assert_goes_on(host: &Host, vm: &str) {
    host.ok(&format!("console {vm} --send v --expect '^(OK 3|BAD.*)$' --timeout 4m"));
    assert!(!host.ok(&format!("logs {vm}")).contains("BAD"));
}

#[test]
fn vms_that_outgrow_the_host_are_paused_and_can_be_saved_or_go_on() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.configure(lab_or("host_memory = 48\noversubscription = 40", "host_memory = 144"));
    host.make_cold();
    host.restore("s", "idle");
    assert_eq!(host.ask("idle", "p"), "OK 2");
    let writers = host.names("snapshot restore s --name writer --count 10");
    let mut stalled = Vec::new();
    // The first pauses may end again, while the shared pages give way.
    write_until_stalled(&host, &writers);
    wait_until("the host stays full", || {
        stalled = write_until_stalled(&host, &[]);
        stalled.len() > 2 && host.json("store caches").number("memory_budget_bytes") == 16 << 20
    });
    for start in ["snapshot restore s", "fork idle"] {
        assert_has(&host.fails(start), "no room for another VM: host_memory has");
    }
    assert_eq!(host.inspect("idle")["state"], "running");

    // The next daemon knows which VMs are its own to resume.
    let [saved, kept, paused] = [0, 1, 2].map(|index| stalled[index].as_str());
    host.ok(&format!("pause {paused}"));
    host.ok("shutdown --keep-vms");
    host.ok(&format!("snapshot create {saved} saved --stop"));
    for vm in writers.iter().filter(|vm| ![saved, kept, paused].contains(&vm.as_str())) {
        host.ok(&format!("stop {vm}"));
    }
    host.wait_for_state(kept, "running");
    assert_eq!(host.inspect(paused)["state"], "paused");
    host.ok(&format!("stop {paused}"));
    assert_goes_on(&host, kept);
    host.ok(&format!("stop {kept}"));
    host.restore("saved", "saved");
    assert_goes_on(&host, "saved");
}

#[test]
fn a_host_that_only_looks_full_can_turn_the_guard_off() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "w"), "OK 2");
    let settings = "host_memory = 16\noversubscription = 1000";
    host.configure(settings);
    wait_until("a start is refused", || {
        !host.output("snapshot restore s --ttl 1s").status.success()
    });
    assert_has(&host.fails("snapshot restore s"), "host_memory has");
    host.configure(&format!("{settings}\nmemory_guard = false"));
    wait_until("a start succeeds", || host.output("snapshot restore s").status.success());
}

mod long {
    use super::*;

    #[test]
    fn in_a_delegated_cgroup_vmms_get_limits_and_the_budgets_follow_an_ancestors() {
        in_lab(|| {
            let host = Host::new();
            host.snapshot("s", STANDARD);
            host.ok("shutdown --discard");
            let slice = Path::new("/sys/fs/cgroup/slice");
            let unit = slice.join("unit");
            fs::create_dir_all(&unit).unwrap();
            for folder in [Path::new("/sys/fs/cgroup"), slice] {
                fs::write(folder.join("cgroup.subtree_control"), "+cpu +memory +pids").unwrap();
            }
            fs::write(slice.join("memory.max"), "256M").unwrap();
            host.configure(&format!("cgroup = '{}/vms'", unit.display()));
            // The daemon that this starts is in the unit's cgroup, and so are its children.
            let mut start = Command::new("sh");
            start.args(["-c", r#"echo $$ >"$1/cgroup.procs" && exec "$0" ps"#]);
            run(start.arg(&host.program).arg(&unit).env_clear().envs(host.environment.clone()));

            assert!(host.json("store caches").number("memory_budget_bytes") <= 128 << 20);
            assert_has(&host.fails("snapshot restore s --count 6"), "and may have 2.5 GiB");
            let writers = host.names("snapshot restore s --name writer --count 4");
            let pid = host.inspect(&writers[0]).number("pid");
            assert_eq!(
                fs::read_to_string(unit.join(format!("vms/{pid}/pids.max"))).unwrap(),
                "512\n"
            );

            assert!(!write_until_stalled(&host, &writers).is_empty());
            assert_has(&fs::read_to_string(slice.join("memory.events")).unwrap(), "oom_kill 0\n");
            host.ok(&format!("stop {}", writers[1..].join(" ")));
            assert_goes_on(&host, &writers[0]);
        });
    }
}
