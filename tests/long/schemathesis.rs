//! Schemathesis against `docs/openapi.json`.

use std::path::Path;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};

use crate::support::*;

/// From here on, this thread and its children have no network but loopback, and can write only to
/// the host's folder. So no made-up path or address leads anywhere.
fn enclose(host: &Host) {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
    let script = r#"mount --make-rprivate /; mount --bind "$0" "$0"; mount -o remount,bind,ro /; ip link set lo up"#;
    run(Command::new("sh").args(["-ec", script]).arg(host.path("")));
}

#[test]
fn schemathesis_finds_no_server_error_and_no_mismatch() {
    let (mut host, kernel) = (Host::new(), witness());
    host.set("TMPDIR", host.path(""));
    enclose(&host);
    let served = Served::start(&host, "");
    let registry = serve(|_| (404, r#"{"errors": [{"code": "MANIFEST_UNKNOWN"}]}"#.to_owned()));
    host.snapshot("known", TINY);
    host.restore("known", "known");
    host.ok("pool create known --snapshot known --size 1 --wait");
    std::fs::create_dir_all(host.path("files/root/etc")).unwrap();
    host.ok("image import files/root known");

    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut command = Command::new("schemathesis");
    command.arg("--config-file").arg(checkout.join("fixtures/schemathesis/schemathesis.toml"));
    command.arg("run").arg(checkout.join("docs/openapi.json"));
    command.args([
        "--url",
        &format!("http://{}", served.address),
        "--header",
        Served::AUTHORIZATION,
    ]);
    command.current_dir(host.path("")).env("TMPDIR", host.path("")).env("no_proxy", "*");
    command.env("SCHEMATHESIS_HOOKS", checkout.join("fixtures/schemathesis/hooks.py"));
    command
        .env("FILES", host.path("files"))
        .env("KERNEL", kernel)
        .env("REGISTRY", registry.to_string());
    let output = command.output().unwrap();
    println!(
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    assert!(output.status.success());
    assert!(
        served.metric(r#"mvm_restore_seconds_count{kind="fork"}"#) > 0,
        "it never got past the checks"
    );
    assert_eq!(host.ok("health"), "ok\n");
}
