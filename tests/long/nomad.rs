//! The jobs of `deploy/nomad`, on a server and two clients that reach nothing but each other.

use std::fs;

use serde_json::{Value, json};

use super::installs::checkout;
use super::machine::Machine;
use crate::router::start_service;
use crate::support::*;

const SERVER: &str = "192.0.2.1";
const NODES: [&str; 2] = ["192.0.2.11", "192.0.2.12"];
const TOKEN: &str = "only-for-tests-and-long-enough-for-a-token";

fn store() -> Bucket {
    Bucket {
        url: "s3://tests/fleet".to_owned(),
        address: format!("{SERVER}:9000").parse().unwrap(),
    }
}

fn machine() -> Machine {
    let mut machine = Machine::new();
    // Nomad would make cgroups on the real machine. It takes any tmpfs there for version 1.
    machine.run("! mountpoint -q /sys/fs/cgroup || umount --lazy /sys/fs/cgroup", &[]);
    machine.set("CHECKPOINT_DISABLE", "1");
    machine.set("NOMAD_ADDR", format!("http://{SERVER}:4646"));
    machine.set("NOMAD_NAMESPACE", "mvm");
    machine
}

fn start_agent(machine: &Machine, address: &str, role: &str) {
    let config = format!(
        r#"name = "{address}"
        data_dir = "/var/lib/nomad-test"
        bind_addr = "{address}"
        disable_update_check = true
        disable_anonymous_signature = true
        consul {{
          auto_advertise = false
          server_auto_join = false
          client_auto_join = false
        }}
        {role}"#
    );
    fs::write(machine.path("nomad.hcl"), config).unwrap();
    machine.start("nomad", "nomad agent -config nomad.hcl");
}

/// It has the bridge and MinIO too.
fn server() -> Machine {
    let server = machine();
    let bridge =
        r#"ip link add br0 type bridge; ip address add "$1/24" dev br0; ip link set br0 up"#;
    server.run(bridge, &[&SERVER]);
    let minio = format!(
        "mkdir -p disk/tests; MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CALLHOME_ENABLE=off \
         MINIO_ROOT_USER={} MINIO_ROOT_PASSWORD={} minio server --quiet --address {} disk",
        Bucket::KEY,
        Bucket::SECRET,
        store().address
    );
    server.start("minio", &minio);
    start_agent(&server, SERVER, "server {\n enabled = true\n bootstrap_expect = 1\n}");
    wait_until("Nomad has a leader", || server.succeeds("nomad namespace apply mvm"));
    let ready = format!("curl -f http://{}/minio/health/cluster", store().address);
    wait_until("MinIO is ready", || server.succeeds(&ready));
    server
}

fn node(server: &Machine, address: &str) -> Machine {
    let mut node = machine();
    node.plug_into(server, address);
    node.install_tarball();
    let client = format!(
        r#"client {{
          enabled = true
          servers = ["{SERVER}"]
          network_interface = "eth0"
          network_speed = 1000
          meta {{ mvm_cache = "true" }}
          cpu_total_compute = 4000
          memory_total_mb = 8192
          gc_disk_usage_threshold = 100
          options = {{
            "driver.allowlist" = "raw_exec"
            "fingerprint.denylist" = "env_aws,env_azure,env_digitalocean,env_gce,bridge,cni,consul,plugins_cni,vault"
          }}
        }}
        plugin "raw_exec" {{
          config {{ enabled = true }}
        }}"#
    );
    start_agent(&node, address, &client);
    // Only now, since the jobs would inherit these from the agent.
    store().environment().into_iter().for_each(|(name, value)| node.set(name, value));
    node
}

fn run_jobs(server: &Machine) {
    let settings = store().environment().map(|(name, value)| format!("{name}={value}")).join(" ");
    let script = format!(
        r#"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem \
            -subj /CN=mvm -addext subjectAltName=IP:{},IP:{}
        nomad var put nomad/jobs {settings}
        nomad var put nomad/jobs/mvm token={TOKEN} tls_cert=@cert.pem tls_key=@key.pem
        nomad job run -detach "$1/service.nomad.hcl"
        nomad job run -detach -var interval=2 "$1/pools.nomad.hcl"
        nomad job run -detach "$1/gc.nomad.hcl"
        nomad var put nomad/jobs/mvm-router tls_cert=@cert.pem tls_key=@key.pem
        nomad job run -detach -var 'routes={{"*"=8080}}' "$1/router.nomad.hcl"
        nomad var put nomad/jobs/mvm-cache password={TOKEN}
        nomad job run -detach -var memory=8 "$1/cache.nomad.hcl""#,
        NODES[0], NODES[1]
    );
    server.run(&script, &[&checkout().join("deploy/nomad")]);
}

