//! Pools of paused VMs.

use std::collections::HashSet;
use std::fs;

use serde_json::Value;

use crate::support::*;

fn pool(host: &Host) -> Value {
    host.json("pool list")[0].clone()
}

/// The pids of the VMs that wait in pools.
fn members(host: &Host) -> HashSet<u64> {
    let records =
        files(&host.path("home/run/unnamed")).into_iter().filter(|it| it.ends_with("record.json"));
    let records =
        records.filter_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
    records.filter(|record| !record["pool"].is_null()).map(|record| record.number("pid")).collect()
}

#[test]
fn fifty_takes_at_once_get_fifty_different_vms() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.ok("pool create p --snapshot s --size 30 --wait --send r --expect ^OK");
    assert_eq!((pool(&host).number("ready"), host.names("ps").len()), (30, 0));
    let takes: Vec<_> = (0..50).map(|_| host.spawn("--json pool take p")).collect();
    let taken: Vec<Value> = takes
        .into_iter()
        .map(|take| serde_json::from_slice(&take.wait_with_output().unwrap().stdout).unwrap())
        .collect();
    assert_eq!(taken.iter().map(|vm| vm.number("pid")).collect::<HashSet<_>>().len(), 50);
    assert!(taken.iter().filter(|vm| vm["from_pool"] == true).count() >= 30);
    for vm in &taken {
        // Only those from the pool were warmed, and no one else has asked any of them.
        assert_eq!(
            host.ask(vm.text("name"), "r"),
            if vm["from_pool"] == true { "OK 3" } else { "OK 2" }
        );
    }
    wait_until("it is full again", || pool(&host).number("ready") == 30);
    assert_eq!(host.names("ps").len(), 50);
}

#[test]
fn an_empty_pool_restores_the_snapshot_that_it_was_given_whatever_became_of_its_name() {
    needs_kvm!();
    let host = Host::new();
    let id = host.snapshot("s", SMALL)["id"].clone();
    host.ok("pool create p --snapshot s --size 0");
    host.ok("snapshot rm s");
    assert_eq!(host.json("pool take p --name vm")["from_pool"], false);
    assert_eq!((&host.inspect("vm")["snapshot_id"], host.ask("vm", "v")), (&id, "OK 2".into()));
    host.ok("pool update p --size 1 --wait");
    assert_eq!(host.json("pool take p")["from_pool"], true);
}

#[test]
fn a_pool_keeps_its_vms_over_a_restart_and_replaces_those_that_die() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.ok("pool create p --snapshot s --size 3 --wait");
    let before = members(&host);
    signal(host.daemon_pid(), SIGKILL);
    assert_eq!(pool(&host).number("ready"), 3);
    host.ok("shutdown --keep-vms");
    let taken = host.json("pool take p --name vm --ttl 1h");
    assert!(before.len() == 3 && before.contains(&taken.number("pid")));
    assert!(host.inspect("vm")["expires"].is_string());
    signal(host.daemon_pid(), SIGKILL);
    assert_eq!(host.ask("vm", "v"), "OK 2");

    host.ok("pool update p --wait");
    let killed = members(&host);
    killed.iter().for_each(|&pid| signal(pid, SIGKILL));
    wait_until("they are replaced", || members(&host).difference(&killed).count() == 3);

    host.ok("shutdown --discard");
    assert_eq!(processes_logging_under(&host.path("home")).len(), 0);
    host.ok("pool update p --wait");
    let last = members(&host);
    host.ok("pool rm p");
    assert!(last.len() == 3 && !last.into_iter().any(is_alive));
    host.ok("shutdown --keep-vms");
    assert_eq!(host.names("pool list").len(), 0);
}

#[test]
fn an_update_never_empties_the_pool_and_one_that_fails_is_undone() {
    needs_kvm!();
    let host = Host::new();
    let old = host.snapshot("old", SMALL)["id"].clone();
    host.restore("old", "vm");
    host.ask("vm", "w");
    let new = host.json("snapshot create vm new --stop")["id"].clone();
    host.ok("snapshot copy new --to broken");
    host.remove("broken/packs");
    host.ok("pool create p --snapshot old --size 4 --wait --send v --expect ^OK");

    assert_has(&host.fails("pool update p --snapshot new --store broken --wait"), "is missing");
    assert_eq!((&pool(&host)["snapshot_id"], pool(&host).number("ready")), (&old, 4));
    host.ok("pool update p --snapshot new");
    wait_until("it has moved", || {
        let pool = pool(&host);
        assert!(pool.number("ready") >= 4, "{pool}");
        pool.number("outdated") == 0
    });
    host.ok("pool take p --name vm");
    assert_eq!((&host.inspect("vm")["snapshot_id"], host.ask("vm", "v")), (&new, "OK 4".into()));
}

