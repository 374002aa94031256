//! Labels, logs, statistics and events, with the witness.

use std::fs;
use std::io::{BufRead, BufReader};

use mvm_api::{EventAction, TimeRange};
use serde_json::{Value, json};

use crate::support::*;

/// The events that have happened so far.
pub fn past_events(host: &Host, flags: &str) -> Vec<Value> {
    let lines = host.ok(&format!("--json events --until 0s {flags}"));
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn labels_select_vms_as_dockers_filters_do_and_outlast_a_rollback_and_the_daemon() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    host.ok("snapshot restore s --name web-1 -l tier=web --label 'note=a=b, c' -l bare");
    host.ok("fork web-1 --name web-2 -l tier=web");
    host.ok("pool create p --snapshot s --size 1 --wait");
    host.ok("pool take p --name db -l tier=db");
    host.ok("pause db");
    host.ok("snapshot restore s --replace web-1 -l new=1");
    host.ok("shutdown --keep-vms");
    let labels = json!({"tier": "web", "note": "a=b, c", "bare": "", "new": "1"});
    assert_eq!(host.inspect("web-1")["labels"], labels);

    for (filters, names) in [
        ("-f label=tier", "db web-1 web-2"),
        ("-f label=tier=web -f label=bare", "web-1"),
        ("-f label=tier=web -f label=tier=db", ""),
        ("-f 'label=note=a=b, c'", "web-1"),
        ("-f name=^db$ -f name=-2", "db web-2"),
        ("-f status=paused -f state=Running -f name=b$", "db"),
        ("-f health=none -f snapshot=s -f state=paused", "db"),
        ("-f health=healthy", ""),
        ("-f image=s", ""),
    ] {
        let listed = host.ok(&format!("ps -q {filters}"));
        assert_eq!(listed.lines().collect::<Vec<_>>().join(" "), names, "{filters}");
    }
    let too_many: String = (0..61).map(|number| format!(" -l {number}")).collect();
    for (line, problem) in [
        ("ps -f tier", "write it as KEY=VALUE"),
        ("ps -f colour=red", "the keys are label"),
        ("ps -f state=dead", "`running`"),
        ("ps -f name=(", "no regular expression"),
        ("events -f event=explode", "no event has that action"),
        ("fork db -l =x", "a label's key has 1 to 128 bytes"),
        (&format!("snapshot restore s --replace web-1{too_many}"), "at most 64 labels"),
    ] {
        assert_has(&host.fails(line), problem);
    }
    let body = json!({"labels": {"key": "x".repeat(1025)}}).to_string();
    assert_eq!(host.http("POST", "/v1/vms/db/fork", &body).0, 400);
    assert_eq!(host.inspect("web-1")["labels"], labels);
}

#[test]
fn logs_are_cut_by_lines_and_by_the_times_at_which_the_vmm_received_them() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    (0..2).for_each(|_| drop(host.ask("vm", "r")));
    assert_eq!(host.ok("logs -n 2 vm"), "OK 1\nOK 2\n");
    assert_eq!(host.ok("logs --tail 0 vm") + &host.ok("logs --since 0s vm"), "");
    assert_eq!(host.ok("logs --tail all --since 1h vm"), "READY\nOK 1\nOK 2\n");

    let stamped = host.ok("logs -t vm");
    let lines: Vec<_> = stamped.lines().map(|line| line.split_once(' ').unwrap()).collect();
    assert!(lines.is_sorted() && lines[1].1 == "OK 1", "{stamped}");
    let (first, second) = (lines[0].0, lines[1].0);
    // Lines that came within a few milliseconds share a time.
    let with = |wanted: &dyn Fn(&str) -> bool| -> String {
        lines.iter().filter(|(time, _)| wanted(time)).map(|(_, text)| format!("{text}\n")).collect()
    };
    assert_eq!(host.ok(&format!("logs --since {second} vm")), with(&|time| time >= second));
    assert_eq!(host.ok(&format!("logs -f --until {first} vm")), with(&|time| time <= first));

    // In a zone that is 12 hours behind, the same digits mean a time in the future.
    let mut local = host.command(&format!("logs vm --since {}", first.trim_end_matches('Z')));
    assert_eq!(run(local.env("TZ", "AAA+12")), "");
    assert_eq!(run(local.env("TZ", "AAA-12")), "READY\nOK 1\nOK 2\n");

    let mut follower = host.spawn("logs -f -n 1 vm");
    let mut followed = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(followed.next().unwrap(), "OK 2");
    host.ask("vm", "r");
    assert_eq!(followed.next().unwrap(), "OK 3");
    fs::remove_file(host.path("home/run/vms/vm/console.index")).unwrap();
    assert_eq!(host.json("logs -n 1 vm")["stdout"], "OK 3\n");
    for query in ["tail=-1", "since=yesterday", "follow=true&follow=false"] {
        assert_eq!(host.http("GET", &format!("/v1/vms/vm/logs?{query}"), "").0, 400, "{query}");
    }
    host.ok("stop vm");
    assert!(follower.wait().unwrap().success());
    assert_has(&host.fails("logs vm"), "there is no VM named vm");
}

