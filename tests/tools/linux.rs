//! The tools that need an agent: recorded output, UDP ports, environment files and health.

use std::fs;
use std::net::UdpSocket;
use std::process::Command;
use std::sync::LazyLock;

use mvm_vmm::Vmm;
use serde_json::Value;

use crate::support::*;

static UDP_ECHO: LazyLock<String> = LazyLock::new(|| {
    build("udp-echo", |target| {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/tools/udp_echo.c");
        run(Command::new("cc").args(["-static", "-s", source, "-o"]).arg(target));
    })
});

/// Sends a datagram from a new client, and returns the answer.
fn exchange(address: &str, port: &Value, text: &str) -> String {
    let (client, mut answer) = (UdpSocket::bind("127.0.0.1:0").unwrap(), vec![0; 1 << 16]);
    client.connect(format!("{address}:{}", port["host"])).unwrap();
    client.set_read_timeout(Some(TIMEOUT)).and(client.send(text.as_bytes())).unwrap();
    let len = client.recv(&mut answer).unwrap();
    String::from_utf8_lossy(&answer[..len]).into_owned()
}

#[test]
fn a_clone_serves_udp_and_keeps_its_output_apart_while_no_daemon_runs() {
    // The lab would take long to compile it.
    let echo = &*UDP_ECHO;
    with_linux(|| {
        let host = Host::with_booted();
        let vm = host.clone_of("booted --name vm -p 0:7/udp -p 0.0.0.0:0:7/udp -p 0:80");
        let [local, remote, tcp] = &vm["ports"].as_array().unwrap()[..] else { panic!("{vm}") };
        assert!(local["protocol"] == "udp" && tcp.get("protocol").is_none());
        host.ok(&format!("cp '{echo}' vm:/echo"));
        fs::write(host.path("env"), "A=\"from file\"\r\nB=from file\r\n").unwrap();
        let script = r#"/echo; echo "$A $B" >/proc/1/fd/1; printf "bad \377\n" >/proc/1/fd/2"#;
        host.ok(&format!("exec -e B=flag --env-file env vm -- sh -ec '{script}'"));

        host.ok("shutdown --keep-vms");
        let vmm = Vmm::new(host.path("home/run/vms/vm/control.sock"));
        wait_until("no client is left", || vmm.status().unwrap().clients.open == 0);
        let (before, long) = (vmm.status().unwrap().clients, "x".repeat(60_000));
        assert_eq!(exchange("127.0.0.1", local, ""), "127.0.0.1 ");
        assert_eq!(exchange("127.0.0.1", local, &long), format!("127.0.0.1 {long}"));
        assert_eq!(exchange("127.0.0.2", remote, "hi"), "192.0.0.8 hi");
        let after = vmm.status().unwrap().clients;
        assert!(after.open == 0 && after.events > before.events);

        wait_until("the log has both", || {
            let logs = host.output("logs vm");
            logs.stdout == b"\"from file\" flag\n"
                && logs.stderr.windows(5).any(|it| it == b"bad \xff")
        });
    });
}

mod long {
    use serde_json::json;

    use super::super::monitoring::past_events;
    use super::*;

    /// Copies the test image to `image` in the host's folder, with a check that needs `/tmp/ok`.
    fn add_health_check(host: &Host) {
        run(Command::new("cp").args(["-r", busybox_image()]).arg(host.path("image")));
        let blob = |hash: &str| host.path(&format!("image/blobs/sha256/{hash}"));
        let read = |path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
        let edit = |descriptor: &mut Value, change: &dyn Fn(&mut Value)| {
            let mut document = read(blob(&descriptor.text("digest")["sha256:".len()..]));
            change(&mut document);
            fs::write(blob("new"), document.to_string()).unwrap();
            let hash = &run(Command::new("sha256sum").arg(blob("new")))[..64];
            fs::rename(blob("new"), blob(hash)).unwrap();
            descriptor["digest"] = format!("sha256:{hash}").into();
            descriptor["size"] = document.to_string().len().into();
        };
        let test = ["CMD", "test", "-e", "/tmp/ok"];
        let check = json!({"Test": test, "Interval": 2_000_000_000, "Retries": 1});
        let mut index = read(host.path("image/index.json"));
        edit(&mut index["manifests"][0], &|manifest| {
            edit(&mut manifest["config"], &|config| config["config"]["Healthcheck"] = check.clone())
        });
        fs::write(host.path("image/index.json"), index.to_string()).unwrap();
    }

    #[test]
    fn health_and_udp_go_on_through_a_rollback_and_a_new_daemon() {
        let echo = &*UDP_ECHO;
        with_linux(|| {
            let host = Host::for_images();
            add_health_check(&host);
            host.ok("image import image checked");
            let command = "sh -c 'seq 20000; echo warning >&2; exec httpd -f'";
            let vm = host.run_image(&format!(
                "checked --name vm -p 0:7/udp --ready-line ^20000$ -- {command}"
            ));
            let wait_for = |health: &str| {
                wait_until(health, || host.ok(&format!("ps -q -f health={health}")) == "vm\n");
            };
            wait_for("unhealthy");
            assert_eq!(host.ok("logs vm").lines().count(), 20_000);
            assert_has(host.json("logs vm").text("stderr"), "warning\n");
            host.ok(&format!("cp '{echo}' vm:/echo"));
            host.sh("vm", "/echo; touch /tmp/ok");
            wait_for("healthy");
            assert_has(&host.ok("ps -f image=checked"), "running (healthy)");
            let events = past_events(&host, "-f event=health_status");
            let changes: Vec<_> = events.iter().map(|it| it["attributes"].text("health")).collect();
            assert_eq!(changes, ["unhealthy", "healthy"]);

            assert_eq!(exchange("127.0.0.1", &vm["ports"][0], "one"), "127.0.0.1 one");
            let stats = &host.json("stats --no-stream")[0];
            assert!(stats["net_received_bytes"] == 3 && stats.number("disk_read_bytes") > 0);
            assert!(stats.number("cpu_ms") > 0);
            host.ok("snapshot create vm s");
            host.clone_of("s --replace vm");
            assert_eq!(exchange("127.0.0.1", &vm["ports"][0], "two"), "127.0.0.1 two");
            wait_for("healthy");
            host.ok("shutdown --keep-vms");
            host.sh("vm", "rm /tmp/ok");
            wait_for("unhealthy");
        });
    }
}
