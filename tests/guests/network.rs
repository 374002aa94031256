//! Published ports, and outbound traffic to servers in namespaces that the tests make.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use serde_json::Value;

use super::neighbour::{DOWNLOAD, enter_network, ip, serve};
use crate::machine::wait_for_passt;
use crate::support::*;

fn exchange(port: &Value, request: &[u8]) -> io::Result<Vec<u8>> {
    let socket =
        &TcpStream::connect((port.text("address"), u16::try_from(port.number("host")).unwrap()))?;
    thread::scope(|scope| {
        scope.spawn(|| {
            { socket }.write_all(request).and_then(|()| socket.shutdown(Shutdown::Write))
        });
        let mut answer = Vec::new();
        { socket }.read_to_end(&mut answer).map(|_| answer)
    })
}

/// Starts servers that answer `/cgi-bin/who` with the client's address: on loopback alone at port 81,
/// and on IPv6 alone at port 82. The image's own is on all addresses, at port 80.
const WHO_SERVERS: &str = "mkdir /www/cgi-bin; \
    printf '#!/bin/sh\\necho; echo $REMOTE_ADDR' >/www/cgi-bin/who; chmod +x /www/cgi-bin/who; \
    httpd -p 127.0.0.1:81 -h /www; echo 1 >/proc/sys/net/ipv6/bindv6only; httpd -p 82 -h /www";

/// The address at which the guest sees a client of this port, or nothing if no server answers.
fn who(address: &str, port: u16) -> String {
    let ask = || {
        let mut socket = TcpStream::connect((address, port))?;
        socket.write_all(b"GET /cgi-bin/who HTTP/1.0\r\nHost: test\r\n\r\n")?;
        io::read_to_string(socket)
    };
    let reply = ask().unwrap_or_default();
    reply.lines().last().unwrap_or_default().trim_matches(['[', ']']).replace("::ffff:", "")
}

#[test]
fn only_a_client_of_the_hosts_loopback_is_local_to_a_guest() {
    in_lab(|| {
        let host = Host::with_booted();
        enter_network(&host);
        let public = "203.0.113.1";
        host.clone_of(&format!(
            "booted --name vm -p 0.0.0.0:80:80 -p {public}:81:81 -p {public}:82:82 -p 91:81"
        ));
        host.sh("vm", WHO_SERVERS);
        assert_eq!([80, 81, 82].map(|port| who(public, port)), ["192.0.0.8", "", "100::8"]);
        assert_eq!(who("127.0.0.1", 91), "127.0.0.1");
        assert!(!host.sh("vm", "ip addr").contains("192.0.0."));

        host.ok("snapshot create vm s --stop");
        host.clone_of(&format!("s -p {public}:81:81"));
        wait_until("the log explains the closed port", || {
            let log = fs::read_to_string(host.path("home/run/service.log")).unwrap();
            log.contains("port 81, which listens on loopback alone")
        });
        let create = format!(
            "service create web --snapshot s {} --listen {public}:80",
            Host::timeout_flags()
        );
        assert_has(&host.fails(&format!("{create} --port 81")), "listens on loopback alone");
        host.ok(&format!("{create} --port 80 --pool 1 --queue-timeout {}", TIMEOUT.as_secs()));
        assert_eq!([who(public, 80), who(public, 80)], ["192.0.0.8"; 2]);
    });
}

mod long {
    use super::*;

    #[test]
    fn the_first_releases_running_vms_and_snapshots_take_no_remote_client_for_local() {
        in_lab(|| {
            let (mut host, public) = (Host::for_images(), "203.0.113.1");
            enter_network(&host);
            host.program = crate::long::released_programs().join("mvm");
            host.ok(&format!("image import '{}' busybox", busybox_image()));
            host.run_image("busybox --name vm --ready-port 80 -p 0.0.0.0:80:80 -p 0.0.0.0:81:81");
            host.sh("vm", WHO_SERVERS);
            assert_eq!([who(public, 80), who(public, 81)], ["127.0.0.1"; 2]);
            host.ok("snapshot create vm s");
            host.ok("shutdown --keep-vms");

            host.program = MVM.into();
            for _restart in 0..2 {
                host.ok("ps");
                wait_until("its port is published anew", || who(public, 80) == "192.0.0.8");
                assert_eq!(who(public, 81), "");
                host.ok("shutdown --keep-vms");
            }
            host.clone_of("s --replace vm -p 91:81");
            let seen = [who(public, 80), who(public, 81), who("127.0.0.1", 91)];
            assert_eq!(seen, ["192.0.0.8", "", "127.0.0.1"]);
            host.ok(&format!(
                "service create web --snapshot s --port 80 --listen {public}:90 --queue-timeout {} {}",
                TIMEOUT.as_secs(),
                Host::timeout_flags()
            ));
            assert_eq!(who(public, 90), "192.0.0.8");
        });
    }

