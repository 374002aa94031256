//! A failure in the page handler or in a VMM reaches the API's caller with its own status and code.

use std::fs;

use serde_json::json;

use crate::support::*;

const RESTORE: &str = "/v1/snapshots/s/restore";
/// The daemon waits for this snapshot's agent, so its start lasts beyond the guest's first fault.
const RESTORE_WITH_AGENT: &str = "/v1/snapshots/with-agent/restore";

/// Makes a request that must fail with this status and code, and returns the error's message.
#[track_caller]
fn assert_fails(host: &Host, path: &str, body: &str, expected: (u16, &str)) -> String {
    let (status, reply) = host.http("POST", path, body);
    assert_eq!((status, reply["error"].text("code")), expected, "{reply}");
    assert_eq!(host.names("ps"), [""; 0]);
    reply["error"].text("message").to_owned()
}

fn boot_request(kernel: &str) -> String {
    json!({"kernel": kernel, "memory_bytes": TINY.memory << 20}).to_string()
}

#[test]
fn damage_that_the_handler_finds_is_a_502() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    forge_with_agent(&host, "s", "with-agent");
    let packs = files(&host.path("home/store/packs"));

    flip_a_bit(&packs[0]);
    let message = assert_fails(&host, RESTORE, r#"{"eager": true}"#, (502, "store_damaged"));
    assert_has(&message, "is damaged");

    packs.iter().for_each(|pack| fs::remove_file(pack).unwrap());
    host.make_cold();
    host.ok("ps");
    let message = assert_fails(&host, RESTORE_WITH_AGENT, "{}", (502, "store_damaged"));
    assert_has(&message, "is missing");
}

#[test]
fn a_store_that_refuses_the_handler_is_a_502() {
    needs_kvm!();
    let (bucket, builder) = (Bucket::new(), Host::new());
    builder.snapshot("s", TINY);
    forge_with_agent(&builder, "s", "with-agent");
    let uploader = Host::on(&bucket);
    for name in ["s", "with-agent"] {
        let from = builder.path("home/store");
        let to = &bucket.url;
        uploader.ok(&format!("snapshot copy {name} --store '{}' --to {to}", from.display()));
    }

    // The daemon reads only the snapshot's name. The packs are read by the handler.
    let (proxy, host) = (HttpProxy::new(&bucket), Host::new());
    proxy.set_rule(|request| match request.line().contains("/packs/") {
        true => ProxyAction::Refuse(403, "AccessDenied"),
        false => ProxyAction::Pass,
    });
    let settings = proxy.bucket.environment().map(|(name, value)| format!("{name}={value}"));
    let store = format!("Mvm-Store: {}", settings.join("&").replace("MVM_STORE=", "url="));
    let served = Served::start(&host, "");
    for (path, body) in
        [(RESTORE, r#"{"eager": true}"#), (RESTORE_WITH_AGENT, r#"{"fault_timeout_ms": 1000}"#)]
    {
        let reply = served.begin(&format!("POST {path}"), &[&store], body).reply();
        assert_eq!(reply.error(), (502, "store_failed".to_owned()), "{reply:?}");
        assert_has(&reply.body, "AccessDenied");
    }
}

#[test]
fn a_vmm_that_is_missing_or_crashes_is_a_500() {
    needs_kvm!();
    let mut host = Host::new();
    host.install();
    host.ok("ps");
    let (vmm, request) = (host.path("mvm-vmm"), boot_request(witness()));

    fs::remove_file(&vmm).unwrap();
    assert_has(&assert_fails(&host, "/v1/vms", &request, (500, "host_failed")), "mvm-vmm");

    // `install` writes the program, since a file that this process had open for writing could be busy.
    let script = host.path("script");
    fs::write(&script, "#!/bin/sh\nkill -KILL $$\n").unwrap();
    run(std::process::Command::new("install").arg(script).arg(&vmm));
    assert_has(&assert_fails(&host, "/v1/vms", &request, (500, "host_failed")), "SIGKILL");
}

#[test]
fn a_kernel_that_does_not_fit_in_the_memory_is_a_422() {
    needs_kvm!();
    let host = Host::for_images();
    host.ok("ps");
    let request = boot_request(&linux().bzimage);
    assert_has(&assert_fails(&host, "/v1/vms", &request, (422, "start_failed")), "raise --memory");
}
