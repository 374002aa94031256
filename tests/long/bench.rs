//! `mvm bench guest` in all places but the unikernels, which need Nanos.
//! What is checked is that each figure is sound, and no speed.

use std::collections::BTreeSet;
use std::{env, fs};

use serde_json::{Value, json};

use super::fixture;
use crate::support::*;

const PLACES: [&str; 5] = ["booted", "restored", "gvisor", "runc", "process"];
const SIZE: f64 = (4 << 20) as f64;

/// Each row, and how many samples it has.
const ROWS: &[(&str, usize)] = &[
    ("boot/running", 1),
    ("go-x1/reply", 1),
    ("go-x2/reply", 2),
    ("node-x1/reply", 1),
    ("node-x2/reply", 2),
    ("idle/cpu", 2),
    ("idle/pss", 2),
    ("syscall/time", 1),
    ("file-open/time", 1),
    ("file-read/time", 1),
    ("file-write/time", 1),
    ("block-write/throughput", 1),
    ("block-read/throughput", 1),
    ("net-send/throughput", 1),
    ("net-receive/throughput", 1),
    ("alloc-heap/time", 1),
    ("alloc-map/time", 1),
    ("matrix/flops", 1),
    ("http-rate/rate", 1),
    ("http-bytes/throughput", 1),
    ("cow-none/time", 1),
    ("cow-process/time", 1),
    ("cow-vm/time", 1),
];

#[test]
fn each_workload_gives_a_sound_result_in_each_place() {
    // The lab would take many minutes to compile Go's library.
    let cache = build("go-server", |cache| {
        let mut host = Host::new();
        host.set("HOME", env::var_os("HOME").unwrap());
        let flags = "--places process --workloads go --runs 1 --bursts 1 --timeout 4m";
        host.ok(&format!("bench guest {flags} --cache '{}'", cache.display()));
    });
    in_lab(|| {
        let mut host = Host::new();
        fs::create_dir(host.path("scratch")).unwrap();
        host.set("TMPDIR", host.path("scratch"));
        host.set("MVM_IN_LAB", "1");
        let report = host.json(&format!(
            "bench guest --runs 1 --bursts 1,2 --instances 2 --connections 2 --duration 200ms \
             --size 4 --memory 192 --timeout 4m --output out --cache '{cache}' --kernel '{}'",
            fixture("vmlinux").display()
        ));
        let skipped = ["unikernel/*", "unikernel-restored/*"];
        let skipped = skipped.map(|name| json!({"name": name, "reason": "it needs --nanos"}));
        assert_eq!(report["skipped"], json!(skipped));
        assert_eq!(report["host"]["is_emulated"], true);
        let series = report["series"].as_array().unwrap();
        let find = |name: &str| series.iter().find(|series| series["name"] == name);
        let mut unseen = BTreeSet::from_iter(series.iter().map(|series| series.text("name")));
        for &(row, count) in ROWS {
            for place in if row == "cow-vm/time" { &PLACES[..2] } else { &PLACES } {
                let name = format!("{place}/{row}");
                assert!(unseen.remove(&name[..]), "there is no {name}");
                let samples = find(&name).unwrap()["samples"].as_array().unwrap();
                assert_eq!(samples.len(), count, "{name}");
                for sample in samples {
                    assert!(is_sound(row, sample), "{name}: {sample}");
                }
            }
            let plot = host.path(&format!("out/guest-{}.svg", row.replace('/', "-")));
            assert_has(&fs::read_to_string(plot).unwrap(), "EMULATED");
        }
        assert_eq!(unseen, BTreeSet::new());

        // A VM holds a kernel too, and its clones share most of that.
        let [booted, restored, _, runc, process] = PLACES
            .map(|place| find(&format!("{place}/idle/pss")).unwrap()["p50"].as_f64().unwrap());
        assert!(
            booted > restored && restored > runc.max(process),
            "{booted} {restored} {runc} {process}"
        );

        assert_eq!(fs::read_dir(host.path("scratch")).unwrap().count(), 0);
        assert_eq!(processes_logging_under(&host.path("scratch")).len(), 0);
    });
}

/// Whether the work that was asked for was done, and the figure follows from it.
fn is_sound(row: &str, sample: &Value) -> bool {
    let value = sample["value"].as_f64().unwrap();
    let detail = |name: &str| sample["details"][name].as_f64().unwrap();
    let is_near = |expected: f64| expected > 0.0 && (value / expected - 1.0).abs() < 1e-6;
    let per_second = |name| detail(name) / detail("elapsed_ms") * 1e3;
    let is_time_of_one = || is_near(1e9 / per_second("operations"));
    let has_lasted = || detail("elapsed_ms") >= 200.0;
    match row.split_once('/').unwrap() {
        (_, "running" | "reply") => value > 0.0,
        (_, "cpu") => (0.0..=100.0).contains(&value),
        (_, "pss") => (4096.0..(256 << 20).into()).contains(&value),
        ("http-bytes", _) => has_lasted() && is_near(per_second("moved_bytes")),
        (_, "throughput") => detail("moved_bytes") == SIZE && is_near(per_second("moved_bytes")),
        (_, "rate" | "flops") => has_lasted() && is_near(per_second("operations")),
        (case, _) if case.starts_with("cow") => {
            detail("operations") == SIZE / 4096.0 && is_time_of_one()
        }
        _ => has_lasted() && is_time_of_one(),
    }
}