    #[test]
    fn each_clone_answers_on_its_own_ports_from_the_first_connection() {
        with_linux(|| {
            let host = Host::with_booted();
            let parent = host.clone_of("booted --name vm -p 0:80");
            host.background("vm", "nc -ll -p 7 -e cat");
            wait_until("it listens", || host.sh("vm", "netstat -ltn").contains(":7 "));
            let mut open = TcpStream::connect((
                "127.0.0.1",
                u16::try_from(parent["ports"][0].number("host")).unwrap(),
            ))
            .unwrap();
            open.write_all(b"GET / HT").unwrap();
            host.ok("snapshot create vm s");
            open.write_all(b"TP/1.0\r\n\r\n").unwrap();
            assert!(io::read_to_string(open).unwrap().ends_with("\r\n\r\nhello\n"));

            assert_has(
                &host.fails("snapshot restore s --count 2 -p 8080:80"),
                "cannot share a port",
            );
            assert_eq!(host.clone_of("s")["ports"], serde_json::json!([]));
            let clones = host.clone_of("s --count 2 -p 0:80 -p 127.0.0.2:0:7 -p 0:9");
            signal(host.daemon_pid(), SIGKILL);
            for clone in clones.as_array().unwrap() {
                let [web, echo, closed] = &clone["ports"].as_array().unwrap()[..] else {
                    panic!("{clone}")
                };
                assert_eq!([web.text("address"), echo.text("address")], ["127.0.0.1", "127.0.0.2"]);
                assert!(exchange(web, b"GET / HTTP/1.0\r\n\r\n").unwrap().ends_with(b"hello\n"));
                let bytes = noise(clone.text("name"), 2 << 20);
                assert!(exchange(echo, &bytes).unwrap() == bytes);
                assert_eq!(exchange(closed, b"").unwrap_or_default(), b"");
                assert_eq!(host.inspect(clone.text("name"))["ports"], clone["ports"]);
                host.ok(&format!("stop {}", clone.text("name")));
                assert!(exchange(web, b"").is_err());
            }
        });
    }

    #[test]
    fn what_a_command_sends_just_before_it_ends_arrives_whole() {
        with_linux(|| {
            let (host, server) = (Host::with_booted(), TcpListener::bind("127.0.0.1:0").unwrap());
            let outbound = format!(
                "nc 192.0.0.1 {} -e head -c 3000000 /blob",
                server.local_addr().unwrap().port()
            );
            let script = format!("{outbound} & nc -l -p 7 -e head -c 3000000 /blob; wait");
            let allow = server.local_addr().unwrap();
            let vm = host.run_image(&format!("busybox --name vm -p 0:7 --allow {allow} --ready-cmd 'netstat -ltn | grep :7' -- sh -c '{script}'"));
            let client = TcpStream::connect((
                "127.0.0.1",
                u16::try_from(vm["ports"][0].number("host")).unwrap(),
            ));
            let read_slowly = |mut socket: TcpStream| {
                let mut bytes = Vec::new();
                while (&mut socket).take(30_000).read_to_end(&mut bytes).unwrap() > 0 {
                    thread::sleep(std::time::Duration::from_millis(100));
                }
                assert!(bytes == noise("blob", 3_000_000), "{} bytes", bytes.len());
            };
            thread::scope(|scope| {
                scope.spawn(|| read_slowly(server.accept().unwrap().0));
                read_slowly(client.unwrap());
            });
            assert_eq!(host.ok("wait vm"), "0\n");
        });
    }

    #[test]
    fn three_clones_move_20_mib_at_once() {
        in_lab(|| {
            let host = Host::with_booted();
            let reports = enter_network(&host).uploads;
            let clones = host.names(&format!(
                "snapshot restore booted --count 3 --net out {}",
                Host::timeout_flags()
            ));
            let script = "nc 203.0.113.2 2 -e dd of=/down bs=64k; nc 203.0.113.2 3 -e cat /blob /down /blob /down";
            let (blob, download) = (noise("blob", 8 << 20), noise("download", DOWNLOAD));
            let expected = blake3::hash(&[&blob[..], &download].concat().repeat(2));
            let moving: Vec<_> = clones
                .iter()
                .map(|vm| host.command(&format!("exec {vm} sh -ec")).arg(script).spawn().unwrap())
                .collect();
            for clone in moving {
                let output = clone.wait_with_output().unwrap();
                assert!(output.status.success(), "{output:?}");
                assert_eq!(reports.recv_timeout(TIMEOUT).unwrap(), expected);
            }
        });
    }

