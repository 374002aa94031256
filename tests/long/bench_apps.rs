//! `mvm bench apps`. What is checked is that each guest answers and is counted, and no speed.

use std::fs;

use serde_json::json;

use super::fixture;
use crate::support::*;

#[test]
fn each_application_is_built_restored_and_counted() {
    let cache = build("app-guests", |cache| {
        let line = format!("bench apps --build-only --cache '{}'", cache.display());
        assert_eq!(Host::new().json(&line)["skipped"], json!([]));
    });
    in_lab(|| {
        let mut host = Host::new();
        fs::create_dir(host.path("scratch")).unwrap();
        host.set("TMPDIR", host.path("scratch"));
        host.set("MVM_IN_LAB", "1");
        let report = host.json(&format!(
            "bench apps --runs 1 --output out --cache '{cache}' --kernel '{}'",
            fixture("vmlinux").display()
        ));
        assert_eq!(report["skipped"], json!([]));
        let series = report["series"].as_array().unwrap();
        let names: Vec<&str> = series.iter().map(|series| series.text("name")).collect();
        let apps = ["python", "node", "redis"];
        let expected = apps.map(|app| ["", "-cold"].map(|case| format!("mvm/{app}{case}/reply")));
        assert_eq!(names, expected.as_flattened());
        for series in series {
            let count = |name: &str| series["details"][name].as_f64().expect(name);
            assert!(count("kvm_exits") > 0.0 && count("kvm_faults") > 0.0, "{series}");
            if series.text("case").ends_with("-cold") {
                // A new VMM has to enter each of the hundreds of pages that a request touches.
                assert!(count("kvm_faults") > 100.0 && count("handler_faults") > 0.0, "{series}");
            }
        }
        for app in apps {
            assert!(report["host"]["tools"][app].is_string(), "{app}");
            let plot = fs::read_to_string(host.path(&format!("out/apps-{app}-reply.svg"))).unwrap();
            assert_has(&plot, &format!("mvm/{app}-cold"));
        }
        assert_eq!(fs::read_dir(host.path("scratch")).unwrap().count(), 0);
        assert_eq!(processes_logging_under(&host.path("scratch")).len(), 0);
    });
}

#[test]
fn a_missing_application_is_listed_with_what_to_install() {
    let mut host = Host::new();
    host.set("PATH", host.path("empty"));
    let report = host.json("bench apps --build-only --cache guests");
    let skipped = report["skipped"].as_array().unwrap();
    let expected = [("python", "python3-numpy"), ("node", "nodejs"), ("redis", "redis-server")];
    assert_eq!(skipped.len(), expected.len());
    for (skip, (app, package)) in skipped.iter().zip(expected) {
        assert_eq!(skip.text("name"), format!("*/{app}"));
        assert_has(skip.text("reason"), &format!("install {package}"));
    }
    assert_has(&host.exits(2, "bench apps --build-only"), "--cache");
}
