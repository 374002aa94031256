//! `mvm bench` at a small size. What is checked is that its figures are whole, and never their size.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

const SMALL_GUEST: &str = "--memory 64 --heap 8 --hot 2 --timeout 4m";

fn bench(host: &mut Host, line: &str) -> Value {
    fs::create_dir_all(host.path("scratch")).unwrap();
    host.set("TMPDIR", host.path("scratch"));
    let report = host.json(&format!("bench {line}"));
    assert_eq!(fs::read_dir(host.path("scratch")).unwrap().count(), 0);
    report
}

#[track_caller]
fn samples(report: &Value, name: &str) -> usize {
    let series = report["series"].as_array().unwrap().iter().find(|series| series["name"] == name);
    series.unwrap_or_else(|| panic!("no {name} in {report}"))["samples"].as_array().unwrap().len()
}

#[test]
fn what_a_host_lacks_for_a_workload_is_named_and_the_rest_is_measured() {
    let mut host = Host::new();
    host.install();
    host.set("PATH", host.path("nothing"));
    let line = "guest --places runc,process --workloads go,node,syscall,http --duration 10ms";
    let report = bench(&mut host, &format!("{line} --runs 2 --output out"));
    let skipped = json!([
        {"name": "*/go", "reason": "there is no `go` on the PATH"},
        {"name": "*/node", "reason": "there is no `node` on the PATH"},
        {"name": "runc/*", "reason": "there is no `runc` on the PATH"},
    ]);
    assert_eq!(report["skipped"], skipped);
    assert_eq!(report["series"].as_array().unwrap().len(), 3);
    for name in ["syscall/time", "http-rate/rate", "http-bytes/throughput"] {
        assert_eq!(samples(&report, &format!("process/{name}")), 2);
        assert!(host.path(&format!("out/guest-{}.svg", name.replace('/', "-"))).exists());
    }
    assert_has(&host.ok(&format!("bench {line} --runs 1")), "\nrunc/*   there is no `runc`");

    for (status, flags, cause) in [
        (1, "--places runc", "none of what was asked for can be run"),
        (1, "--size 1G", "needs a --memory of 4096 MiB"),
        (1, "--duration 2m", "shorter than --timeout"),
        (2, "--workloads disk", "block"),
        (2, "--places mvm", "restored"),
        (2, "--bursts 0", "--bursts"),
    ] {
        assert_has(&host.exits(status, &format!("bench guest {flags}")), cause);
    }
}

#[test]
fn a_users_snapshot_is_measured_without_a_change_to_its_store() {
    needs_kvm!();
    let mut host = Host::new();
    host.snapshot("s", SMALL);
    let before = files(&host.path("home/store"));
    let report =
        bench(&mut host, "restore --snapshot s --send v --expect ^OK --runs 1 --timeout 4m");
    assert_eq!(samples(&report, "mvm/cold/reply"), 1);
    assert_eq!(files(&host.path("home/store")), before);
    assert_has(&host.exits(1, "bench pool --snapshot none --send r --expect OK"), "none");
}

/// Returns the row of `mvm bench all` whose title starts with `title`.
#[track_caller]
fn row<'a>(report: &'a Value, title: &str) -> &'a Value {
    let mut rows = report["rows"].as_array().unwrap().iter();
    let row = rows.find(|row| row.text("title").starts_with(title));
    row.unwrap_or_else(|| panic!("no {title} in {report}"))
}

#[test]
fn rows_that_cannot_run_are_listed_with_the_reason_beside_those_that_can() {
    needs_kvm!();
    let mut host = Host::new();
    // A clone of this size counts as over 40 MiB, so the burst would need several TiB.
    let flags = "--burst 100000 --clones 2 --memory 16G --heap 8 --hot 2 --timeout 4m --output out";
    let report = bench(&mut host, &format!("all --groups s3,burst,density {flags}"));
    assert_eq!(report["rows"].as_array().unwrap().len(), 4);
    for (title, reason) in [("First reply from S3", "--s3"), ("A burst", "100000 clones need")] {
        assert_eq!(row(&report, title)["verdict"], "not_run");
        assert_has(row(&report, title).text("reason"), reason);
    }
    let density: Value =
        serde_json::from_slice(&fs::read(host.path("out/density.json")).unwrap()).unwrap();
    assert_eq!(row(&report, "Memory of each of 2")["of"]["value"], density["series"][0]["p50"]);
}

#[test]
fn bad_arguments_end_a_run_of_all_before_its_first_benchmark() {
    let host = Host::new();
    for (status, flags, cause) in [
        (1, "--firecracker nowhere", "there is no firecracker in"),
        (1, "--older nothing", "there is no file nothing"),
        (1, "--heap 1G", "has room for a heap of"),
        (2, "--groups disks", "devices"),
    ] {
        assert_has(&host.exits(status, &format!("bench all {flags}")), cause);
    }
}

