//! The agent's side of an image's settings, signals, output and UDP, over its own protocol.

use std::io::Write;
use std::time::Duration;

use mvm_agent::protocol::{Health, Identity, PORT, REMOTE_PORT, REVISION, Request, Step};
use mvm_wire::stream::Frame;
use mvm_wire::{Channel, datagram};
use serde_json::json;

use crate::support::*;

/// Identifies a VM as a host that records its output does, and returns the connection.
fn identify(host: &Host, vm: &str) -> Channel {
    let identity = Identity {
        authority: None,
        entropy: vec![7; 32],
        host_name: vm.to_owned(),
        network: None,
        hook_timeout: TIMEOUT,
        allowed: Vec::new(),
        revision: REVISION,
        records_output: true,
        is_wake: false,
    };
    let agent = host.agent(vm, PORT, &Request::Identify(identity));
    loop {
        match agent.answer().unwrap() {
            Step::WhatTime => agent.send(&Duration::from_secs(1 << 31)).unwrap(),
            Step::Revision(revision) => assert_eq!(revision, REVISION),
            Step::HookBegins => panic!("the hook runs again"),
            Step::Done => return agent,
        }
    }
}

/// Reads the output and the errors up to a request for an acknowledgement, and gives that.
fn read_log(log: &Channel) -> [String; 2] {
    let mut streams = [Vec::new(), Vec::new()];
    loop {
        match Frame::read_from(log.stream()).unwrap() {
            Frame::Output(bytes) if bytes.is_empty() => break,
            Frame::Output(bytes) => streams[0].extend(bytes),
            Frame::Error(bytes) => streams[1].extend(bytes),
            other => panic!("{other:?}"),
        }
    }
    Frame::InputTaken.write_to(log.stream()).unwrap();
    streams.map(|bytes| String::from_utf8(bytes).unwrap())
}

#[test]
fn an_images_volumes_health_check_and_stop_signal_are_honoured_and_committed() {
    with_linux(|| {
        let host = Host::for_images();
        // PID 1 stops its child in order, and says if the child got the signal too.
        let main = "(trap 'echo too early; exit' 37; trap 'echo child; exit' USR1; touch /up; while :; do sleep 0.2; done) & \
                    trap 'sleep 1; kill -USR1 $!; wait; seq 20000; echo last >&2; exit 7' 37; wait";
        let config = json!({
            "Cmd": ["sh", "-c", main], "StopSignal": "SIGRTMIN+3", "Volumes": {"/tree": {}, "/new/volume": {}, "/sys/fs/cgroup": {}},
            "Healthcheck": {"Test": ["CMD-SHELL", "test -e /well"], "Interval": 500_000_000, "StartPeriod": 900_000_000_000_u64, "Retries": 2},
        });
        host.import_with_config("image", &busybox_layers(), &config);
        host.run_image("image --name vm --ready-cmd 'test -e /up' --disk image:/image:ro");

        let describe = |folder| {
            host.sh("vm", &format!("cd {folder}; find . | sort | xargs stat -c '%N %F %a %u:%g %h %t,%T %Y'; cat second"))
        };
        assert_eq!(describe("/tree"), describe("/image/tree"));
        let kinds = "echo changed > /tree/second; touch /new/volume/file; stat -f -c %t /tree /new/volume /sys/fs/cgroup";
        assert_eq!(host.sh("vm", kinds), "ef53\nef53\n63677270");

        let health = host.agent("vm", PORT, &Request::WatchHealth);
        assert_eq!(health.answer::<Health>().unwrap(), Health::Starting);
        for (script, expected) in
            [("touch /well", Health::Healthy), ("rm /well", Health::Unhealthy)]
        {
            host.sh("vm", script);
            assert_eq!(health.answer::<Health>().unwrap(), expected);
        }

        // A commit must not need /run either.
        host.sh("vm", "mount -t tmpfs none /run");
        let committed = host.json("image commit vm committed");
        assert_eq!(committed["config"], host.json("image list")[0]["config"]);
        assert_eq!(committed["config"]["stop_signal"], "SIGRTMIN+3");
        export_map(&host, "committed", "disk", &host.path("disk"));
        run(std::process::Command::new("fsck.erofs")
            .args(["--extract=files", "--no-preserve-owner", "disk"])
            .current_dir(host.path("")));
        let names =
            run(std::process::Command::new("ls").args(["-A", "files"]).current_dir(host.path("")));
        assert_eq!(
            Vec::from_iter(names.lines()),
            ["bin", "blob", "etc", "tmp", "tree", "up", "www"]
        );
        assert_eq!(std::fs::read(host.path("files/tree/second")).unwrap(), b"linked");

        // PID 1 ignores a signal for which it has no handler.
        let log = identify(&host, "vm");
        for signal in [Some(15), None] {
            host.agent("vm", PORT, &Request::Signal(signal)).answer::<()>().unwrap();
        }
        let numbers: String = (1..=20000).map(|number| format!("{number}\n")).collect();
        assert!(read_log(&log) == [format!("child\n{numbers}"), "last\n".to_owned()]);
        assert_eq!(host.ok("wait vm"), "7\n");
    });
}

