//! `store gc`, and retention.

use std::fs;

use crate::support::*;

fn is_empty(host: &Host) -> bool {
    let stats = host.json("store stats");
    stats.number("stored_bytes") + stats.number("expired_bytes") == 0
}

#[test]
fn a_vm_and_a_pool_keep_their_data_from_another_hosts_collector_until_they_end() {
    needs_kvm!();
    for bucket in [None, Some(Bucket::new())] {
        let [host, mut collector] =
            [(); 2].map(|()| bucket.as_ref().map_or_else(Host::new, Host::on));
        if bucket.is_none() {
            collector.set("MVM_STORE", host.path("home/store"));
        }
        host.snapshot("running", SMALL);
        host.snapshot("pooled", TINY);
        host.ok("snapshot restore running --name vm --no-prefetch");
        host.ok("pool create p --snapshot pooled --size 0");
        wait_until("both have their leases", || {
            collector.json("store gc --dry-run").number("leases") == 2
        });
        collector.ok("snapshot rm running pooled");
        collector.ok("store gc --grace 0");
        host.ok("pool take p --name taken");
        assert_eq!([host.ask("vm", "v"), host.ask("taken", "v")], ["OK 2"; 2]);
        host.ok("snapshot create vm child --stop");

        host.ok("pool rm p");
        host.ok("stop taken");
        collector.ok("store gc --grace 0");
        collector.restore("child", "vm");
        assert_eq!(collector.ask("vm", "v"), "OK 3");
        collector.ok("shutdown --discard");
        host.ok("snapshot rm child");
        assert!(
            host.json("store gc").number("expired_bytes") > scaled(10 << 20) && !is_empty(&host)
        );
        assert_eq!(host.json("store gc").number("deleted_bytes"), 0);
        host.ok("store gc --grace 0");
        assert!(is_empty(&host));
        let left =
            bucket.map_or_else(|| files(&host.path("home/store")).len(), |it| it.keys().len());
        assert_eq!(left, 1);
    }
}

#[test]
fn packs_are_compacted_under_a_running_vm() {
    needs_kvm!();
    let host = Host::on(&Bucket::new());
    host.boot("source", SMALL);
    host.ok("snapshot create source old");
    // What is left of the old packs is the guest's code and tables.
    host.ask("source", "w");
    host.ok("snapshot create source new --stop");
    host.ok("snapshot restore new --name vm --no-prefetch");
    host.ok("snapshot rm old");
    let (before, planned) = (host.json("store stats"), host.json("store gc --grace 0 --dry-run"));
    assert_eq!(host.json("store stats"), before);
    let done = host.json("store gc --grace 0");
    assert!(
        done.number("compacted_packs") > 0 && done["deleted_bytes"] == planned["deleted_bytes"],
        "{done}"
    );
    assert!(
        host.json("store stats").number("stored_bytes") * 100 < before.number("stored_bytes") * 55
    );
    assert_eq!([host.ask("vm", "v"), host.ask("vm", "w")], ["OK 2", "OK 3"]);
    host.ok("snapshot create vm newer");
    host.ok("store verify --deep");
}

#[test]
fn a_host_that_lost_its_lease_reads_on_and_its_alarm_stops_deletion() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (proxy, collector) = (HttpProxy::new(&bucket), Host::on(&bucket));
    let host = Host::on(&proxy.bucket);
    collector.snapshot("s", TINY);
    host.configure("allow_unleased = true");
    proxy.set_rule(|it| {
        if it.line().contains("/leases/") {
            ProxyAction::Refuse(403, "AccessDenied")
        } else {
            ProxyAction::Pass
        }
    });
    host.ok("snapshot restore s --name vm --no-prefetch");
    collector.ok("snapshot rm s");
    assert!(collector.json("store gc").number("expired_bytes") > 1 << 20);
    assert_eq!(host.ask("vm", "v"), "OK 2");

    assert_has(&collector.exits(1, "store gc --grace 0"), "deletion has stopped");
    assert!(collector.json("store stats").number("stored_bytes") > 1 << 20);
    assert_has(
        &fs::read_to_string(host.path("home/run/service.log")).unwrap(),
        "has expired and is in use",
    );
    collector.ok("store gc --grace 0 --clear-alarms");
    assert!(is_empty(&collector));
}

#[test]
fn a_writer_that_is_stopped_past_its_lease_publishes_nothing_that_was_collected() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (proxy, collector) = (Proxy::new(&bucket), Host::on(&bucket));
    let host = Host::on(&proxy.bucket);
    host.configure("lease_time = '4s'");
    host.boot("vm", SMALL);
    collector.snapshot("old", SMALL);
    let daemon = host.daemon_pid();
    // That is the last write before the name's.
    proxy.hold_request_with("/ids/");
    let create = host.spawn("snapshot create vm new");
    proxy.wait_until_reached();
    signal(daemon, Signal::SIGSTOP);
    proxy.release();
    collector.ok("snapshot rm old");
    wait_until("its data is collected", || {
        (collector.ok("store gc --grace 0"), collector.json("store stats").number("packs") == 0).1
    });
    signal(daemon, Signal::SIGCONT);
    assert_has(&String::from_utf8_lossy(&create.wait_with_output().unwrap().stderr), "lease on");
    assert_eq!(host.names("snapshot list"), [""; 0]);
    host.ok("snapshot create vm new --stop");
    host.ok("store verify --deep");
}

#[test]
fn a_name_beyond_the_first_thousand_keys_keeps_its_data() {
    needs_kvm!();
    let bucket = Bucket::new();
    let host = Host::on(&bucket);
    let id = host.snapshot("z", TINY).text("id").to_owned();
    bucket.curl(&["-X", "DELETE"], &format!("ids/{id}.z"));
    bucket.curl(&["-X", "PUT", "-d", ""], "names/-[1-1005]");
    assert_eq!(host.json("store gc --grace 0").number("deleted_objects"), 0);
    host.restore("z", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
}

#[test]
fn tags_and_pruning_go_by_label_count_and_age() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    for (name, app) in [("a", "web"), ("b", "web"), ("c", "db"), ("d", "web")] {
        host.ok(&format!("snapshot create vm {name} --label app={app}"));
    }
    let before = contents(&host.path("home/store/packs"));
    let tagged = host.json("snapshot tag a kept --label app=release --label v=1");
    assert_eq!(
        (&tagged["id"], &tagged["labels"]["app"]),
        (&host.json("snapshot inspect a")["id"], &"release".into())
    );
    assert_has(&host.fails("snapshot tag b kept"), "already exists");
    assert!(contents(&host.path("home/store/packs")) == before);

    host.exits(2, "snapshot prune --keep 1");
    assert_eq!(host.json("snapshot prune --filter app=web --older-than 1h")["kept"], 3);
    assert_eq!(host.json("snapshot prune --filter app=web --keep 0 --dry-run")["kept"], 0);
    assert_has(
        &host.ok("snapshot prune --filter app=web --keep 1 --older-than 1ms"),
        "Removed: 2, kept: 1",
    );
    assert_eq!(host.names("snapshot list"), ["kept", "c", "d"]);
    host.ok("store gc --grace 0");
    host.restore("kept", "clone");
    assert_eq!(host.ask("clone", "v"), "OK 1");
}
