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

fn ip(line: &str) -> String {
    run(Command::new("ip").args(line.split(' ')))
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
        let free = |vm: &mut Machine| sh(vm, FREE_KIB).parse::<u64>().unwrap();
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

/// Sends a request's head to the metadata service, and returns the status and the body as one line.
fn ask_metadata(vm: &mut Machine, request: &str, header: &str) -> String {
    let head = format!(r"{request} HTTP/1.1\r\n{header}\r\n\r\n");
    sh(vm, &format!("printf '{head}' | nc 169.254.170.2 80 | sed -n '1s/^[^ ]* //;1s/ .*//p;$p'"))
}

#[test]
fn linux_has_its_metadata_two_interfaces_threads_template_statistics_and_keyboard() {
    in_lab(|| {
        let host = Host::new();
        write_initrd(&host);
        let mut vm = start(&host, "first", "");
        for n in 0..2 {
            ip(&format!("tuntap add mm{n} mode tap"));
            ip(&format!("addr add 10.8.{n}.1/24 dev mm{n}"));
            ip(&format!("link set mm{n} up"));
            let interface = json!({"iface_id": format!("n{n}"), "host_dev_name": format!("mm{n}")});
            vm.ok(&format!("PUT /network-interfaces/n{n}"), interface);
        }
        let no_popcnt = json!({"register": "ecx", "bitmap": format!("0b0{}", "x".repeat(23))});
        let leaf = json!({"leaf": "0x1", "subleaf": "0", "flags": 0, "modifiers": [no_popcnt]});
        let source = json!({"kernel_image_path": linux().elf, "initrd_path": "initrd", "boot_args": "quiet"});
        let service =
            json!({"version": "V2", "network_interfaces": ["n1"], "ipv4_address": "169.254.170.2"});
        let balloon =
            json!({"amount_mib": 8, "deflate_on_oom": false, "stats_polling_interval_s": 1});
        for (path, body) in [
            ("machine-config", json!({"vcpu_count": 2, "mem_size_mib": 256, "smt": true})),
            ("boot-source", source),
            ("cpu-config", json!({"cpuid_modifiers": [leaf]})),
            ("entropy", json!({"rate_limiter": {"bandwidth": {"size": 4096, "refill_time": 100}}})),
            ("balloon", balloon),
            ("mmds/config", service),
            ("mmds", json!({"latest": {"id": "first", "a b": "c"}})),
            ("actions", json!({"action_type": "InstanceStart"})),
        ] {
            vm.ok(&format!("PUT /{path}"), body);
        }
        vm.expect("READY");
        assert_eq!(sh(&mut vm, "cat /sys/devices/system/cpu/cpu0/topology/core_cpus_list"), "0-1");
        assert_eq!(sh(&mut vm, "grep -ow 'popcnt\\|sse4_2' /proc/cpuinfo"), "sse4_2 sse4_2");
        assert_eq!(sh(&mut vm, "head -c 20000 /dev/hwrng | wc -c"), "20000");
        sh(
            &mut vm,
            "for n in 0 1; do ip addr add 10.8.$n.2/24 dev eth$n; ip link set eth$n up; done",
        );
        sh(&mut vm, "ip route add 169.254.170.2 dev eth1");

        let works = |vm: &mut Machine, id: &str| {
            let pings = "for n in 0 1; do ping -c 1 -W 99 10.8.$n.1 >/dev/null; echo $?; done";
            assert_eq!(sh(vm, pings), "0 0");
            let answer =
                ask_metadata(vm, "PUT /latest/api/token", "X-metadata-token-ttl-seconds: 600");
            let token = format!("X-metadata-token: {}", answer.strip_prefix("200 ").unwrap());
            assert_eq!(ask_metadata(vm, "GET /latest/id", &token), format!("200 {id}"));
            wait_until("the statistics are current", || {
                let figures = vm.call("GET /balloon/statistics", Value::Null).1;
                figures["actual_mib"] == 8 && figures["total_memory"].as_u64() > Some(150 << 20)
            });
            token
        };
        let token = works(&mut vm, "first");
        assert_eq!(ask_metadata(&mut vm, "GET /latest/a%%20b", &token), "200 c");
        // With IPv6 off and no neighbours to confirm, the guest sends nothing by itself.
        sh(&mut vm, "sysctl -w net.ipv6.conf.all.disable_ipv6=1; ip neigh flush dev eth1");
        let on_tap = || fs::read_to_string("/sys/class/net/mm1/statistics/rx_packets").unwrap();
        ip("neigh flush dev mm1");
        let before = on_tap();
        assert!(ask_metadata(&mut vm, "GET /latest/id", "A: b").starts_with("401 "));
        assert_eq!(on_tap(), before);
        vm.snapshot("Full", "s");
        drop(vm);

        let mut clone = start(&host, "second", "");
        clone.load("s.state", "File", "s.memory");
        clone.ok("PUT /mmds", json!({"latest": {"id": "second"}}));
        assert!(ask_metadata(&mut clone, "GET /latest/id", &token).starts_with("401 "));
        works(&mut clone, "second");
        clone.ok("PUT /actions", json!({"action_type": "SendCtrlAltDel"}));
        assert!(clone.process.wait().unwrap().success());
        (0..2).for_each(|n| drop(ip(&format!("link delete mm{n}"))));
    });
}

#[test]
fn huge_pages_come_from_the_hosts_pool() {
    in_lab(|| {
        let (host, pool) = (Host::new(), "/sys/kernel/mm/hugepages/hugepages-2048kB");
        let mut vm = start(&host, "first", "");
        vm.ok("PATCH /machine-config", json!({"mem_size_mib": 32, "huge_pages": "2M"}));
        let source = json!({"kernel_image_path": witness(), "boot_args": "witness.heap=6"});
        vm.ok("PUT /boot-source", source);
        let (_, refusal) = vm.call("PUT /actions", json!({"action_type": "InstanceStart"}));
        assert_has(refusal.text("fault_message"), "huge");
        fs::write(format!("{pool}/nr_hugepages"), "16").unwrap();
        vm.ok("PUT /actions", json!({"action_type": "InstanceStart"}));
        vm.expect("READY");
        assert_eq!(vm.ask("v"), "OK 1");
        let free = fs::read_to_string(format!("{pool}/free_hugepages")).unwrap();
        assert!(free.trim().parse::<u32>().unwrap() <= 16 - 3, "{free}");
        vm.snapshot("Full", "s");
        assert_eq!(fs::metadata(host.path("s.memory")).unwrap().len(), 32 << 20);
        drop(vm);
        fs::write(format!("{pool}/nr_hugepages"), "0").unwrap();
    });
}