#[test]
fn an_update_replaces_the_vms_when_only_the_store_or_its_credentials_are_new() {
    needs_kvm!();
    let mut host = Host::on(&Bucket::new());
    host.snapshot("s", TINY);
    host.ok("snapshot copy s --to moved");
    host.ok("pool create p --snapshot s --size 1 --wait");
    let is_replaced = |host: &Host, flags: &str| {
        let before = members(host);
        host.ok(&format!("pool update p --snapshot s --wait {flags}"));
        members(host).is_disjoint(&before)
    };
    assert!(!is_replaced(&host, ""));
    // Like a key, it is among what each VM keeps to reach the bucket.
    host.set("AWS_REGION", "eu-west-1");
    assert!(is_replaced(&host, ""));
    assert!(is_replaced(&host, "--store moved"));
    assert_eq!(host.ask(host.json("pool take p").text("name"), "v"), "OK 2");
}

#[test]
fn a_mistake_costs_neither_a_vm_nor_a_name() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    for (line, cause) in [
        ("create p --snapshot none --size 1", "no snapshot"),
        ("create p --snapshot s --size 1001", "at most 1000"),
        (
            "create p --snapshot s --size 1 --wait --send p --expect never --timeout 0.3",
            "no line matched",
        ),
        ("take p", "no pool named p"),
    ] {
        assert_has(&host.fails(&format!("pool {line}")), cause);
    }
    host.ok("pool create p --snapshot s --size 1 --wait");
    let waiting = members(&host);
    host.restore("s", "vm");
    for (line, cause) in [
        ("create p --snapshot s --size 2", "already exists"),
        ("take p --name vm", "already exists"),
        ("take p -p 0:80/udp", "runs an image"),
        ("take p --fault-timeout 3s", "pool create"),
    ] {
        assert_has(&host.fails(&format!("pool {line}")), cause);
    }
    assert_eq!(members(&host), waiting);
    assert_has(&host.fails("pool take p --name new --tap no-such-tap"), "no-such-tap");
    assert_eq!(host.json("pool take p --name new")["from_pool"], true);
}

#[test]
fn a_restore_takes_a_spare_vmm_and_passes_over_one_that_has_died() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    let spares = || -> Vec<u64> {
        let paths = processes_logging_under(&host.path("home/run/unnamed"));
        paths
            .iter()
            .map(|path| path.file_name().unwrap().to_str().unwrap().parse().unwrap())
            .collect()
    };
    let ready = || {
        // The second is begun only once the first is ready.
        wait_until("there are spares", || spares().len() == 2);
        spares()
    };
    assert!(ready().contains(&host.restore("s", "first").number("pid")));
    ready().into_iter().for_each(|pid| signal(pid, SIGKILL));
    host.restore("s", "second");
    assert_eq!([host.ask("first", "v"), host.ask("second", "v")], ["OK 2", "OK 2"]);
    fs::write(host.path("home/config.toml"), "spare_vmms = 0").unwrap();
    host.restore("s", "third");
    wait_until("there are none", || spares().is_empty());
}

#[test]
fn the_example_script_bootstraps_pools_from_a_bucket_and_can_be_run_again() {
    needs_kvm!();
    let bucket = Bucket::new();
    let (builder, host) = (Host::on(&bucket), Host::on(&bucket));
    builder.boot("vm", SMALL);
    builder.ok("snapshot create vm unrelated");
    // The script starts no daemon.
    host.ok("ps");
    let bootstrap = || {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/bootstrap-pools");
        run(std::process::Command::new(script)
            .env_clear()
            .envs(host.environment.clone())
            .env("MVM", MVM));
        host.json("pool list")
    };
    for (version, size) in [("v1", 2), ("v2", 3)] {
        builder.ask("vm", "r");
        builder
            .ok(&format!("snapshot create vm {version} --label pool=api --label pool-size={size}"));
        let pools = bootstrap();
        let [pool] = &pools.as_array().unwrap()[..] else { panic!("{pools}") };
        assert_eq!(
            (pool.text("name"), pool.text("snapshot"), pool.number("ready")),
            ("api", version, size)
        );
    }
    assert_eq!(host.ask(host.json("pool take api").text("name"), "v"), "OK 3");
}

#[test]
fn a_take_passes_over_a_vm_that_is_just_dying() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    host.ok("pool create p --snapshot s --size 2 --wait");
    for record in
        files(&host.path("home/run/unnamed")).iter().filter(|it| it.ends_with("record.json"))
    {
        let record: serde_json::Value =
            serde_json::from_slice(&std::fs::read(record).unwrap()).unwrap();
        nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(record.number("pid").try_into().unwrap()),
            SIGKILL,
        )
        .unwrap();
    }
    assert_eq!(host.http("POST", "/v1/pools/p/take", r#"{"name": "vm"}"#).0, 200);
    assert_eq!(host.ask("vm", "v"), "OK 2");
}
