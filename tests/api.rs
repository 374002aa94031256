//! The REST API as a client on TCP sees it.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use crate::support::*;

fn in_checkout(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

#[test]
fn the_openapi_file_is_what_the_routes_say() {
    let host = Host::new();
    host.ok("ps");
    let (served, file) =
        (host.http("GET", "/v1/openapi.json", "").1, in_checkout("docs/openapi.json"));
    if env::var_os("MVM_UPDATE_OPENAPI").is_some() {
        fs::write(&file, format!("{served:#}\n")).unwrap();
    }
    let written: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    assert!(
        written == served,
        "docs/openapi.json is out of date; see docs/internals/contributing.md"
    );

    let manual = fs::read_to_string(in_checkout("docs/reference/api.md")).unwrap();
    for path in served["paths"].as_object().unwrap().keys() {
        let last = path.rsplit('/').find(|part| !part.starts_with('{')).unwrap();
        let row = path.replace("/vms/{name}", "/vms/VM").replace("{name}", "NAME");
        let is_there = [format!(" {row}`"), format!(", `/{last}`")].map(|it| manual.contains(&it));
        assert!(is_there.contains(&true), "docs/reference/api.md lacks {path}");
    }
}

#[test]
fn a_request_on_tcp_needs_a_token_from_the_file_as_it_is_now() {
    let host = Host::new();
    let served = Served::start(&host, "");
    let call =
        |line: &str, header: &str| Connection::open(served.address).begin(line, &[header]).reply();
    let short = &Served::AUTHORIZATION[..Served::AUTHORIZATION.len() - 1];
    let basic = format!("Authorization: Basic {}", Served::TOKEN);
    for header in ["Accept: */*", "Authorization: Bearer", short, &basic] {
        for line in [
            "GET /v1/vms",
            "POST /v1/service/shutdown",
            "GET /metrics",
            "GET /none",
            "GET /health/../v1/vms",
        ] {
            let reply = call(line, header);
            assert_eq!(reply.error(), (401, "unauthorized".to_owned()), "{line} with {header}");
            assert_eq!(reply.header("www-authenticate"), Some("Bearer"));
        }
    }
    assert_eq!(call("GET /v1/vms", Served::AUTHORIZATION).body, "[]");
    assert!(call("GET /health", "Accept: */*").json()["ok"].is_boolean());

    fs::write(host.path("tokens"), "\u{feff}the-first-new-token\r\nthe-second-new-token\r\n")
        .unwrap();
    assert_eq!(call("GET /v1/vms", Served::AUTHORIZATION).status, 401);
    for header in
        ["Authorization: Bearer the-first-new-token", "authorization: BEARER the-second-new-token"]
    {
        assert_eq!(call("GET /v1/vms", header).status, 200);
    }
    fs::remove_file(host.path("tokens")).unwrap();
    assert_eq!(call("GET /v1/vms", "Authorization: Bearer the-first-new-token").status, 401);
}

#[test]
fn tls_is_needed_off_loopback_and_a_renewed_certificate_is_picked_up() {
    let host = Host::new();
    ["own", "new"].into_iter().for_each(|name| certify(&host, name, "IP:127.0.0.1"));
    fs::write(host.path("tokens"), Served::TOKEN).unwrap();
    fs::write(host.path("weak"), "secret\n").unwrap();
    assert_has(&host.exits(2, "serve --listen 0"), "--token-file");
    for (flags, problem) in [
        ("--listen 0.0.0.0:0 --token-file tokens", "is not on loopback"),
        ("--listen [::]:0 --token-file tokens", "is not on loopback"),
        ("--listen 0 --token-file weak", "weak: line 1: a token is 16 or more"),
        ("--listen 0 --token-file none", "cannot read none"),
        (
            "--listen 0 --token-file tokens --tls-cert own.key --tls-key own.key",
            "own.key holds no certificate",
        ),
        (
            "--listen 0 --token-file tokens --tls-cert own.crt --tls-key own.crt",
            "own.crt holds no unencrypted private key",
        ),
        (
            "--listen 0 --token-file tokens --tls-cert own.crt --tls-key new.key",
            "new.key is no key for",
        ),
    ] {
        assert_has(&host.fails(&format!("serve {flags}")), problem);
    }

    fs::copy(host.path("own.crt"), host.path("old.crt")).unwrap();
    let served = Served::start(&host, "--tls-cert own.crt --tls-key own.key");
    let list = |scheme: &str, authority: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-qsf", "--noproxy", "*", "-H", Served::AUTHORIZATION, "--cacert"])
            .arg(host.path(authority));
        curl.arg(format!("{scheme}://{}/v1/vms", served.address)).output().unwrap().stdout == b"[]"
    };
    assert!(list("https", "old.crt") && !list("https", "new.crt") && !list("http", "old.crt"));
    fs::copy(host.path("new.crt"), host.path("own.crt")).unwrap();
    assert!(list("https", "old.crt"), "half of a renewal must not end the old certificate");
    fs::copy(host.path("new.key"), host.path("own.key")).unwrap();
    assert!(list("https", "new.crt") && !list("https", "old.crt"));
}

