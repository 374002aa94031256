//! Clones of a running VM.

mod lazy;

use std::fs;

use crate::support::*;

/// Each VM has written its own mix of long runs and single pages, and checks all of its heap.
fn grow_a_tree_and_cut_its_root(host: &Host, answered: u32) {
    let mut counts = Vec::new();
    let (mut parent, mut count) = ("root".to_owned(), answered);
    for (depth, requests) in ["r", "wr", "rr"].into_iter().enumerate() {
        for request in requests.chars() {
            count += 1;
            assert_eq!(host.ask(&parent, &request.to_string()), format!("OK {count}"));
        }
        let names = host.names(&format!("fork {parent} --count 2 --name depth{depth}"));
        assert_eq!(host.inspect(&names[0])["forked_from"], parent);
        assert_eq!(host.ask(&parent, "w"), format!("OK {}", count + 1));
        assert_eq!(host.ask(&names[1], "r"), format!("OK {}", count + 1));
        counts.push((names[1].clone(), count + 1));
        parent = names[0].clone();
    }
    counts.push((parent.clone(), count));
    host.ok("stop root depth0-1 depth1-1");
    // Nothing that they need is with the daemon or the page handler.
    host.inspect(&parent)["handler_pid"].as_u64().into_iter().for_each(|pid| signal(pid, SIGKILL));
    signal(host.daemon_pid(), SIGKILL);
    host.ok(&format!("snapshot create {parent} leaf"));
    for (name, count) in counts {
        assert_eq!(host.ask(&name, "v"), format!("OK {}", count + 1), "{name}");
    }
    host.restore("leaf", "clone");
    assert_eq!(host.ask("clone", "v"), format!("OK {}", count + 1));
}

#[test]
fn a_tree_three_deep_from_a_booted_vm_outlives_its_root() {
    needs_kvm!();
    let host = Host::new();
    host.boot("root", SMALL);
    host.ok("fork root --name first");
    assert!(!host.path("home/store").exists());
    grow_a_tree_and_cut_its_root(&host, 0);
    assert_eq!(host.ask("first", "v"), "OK 1");
}

#[test]
fn a_tree_three_deep_from_a_lazy_clone_outlives_its_root() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    // Its children are given this working set, which their parents have written over.
    host.record("s", "v");
    host.ok("snapshot restore s --name root --copy-working-set");
    grow_a_tree_and_cut_its_root(&host, 1);
}

#[test]
fn a_child_pages_in_what_its_parent_never_touched() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.ok("snapshot restore s --name parent --no-prefetch");
    assert_eq!(host.ask("parent", "r"), "OK 2");
    host.ok("fork parent --name child");
    host.ok("stop parent");
    assert_eq!(host.ask("child", "v"), "OK 3");
    assert!(host.inspect("child").number("fetched_bytes") > 1 << 20);
}

#[test]
fn children_share_their_parents_pages_and_none_can_change_them() {
    needs_kvm!();
    let host = Host::new();
    host.boot("parent", SMALL);
    host.ok("fork parent");
    host.ask("parent", "w");
    let children = host.json("fork parent --count 8");
    for child in children.as_array().unwrap() {
        assert_eq!(host.ask(child.text("name"), "v"), "OK 2");
        let pid = child.number("pid");
        assert!(memory_figure(pid, "Anonymous:") < 4 << 20);
        wait_until("the copy is complete", || open_files(pid, "mvm-layer-progress").is_empty());
        let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|fd| fd.path());
        let shared: Vec<_> = links
            .filter(|fd| fd.read_link().is_ok_and(|to| to.to_string_lossy().contains("memfd:mvm")))
            .collect();
        assert_eq!(shared.len(), 2);
        for path in shared {
            let file = fs::File::options().write(true).open(path).unwrap();
            assert!(std::io::Write::write(&mut &file, b"x").is_err());
        }
    }
}

#[test]
fn forks_in_the_middle_of_writes_and_of_each_other_are_all_whole() {
    needs_kvm!();
    let host = Host::new();
    host.boot("parent", SMALL);
    host.ok(&format!("console parent --send {}", "rrrw".repeat(4)));
    let forks: Vec<_> =
        (0..6).map(|n| host.spawn(&format!("fork parent --name child{n}"))).collect();
    assert!(forks.into_iter().all(|mut fork| fork.wait().unwrap().success()));
    for name in host.names("ps") {
        host.ok(&format!("console {name} --send v --expect '^(OK 17|BAD.*)$' --timeout 4m"));
        assert!(!host.ok(&format!("logs {name}")).contains("BAD"));
    }
}

#[test]
fn a_fork_that_is_refused_leaves_the_parent_as_it_was() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    host.ok("fork vm --name child-2");
    assert_has(&host.fails("fork vm --name child --count 3"), "child-2 already exists");
    assert_has(&host.fails("fork vm --count 0"), "between 1 and 1000");
    assert_has(&host.fails("fork vm --guest-forks 1"), "need a VM that runs an image");
    assert_has(&host.fails("fork vm --tap no-such-tap"), "no-such-tap");
    host.ok("pause vm");
    host.ok("fork vm --name awake");
    assert_eq!(host.names("ps"), ["awake", "child-2", "vm"]);
    assert_eq!(
        (&host.inspect("vm")["state"], host.ask("awake", "v")),
        (&"paused".into(), "OK 1".into())
    );
}
