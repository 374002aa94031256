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
    let waiting = wait_for_preloaded(&host);
    signal(host.inspect(&first).number("handler_pid"), SIGKILL);
    // A busy machine may have preloaded a second VMM, which goes first.
    let restores = (0..3).map(|_| host.json("snapshot restore s --no-prefetch"));
    let second = restores.into_iter().find(|vm| vm.number("pid") == waiting).unwrap();
    assert_eq!(host.ask(second.text("name"), "v"), "OK 2");
}

#[test]
fn a_preloaded_vmm_serves_no_caller_without_the_key_or_with_other_aws_settings() {
    needs_kvm!();
    let bucket = Bucket::new();
    let mut host = Host::on(&bucket);
    // The daemon starts before the key is set, since it would refuse to start with one.
    host.ok("ps");
    ["key", "other"].into_iter().for_each(|file| drop(host.ok(&format!("key generate {file}"))));
    host.set("MVM_KEY", "key");
    host.snapshot("s", TINY);
    restore_preloaded(&host, "--no-prefetch");
    let waiting = wait_for_preloaded(&host);

    assert_has(&host.fails("--key other snapshot restore s --no-prefetch"), "key");
    host.set("AWS_MAX_ATTEMPTS", "7");
    assert_ne!(host.json("snapshot restore s --no-prefetch").number("pid"), waiting);
    host.set("AWS_SECRET_ACCESS_KEY", "wrong");
    host.fails("snapshot restore s --no-prefetch");
    assert!(spares(&host).contains(&(waiting, true)));
}

#[test]
fn a_shortage_of_memory_ends_a_preloaded_vmm_whose_pages_cause_it() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.record("s", "w");
    let name = restore_preloaded(&host, "");
    let waiting = wait_for_preloaded(&host);
    host.ok(&format!("stop {name}"));
    wait_until("it has its copies", || memory_figure(waiting, "Anonymous:") > SMALL.heap << 20);
    // The shared pages alone stay under this limit.
    host.configure(&format!("host_memory = {}", SMALL.heap * 7 / 4));
    wait_until("it has ended", || !is_alive(waiting));
}

/// The lab has nested paging, and a kernel with `KVM_PRE_FAULT_MEMORY`.
#[test]
fn a_preloaded_vmm_has_its_working_set_in_kvms_page_tables() {
    in_lab(|| {
        let host = Host::new();
        host.snapshot("s", TINY);
        let recorded = host.record("s", "r");
        restore_preloaded(&host, "");
        let prefix = format!("{}-", wait_for_preloaded(&host));
        let mut folders = std::fs::read_dir("/sys/kernel/debug/kvm").unwrap().flatten();
        let folder = folders.find(|it| it.file_name().to_string_lossy().starts_with(&prefix));
        let statistic = folder.unwrap().path().join("pages_4k");
        wait_until("KVM maps the pages", || {
            let pages: u64 = std::fs::read_to_string(&statistic).unwrap().trim().parse().unwrap();
            pages >= recorded.number("pages")
        });
    });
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
