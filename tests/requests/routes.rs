//! What the API refuses, and with which status.

use std::fs;
use std::io::{ErrorKind, Read};

use serde_json::{Map, Value, json};

use crate::support::*;

/// The name of the VM, snapshot and pool that the calls refer to.
const NAME: &str = "a";

/// Makes request bodies from the schemas of an OpenAPI document.
struct Bodies<'a>(&'a Value);

impl Bodies<'_> {
    /// The schemas that `schema` allows, with references followed.
    fn choices<'a>(&'a self, schema: &'a Value) -> Vec<&'a Value> {
        if let Some(reference) = schema["$ref"].as_str() {
            return self.choices(self.0.pointer(&reference[1..]).unwrap());
        }
        match schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
            Some(all) => all.iter().flat_map(|one| self.choices(one)).collect(),
            None => vec![schema],
        }
    }

    /// A value that parses, with only the required fields.
    fn minimal(&self, field: &str, schema: &Value) -> Value {
        let schema = self.choices(schema)[0];
        match schema["type"].as_str().or(schema["type"][0].as_str()).unwrap() {
            "object" => {
                let names = schema["required"].as_array().into_iter().flatten();
                let names = names.map(|name| name.as_str().unwrap());
                names.map(|name| (name, self.minimal(name, &schema["properties"][name]))).collect()
            }
            "array" => json!([]),
            "integer" => json!(1),
            "boolean" => json!(false),
            _ if field == "listen" => json!("127.0.0.1:0"),
            _ if ["to", "to_key"].contains(&field) => json!("/absent"),
            _ => json!(NAME),
        }
    }

    /// One value for each object at any depth of `schema`, in which that object has an unknown field.
    fn with_unknown_field(&self, schema: &Value) -> Vec<Value> {
        let mut values = Vec::new();
        for schema in self.choices(schema) {
            if let Some(items) = schema.get("items") {
                values.extend(self.with_unknown_field(items).into_iter().map(|it| json!([it])));
            }
            let Some(fields) = schema["properties"].as_object() else { continue };
            let with = |name: &str, value| {
                let mut object = self.minimal("", schema);
                object[name] = value;
                object
            };
            values.push(with("surprise", json!(true)));
            for (name, field) in fields {
                values.extend(self.with_unknown_field(field).into_iter().map(|it| with(name, it)));
            }
        }
        values
    }
}

