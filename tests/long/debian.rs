//! Debian's systemd, nginx and podman, each of which expects much of its container runtime.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::json;

use super::fixture;
use crate::support::*;

/// A unit with a mount namespace of its own, which records what it sees and that it was stopped.
const UNIT: &str = "
[Service]
Type=oneshot
RemainAfterExit=yes
PrivateDevices=yes
StandardOutput=file:/seen
ExecStart=cat /etc/hostname /run/mvm/metadata
ExecStop=sh -c 'echo stopped in order > /stopped'
";

/// A store with the image `debian`. It is made outside the lab, so call this first.
fn prepared() -> &'static Path {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        build("debian-systemd", |store| {
            let host = Host::new();
            let config = json!({
                "Cmd": ["/sbin/init"], "StopSignal": "SIGRTMIN+3", "Volumes": {"/var/lib/containers": {}},
            });
            host.import_with_config("debian", &[fixture("debian.tar")], &config);
            host.ok("shutdown");
            run(Command::new("mv").arg(host.path("home/store")).arg(store));
        })
    });
    Path::new(&*PATH)
}

fn host() -> Host {
    let host = Host::for_images();
    run(Command::new("cp").arg("-r").arg(prepared()).arg(host.path("home/store")));
    host
}

fn get(vm: &serde_json::Value) -> String {
    let url = format!("localhost:{}", vm["ports"][0].number("host"));
    run(Command::new("curl").args(["-sS", "--noproxy", "*", &url]))
}

#[test]
fn systemd_boots_is_forked_and_stops_its_units_on_the_images_stop_signal() {
    prepared();
    with_linux(|| {
        let host = host();
        // The databases would only slow the lab down.
        let start = "rm /etc/systemd/system/*.wants/p[o]* /etc/systemd/system/*.wants/redis* \
                     /lib/systemd/system-generators/postgresql*; exec /sbin/init";
        host.run_image(&format!("debian --name vm --ready-port 80 -- sh -c '{start}'"));
        let state = "systemctl is-system-running --wait || systemctl --failed; systemd-detect-virt";
        assert_eq!(host.sh("vm", state), "running\ndocker");

        fs::write(host.path("metadata"), "mine").unwrap();
        let flags = format!("-p 0:80 --metadata metadata {}", Host::timeout_flags());
        assert_has(&get(&host.json(&format!("fork vm --name child {flags}"))), "Welcome to nginx");
        host.ok("stop vm");
        fs::write(host.path("mine.service"), UNIT).unwrap();
        host.ok("cp mine.service child:/etc/systemd/system");
        assert_eq!(host.sh("child", "systemctl start mine; cat /seen"), "child\nmine");

        assert_eq!(host.json("kill child --timeout 4m")[0]["exit_code"], 0);
        host.ok("cp child:/stopped stopped");
        assert_eq!(fs::read_to_string(host.path("stopped")).unwrap(), "stopped in order\n");
    });
}

#[test]
fn nginx_serves_port_80_as_another_user_and_podman_runs_a_container_on_a_bridge() {
    prepared();
    with_linux(|| {
        let host = host();
        let config = "daemon off; pid /tmp/pid; error_log /dev/stderr; events {} http { \
            access_log /dev/stdout; client_body_temp_path /tmp/a; proxy_temp_path /tmp/b; \
            fastcgi_temp_path /tmp/c; uwsgi_temp_path /tmp/d; scgi_temp_path /tmp/e; \
            server { listen 80; return 200 $pid; } }";
        let start = "echo \"$CONFIG\" > /tmp/conf; exec nginx -c /tmp/conf";
        let vm = host.json(&format!(
            "run -d debian --name vm -u www-data -p 0:80 -p 0.0.0.0:0:81 -p 0:81 --ready-port 80 {} -e 'CONFIG={config}' -- sh -c '{start}'",
            Host::timeout_flags()
        ));
        let owners = format!("stat -c %U /proc/1 /proc/{}", get(&vm));
        assert_eq!(host.sh("vm", &owners), "www-data\nwww-data");
        wait_until("the request is logged", || host.ok("logs vm").contains("GET / HTTP/1.1"));

        let as_root = |script: &str| run(host.command("exec -u root vm -- sh -ec").arg(script));
        as_root(
            "nft add table inet mine; nft add chain inet mine in '{ type filter hook input priority 0; }'",
        );
        as_root("tar -C / -c usr/bin/busybox bin | podman import -q - localhost/busybox");
        // The container asks nginx, over the bridge and through podman's packet filter.
        let answer = as_root(
            "podman run --rm --pull never -p 81:81 localhost/busybox /usr/bin/busybox sh -c \
             'echo $$; busybox wget -qO- 10.88.0.1'",
        );
        assert_eq!(answer, format!("1\n{}", get(&vm)));
        // Both a remote and a local client reach a port that podman publishes.
        as_root(
            "podman run -d --pull never -p 81:8000 localhost/busybox /usr/bin/busybox sh -c \
             'echo in podman > /index.html; exec busybox httpd -f -p 8000 -h /'",
        );
        for port in [2, 1].map(|index| vm["ports"][index].number("host")) {
            let mut curl = Command::new("curl");
            curl.args(["-sm", "20", "--noproxy", "*", &format!("127.0.0.1:{port}")]);
            wait_until(&format!("the container answers on {port} of {}", vm["ports"]), || {
                curl.output().unwrap().stdout == b"in podman\n"
            });
        }
        assert_eq!(
            as_root("ls /var/lib/containers/storage | grep -x 'overlay\\|vfs'"),
            "overlay\n"
        );
    });
}
