//! The last release writes stores, exports and snapshots, and this build opens them whole.
//! `upgrade.rs` does the same for a home with running VMs and pools.

use std::fs;

use serde_json::Value;

use super::released_programs;
use crate::support::*;

/// Runs `work` with the released programs, and leaves none of their processes.
fn as_released<T>(host: &mut Host, work: impl FnOnce(&Host) -> T) -> T {
    host.program = released_programs().join("mvm");
    let result = work(host);
    host.make_cold();
    host.program = MVM.into();
    result
}

/// Fails unless `now` has each field of `then`, with the same value. It may have more.
#[track_caller]
fn assert_keeps(now: &Value, then: &Value) {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(name, value)| assert_keeps(&now[name], value));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_keeps(now, then));
        }
        _ => assert_eq!(now, then),
    }
}

/// A store with a snapshot, its working set, its child, a tag and an image, and an export.
fn opens_whole(mut host: Host) {
    let listings =
        ["snapshot list", "snapshot inspect parent", "snapshot inspect child", "image list"];
    let before = as_released(&mut host, |host| {
        host.snapshot("parent", SMALL);
        host.record("parent", "r");
        host.restore("parent", "vm");
        assert_eq!(host.ask("vm", "r"), "OK 2");
        host.ok("snapshot create vm child --stop --label app=old");
        host.ok("snapshot tag child stable");
        host.ok("snapshot export child child.mvm");
        host.ok(&format!("image import '{}' busybox", busybox_image()));
        listings.map(|line| host.json(line))
    });

    for (line, then) in listings.iter().zip(&before) {
        assert_keeps(&host.json(line), then);
    }
    // A collection that misread the old objects would take them.
    host.ok("store gc --grace 0");
    let verified = host.json("store verify --deep");
    assert_eq!((verified.number("snapshots"), verified.number("images")), (3, 1));
    for (snapshot, answer) in [("parent", "OK 2"), ("child", "OK 3"), ("stable", "OK 3")] {
        host.restore(snapshot, snapshot);
        assert_eq!(host.ask(snapshot, "v"), answer);
    }
    host.ok("snapshot create child grandchild --stop");
    host.restore("grandchild", "grandchild");
    assert_eq!(host.ask("grandchild", "v"), "OK 4");

    host.set("MVM_STORE", host.path("another"));
    assert_eq!(host.json("snapshot import child.mvm imported")["id"], before[2]["id"]);
    host.restore("imported", "imported");
    assert_eq!(host.ask("imported", "v"), "OK 3");
}

fn with_key(mut host: Host) -> Host {
    as_released(&mut host, |host| host.ok("key generate key"));
    host.set("MVM_KEY", host.path("key"));
    host
}

#[test]
fn a_plain_directory_store_and_its_export_open_whole() {
    opens_whole(Host::new());
}

#[test]
fn an_encrypted_directory_store_and_its_export_open_whole() {
    opens_whole(with_key(Host::new()));
}

#[test]
fn an_encrypted_bucket_and_its_export_open_whole() {
    opens_whole(with_key(Host::on(&Bucket::new())));
}

#[test]
fn the_agent_in_a_released_snapshot_still_serves_its_clones() {
    with_linux(|| {
        let mut host = Host::for_images();
        as_released(&mut host, |host| {
            host.ok(&format!("image import '{}' busybox", busybox_image()));
            host.run_image("busybox --name vm --ready-port 80");
            host.sh("vm", "echo on disk > /kept; echo in memory > /dev/shm/kept");
            host.ok("snapshot create vm old --stop");
        });
        let is_whole = |vm: &str| {
            let seen = host.sh(vm, "hostname; cat /kept /dev/shm/kept");
            assert_eq!(seen, format!("{vm}\non disk\nin memory"));
        };

        let address = free_address();
        host.clone_of(&format!("old --name clone -p {}:80", address.port()));
        is_whole("clone");
        assert_eq!(Connection::open(address).begin("GET /", &[]).reply().body, "hello\n");
        host.ok("cp clone:/kept copied");
        assert_eq!(fs::read_to_string(host.path("copied")).unwrap(), "on disk\n");

        host.ok(&format!("fork clone --name child {}", Host::timeout_flags()));
        is_whole("child");
        host.ok("image commit child committed");
        host.ok("snapshot create child new");
        is_whole("child");
        host.clone_of("new --name grandchild");
        is_whole("grandchild");
    });
}
