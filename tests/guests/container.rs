//! What an image expects of a container runtime, and what it may do there without harm to mvm.

use std::fs;
use std::io::{self, Write};
use std::net::TcpStream;

use crate::support::*;

#[test]
fn a_clone_has_a_containers_processes_settings_and_kernel_modules() {
    with_linux(|| {
        let host = Host::with_booted();
        let vm = host.clone_of("booted --name vm -p 0:81 -p 127.0.0.1:0:82");
        assert_eq!(
            host.sh("vm", "cat /proc/1/comm /proc/self/cgroup; echo $PPID"),
            "httpd\n0::/\n0"
        );
        let watches = host.sh("vm", "cat /proc/sys/fs/inotify/max_user_watches");
        assert!(watches.parse::<u32>().unwrap() >= 65536);

        host.ok("exec -u app vm -- sh -ec 'httpd -p 81; httpd -p $(hostname -i):82'");
        for port in vm["ports"].as_array().unwrap() {
            let port = u16::try_from(port.number("host")).unwrap();
            let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
            socket.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
            assert_has(&io::read_to_string(socket).unwrap(), "hello");
        }

        let script = "loaded() { cut -d ' ' -f 1 /proc/modules | grep -x 'bridge\\|veth\\|tun\\|loop' | sort | xargs; }; \
                      loaded; ip link add br0 type bridge; ip link add type veth; tunctl -t tap0 > /dev/null; \
                      losetup -f /blob; cmp -n 4096 /blob /dev/loop0; loaded";
        assert_eq!(host.sh("vm", script), "\nbridge loop tun veth");
    });
}

#[test]
fn the_agent_needs_nothing_that_the_workload_can_hide_remove_or_kill() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        host.sh(
            "vm",
            "rm -rf /run/*; until test -e /run/mvm/metadata; do sleep 0.1; done; \
             mount -t tmpfs none /run; until test -p /run/mvm/fork; do sleep 0.1; done; \
             umount /run; mount -t tmpfs none /run; kill -9 -1 || true; \
             ip link set eth0 name renamed; umount -l /sys /proc; rm /dev/null /dev/urandom /dev/vd*",
        );
        fs::write(host.path("metadata"), "mine").unwrap();
        host.ok(&format!(
            "fork vm --name child --metadata metadata --net out {}",
            Host::timeout_flags()
        ));
        let script =
            "hostname; cat /etc/hostname /run/mvm/metadata; ip route | grep -o ' renamed' | uniq";
        assert_eq!(host.sh("child", script), "child\nchild\nmine renamed");
    });
}
