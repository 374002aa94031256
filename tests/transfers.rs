//! `snapshot export`, `import`, `diff`, and what `copy` sends.

use std::fs;
use std::process::Command;

use crate::support::*;

#[test]
fn an_export_needs_nothing_else_and_one_that_is_cut_off_or_damaged_changes_nothing() {
    needs_kvm!();
    let (builder, host) = (Host::new(), Host::new());
    builder.boot("vm", TINY);
    builder.ok("snapshot create vm parent");
    builder.ask("vm", "r");
    let id = builder.json("snapshot create vm s --stop --label app=web")["id"].clone();
    builder.record("s", "r");
    let file = host.path("my export");
    builder.ok(&format!("snapshot export s '{}'", file.display()));
    assert_has(&builder.fails(&format!("snapshot export s '{}'", file.display())), "--force");
    assert_has(&builder.fails("snapshot export s -"), "cannot be streamed");
    let (under_a_file, too_long) = (format!("{}/file", file.display()), "x".repeat(300));
    for path in ["home", "missing/", "missing/.", "missing/file", &under_a_file, &too_long] {
        let body = serde_json::json!({"file": builder.path(path)}).to_string();
        assert_eq!(builder.http("POST", "/v1/snapshots/s/export", &body).0, 400, "{path}");
    }
    drop(builder);

    host.snapshot("own", TINY);
    let (whole, before) = (fs::read(&file).unwrap(), contents(&host.path("home/store")));
    for len in [0, 100, 2000, whole.len() / 2, whole.len() - 1500, whole.len() - 1] {
        fs::write(host.path("part"), &whole[..len]).unwrap();
        assert_has(&host.fails("snapshot import part s"), "is cut off");
    }
    fs::write(host.path("part"), &whole).unwrap();
    flip_a_bit(&host.path("part"));
    assert_has(&host.fails("snapshot import part s"), "is damaged");
    assert_has(&host.fails("snapshot import part s --store new"), "is damaged");
    assert_has(&host.exits(0, "store gc --store new"), "holds nothing");
    let mut spoilt = whole.clone();
    spoilt[whole.windows(8).position(|it| it == b"mvmwset1").unwrap() + 50] ^= 1;
    fs::write(host.path("part"), spoilt).unwrap();
    assert_has(&host.fails("snapshot import part s"), "working-sets/");
    assert_has(&host.fails("snapshot import home s"), "not a regular file");
    assert_has(&host.fails("snapshot import 'my export' own"), "already exists");
    assert!(contents(&host.path("home/store")) == before);

    assert_eq!(host.json("snapshot import 'my export' new")["id"], id);
    let details = host.json("snapshot inspect new");
    assert!(details["labels"]["app"] == "web" && details["working_set"].is_object());
    fs::create_dir(host.path("unpacked")).unwrap();
    run(Command::new("tar").arg("-xf").arg(&file).arg("-C").arg(host.path("unpacked")));
    for (snapshot, vm) in [("new", "one"), ("s --store unpacked", "two")] {
        host.restore(snapshot, vm);
        assert_eq!(host.ask(vm, "v"), "OK 2");
    }
}

#[test]
fn a_diff_counts_the_pages_that_differ_and_a_copy_sends_no_more_in_either_order() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    let full = host.json("snapshot create vm a").number("stored_bytes");
    for name in ["b", "c"] {
        host.ask("vm", "r");
        host.ok(&format!("snapshot create vm {name}"));
    }
    let [a, c] = ["a", "c"].map(|name| {
        export_map(&host, name, "memory", &host.path(name));
        fs::read(host.path(name)).unwrap()
    });
    let expected =
        a.chunks(4096).zip(c.chunks(4096)).filter(|(old, new)| old != new).count() as u64;
    for order in ["a c", "c a"] {
        let diff = host.json(&format!("snapshot diff {order}"));
        assert_eq!(
            (diff["maps"][0].number("changed_pages"), &diff["identical"]),
            (expected, &false.into())
        );
    }
    assert!(expected >= scaled(128));
    assert_has(&host.ok("snapshot diff a a"), "is the same");

    host.record("c", "r");
    host.ok("snapshot copy c --to other");
    for (line, most) in [("a", expected * 4096 + 100_000), ("c --force", 20_000)] {
        let sent = host.json(&format!("snapshot copy {line} --to other")).number("stored_bytes");
        assert!(sent < most && most * scaled(10) < full, "{line}: {sent}");
    }
    host.ok("store verify --deep --store other");
    flip_a_bit(&files(&host.path("home/store/working-sets"))[0]);
    for line in ["copy c --to third", "export c file"] {
        assert_has(&host.exits(0, &format!("snapshot {line}")), "has no working set");
    }
}