#[test]
fn a_second_identify_changes_nothing_and_a_capture_waits_for_the_log() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        let boot_id = host.sh("vm", &format!("cat {BOOT_ID}"));
        let log = identify(&host, "vm");
        let script = format!("echo out > /proc/1/fd/1; echo err > /proc/1/fd/2; cat {BOOT_ID}");
        assert_eq!(host.sh("vm", &script), boot_id);
        let quiesce = host.agent("vm", PORT, &Request::Quiesce);
        assert_eq!(read_log(&log), ["out\n", "err\n"]);
        quiesce.answer::<()>().and_then(|()| quiesce.call::<()>(&())).unwrap();

        drop(log);
        host.sh("vm", "echo no host > /proc/1/fd/1");
        wait_until("the console takes over", || host.serial_log("vm").contains("no host\n"));
        let refusal = host.agent("vm", PORT, &Request::WatchHealth).answer::<Health>();
        assert_has(&refusal.unwrap_err().to_string(), "no health check");
    });
}

#[test]
fn datagrams_reach_the_servers_that_connections_would() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        for (port, (address, local, remote)) in (53..).zip([
            ("0.0.0.0", "127.0.0.1", Some("192.0.0.8")),
            ("127.0.1.1", "127.0.0.1", Some("192.0.0.8")),
            ("::", "::1", Some("100::8")),
            ("127.0.0.1", "127.0.0.1", None),
        ]) {
            host.ok(&format!("exec vm probe udp {address} {port}"));
            let ask = |agent_port, text: &[u8]| {
                let agent = host.agent("vm", agent_port, &Request::Datagrams { port });
                agent.stream().write_all(&datagram::encode(9, text).unwrap()).unwrap();
                agent
            };
            let answer = |agent: Channel| datagram::read(agent.stream()).unwrap();
            let from_afar = ask(REMOTE_PORT, b"far");
            match remote {
                Some(remote) => {
                    assert_eq!(answer(from_afar), (9, format!("1 far {remote}").into()))
                }
                // The agent ends the connection once it has dealt with all that came before.
                None => {
                    from_afar.stream().shutdown(std::net::Shutdown::Write).unwrap();
                    assert!(datagram::read(from_afar.stream()).is_err());
                }
            }
            let count = 1 + usize::from(remote.is_some());
            assert_eq!(answer(ask(PORT, b"near")), (9, format!("{count} near {local}").into()));
        }
    });
}

#[test]
fn a_guest_without_a_command_reaps_orphans_and_ends_on_a_signal() {
    with_linux(|| {
        let host = Host::for_images();
        host.import_with_config("image", &busybox_layers(), &json!({}));
        host.run_image("image --name vm");
        host.sh(
            "vm",
            "(true &); kill -9 1; until test $(ps -o stat | grep -c Z) = 0; do sleep 0.1; done",
        );
        host.ok(&format!("fork vm --name child {}", Host::timeout_flags()));
        for (vm, signal, status) in [("vm", None, "0\n"), ("child", Some(9), "137\n")] {
            host.agent(vm, PORT, &Request::Signal(signal)).answer::<()>().unwrap();
            assert_eq!(host.ok(&format!("wait {vm}")), status);
        }
    });
}

#[test]
fn volumes_are_filled_once_and_the_most_disks_come_back_after_a_crash() {
    with_linux(|| {
        let host = Host::for_images();
        host.import_with_config(
            "image",
            &busybox_layers(),
            &json!({"Volumes": {"/www": {}, "/tree": {}}}),
        );
        ["outer", "inner"]
            .iter()
            .for_each(|name| drop(host.ok(&format!("volume create {name} --size 64M"))));
        // If this filled a volume, the next VM would find /etc's files in it.
        let refused = format!(
            "run -d --memory 256 {} image -v outer:/etc -v inner:/blob/x",
            Host::timeout_flags()
        );
        assert_has(&host.fails(&refused), "cannot mount on /blob/x: /blob is a file");

        let disks = format!("{} --disk image:/image:ro", "--disk image::ro ".repeat(8));
        let vm = host
            .run_image(&format!("image --name vm {disks} -v inner:/tree/opaque -v outer:/tree"));
        let describe = |folder| {
            host.sh(
                "vm",
                &format!("cd {folder}; find . | sort | xargs stat -c '%N %F %a %u:%g %Y'"),
            )
        };
        assert_eq!(describe("/tree"), describe("/image/tree"));
        host.sh(
            "vm",
            "rm /tree/opaque/new; echo root > /file; echo anonymous > /www/index.html; sync",
        );
        signal(vm.number("pid"), SIGKILL);
        host.wait_for_state("vm", "failed");

        host.ok("start vm");
        let script = "cat /file /www/index.html; ls -A /tree/opaque; ip link add type veth; ls /dev/vd* | wc -l";
        assert_eq!(host.sh("vm", script), "root\nanonymous\n14");
    });
}
