//! The memory budget, the disk cache's limit, and the shared cache on real Valkey servers.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::support::*;

#[test]
fn guests_read_and_write_a_heap_of_four_times_the_memory_budget() {
    needs_kvm!();
    let host = Host::on(&Bucket::new());
    // No budget is smaller, so the lab's heap cannot be.
    host.snapshot("s", Workload { memory: 96, heap: lab_or(4 * 64, 64), hot: 4 });
    host.configure("memory_budget = '16M'\ndisk_cache_size = 16");
    assert_has(&host.fails("snapshot restore s --eager"), "memory_budget is 16 MiB");
    host.ok("snapshot restore s --name vm --count 2");
    let is_within_budget = || {
        let bases = open_files(host.inspect("vm-1").number("handler_pid"), "mvm-base");
        (8 << 20..=16 << 20).contains(&bases.values().map(|base| base.blocks() * 512).sum::<u64>())
    };
    for (requests, answer) in
        [(["v", "r"], "OK 2\n"), (["v", "v"], "OK 3\n"), (["v", "w"], "OK 4\n")]
    {
        let asked = [1, 2].map(|n| host.spawn(&Host::asking(&format!("vm-{n}"), requests[n - 1])));
        asked
            .into_iter()
            .for_each(|it| assert_eq!(it.wait_with_output().unwrap().stdout, answer.as_bytes()));
        wait_until("the bases are within the budget", is_within_budget);
        if answer == "OK 3\n" {
            assert!(host.json("store caches").number("evicted_bytes") > 100 << 20);
            signal(host.inspect("vm-1").number("handler_pid"), SIGKILL);
        }
    }
    host.ok("fork vm-1 --name child");
    host.ok("snapshot create vm-2 later --stop");
    host.restore("later", "clone");
    assert_eq!([host.ask("child", "v"), host.ask("clone", "v")], ["OK 5"; 2]);
    let caches = host.json("store caches");
    assert!(caches["disk"].number("hits") > 0 && caches["memory"].number("misses") > 0, "{caches}");
    host.ok("shutdown --discard");
    let cached: u64 =
        files(&host.path("home/cache/chunks")).iter().map(|it| it.metadata().unwrap().len()).sum();
    assert!((8 << 20..17 << 20).contains(&cached), "{cached}");
}

struct Fleet {
    proxy: HttpProxy,
    servers: Vec<Valkey>,
    config: String,
    pack_reads: Arc<AtomicU32>,
}

impl Fleet {
    fn new() -> Self {
        let (proxy, pack_reads) = (HttpProxy::new(&Bucket::new()), Arc::new(AtomicU32::new(0)));
        let (servers, counted): (Vec<_>, _) =
            ((0..5).map(|_| Valkey::start()).collect(), pack_reads.clone());
        proxy.set_rule(move |it| {
            counted.fetch_add(
                (it.line().starts_with("GET") && it.line().contains("/packs/")).into(),
                Relaxed,
            );
            ProxyAction::Pass
        });
        let addresses: Vec<String> = servers.iter().map(|server| server.1.to_string()).collect();
        Self {
            proxy,
            servers,
            config: format!("max_cold_starts = 4\nshared_cache = {addresses:?}"),
            pack_reads,
        }
    }

    fn host(&self) -> Host {
        let host = Host::on(&self.proxy.bucket);
        host.configure(&self.config);
        host
    }

    /// How many requests for chunks reach S3 while a new host reads all of the snapshot.
    fn reads_of_a_new_host(&self) -> u32 {
        let (host, before) = (self.host(), self.pack_reads.load(Relaxed));
        host.restore("s", "vm");
        assert_eq!(host.ask("vm", "v"), "OK 2");
        assert!(host.json("store caches")["shared"].number("hits") > 0);
        self.pack_reads.load(Relaxed) - before
    }
}

#[test]
fn with_one_of_five_servers_killed_stopped_or_emptied_no_chunk_is_read_from_s3() {
    needs_kvm!();
    let mut fleet = Fleet::new();
    let builder = fleet.host();
    builder.snapshot("s", TINY);
    builder.record("s", "r");
    assert_eq!(fleet.host().exits(0, "snapshot pull s"), "");
    assert_eq!(fleet.reads_of_a_new_host(), 0);

    signal(fleet.servers[0].pid(), Signal::SIGSTOP);
    assert_eq!(fleet.reads_of_a_new_host(), 0);
    signal(fleet.servers[0].pid(), Signal::SIGCONT);
    let address = fleet.servers.remove(1).1;
    assert_eq!(fleet.reads_of_a_new_host(), 0);
    assert_has(&fleet.host().exits(0, "snapshot pull s"), &format!("{address} is down"));

    // Reads put back what an emptied server has lost, so that another can go.
    fleet.servers.push(Valkey::at(address));
    let (host, before) = (fleet.host(), fleet.pack_reads.load(Relaxed));
    host.ok("snapshot pull s");
    wait_until("it has its stripes again", || {
        fleet.servers[4].ask("DBSIZE") == fleet.servers[0].ask("DBSIZE")
    });
    fleet.servers.remove(0);
    assert_eq!((fleet.reads_of_a_new_host(), fleet.pack_reads.load(Relaxed)), (0, before));
}

#[test]
fn with_all_servers_emptied_stopped_or_dead_a_burst_at_the_limit_completes() {
    needs_kvm!();
    let mut fleet = Fleet::new();
    let host = fleet.host();
    host.boot("source", TINY);
    for number in 1..=4 {
        host.ask("source", "w");
        host.ok(&format!("snapshot create source s{number}"));
        host.ok(&format!("snapshot pull s{number}"));
    }
    for step in 0..3 {
        match step {
            0 => fleet.servers.iter().for_each(|server| assert_eq!(server.ask("FLUSHALL"), "OK")),
            1 => fleet.servers.iter().for_each(|server| signal(server.pid(), Signal::SIGSTOP)),
            _ => fleet.servers.clear(),
        }
        host.make_cold();
        let burst =
            [1, 2, 3, 4].map(|n| host.spawn(&format!("snapshot restore s{n} --name vm-{n}")));
        for (mut restore, number) in burst.into_iter().zip(1..) {
            assert!(restore.wait().unwrap().success());
            assert_eq!(host.ask(&format!("vm-{number}"), "v"), format!("OK {}", number + 1));
        }
        assert!(
            step == 0 || host.json("store caches")["servers_down"].as_array().unwrap().len() == 5
        );
    }
}
