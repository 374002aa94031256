//! Metrics, health and logs.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn metrics_count_what_has_happened() {
    needs_kvm!();
    let proxy = HttpProxy::new(&Bucket::new());
    let host = Host::on(&proxy.bucket);
    let served = Served::start(&host, "");
    host.snapshot("s", TINY);
    host.ok("snapshot restore s --name vm --no-prefetch");

    proxy.set_rule(|_| ProxyAction::Refuse(503, "SlowDown"));
    let asking = host.spawn(&Host::asking("vm", "v"));
    wait_until("it shows as stalled", || served.metric("mvm_stalled_vms") == 1);
    proxy.set_rule(|_| ProxyAction::Pass);
    assert!(asking.wait_with_output().unwrap().status.success());
    assert_eq!(served.metric("mvm_stalled_vms"), 0);
    assert!(served.metric("mvm_stalls_total") >= 1);
    let fetched = served.metric(r#"mvm_fault_seconds_count{page="fetched"}"#);
    assert!(served.metric(r#"mvm_fault_seconds_bucket{le="1.0",page="fetched"}"#) < fetched);
    assert_eq!(served.metric(r#"mvm_cache_lookups_total{tier="memory",result="miss"}"#), fetched);
    assert!(served.metric(r#"mvm_cache_lookups_total{tier="store",result="hit"}"#) > 0);

    host.ok("fork vm --count 2");
    host.ok("pool create p --snapshot s --size 2 --wait");
    host.ok("pool take p");
    wait_until("the pool is full again", || served.metric(r#"mvm_pool_ready{pool="p"}"#) == 2);
    for (series, expected) in [
        (r#"mvm_restore_seconds_count{kind="restore"}"#, 1),
        (r#"mvm_restore_seconds_count{kind="fork"}"#, 2),
        (r#"mvm_ready_seconds_bucket{le="+Inf",kind="take"}"#, 1),
        ("mvm_snapshot_pause_seconds_count", 1),
        (r#"mvm_vms{state="live"}"#, 4),
        (r#"mvm_pool_size{pool="p"}"#, 2),
        ("mvm_handler_up", 1),
    ] {
        assert_eq!(served.metric(series), expected, "{series}");
    }
    host.ok("pool rm p");
    assert!(!served.call("GET /metrics", "").body.contains("mvm_pool_"));
}

#[test]
fn a_read_of_an_expired_pack_shows_as_an_alarm() {
    needs_kvm!();
    let mut host = Host::new();
    let store = host.path(r#"a "store\"#);
    host.set("MVM_STORE", &store);
    let served = Served::start(&host, "");
    host.snapshot("s", TINY);
    let pack = files(&store.join("packs")).remove(0);
    let expired = store.join("expired").join(pack.strip_prefix(&store).unwrap());
    fs::create_dir_all(expired.parent().unwrap()).unwrap();
    fs::rename(pack, expired).unwrap();
    let reads = r#"mvm_gc_expired_reads_total{process="handler"}"#;
    wait_until("the handler runs", || served.metric("mvm_handler_up") == 1);
    assert_eq!(served.metric(reads), 0);
    host.restore("s", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
    assert!(served.metric(reads) > 0);
    host.output("store stats");
    let label = format!(r#"{}a \"store\\"#, host.path("").display());
    assert_eq!(served.metric(&format!(r#"mvm_gc_alarms{{store="{label}"}}"#)), 1);
}

#[test]
fn health_names_what_is_wrong_and_starts_no_daemon() {
    needs_kvm!();
    let host = Host::new();
    assert_has(&host.fails("health"), "no daemon listens");
    assert!(!host.path("home/run").exists());
    let served = Served::start(&host, "");
    assert_eq!(host.ok("health"), "ok\n");
    host.configure("stor = 1");
    let reply = served.call("GET /health", "");
    assert_eq!((reply.status, reply.json()), (503, json!({"ok": false, "problems": ["config"]})));
    assert_has(&host.fails("health"), "config.toml has a mistake");
    host.configure("");
    assert_eq!(served.call("GET /health", "").status, 200);
}

#[test]
fn each_line_of_the_log_is_an_object_and_holds_no_secret() {
    let mut host = Host::new();
    host.set("AWS_SECRET_ACCESS_KEY", "hunter2");
    host.set("MVM_LOG_LEVEL", "DEBUG");
    host.set("MVM_TLS_CERT", "");
    host.set("MVM_DRAIN_TIMEOUT", "");
    let served = Served::start(&host, "");
    served.call("GET /v1/vms/none", "");
    host.ok("snapshot list");
    let log = served.log();
    let call = log.iter().find(|line| line["path"] == "/v1/vms/none").unwrap();
    assert_eq!(
        (call.text("method"), call.number("status"), call.text("level")),
        ("GET", 404, "DEBUG")
    );
    assert!(log.iter().all(|line| line["timestamp"].is_string() && line["message"].is_string()));
    assert!(!format!("{log:?}").contains("hunter2") && !format!("{log:?}").contains(Served::TOKEN));
    let second: serde_json::Value =
        serde_json::from_str(&host.fails("serve --log-format JSON")).unwrap();
    assert_has(second.text("message"), "already running");
}
