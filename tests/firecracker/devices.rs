//! `mvm firecracker`, with Linux and every device.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use mvm_linux::{Initramfs, Kernel};
use serde_json::{Value, json};

use super::api::start;
use super::client::Machine;
use crate::support::*;

const INIT: &str = "#!/bin/busybox sh
/bin/busybox mkdir -p /proc /sys /dev; /bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
stty -echo; echo READY; while read -r line; do echo = $(eval \"$line\" 2>&1); done
";
const MODULES: &[&str] = &[
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_rng",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
];

fn write_initrd(host: &Host) {
    let mut archive = Initramfs::with_busybox(INIT).unwrap();
    archive.add("probe", fs::read(probe()).unwrap());
    let kernel = Kernel::at(linux().bzimage.as_ref()).unwrap();
    archive.add_modules("modules", kernel.modules(MODULES).unwrap());
    archive.write_to(File::create(host.path("initrd")).unwrap()).unwrap();
}

fn sh(vm: &mut Machine, line: &str) -> String {
    vm.type_line(line);
    vm.expect("=")[1..].trim().to_owned()
}

#[test]
fn linux_has_its_drives_network_vsock_entropy_and_balloon_before_and_after_a_snapshot() {
    in_lab(|| {
        let host = Host::new();
        write_initrd(&host);
        for (name, bytes) in [
            ("root", vec![0; 8192]),
            ("data", b"data\n".repeat(512)),
            ("more", b"more\n".repeat(1024)),
        ] {
            fs::write(host.path(name), bytes).unwrap();
        }
        let ip = |line: &str| run(Command::new("ip").args(line.split(' ')));
        for line in ["tuntap add fc0 mode tap", "addr add 10.9.0.1/24 dev fc0", "link set fc0 up"] {
            ip(line);
        }
        let config = json!({
            "boot-source": {"kernel_image_path": linux().elf, "initrd_path": "initrd", "boot_args": "quiet -- word"},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 256},
            "drives": [
                {"drive_id": "data", "path_on_host": "data", "is_root_device": false, "is_read_only": true},
                {"drive_id": "root", "path_on_host": "root", "is_root_device": true, "cache_type": "Writeback"},
            ],
            "network-interfaces": [{"iface_id": "eth0", "host_dev_name": "fc0", "guest_mac": "06:00:AC:10:00:02"}],
            "vsock": {"guest_cid": 7, "uds_path": "v.sock"},
            "balloon": {"amount_mib": 0, "deflate_on_oom": false},
            "entropy": {},
            "metrics": {"metrics_path": "metrics"},
            "mmds-config": null,
        });
        fs::write(host.path("vm.json"), format!("\u{feff}{config:#}").replace('\n', "\r\n"))
            .unwrap();
        let mut vm = start(&host, "first", "--config-file vm.json");
        vm.expect("READY");
        assert!(sh(&mut vm, "cat /proc/cmdline").ends_with("quiet root=/dev/vda rw -- word"));
        let facts = "cat /sys/block/vd?/ro /sys/class/net/eth0/address /sys/class/misc/hw_random/rng_current";
        assert_eq!(sh(&mut vm, facts), "0 1 06:00:ac:10:00:02 virtio_rng.0");
        sh(&mut vm, "ip addr add 10.9.0.2/24 dev eth0; ip link set eth0 up");

        let calls = UnixListener::bind(host.path("v.sock_52")).unwrap();
        let works = |vm: &mut Machine, word: &str| {
            sh(vm, &format!("echo {word} | dd of=/dev/vda conv=fsync"));
            assert!(fs::read(host.path("root")).unwrap().starts_with(word.as_bytes()));
            assert_eq!(sh(vm, "ping -c 1 -W 99 10.9.0.1 > /dev/null; echo $?"), "0");

            // The guest calls the host, and then echoes one connection.
            vm.type_line("/probe relay");
            let (mut called, mut greeting) = (calls.accept().unwrap().0, String::new());
            called.read_to_string(&mut greeting).unwrap();
            let mut socket = UnixStream::connect(host.path("v.sock")).unwrap();
            write!(socket, "CONNECT 53\n{word}\n").unwrap();
            let lines: Vec<_> = BufReader::new(socket).lines().map(Result::unwrap).collect();
            assert!(
                greeting == "from 7" && lines[0].starts_with("OK ") && lines[1..] == [word],
                "{lines:?}"
            );
            assert_eq!(vm.expect("="), "=");
        };
        works(&mut vm, "before");

        vm.ok("PATCH /drives/data", json!({"drive_id": "data", "path_on_host": "more"}));
        wait_until("it has its new size", || sh(&mut vm, "cat /sys/block/vdb/size") == "10");
        assert_eq!(sh(&mut vm, "head -n 1 /dev/vdb"), "more");
        let free = |vm: &mut Machine| {
            sh(vm, "awk '/MemFree/ { print $2 }' /proc/meminfo").parse::<u64>().unwrap()
        };
        let before = free(&mut vm);
        vm.ok("PATCH /balloon", json!({"amount_mib": 32}));
        wait_until("it has inflated", || free(&mut vm) + 30_000 < before);
        let limiter = json!({"ops": {"size": 500, "refill_time": 100}});
        vm.ok(
            "PATCH /network-interfaces/eth0",
            json!({"iface_id": "eth0", "rx_rate_limiter": limiter}),
        );
        vm.ok("PUT /actions", json!({"action_type": "FlushMetrics"}));
        let metrics = fs::read_to_string(host.path("metrics")).unwrap();
        let lines: Vec<Value> =
            metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let total = |part: &str, field: &str| {
            lines.iter().map(|line| line[part].number(field)).sum::<u64>()
        };
        assert!(
            total("block_root", "write_bytes") == 4096 && total("net", "tx_packets_count") > 1,
            "{metrics}"
        );

        vm.snapshot("Full", "s");
        let config = vm.call("GET /vm/config", Value::Null);
        vm.type_line("reboot -f");
        assert!(vm.process.wait().unwrap().success());
        let mut clone = start(&host, "second", "");
        clone.load("s.state", "File", "s.memory");
        assert_eq!(clone.call("GET /vm/config", Value::Null), config);
        works(&mut clone, "after");
        drop(clone);
        ip("link delete fc0");
    });
}
