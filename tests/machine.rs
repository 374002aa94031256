//! A VM's machine and what it is plugged into: forks of a booting guest, CPUs, and passt.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use mvm_vmm::Register::Ebx;

use crate::support::*;

#[test]
fn a_guest_that_was_forked_while_it_booted_can_be_forked_again() {
    needs_kvm!();
    let host = Host::new();
    // The first fork's base ends where the witness has got to in filling its heap.
    let heap = lab_or(6, 40);
    host.ok(&format!(
        "run -d --name vm --kernel '{}' --memory 64 --cmdline 'witness.heap={heap} witness.hot=1'",
        witness()
    ));
    for round in 0..4 {
        host.ok(&format!("fork vm --name child{round}"));
    }
    assert_eq!(host.ask("vm", "r"), "OK 1");
    host.ok("fork vm --name last");
    assert_eq!([host.ask("child1", "v"), host.ask("last", "v")], ["OK 1", "OK 2"]);
}

#[test]
fn a_snapshot_restores_whatever_its_cpu_said_of_the_x87_registers() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    forge(&host, |state| {
        let leaf = state.cpu.cpuid.iter_mut().find(|entry| entry.is(7, 0)).unwrap();
        leaf.registers[Ebx as usize] ^= 1 << 6 | 1 << 13;
    });
    host.restore("other", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
}

#[test]
fn passt_is_started_again_when_it_is_killed_alone_or_with_the_daemon() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.ok("snapshot restore s --name vm --net out");
    signal(wait_for_passt(&host), SIGKILL);
    let old = wait_for_passt(&host);

    host.ok("snapshot restore s --replace vm");
    wait_until("only the replacement has a passt", || !is_alive(old));
    signal(wait_for_passt(&host), SIGKILL);
    let passt = wait_for_passt(&host);
    signal(host.daemon_pid(), SIGKILL);
    // It may not have been handed to the VMM yet, and then ends by itself.
    let _ = mvm_wire::Process::open(passt.try_into().unwrap()).map(|process| process.kill());

    assert_eq!(host.ask("vm", "v"), "OK 2");
    let passt = wait_for_passt(&host);
    host.ok("stop vm");
    wait_until("passt has ended with its VM", || !is_alive(passt));
}

/// The passt processes that the host's present daemon has started.
fn passts(host: &Host) -> Vec<u64> {
    let parent = format!("PPid:\t{}\n", host.daemon_pid());
    let is_passt = |pid: &u64| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("status").contains(&parent) && read("cmdline").contains("--dns-forward")
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_passt).collect()
}

pub fn wait_for_passt(host: &Host) -> u64 {
    let mut found = None;
    wait_until("the daemon has started passt", || {
        found = passts(host).pop();
        found.is_some()
    });
    found.unwrap()
}

#[test]
fn passt_is_given_no_file_to_write_and_its_error_is_shown() {
    needs_kvm!();
    let mut host = Host::new();
    // It stands in for the distributions' AppArmor profile, which forbids files under the home.
    let script = format!(
        r#"#!/bin/sh
case "$*" in *--log-file*) echo "Couldn't open log file: Permission denied" >&2; exit 1 ;; esac
test -f /proc/self/fd/2 && exit 1
if [ "$1" != --version ] && [ -e '{broken}' ]; then
    printf 'No user namespace: Permission denied\nFailed to sandbox process\n' >&2; exit 1
fi
echo 'a warning' >&2
exec '{real}' "$@"
"#,
        broken = host.path("broken").display(),
        real = mvm_runtime::find_passt().unwrap().display(),
    );
    fs::create_dir(host.path("bin")).unwrap();
    // A file that this process had open for writing could stay busy in another test's child.
    fs::write(host.path("script"), script).unwrap();
    run(std::process::Command::new("cp").arg(host.path("script")).arg(host.path("bin/passt")));
    fs::set_permissions(host.path("bin/passt"), fs::Permissions::from_mode(0o755)).unwrap();
    host.set("PATH", format!("{}:{}", host.path("bin").display(), std::env::var("PATH").unwrap()));

    host.snapshot("s", TINY);
    host.ok("snapshot restore s --name vm --net out");
    wait_until("its warning is in the log", || {
        fs::read_to_string(host.path("home/run/vms/vm/passt.log")).unwrap().contains("a warning")
    });
    fs::write(host.path("broken"), "").unwrap();
    assert_has(
        &host.fails("snapshot restore s --net out"),
        "No user namespace: Permission denied; Failed to sandbox process",
    );
}