#[test]
fn every_refusal_is_structured_and_a_large_body_is_not_awaited() {
    let host = Host::new();
    let served = Served::start(&host, "");
    for (line, body, status, code) in [
        ("GET /v2/vms", "", 404, "not_found"),
        ("PUT /v1/vms", "", 405, "wrong_method"),
        ("GET /v1/vms/%ff", "", 400, "invalid"),
        ("POST /v1/pools", "[]", 400, "invalid"),
        ("DELETE /v1/snapshots/s?force=1", "", 400, "invalid"),
    ] {
        assert_eq!(served.call(line, body).error(), (status, code.to_owned()), "{line}");
    }
    assert_has(served.call("PUT /v1/vms", "").header("allow").unwrap(), "POST");
    assert_has(
        &served.call("POST /v1/snapshots/s/restore", r#"{"ttl_ms": "1h"}"#).body,
        "ttl_ms: invalid type",
    );

    let post = |framing| {
        let mut connection = Connection::open(served.address);
        connection.begin("POST /v1/vms", &[Served::AUTHORIZATION, framing]);
        connection
    };
    assert_eq!(post("Content-Length: 1048577").reply().error(), (413, "too_large".to_owned()));
    let mut chunked = post("Transfer-Encoding: chunked");
    chunked.send("100001\r\n").send(vec![b' '; (1 << 20) + 1]);
    assert_eq!(chunked.reply().error(), (413, "too_large".to_owned()));
}

#[test]
fn a_drain_finishes_the_calls_under_way_and_ends_those_that_only_wait() {
    needs_kvm!();
    let host = Host::new();
    let pid = host.boot("vm", TINY).number("pid");
    let mut served = Served::start(&host, &format!("--drain-timeout {}", TIMEOUT.as_secs()));
    // It gets no reply yet, but connections are accepted in order.
    let mut wait = Connection::open(served.address);
    wait.begin("POST /v1/vms/vm/wait", &[Served::AUTHORIZATION]);
    // The interim reply shows that the call has begun.
    let mut slow = Connection::open(served.address);
    let body = r#"{"request": {"console": {"send": "r", "expect": "^OK"}}}"#;
    let headers =
        [Served::AUTHORIZATION, "Expect: 100-continue", &format!("Content-Length: {}", body.len())];
    assert_eq!(slow.begin("POST /v1/vms/vm/ask", &headers).reply().status, 100);
    let mut log = served.begin("GET /v1/vms/vm/console?follow=true", &[], "");
    assert_eq!(log.reply().status, 200);
    let waiting = host.spawn("wait vm");
    host.ok("ps");

    served.signal(Signal::SIGTERM);
    while let Some(piece) = log.chunk() {
        assert!(!piece.is_empty(), "the log ended as if the VM had");
    }
    assert_eq!(wait.reply().error(), (503, "shutting_down".to_owned()));
    assert_has(slow.send(body).reply().json().text("output"), "OK 1");
    served.wait();
    assert_eq!(host.inspect("vm").number("pid"), pid);
    signal(pid, SIGKILL);
    assert_eq!(waiting.wait_with_output().unwrap().stdout, b"1\n");

    let mut served = Served::start(&host, "--drain-timeout 100ms");
    let mut stuck = Connection::open(served.address);
    assert_eq!(stuck.begin("POST /v1/pools", &headers).reply().status, 100);
    served.signal(Signal::SIGTERM);
    served.wait();
}

#[test]
fn the_python_example_drives_the_api() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", TINY);
    let served = Served::start(&host, "");
    let example = |snapshot: &str| {
        let mut python = Command::new("python3");
        python.arg(in_checkout("examples/clones.py")).arg(format!("http://{}", served.address));
        python
            .arg(host.path("tokens"))
            .args([snapshot, "v", "^OK"])
            .env("no_proxy", "*")
            .output()
            .unwrap()
    };
    let output = example("s");
    assert_eq!(String::from_utf8_lossy(&output.stdout).matches("OK 2").count(), 3, "{output:?}");
    assert!(output.status.success() && host.names("ps").is_empty());
    assert_has(&String::from_utf8_lossy(&example("none").stderr), "not_found: ");
}
