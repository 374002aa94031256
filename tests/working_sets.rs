//! Recorded and learned working sets, and read-ahead.

use std::fs;

use serde_json::Value;

use crate::support::*;

/// Restores in a new handler, and returns the clone's figures once it has answered.
fn cold(host: &Host, flags: &str, request: &str) -> Value {
    host.ok("shutdown --discard");
    host.restore(&format!("s {flags}"), "vm");
    assert_eq!(host.ask("vm", request), "OK 2");
    host.inspect("vm")
}

#[test]
fn a_recording_has_the_pages_of_the_request_and_is_fetched_from_s3_in_few_requests() {
    needs_kvm!();
    let bucket = Bucket::new();
    let builder = Host::new();
    let id = builder.snapshot("s", STANDARD)["id"].clone();
    let recorded = builder.record("s", "r");
    let (read, written) = (scaled(8192), scaled(1024));
    assert!((read..read + 108).contains(&recorded.number("pages")), "{recorded}");
    assert!((written..written + 76).contains(&recorded.number("written_pages")), "{recorded}");
    assert_eq!((&recorded["id"], builder.names("ps").len()), (&id, 0));
    assert_eq!(builder.json("store stats").number("unused_bytes"), 0);

    let host = Host::on(&bucket);
    host.ok(&format!(
        "snapshot copy s --store '{}' --to {}",
        builder.path("home/store").display(),
        bucket.url
    ));
    assert_eq!(host.json("snapshot inspect s")["working_set"]["pages"], recorded["pages"]);
    let vm = cold(&host, "", "r");
    let (requests, bytes) = (vm.number("store_requests"), vm.number("fetched_bytes"));
    println!("{requests} requests for {bytes} bytes");
    let size = host.json("snapshot inspect s")["working_set"].number("stored_bytes");
    wait_until("the reads that began before the VM was attached count as its own", || {
        host.inspect("vm").number("fetched_bytes") >= size
    });
    // Without it, they are over 2,500 for 40 MiB. On a busy machine more faults fetch for themselves.
    assert!(requests < scaled(500) && bytes < scaled(20 << 20));
    assert_eq!(host.ask("vm", "v"), "OK 3");
}

#[test]
fn a_new_host_has_asked_for_all_of_a_working_set_by_its_third_round_trip() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (builder, proxy) = (Host::on(&bucket), HttpProxy::new(&bucket));
    builder.snapshot("s", SMALL);
    builder.record("s", "r");
    let size = builder.json("snapshot inspect s")["working_set"].number("stored_bytes");
    let (host, count) = (Host::on(&proxy.bucket), |text| proxy.held_with(text).len());

    proxy.begin_round_trip();
    let mut restore = host.spawn("snapshot restore s --name vm");
    wait_until("it asks for the manifest, and twice for the store's id", || {
        count("/names/s") > 0 && count("/mvm-store.json") >= 2
    });
    proxy.begin_round_trip();
    wait_until("it tries a lease, and asks for the index", || {
        count("/leases/") > 0 && count("/working-sets/") > 0
    });
    proxy.begin_round_trip();
    let len = |range: &str| {
        let (first, last) = range.strip_prefix("bytes=").unwrap().split_once('-').unwrap();
        last.parse::<u64>().unwrap() + 1 - first.parse::<u64>().unwrap()
    };
    wait_until("it asks for all the chunks", || {
        let reads = proxy.held_with("/packs/");
        reads.iter().map(|read| len(read.header("range").unwrap())).sum::<u64>() >= size
    });
    proxy.stop_holding();
    assert!(restore.wait().unwrap().success());
    assert_eq!(host.ask("vm", "r"), "OK 2");
}

#[test]
fn a_clone_shares_what_it_only_reads_unless_it_asks_for_copies() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", STANDARD);
    host.record("s", "r");
    // A pool's VMs do not run, so all that they have is what was prefetched.
    for (flags, own) in [("", scaled(4 << 20)), ("--copy-working-set", scaled(32 << 20))] {
        host.ok(&format!("pool create p --snapshot s --size 1 --wait {flags}"));
        let pid = host.json("pool take p --name vm").number("pid");
        wait_until("it has its working set", || {
            memory_figure(pid, "Rss:") > scaled(32 << 20) + (2 << 20)
                && memory_figure(pid, "Anonymous:") >= own
        });
        let faults = host.inspect("vm").number("faults");
        assert_eq!(host.ask("vm", "r"), "OK 2");
        assert!(host.inspect("vm").number("faults") < faults + scaled(1000));
        assert!(memory_figure(pid, "Anonymous:") < own + lab_or(4 << 20, 7 << 20));
        host.ok("pool rm p");
        host.ok("stop vm");
    }
}