fn nomad(server: &Machine, path: &str) -> Vec<Value> {
    let script = r#"curl -fsS "$NOMAD_ADDR/v1/$1?namespace=mvm""#;
    let reply: Value = serde_json::from_str(&server.run(script, &[&path])).unwrap();
    match reply {
        Value::Object(map) => map.into_iter().map(|(_, value)| value).collect(),
        other => other.as_array().cloned().unwrap_or_default(),
    }
}

/// Calls a node's API from the server, over TLS.
fn post(server: &Machine, node: &str, path: &str, body: &Value) -> Value {
    let mut header = form_urlencoded::Serializer::new(String::new());
    header.append_pair("url", &store().url).extend_pairs(&store().environment()[1..]);
    let script = r#"curl -sS --fail-with-body --cacert cert.pem -H "Authorization: Bearer $1" -H "Mvm-Store: $2" -d "$3" "$4""#;
    let url = format!("https://{node}:7070/v1{path}");
    serde_json::from_str(&server.run(script, &[&TOKEN, &header.finish(), &body.to_string(), &url]))
        .unwrap()
}

#[test]
fn nomad_runs_the_jobs_and_a_vm_moves_to_a_node_that_outlives_its_first() {
    let server = server();
    let [mut first, second] = NODES.map(|address| node(&server, address));
    run_jobs(&server);
    wait_until("each node's servers pass their checks", || {
        let passes = |service: &Value| {
            let checks = nomad(&server, &format!("allocation/{}/checks", service.text("AllocID")));
            checks.iter().any(|check| check["Status"] == "success")
        };
        ["mvm", "mvm-router", "mvm-cache"].iter().all(|name| {
            let services = nomad(&server, &format!("service/{name}"));
            services.len() == 2 && services.iter().all(passes)
        })
    });
    let set = format!("redis-cli -h {} -p 6380 -a {TOKEN} set key value ex 60", NODES[0]);
    assert_eq!(server.run(&set, &[]), "OK");
    start_service(&second, 2, "0.0.0.0:8080");
    for node in NODES {
        let get = format!("curl -fsS --cacert cert.pem https://{node}/ | grep '^2 '");
        wait_until("each router finds the one service", || server.succeeds(&get));
    }
    second.ok("service rm web");
    second.ok("snapshot rm s");

    first.boot("vm", SMALL);
    assert_eq!(first.ask("vm", "w"), "OK 1");
    first.ok("snapshot create vm garbage");
    assert_eq!(first.ask("vm", "w"), "OK 2");
    first.ok("snapshot create vm moving --stop");
    assert_eq!(first.names("ps"), [""; 0]);
    post(
        &server,
        NODES[1],
        "/snapshots/moving/restore",
        &json!({"name": "vm", "prefetch": "none"}),
    );
    assert_eq!(second.ask("vm", "r"), "OK 3");

    wait_until("the deployment is over, so that Nomad allows a restart", || {
        let deployments = nomad(&server, "job/mvm/deployments");
        !deployments.is_empty() && deployments.iter().all(|it| it["Status"] == "successful")
    });
    let before = (second.daemon_pid(), second.inspect("vm").number("pid"));
    server.run("nomad job restart -yes -on-error=fail mvm", &[]);
    wait_until("the daemons are back", || {
        [&first, &second].iter().all(|node| node.succeeds("mvm health"))
    });
    assert_ne!(second.daemon_pid(), before.0);
    assert_eq!(second.inspect("vm").number("pid"), before.1);

    first.boot("app", TINY);
    first.ok("snapshot create app app-v1 --stop --label pool=app --label pool-size=1");
    for node in [&first, &second] {
        wait_until("the pool is full", || node.json("pool list")[0]["ready"] == 1);
    }
    post(&server, NODES[1], "/pools/app/take", &json!({"name": "taken"}));
    assert_eq!(second.ask("taken", "v"), "OK 1");

    first.ok("snapshot rm garbage");
    let expired = server.path("disk/tests/fleet/expired");
    assert!(!expired.exists());
    server.run("nomad job periodic force -detach mvm-gc", &[]);
    wait_until("the collection is done", || {
        let all = nomad(&server, "allocations");
        let run = all.iter().find(|it| it.text("JobID").starts_with("mvm-gc/periodic-"));
        assert!(run.is_none_or(|run| run["ClientStatus"] != "failed"), "{run:?}");
        run.is_some_and(|run| run["ClientStatus"] == "complete")
    });
    assert!(!files(&expired).is_empty());

    first.kill();
    assert!(!server.succeeds(&format!("curl -km 2 https://{}:7070/health", NODES[0])));
    let fetched = || second.inspect("vm").number("fetched_bytes");
    let so_far = fetched();
    assert_eq!(second.ask("vm", "v"), "OK 4");
    assert!(fetched() > so_far, "it had all its pages already");
    post(&server, NODES[1], "/snapshots/moving/restore", &json!({"name": "again"}));
    assert_eq!(second.ask("again", "v"), "OK 3");
}
