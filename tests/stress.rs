//! S3 that fails, is slow, is down, or wants new credentials.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use crate::support::*;

/// A host whose store has the snapshot `s`, behind a proxy.
fn behind_proxy() -> (HttpProxy, Host) {
    let bucket = Bucket::new();
    Host::on(&bucket).snapshot("s", TINY);
    let proxy = HttpProxy::new(&bucket);
    let host = Host::on(&proxy.bucket);
    (proxy, host)
}

#[test]
fn with_one_reply_in_ten_failed_cut_delayed_or_corrupted_twenty_cold_restores_are_whole() {
    needs_kvm!();
    let ((proxy, host), faults) = (behind_proxy(), Arc::new(AtomicU32::new(0)));
    let (counted, mut dice) = (faults.clone(), noise("faults", 1 << 16).into_iter().cycle());
    proxy.set_rule(move |_| {
        let kinds = [
            ProxyAction::Refuse(503, "SlowDown"),
            ProxyAction::Drop,
            ProxyAction::Cut,
            ProxyAction::Stall(Duration::from_millis(300)),
            ProxyAction::Corrupt,
        ];
        let fault = kinds.get(usize::from(dice.next().unwrap() % 50)).copied();
        counted.fetch_add(fault.is_some().into(), Relaxed);
        fault.unwrap_or(ProxyAction::Pass)
    });
    for round in 0..20 {
        host.make_cold();
        host.restore("s", "vm");
        assert_eq!(host.ask("vm", "v"), "OK 2");
        if round == 10 {
            host.ok("snapshot record s --send r --expect ^OK");
            host.ok("snapshot create vm child");
            host.ok("store gc --grace 0");
        }
    }
    host.ok("store verify --deep");
    println!("{} replies were spoilt", faults.load(Relaxed));
    assert!(faults.load(Relaxed) > 40);
}

#[test]
fn a_vm_stalls_through_an_outage_of_ten_seconds_and_goes_on() {
    needs_kvm!();
    let (proxy, host) = behind_proxy();
    host.restore("s", "vm");
    proxy.set_rule(|_| ProxyAction::Refuse(503, "ServiceUnavailable"));
    let verifying = host.spawn(&Host::asking("vm", "v"));
    host.wait_for_state("vm", "stalled");
    sleep(Duration::from_secs(10));
    assert_has(host.inspect("vm").text("stall_reason"), "ServiceUnavailable");
    proxy.set_rule(|_| ProxyAction::Pass);
    assert_eq!(verifying.wait_with_output().unwrap().stdout, b"OK 2\n");
    assert_eq!(host.inspect("vm")["state"], "running");
}

#[test]
fn a_fault_is_asked_again_when_its_reply_stalls_and_bulk_reads_are_after_a_deadline() {
    needs_kvm!();
    let (proxy, host) = behind_proxy();
    let stall_one = || {
        let mut is_first = true;
        proxy.set_rule(move |request| {
            match request.line().contains("/packs/") && std::mem::take(&mut is_first) {
                true => ProxyAction::Stall(2 * TIMEOUT),
                false => ProxyAction::Pass,
            }
        });
    };
    stall_one();
    // That is less than the time for which one request may be silent.
    host.ok("snapshot restore s --name vm --no-prefetch --fault-timeout 14s");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    assert!(host.json("store caches").number("hedged_requests") > 0);
    stall_one();
    host.ok("store verify --deep");
}

#[test]
fn a_write_whose_reply_is_lost_or_that_meets_a_conflict_succeeds_and_needs_no_newer_features() {
    needs_kvm!();
    let (proxy, host) = behind_proxy();
    let (sender, applied) = mpsc::channel();
    let faults = [ProxyAction::Refuse(409, "ConditionalRequestConflict"), ProxyAction::Drop];
    let mut pending = faults.into_iter();
    proxy.set_rule(move |request| {
        let (line, head) = (request.line(), request.head.to_lowercase());
        let is_plain = line.contains(" /tests")
            && !line.contains("?delete")
            && !head.contains("-checksum")
            && !head.contains("aws-chunked");
        match request.header("if-none-match").filter(|_| line.contains("/names/")) {
            _ if !is_plain => ProxyAction::Refuse(501, "NotImplemented"),
            Some(_) => {
                let action = pending.next().unwrap_or(ProxyAction::Pass);
                // The test may have ended, and then no one listens.
                let _ = sender.send((line.contains("/names/new"), action));
                action
            }
            None => ProxyAction::Pass,
        }
    });
    let id = host.snapshot("new", TINY).text("id").to_owned();
    // The conflict made the host write the name again. S3 carried that write out, and its reply was lost.
    let applied: Vec<_> = applied.try_iter().take(faults.len()).collect();
    assert_eq!(applied, faults.map(|fault| (true, fault)));
    assert_eq!(host.json("snapshot inspect new").text("id"), id);
    host.ok("snapshot rm s");
    host.ok("store gc");
    host.ok("store gc --grace 0");
    host.restore("new", "vm");
    assert_eq!(host.ask("vm", "v"), "OK 2");
}

#[test]
fn a_cold_start_past_the_limit_is_refused_and_a_warm_one_is_not() {
    needs_kvm!();
    let (proxy, host) = behind_proxy();
    host.snapshot("other", SMALL);
    host.configure("max_cold_starts = 1");
    host.ok("snapshot restore s --name first --no-prefetch --fault-timeout 1h");
    proxy.set_rule(|it| {
        if it.line().contains("/packs/") {
            ProxyAction::Refuse(503, "SlowDown")
        } else {
            ProxyAction::Pass
        }
    });
    let verifying = host.spawn(&Host::asking("first", "v"));
    host.wait_for_state("first", "stalled");
    assert_has(&host.fails("snapshot restore other"), "limit of 1 cold starts");
    host.restore("s", "second");
    proxy.set_rule(|_| ProxyAction::Pass);
    assert_eq!(verifying.wait_with_output().unwrap().stdout, b"OK 2\n");
    wait_until("it is over", || host.json("store caches").number("cold_starts") == 0);
    host.restore("other", "third");
}

#[test]
fn temporary_credentials_are_refreshed_also_by_a_new_handler() {
    needs_kvm!();
    let (proxy, mut host) = behind_proxy();
    let (issued, refused) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
    let count = issued.clone();
    let endpoint = serve(move |_| {
        count.fetch_add(1, Relaxed);
        let expires =
            humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(3600));
        let keys = serde_json::json!({"AccessKeyId": Bucket::KEY, "SecretAccessKey": Bucket::SECRET, "Token": "", "Expiration": expires.to_string()});
        (200, keys.to_string())
    });
    ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].into_iter().for_each(|name| host.unset(name));
    host.set("AWS_CONTAINER_CREDENTIALS_FULL_URI", format!("http://{endpoint}/keys"));
    host.ok("snapshot restore s --name vm --no-prefetch");
    assert_eq!(host.ask("vm", "p"), "OK 2");
    signal(host.inspect("vm").number("handler_pid"), SIGKILL);
    assert_eq!(host.ask("vm", "r"), "OK 3");

    // All that were issued so far expire early.
    let (last, counted) = (issued.load(Relaxed), refused.clone());
    proxy.set_rule(move |_| match issued.load(Relaxed) > last {
        true => ProxyAction::Pass,
        false => (counted.fetch_add(1, Relaxed), ProxyAction::Refuse(400, "ExpiredToken")).1,
    });
    assert_eq!(host.ask("vm", "v"), "OK 4");
    assert!(refused.load(Relaxed) > 0);
}