#[test]
fn stats_show_the_memory_that_each_process_holds_and_leave_out_a_vm_that_has_ended() {
    needs_kvm!();
    let host = Host::new();
    host.boot("booted", TINY);
    host.ok("snapshot create booted s");
    host.restore("s", "clone");
    host.ask("clone", "v");
    signal(host.restore("s", "ended").number("pid"), SIGKILL);
    host.wait_for_state("ended", "failed");

    let mut stream = host.spawn("stats --json clone");
    let reading = host.json("stats --no-stream");
    let [booted, clone] = &reading.as_array().unwrap()[..] else { panic!("{reading}") };
    // A part of the heap is zeroes, which take no memory.
    let heap = (TINY.heap << 20) / 2;
    assert!(booted.number("memory_used_bytes") >= heap, "{booted}");
    assert!(clone.number("memory_used_bytes") < heap, "{clone}");
    assert!(clone.number("memory_shared_bytes") >= heap, "{clone}");
    assert_eq!((clone.number("memory_bytes"), clone.number("net_sent_bytes")), (32 << 20, 0));

    for line in BufReader::new(stream.stdout.take().unwrap()).lines().take(2) {
        assert_eq!(serde_json::from_str::<Value>(&line.unwrap()).unwrap()[0]["name"], "clone");
    }
    // The closed pipe ends it.
    assert!(stream.wait().unwrap().success());
    assert_has(&host.fails("stats absent"), "there is no VM named absent");
}

#[test]
fn events_tell_a_vms_life_in_order_both_live_and_from_the_history() {
    needs_kvm!();
    let host = Host::new();
    host.boot("other", TINY);
    let client = host.client();
    let filters = ["event=destroy".to_owned()];
    let mut live = client.call(|mvm| mvm.read_events(TimeRange::default(), &filters)).unwrap();
    for line in [
        "snapshot create other s",
        "pool create unseen --snapshot s --size 1 --wait",
        "snapshot restore s --name vm -l a=b",
        "pause vm",
        "resume vm",
        "snapshot create vm t",
        "snapshot restore s --replace vm",
    ] {
        host.ok(line);
    }
    signal(host.inspect("vm").number("pid"), SIGKILL);
    wait_until("its end is an event", || !past_events(&host, "-f event=die").is_empty());
    host.ok("stop vm");

    let events = past_events(&host, "-f label=a=b");
    let actions: Vec<&str> = events.iter().map(|event| event.text("action")).collect();
    assert_eq!(actions.join(" "), "create start pause unpause snapshot rollback die destroy");
    assert_eq!(events[6]["attributes"]["exit_code"], "1");
    assert_eq!(past_events(&host, "").len(), events.len() + 3);
    assert_eq!(past_events(&host, &format!("--since {}", events[6].text("time"))), events[6..]);
    let text = host.ok("events --until 0s -f vm=vm -f event=pause");
    assert_eq!(text, format!("{} vm pause vm (snapshot=s, a=b)\n", events[2].text("time")));
    let batch = client.call(|_| live.next_batch()).unwrap().unwrap();
    assert_eq!((batch.len(), batch[0].action), (1, EventAction::Destroy));

    host.ok("shutdown --keep-vms");
    assert!(client.call(|_| live.next_batch()).is_err(), "it ended as if it were complete");
    assert!(past_events(&host, "").is_empty(), "an adoption is no event");
}
