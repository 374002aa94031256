//! Spare VMMs that have loaded a snapshot before its restore is asked for.

use std::collections::HashSet;

use crate::support::*;

/// The VMMs that belong to no VM, and whether each has mapped a base.
fn spares(host: &Host) -> Vec<(u64, bool)> {
    let paths = processes_logging_under(&host.path("home/run/unnamed"));
    let describe = |path: &std::path::PathBuf| {
        let maps = std::fs::read_to_string(path.join("maps")).ok()?;
        Some((path.file_name()?.to_str()?.parse().ok()?, maps.contains("mvm-base")))
    };
    paths.iter().filter_map(describe).collect()
}

/// Restores the snapshot `s` until a restore gets a VMM that had loaded it before, and returns the
/// name of that VM.
fn restore_preloaded(host: &Host, flags: &str) -> String {
    let mut name = String::new();
    wait_until("a restore gets a preloaded VMM", || {
        let loaded: HashSet<u64> =
            spares(host).into_iter().filter(|it| it.1).map(|it| it.0).collect();
        let restored = host.json(&format!("snapshot restore s {flags}"));
        name = restored.text("name").to_owned();
        let is_preloaded = loaded.contains(&restored.number("pid"));
        if !is_preloaded {
            host.ok(&format!("stop {name}"));
        }
        is_preloaded
    });
    name
}

fn wait_for_preloaded(host: &Host) -> u64 {
    let mut found = None;
    wait_until("a VMM is preloaded", || {
        found = spares(host).into_iter().find(|it| it.1);
        found.is_some()
    });
    found.unwrap().0
}

#[test]
fn a_preloaded_vmm_serves_only_the_same_snapshot_with_the_same_settings() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.record("s", "r");
    let name = restore_preloaded(&host, "");
    assert_eq!(host.ask(&name, "v"), "OK 2");

    let waiting = wait_for_preloaded(&host);
    for flags in ["--fault-timeout 9s", "--no-prefetch"] {
        assert_ne!(host.json(&format!("snapshot restore s {flags}")).number("pid"), waiting);
    }
    host.ok(&format!("snapshot create {name} s --force"));
    assert_ne!(host.restore("s", "newer").number("pid"), waiting);
    assert_eq!(host.ask("newer", "v"), "OK 3");
    host.ok("snapshot rm s");
    assert_has(&host.fails("snapshot restore s"), "no snapshot");
}

#[test]
fn a_preloaded_vmm_survives_the_handler() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    let first = restore_preloaded(&host, "--no-prefetch");
    wait_for_preloaded(&host);
    signal(host.inspect(&first).number("handler_pid"), SIGKILL);
    let second = restore_preloaded(&host, "--no-prefetch");
    assert_eq!(host.ask(&second, "v"), "OK 2");
}

#[test]
fn a_preloaded_vmm_keeps_nothing_from_a_collection() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    let name = restore_preloaded(&host, "--no-prefetch");
    let waiting = wait_for_preloaded(&host);
    host.ok(&format!("stop {name}"));
    host.ok("snapshot rm s");
    host.ok("store gc --grace 0");
    assert!(!is_alive(waiting));
    assert_eq!(files(&host.path("home/store/packs")), Vec::<std::path::PathBuf>::new());
}

#[test]
fn the_number_of_spares_follows_a_burst() {
    needs_kvm!();
    let host = Host::new();
    host.boot("parent", TINY);
    host.ok("fork parent --count 5");
    wait_until("there are more spares than the setting asks for", || spares(&host).len() > 2);
}
