//! This build takes over from the last release, or from the programs in `MVM_PREVIOUS`.

use std::env;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::installs::programs;
use super::machine::Machine;
use super::released_programs;
use crate::support::*;

/// As a package manager does it: new files under the old names.
fn put_in_place(machine: &Machine, folder: &Path) {
    let script = r#"cd "$1"; install mvm mvm-agent mvm-uffd-handler mvm-vmm /usr/local/bin"#;
    machine.run(script, &[&folder]);
}

fn previous() -> Machine {
    let machine = Machine::new();
    let folder = env::var_os("MVM_PREVIOUS").map_or_else(released_programs, PathBuf::from);
    put_in_place(&machine, &std::path::absolute(folder).unwrap());
    machine
}

#[test]
fn a_new_build_adopts_the_vms_the_pool_and_the_handler_of_the_previous_one() {
    let machine = previous();
    machine.snapshot("s", SMALL);
    machine.boot("booted", SMALL);
    machine.ok("fork booted --name forked");
    for name in ["lazy", "lazier", "paused"] {
        machine.ok(&format!("snapshot restore s --name {name} --no-prefetch"));
    }
    machine.ok("pause paused");
    machine.ok("pool create p --snapshot s --size 1 --wait");
    let vms = || {
        let vms = machine.json("ps");
        let facts = |vm: &Value| ["name", "pid", "state"].map(|field| vm[field].clone());
        vms.as_array().unwrap().iter().map(facts).collect::<Vec<_>>()
    };
    let handler = || machine.inspect("lazy").number("handler_pid");
    // The path of a program that has been replaced leads nowhere.
    let is_new = |pid: u64| machine.succeeds(&format!(r#"test -e "$(readlink /proc/{pid}/exe)""#));
    let (before, old_daemon) = (vms(), machine.daemon_pid());
    let pooled = machine.run("jq .pid home/run/backstage/*/record.json", &[]);

    put_in_place(&machine, programs());
    assert!(!is_new(old_daemon));
    if env::var_os("MVM_PREVIOUS").is_none() {
        // No spare has this size, so the old daemon starts a new VMM.
        let boot = format!("run -d --kernel '{}' --memory 40", witness());
        assert_has(&machine.fails(&boot), "mvm has been upgraded, so restart its daemon");
    }
    machine.ok("shutdown --keep-vms");
    assert_eq!(vms(), before);
    assert!(is_new(machine.daemon_pid()));

    // The new daemon works with the old VMMs. It keeps the old handler unless that is outdated.
    assert_eq!([machine.ask("booted", "v"), machine.ask("forked", "v")], ["OK 1"; 2]);
    assert_eq!(machine.ask("lazy", "r"), "OK 2");
    machine.run("ip tuntap add tap0 mode tap", &[]);
    assert_eq!(
        machine.json("pool take p --name taken --tap tap0").number("pid").to_string(),
        pooled
    );
    machine.ok("resume paused");
    machine.ok("fork lazy --name child");
    machine.ok("snapshot create lazy later");
    machine.restore("later", "new");

    // So does a new handler, which has most of their pages still to serve.
    machine.run(&format!("kill {}", handler()), &[]);
    wait_until("there is a new handler", || {
        machine.inspect("lazy")["handler_pid"].as_u64().is_some_and(is_new)
    });
    for (names, answer) in
        [(["lazier", "paused", "taken"], "OK 2"), (["lazy", "child", "new"], "OK 3")]
    {
        assert_eq!(names.map(|name| machine.ask(name, "v")), [answer; 3]);
    }

    // The pool's record is read again after a full shutdown, and the pool fills with new VMs.
    machine.ok("shutdown");
    // It has put the VMs to sleep, in the old VMMs too.
    let woken = ["booted", "forked", "lazier"].map(|name| machine.ask(name, "v"));
    assert_eq!(woken, ["OK 2", "OK 2", "OK 3"]);
    machine.ok("pool update p --size 2 --wait");
    assert_eq!(machine.json("pool take p --name refilled")["from_pool"], true);
    assert_eq!(machine.ask("refilled", "v"), "OK 2");
}