    #[test]
    fn clones_on_an_operators_taps_have_their_own_addresses() {
        in_lab(|| {
            let host = Host::with_booted();
            enter_network(&host);
            let mut macs = Vec::new();
            for n in 1..=2 {
                ip(&format!(
                    "tuntap add tap{n} mode tap; addr add 10.8.{n}.1/24 dev tap{n}; link set tap{n} up mtu 4000"
                ));
                let parent = if n == 1 { "booted" } else { "s" };
                host.clone_of(&format!("{parent} --name vm-{n} --tap tap{n} --ip 10.8.{n}.2/24 --gateway 10.8.{n}.1 --dns 10.9.0.2"));
                let web = serde_json::json!({"address": format!("10.8.{n}.2"), "host": 80});
                host.sh(
                    &format!("vm-{n}"),
                    "ln -sf /blob /www/blob; ip route | grep default; grep 10.9.0.2 /etc/resolv.conf",
                );
                assert!(
                    exchange(&web, b"GET /blob HTTP/1.0\r\n\r\n")
                        .unwrap()
                        .ends_with(&noise("blob", 8 << 20))
                );
                // The tap passes packets beyond its MTU, so it has offloads.
                let listener = TcpListener::bind((format!("10.8.{n}.1"), 9)).unwrap();
                thread::spawn(move || listener.accept()?.0.write_all(&noise("up", DOWNLOAD)));
                let sizes = host.sh(
                    &format!("vm-{n}"),
                    &format!(
                        "cd /sys/class/net/eth0/statistics; b=$(cat rx_bytes) p=$(cat rx_packets)
                         nc 10.8.{n}.1 9 -e dd of=/up bs=64k; wc -c </up
                         echo $((($(cat rx_bytes) - b) / ($(cat rx_packets) - p)))"
                    ),
                );
                let sizes: Vec<usize> = sizes.lines().map(|it| it.parse().unwrap()).collect();
                assert!(sizes[0] == DOWNLOAD && sizes[1] > 4014, "{sizes:?}");
                macs.push(host.sh(
                    &format!("vm-{n}"),
                    "grep 4000 /sys/class/net/eth0/mtu; cat /sys/class/net/eth0/address",
                ));
                host.ok(&format!("snapshot create vm-{n} s --force"));
            }
            assert_ne!(macs[0], macs[1]);
            assert_has(&host.fails("snapshot restore s --tap tap1"), "another VM has it");
            assert_has(&host.fails("snapshot restore s --tap near"), "it is not a tap");
        });
    }

    #[test]
    fn a_replacement_keeps_the_other_ports_and_its_network_survives_passt() {
        in_lab(|| {
            let host = Host::with_booted();
            enter_network(&host);
            host.clone_of("booted --name vm --net out -p 80:80 -p 81:80");
            let error = host.fails("snapshot restore booted --replace vm -p 203.0.113.2:82:80");
            assert_has(&error, "give one of this host's addresses");
            let ports = host.clone_of("booted --replace vm -p 0.0.0.0:80:80")["ports"].clone();
            assert_eq!(ports.as_array().unwrap().len(), 2, "{ports}");
            for (address, port) in [("203.0.113.1", 80), ("127.0.0.1", 80), ("127.0.0.1", 81)] {
                let port = serde_json::json!({"address": address, "host": port});
                assert!(exchange(&port, b"GET / HTTP/1.0\r\n\r\n").unwrap().ends_with(b"hello\n"));
            }

            let reaches = |address: &str| {
                host.sh("vm", &format!("nc -w 5 {address} 1 </dev/null 2>&1 || true")) == "hello"
            };
            // As when Nomad or Kubernetes restarts the daemon.
            let passt = wait_for_passt(&host);
            signal(host.daemon_pid(), SIGKILL);
            signal(passt, SIGKILL);
            wait_until("the guest has its network back", || reaches("203.0.113.2"));

            serve("0.0.0.0:1", |mut socket| socket.write_all(b"hello"));
            ip("addr add 203.0.113.7/24 dev near");
            wait_until("the host's new address is refused", || {
                host.sh("vm", "nc 203.0.113.7 1 </dev/null 2>&1 || true")
                    .contains("No route to host")
            });
        });
    }

    #[test]
    fn outbound_traffic_reaches_only_what_is_public_or_allowed() {
        in_lab(|| {
            let host = Host::with_booted();
            enter_network(&host);
            serve("0.0.0.0:1", |mut socket| socket.write_all(b"hello"));
            host.clone_of("booted --name sibling -p 203.0.113.1:8080:80");
            let targets = "203.0.113.2:1 name.test:1 10.9.0.2:1 169.254.9.2:1 192.0.0.1:1 203.0.113.1:1 203.0.113.1:8080";
            let script = format!(
                "for to in {targets}; do \
                     if printf 'GET / HTTP/1.0\\n\\n' | nc ${{to%:*}} ${{to#*:}} 2>&1 | grep -q hello; then echo $to; fi; \
                 done | xargs"
            );
            let mut parent = "booted";
            for (flags, reached) in [
                (
                    "--allow 10.9.0.0/24 --allow 169.254.9.2:1 --allow 127.0.0.1:1 --allow 203.0.113.1",
                    targets,
                ),
                ("--net out --allow 10.9.0.2:2", "203.0.113.2:1 name.test:1"),
                ("", ""),
            ] {
                // Each is a clone of the one before, and inherits none of its access.
                host.clone_of(&format!("{parent} --name vm {flags}"));
                assert_eq!(host.sh("vm", &script), reached, "{flags}");
                host.ok("snapshot create vm s --stop --force");
                parent = "s";
            }
            wait_until("no passt is left", || {
                !run(Command::new("busybox").arg("ps")).contains("--dns-forward")
            });
        });
    }
}