mod long {
    use super::*;

    /// `mvm firecracker` stands in for Firecracker, and this build for the older one.
    #[test]
    fn each_row_of_the_witness_has_both_figures_and_a_verdict() {
        needs_kvm!();
        let bucket = Bucket::new();
        let mut host = Host::on(&bucket);
        std::os::unix::fs::symlink(MVM, host.path("firecracker")).unwrap();
        let report = bench(
            &mut host,
            &format!(
                "all --groups restore,s3,burst,snapshot,fork,pool,density,sleep,router --firecracker . \
                 --older '{MVM}' --s3 {} --runs 1 --burst 3 --clones 2 --sleepers 5 --sizes 1G \
                 {SMALL_GUEST} --output out",
                bucket.url
            ),
        );
        let rows = report["rows"].as_array().unwrap();
        assert_eq!(rows.len(), 30);
        for row in rows {
            // A refault is a difference of two times, so noise can make it negative.
            let verdicts = match (row["target"].is_null(), row["over"]["value"].as_f64()) {
                (true, _) => "reported",
                (false, Some(..0.0)) => "not_run",
                (false, _) => "met missed",
            };
            assert_has(verdicts, row.text("verdict"));
            assert!(row["of"]["value"].is_number(), "{row}");
            let is_absolute =
                ["Requests", "The daemon"].map(|it| row.text("title").starts_with(it));
            assert_eq!(row["over"].is_null(), is_absolute.contains(&true), "{row}");
            assert!(host.path(&format!("out/{}.json", row["of"].text("report"))).exists());
        }
        for plot in ["all-targets", "burst-starts", "snapshot-refault", "fork-reply"] {
            assert!(host.path(&format!("out/{plot}.svg")).exists(), "{plot}");
        }
    }

    #[test]
    fn a_benchmark_that_fails_loses_only_its_own_rows() {
        needs_kvm!();
        let mut host = Host::new();
        // The delay cannot be added under TLS, which is found before anything connects.
        host.set("AWS_ENDPOINT_URL", "https://127.0.0.1:1");
        let flags = format!("--s3 s3://bucket --clones 1 {SMALL_GUEST} --output out");
        host.exits(1, &format!("bench all --groups s3,density {flags}"));
        let report = serde_json::from_slice(&fs::read(host.path("out/all.json")).unwrap()).unwrap();
        assert_eq!(row(&report, "First reply from S3")["verdict"], "failed");
        assert_has(row(&report, "First reply from S3").text("reason"), "http://");
        assert!(row(&report, "Memory of each")["of"]["value"].is_number());
    }

    #[test]
    fn each_kind_keeps_its_samples_writes_its_plots_and_leaves_nothing_else() {
        needs_kvm!();
        let bucket = Bucket::new();
        let (mut host, servers) = (Host::on(&bucket), [(); 5].map(|()| Valkey::start()));
        let addresses = servers.each_ref().map(|server| server.1.to_string()).join(",");
        for (line, series, count) in [
            (
                format!(
                    "restore --runs 1 --concurrency 2 --encrypted --s3 {} --delay 5ms",
                    bucket.url
                ),
                "mvm/s3/reply",
                2,
            ),
            ("burst --runs 2 --count 3".to_owned(), "mvm/resident/starts", 2),
            ("snapshot --runs 1 --sizes 4G".to_owned(), "mvm/4096MiB/pause", 1),
            ("snapshot --runs 1 --sizes".to_owned(), "mvm/after-request/refault", 1),
            ("fork --runs 1 --sizes 64".to_owned(), "mvm/64MiB/running", 1),
            ("store --runs 1 --counts 1,3".to_owned(), "mvm/gc-3/total", 1),
            (
                format!("cache --runs 1 --delay 5ms --s3 {} --servers {addresses}", bucket.url),
                "mvm/one-slow/chunk-p99",
                1,
            ),
            ("pool --runs 2".to_owned(), "mvm/warmed/reply", 2),
            ("density --count 3".to_owned(), "mvm/clone/memory", 3),
        ] {
            let report = bench(&mut host, &format!("{line} {SMALL_GUEST} --output out"));
            assert_eq!(samples(&report, series), count);
            let (kind, measure) =
                (line.split(' ').next().unwrap(), series.rsplit('/').next().unwrap());
            assert!(
                fs::read_to_string(host.path(&format!("out/{kind}-{measure}.svg")))
                    .unwrap()
                    .starts_with("<svg")
            );
            assert!(host.path(&format!("out/{kind}.json")).exists());
        }
        assert_eq!(host.names("snapshot list").len(), 0);
    }
}
