//! `mvm bench devices`. What is checked is that each figure is sound, and no speed.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::fixture;
use crate::support::*;

/// Each case, and how many bytes it moves with a `--size` of 2 MiB.
const CASES: [(&str, u32); 8] = [
    ("block-read-4k", 256 << 10),
    ("block-write-4k", 256 << 10),
    ("block-read", 2 << 20),
    ("block-write", 2 << 20),
    ("net-send", 2 << 20),
    ("net-receive", 2 << 20),
    ("vsock-send", 2 << 20),
    ("vsock-receive", 2 << 20),
];

#[test]
fn each_device_moves_its_data_and_has_its_exits_and_system_calls_counted() {
    in_lab(|| {
        let mut host = Host::new();
        fs::create_dir(host.path("scratch")).unwrap();
        host.set("TMPDIR", host.path("scratch"));
        host.set("MVM_IN_LAB", "1");
        let links = || run(Command::new("ip").arg("link"));
        let links_before = links();
        let report = host.json(&format!(
            "bench devices --runs 2 --size 2 --timeout 4m --output out --kernel '{}'",
            fixture("vmlinux").display()
        ));
        assert_eq!(report["skipped"], json!([]));
        let series = report["series"].as_array().unwrap();
        assert_eq!(series.len(), 3 * CASES.len());
        let find = |case: &str, measure: &str| {
            let name = format!("mvm/{case}/{measure}");
            series.iter().find(|series| series["name"] == *name).expect(&name)
        };
        for (case, bytes) in CASES {
            let throughput = find(case, "throughput");
            assert_eq!(throughput["samples"].as_array().unwrap().len(), 2);
            assert_eq!(throughput["details"]["moved_bytes"], f64::from(bytes));
            // Each request takes a notification, and so an exit and a system call.
            for measure in ["exits", "syscalls"] {
                assert!(find(case, measure)["min"].as_f64().unwrap() >= 1.0, "{case} {measure}");
            }
            let plot = host.path(&format!("out/devices-{case}-throughput.svg"));
            assert_has(&fs::read_to_string(plot).unwrap(), "EMULATED");
        }
        // Without offloads, a MiB is over 700 frames, and each takes a system call.
        for case in ["net-send", "net-receive"] {
            assert!(find(case, "syscalls")["max"].as_f64().unwrap() < 700.0, "{case}");
        }
        assert_eq!(links(), links_before);
        assert_eq!(fs::read_dir(host.path("scratch")).unwrap().count(), 0);
    });
}