#[test]
fn a_working_set_that_is_stale_damaged_or_missing_costs_only_time() {
    needs_kvm!();
    let host = Host::new();
    let id = host.snapshot("s", SMALL).text("id").to_owned();
    host.restore("s", "vm");
    host.ask("vm", "w");
    let other = host.json("snapshot create vm other --stop").text("id").to_owned();
    host.record("other", "v");
    let packs = || files(&host.path("home/store/packs"));
    let (before, index) = (packs(), |id: &str| host.path(&format!("home/store/working-sets/{id}")));
    let is_whole = |why: &str| {
        cold(&host, "--copy-working-set", "r");
        assert_eq!([host.ask("vm", "v"), host.ask("vm", "w")], ["OK 3", "OK 4"], "{why}");
    };

    host.record("s", "p");
    is_whole("it is of another request");
    host.record("s", "v");
    let own: Vec<_> = packs().into_iter().filter(|pack| !before.contains(pack)).collect();
    flip_a_bit(&own[0]);
    is_whole("a chunk is damaged");
    own.iter().for_each(|pack| fs::remove_file(pack).unwrap());
    is_whole("its packs are gone");
    assert_has(&String::from_utf8(host.output("store verify").stdout).unwrap(), "is missing");
    flip_a_bit(&index(&id));
    is_whole("its index is damaged");
    fs::copy(index(&other), index(&id)).unwrap();
    is_whole("it is another snapshot's");
    fs::remove_file(index(&id)).unwrap();
    is_whole("there is none");
    let learned = host.path(&format!("home/cache/working-sets/{id}"));
    wait_until("one is learned", || learned.exists());
    host.ok("shutdown --discard");
    flip_a_bit(&learned);
    is_whole("the learned one is damaged");

    host.ok("snapshot rm other");
    host.ok("store gc");
    assert!(!index(&other).exists());
}

#[test]
fn a_host_learns_from_its_first_restore_unless_it_is_told_not_to() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", STANDARD);
    let learned = || {
        files(&host.path("home/cache/working-sets"))
            .first()
            .map_or(0, |it| it.metadata().map_or(0, |file| file.len()))
    };
    cold(&host, "--no-prefetch", "r");
    assert_eq!(learned(), 0);
    cold(&host, "", "r");
    wait_until("it has learned the request", || learned() > scaled(8192 * 5));

    host.ok("shutdown --discard");
    let pid = host.restore("s", "vm").number("pid");
    wait_until("it has the pages before it is asked", || {
        memory_figure(pid, "Rss:") > lab_or(10 << 20, 30 << 20)
    });
    assert_eq!([host.ask("vm", "r"), host.ask("vm", "v")], ["OK 2", "OK 3"]);
    let plain = host.restore("s --no-prefetch", "plain").number("pid");
    assert!(
        host.ask("plain", "p") == "OK 2"
            && memory_figure(plain, "Rss:") < lab_or(10 << 20, 16 << 20)
    );
}

#[test]
fn a_recording_that_was_out_of_reach_once_serves_the_next_clone() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", STANDARD);
    host.record("s", "r");
    host.ok("shutdown --discard");
    let index = files(&host.path("home/store/working-sets")).remove(0);
    fs::rename(&index, host.path("index")).unwrap();
    std::os::unix::fs::symlink(&index, &index).unwrap();
    host.restore("s", "first");
    let log = || fs::read_to_string(host.path("home/run/service.log")).unwrap();
    wait_until("it has failed", || log().contains("is of no use"));
    fs::rename(host.path("index"), &index).unwrap();
    let pid = host.restore("s", "second").number("pid");
    wait_until("it has the pages before it is asked", || {
        memory_figure(pid, "Rss:") > lab_or(10 << 20, 30 << 20)
    });
    assert_eq!(host.ask("second", "r"), "OK 2");
}

#[test]
fn a_scan_is_read_ahead() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.record("s", "p");
    let [ahead, plain] =
        ["", "--no-prefetch"].map(|flags| cold(&host, flags, "v").number("store_requests"));
    println!("{ahead} requests with read-ahead, and {plain} without");
    assert!(plain > scaled(640) && ahead < plain * 3 / 4);
}

#[test]
fn after_a_pull_a_clone_reads_no_page_from_the_store() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (builder, host) = (Host::on(&bucket), Host::on(&bucket));
    builder.snapshot("s", SMALL);
    assert_has(&host.fails("snapshot pull s --working-set"), "snapshot record");
    builder.record("s", "r");
    let part = host.json("snapshot pull s --working-set").number("fetched_bytes");
    let rest = host.json("snapshot pull s").number("fetched_bytes");
    assert!((scaled(1 << 20)..scaled(2 << 20)).contains(&part) && rest > scaled(10 << 20));
    assert!(host.json("snapshot pull s").number("fetched_bytes") < 64 << 10);
    assert!(cold(&host, "", "v").number("fetched_bytes") < 64 << 10);
}

#[test]
fn a_recording_that_fails_keeps_the_one_before_and_leaves_no_vm() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    let pages = host.record("s", "r")["pages"].clone();
    assert_has(
        &host.fails("snapshot record s --send r --expect never --timeout 0.3"),
        "no line matched",
    );
    assert_has(&host.fails("snapshot record s --send q --expect never"), "the guest reset");
    assert_has(&host.fails("snapshot record s -- true"), "runs an image");
    assert_has(&host.fails("snapshot record s --name a --send r --expect OK"), "takes no name");
    for wrong in ["", "--send r", "--http x", "--http 80/ -- true"] {
        host.exits(2, &format!("snapshot record s {wrong}"));
    }
    assert_eq!(host.json("snapshot inspect s")["working_set"]["pages"], pages);
    assert!(!files(&host.path("home/run")).iter().any(|path| path.ends_with("record.json")));
}