#[test]
fn a_dry_run_in_the_query_removes_nothing() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    host.ok("snapshot create vm old --label a=b");
    host.ok("snapshot create vm new --label a=b --stop");
    host.ok("snapshot copy new --to other");
    let before = contents(&host.path("home/store"));
    for (path, body) in [
        ("/v1/store/prune?dry_run=true", r#"{"filters": [["a", "b"]], "keep": 1}"#),
        ("/v1/store/gc?dry_run=true", r#"{"grace_ms": 0}"#),
    ] {
        let (status, reply) = host.http("POST", path, body);
        assert_eq!(status, 400, "{reply}");
        assert_has(reply["error"].text("message"), "takes its options in the body");
    }
    assert_eq!(host.http("DELETE", "/v1/snapshots/old", r#"{"dry_run": true}"#).0, 400);

    // A setting that was passed over would leave the call with the default store.
    let served = Served::start(&host, "");
    let other = format!("Mvm-Store: url={}", host.path("other").display());
    for headers in [
        &[&*other.replace("url", "uri")][..],
        &[format!("{other}&url=/absent").as_str()],
        &["Mvm-Store: compression=true", &other],
    ] {
        let reply = served.begin("DELETE /v1/snapshots/new", headers, "").reply();
        assert_eq!(reply.status, 400, "{headers:?}");
        assert_has(&reply.body, "bad Mvm-Store header");
    }
    assert!(contents(&host.path("home/store")) == before);
    assert_eq!(served.begin("DELETE /v1/snapshots/new", &[&other], "{}").reply().status, 200);
}

#[test]
fn every_route_refuses_a_query_parameter_or_a_field_that_it_does_not_know() {
    needs_kvm!();
    let host = Host::new();
    host.boot(NAME, TINY);
    host.ok(&format!("snapshot create {NAME} {NAME}"));
    let served = Served::start(&host, "");
    let document = served.call("GET /v1/openapi.json", "").json();
    let (bodies, mut tried) = (Bodies(&document), Vec::new());
    let mut assert_refused = |line: &str, body: &str| {
        let reply = served.call(line, body);
        assert_eq!(reply.status, 400, "{line} {body}: {reply:?}");
        // An enum's object has one key, so serde counts a second one without naming it.
        let is_named = reply.body.contains("surprise") || reply.body.contains("a single key");
        assert!(is_named, "{line} {body}: {reply:?}");
        tried.push(body.to_owned());
    };
    let object = |value: &'_ Value| -> Map<String, Value> { value.as_object().unwrap().clone() };
    for (path, operations) in object(&document["paths"]) {
        for (method, operation) in object(&operations) {
            let line = format!("{} {}", method.to_uppercase(), path.replace("{name}", NAME));
            assert_refused(&format!("{line}?surprise=true"), "");
            match operation.get("requestBody").map(|it| it["content"].get("application/json")) {
                None => assert_refused(&line, r#"{"surprise": true}"#),
                Some(Some(content)) => {
                    let all = bodies.with_unknown_field(&content["schema"]);
                    assert!(!all.is_empty(), "{line}");
                    all.iter().for_each(|body| assert_refused(&line, &body.to_string()));
                }
                // Console input is any bytes.
                Some(None) => {}
            }
        }
    }
    for nested in ["credentials", "terminal", "ports", "disk_ops", "http"] {
        assert!(tried.iter().any(|body| body.contains(nested)), "{nested} was not reached");
    }
    assert_eq!(served.call(&format!("POST /v1/vms/{NAME}/pause"), "text").status, 400);
    for nothing in ["", "{}", "null"] {
        assert_eq!(served.call("GET /v1/vms", nothing).status, 200, "{nothing}");
    }
    assert_eq!(host.ask(NAME, "v"), "OK 1");
    assert_eq!(host.names("snapshot list"), [NAME]);
}

#[test]
fn a_request_needs_one_valid_host_header() {
    let host = Host::new();
    let served = Served::start(&host, "");
    for (version, hosts, status) in [
        ("1.1", "", 400),
        ("1.1", "Host: a\r\nHost: a\r\n", 400),
        ("1.0", "Host: a\r\nHost: b\r\n", 400),
        ("1.1", "Host: a, b\r\n", 400),
        ("1.1", "Host: [::1]:80\r\n", 200),
        ("1.0", "", 200),
    ] {
        let head =
            format!("GET /v1/vms HTTP/{version}\r\n{hosts}{}\r\n\r\n", Served::AUTHORIZATION);
        let reply = Connection::open(served.address).send(&head).reply();
        assert_eq!(reply.status, status, "{head}");
        assert_eq!(reply.body.contains("Host header"), status == 400, "{reply:?}");
    }
}

/// Such a response has no length and no chunks, so an orderly close would mark it as whole.
#[test]
fn a_response_to_http_1_0_that_is_cut_off_ends_in_a_reset() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", TINY);
    let served = Served::start(&host, "");
    let open_log = |follow: bool| {
        let mut log = Connection::open(served.address);
        let line = format!("GET /v1/vms/vm/console?follow={follow} HTTP/1.0");
        log.send(format!("{line}\r\n{}\r\n\r\n", Served::AUTHORIZATION));
        assert_eq!(log.reply().status, 200);
        log
    };
    let rest = |mut log: Connection| log.0.read_to_end(&mut Vec::new()).map_err(|it| it.kind());
    assert!(rest(open_log(false)).unwrap() > 0);
    let followed = open_log(true);
    served.signal(Signal::SIGTERM);
    assert_eq!(rest(followed), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_callers_mistake_is_never_a_server_error() {
    needs_kvm!();
    let host = Host::new();
    host.configure("memory_budget = 16");
    // In the lab, a quarter of this heap is still over the budget.
    host.boot("vm", Workload { memory: 96, heap: lab_or(72, 18), hot: 1 });
    host.ok("snapshot create vm s");
    fs::write(host.path("text"), "text").unwrap();
    std::os::unix::fs::symlink("loop", host.path("loop")).unwrap();
    let mut calls = vec![
        ("POST /v1/store/gc", json!({"grace_ms": u64::MAX, "dry_run": true})),
        ("POST /v1/store/prune", json!({"filters": [["a", "b"]], "older_than_ms": u64::MAX})),
        ("POST /v1/vms", json!({"kernel": witness(), "cmdline": "a\0b"})),
        ("POST /v1/vms", json!({"kernel": witness(), "memory_bytes": u64::MAX})),
        ("POST /v1/snapshots/s/restore", json!({"tap": "a\0b"})),
        ("POST /v1/snapshots/s/restore", json!({"ttl_ms": u64::MAX})),
        ("PATCH /v1/vms/vm", json!({"limits": {"net_ops": {"per_second": u64::MAX}}})),
    ];
    let paths =
        ["absent/file", "text/file", "home", "loop", "home/run/mvm.sock", "a\0b", &"x".repeat(300)];
    for path in paths.map(|name| host.path(name)).into_iter().chain(["relative".into()]) {
        calls.extend([
            ("POST /v1/vms", json!({"kernel": path})),
            ("POST /v1/vms", json!({"kernel": witness(), "initrd": path})),
            ("POST /v1/images", json!({"source": {"disk": path}})),
            ("POST /v1/snapshots/s/export", json!({"file": path})),
            ("POST /v1/snapshots/t/import", json!({"file": path})),
            ("POST /v1/snapshots/t/import-firecracker", json!({"state": path, "memory": path})),
            ("POST /v1/store/change-key", json!({"to_key": path})),
        ]);
    }
    let served = Served::start(&host, "");
    let replies =
        calls.iter().map(|(line, body)| (line, body, served.call(line, &body.to_string())));
    let failures: Vec<String> = replies
        .filter(|(_, _, reply)| reply.status >= 500)
        .map(|(line, body, reply)| format!("{line} {body}: {} {}", reply.status, reply.body))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));

    let eager = served.call("POST /v1/snapshots/s/restore", r#"{"eager": true}"#);
    assert_eq!(eager.error(), (400, "invalid".to_owned()));
    assert_has(&eager.body, "memory_budget is 16 MiB");

    let mut beyond = served.begin(&format!("GET /v1/vms/vm/console?offset={}", u64::MAX), &[], "");
    assert_eq!((beyond.reply().status, beyond.chunk()), (200, Some(Vec::new())));
}

#[test]
fn a_mistyped_route_is_not_blamed_on_an_upgrade() {
    let host = Host::new();
    host.ok("ps");
    let (status, reply) = host.http("GET", "/v1/vm", "");
    assert_eq!(status, 404);
    assert_has(reply["error"].text("message"), "has no route /v1/vm; /v1/openapi.json lists");
}
