//! What the records under `run/` give away, and what is left of them after a restart or a power cut.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use mvm_store::Secret;
use regex::Regex;
use serde_json::{Value, json};

use crate::support::*;

const VM_RECORD: &str = "home/run/vms/vm/record.json";

#[track_caller]
fn assert_no_secret_under_run(host: &Host) {
    for path in files(&host.path("home/run")) {
        let text = String::from_utf8_lossy(&fs::read(&path).unwrap_or_default()).into_owned();
        // The root of a page map lists its sections, with the key to each.
        assert!(!text.contains(Bucket::SECRET) && !text.contains("sections"), "{}", path.display());
    }
}

/// Replaces a sealed record with its plain text, which is what 0.1.0 wrote.
fn unseal(host: &Host, relative: &str) {
    let key = fs::read(host.path("home/records.key")).unwrap();
    let file: Value = serde_json::from_slice(&fs::read(host.path(relative)).unwrap()).unwrap();
    let sealed = BASE64_STANDARD.decode(file.text("sealed")).unwrap();
    let plain = Secret::derive("mvm 1 host records", &key).open(&[], &sealed).unwrap();
    fs::write(host.path(relative), plain).unwrap();
}

#[test]
fn records_hold_no_plain_secret_and_still_bring_vms_and_pools_back() {
    needs_kvm!();
    let mut host = Host::on(&Bucket::new());
    host.ok("key generate tenant.key");
    host.set("MVM_KEY", host.path("tenant.key"));
    host.snapshot("s", TINY);
    host.ok("snapshot restore s --name vm --no-prefetch");
    host.ok("pool create p --snapshot s --size 1 --wait");
    assert_no_secret_under_run(&host);
    let key = host.path("home/records.key");
    assert_eq!(key.metadata().unwrap().mode() & 0o077, 0);

    // From here on, the records alone have what it takes to read the store.
    host.unset("AWS_SECRET_ACCESS_KEY");
    fs::remove_file(host.path("tenant.key")).unwrap();
    host.unset("MVM_KEY");
    let handler = host.inspect("vm").number("handler_pid");
    host.ok("shutdown --keep-vms");
    signal(handler, SIGKILL);
    assert_eq!(host.ask("vm", "r"), "OK 2");

    host.ok("shutdown --keep-vms");
    [VM_RECORD, "home/run/pools/p"].into_iter().for_each(|record| unseal(&host, record));
    assert_eq!(host.ask("vm", "v"), "OK 3");
    assert_no_secret_under_run(&host);

    // A daemon that lacks the key names it, and removes nothing that needs it.
    host.ok("shutdown --keep-vms");
    fs::rename(&key, host.path("aside")).unwrap();
    assert!(host.names("ps").is_empty());
    assert_has(&fs::read_to_string(host.path("home/run/service.log")).unwrap(), "records.key");
    host.ok("shutdown --keep-vms");
    fs::rename(host.path("aside"), &key).unwrap();
    assert_eq!(host.ask("vm", "v"), "OK 4");

    host.ok("shutdown --discard");
    wait_until("the pool is full again", || host.json("pool list")[0]["ready"] == 1);
    host.ok("pool take p --name taken");
    assert_eq!(host.ask("taken", "v"), "OK 2");
}

#[test]
fn the_first_releases_default_fault_timeout_is_dropped_and_a_users_is_kept() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    let read = || fs::read_to_string(host.path(VM_RECORD)).unwrap();
    let field = Regex::new(r#""fault_timeout":(null|\{[^}]*\})"#).unwrap();
    let timeout = || serde_json::from_str::<Value>(&field.captures(&read()).unwrap()[1]).unwrap();
    let seconds = |secs: u64| json!({"secs": secs, "nanos": 0});
    for (flags, config, written, adopted) in [
        ("", "", 60, Value::Null),
        ("--fault-timeout 60s", "", 60, seconds(60)),
        ("", "fault_timeout = 60", 60, seconds(60)),
        ("", "fault_timeout = 90", 90, seconds(90)),
    ] {
        host.configure(config);
        host.ok(&format!("snapshot restore s --name vm {flags}"));
        assert_eq!(timeout(), adopted);
        host.ok("shutdown --keep-vms");
        let old = read().replace(r#""version":2,"#, "");
        let old = field.replace(&old, format!(r#""fault_timeout":{}"#, seconds(written)));
        fs::write(host.path(VM_RECORD), old.as_bytes()).unwrap();
        assert_eq!((host.ask("vm", "p"), timeout()), ("OK 2".to_owned(), adopted));
        host.ok("stop vm");
    }
}

#[test]
fn each_change_to_a_pool_is_synced_before_its_call_returns() {
    needs_kvm!();
    let mut host = Host::new();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/probe/syncs.c");
    let flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o"];
    run(Command::new("gcc").args(flags).arg(host.path("syncs.so")).arg(source));
    host.set("LD_PRELOAD", host.path("syncs.so"));
    host.set("SYNCED_POOLS", host.path("synced"));
    host.snapshot("s", TINY);
    for change in ["create p --snapshot s --size 0", "update p --size 1", "rm p"] {
        host.ok(&format!("pool {change}"));
        let file = host.path("home/run/pools/p").metadata();
        let entries = file.map_or(String::new(), |file| format!("p {}\n", file.ino()));
        assert_eq!(fs::read_to_string(host.path("synced")).ok(), Some(entries), "{change}");
    }
}
