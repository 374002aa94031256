//! Limits, the balloon and CPU templates, as Linux meets them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use crate::support::*;

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

/// A limit only ever makes work take longer, so these bounds hold on a machine of any speed.
#[test]
fn limits_slow_a_guests_disk_and_ports_and_its_clones_keep_them() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name parent");
        host.ok("update parent --disk-bandwidth 512K:64K --net-bandwidth 256K:64K --disk-ops 900");
        host.ok("update parent --disk-ops none");
        host.sh("parent", "dd if=/dev/zero of=/dev/shm/z bs=1M count=2; ln -s /dev/shm/z /www/z");
        host.ok("snapshot create parent s --stop");
        let vm = host.clone_of("s --name vm -p 0:80");
        let limits = serde_json::json!({
            "disk_bytes": {"per_second": 512 << 10, "burst": 64 << 10},
            "net_bytes": {"per_second": 256 << 10, "burst": 64 << 10},
        });
        assert_eq!(host.inspect("vm")["limits"], limits);

        let download = seconds(|| {
            let port = u16::try_from(vm["ports"][0].number("host")).unwrap();
            let (mut socket, mut reply) =
                (TcpStream::connect(("127.0.0.1", port)).unwrap(), Vec::new());
            socket.write_all(b"GET /z HTTP/1.0\r\n\r\n").unwrap();
            assert!(socket.read_to_end(&mut reply).unwrap() > 2 << 20);
        });
        let read = || {
            seconds(|| {
                drop(host.sh("vm", "dd if=/dev/vda of=/dev/null bs=64k count=64 iflag=direct"))
            })
        };
        let limited = read();
        host.ok("update vm --disk-bandwidth none --disk-ops 8:1");
        let counted = read();
        println!(
            "each should take 8 s: {download:.2} s for 2 MiB at 256K, {limited:.2} s for 4 MiB at 512K, {counted:.2} s for 64 reads at 8"
        );
        assert!(download > 6.7 && limited > 7.7 && counted > 7.8);
    });
}

#[test]
fn a_guest_that_frees_200_mib_gives_it_back_and_its_snapshots_leave_it_out() {
    const MIB: u64 = 1 << 20;
    with_linux(|| {
        let host = Host::with_booted();
        let fill =
            "mount -o remount,size=250m /dev/shm; cat $(yes /blob | head -n 25) > /dev/shm/f";
        let free = |vm: &str| {
            let pid = host.inspect(vm).number("pid");
            let full = pss(pid);
            host.sh(vm, "rm /dev/shm/f");
            wait_until("it is given back", || pss(pid) + 150 * MIB < full);
            println!("{vm}: from {} MiB to {} MiB", full / MIB, pss(pid) / MIB);
        };
        let holding_data = |snapshot: &str| {
            export_map(&host, snapshot, "memory", &host.path("memory"));
            std::os::unix::fs::MetadataExt::blocks(&host.path("memory").metadata().unwrap()) * 512
        };
        host.json(&format!("run -d busybox --name booted --memory 384 {}", Host::timeout_flags()));
        // The kernel has zeroed all of its memory by now, and that was given back as it went.
        let status = format!("/proc/{}/status", host.inspect("booted").number("pid"));
        let status = std::fs::read_to_string(status).unwrap();
        let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        println!("while it booted, the VMM held up to {peak} KiB");
        // A real CPU can zero all of it between two trims.
        assert!(peak.parse::<u64>().unwrap() << 10 < lab_or(256 * MIB, u64::MAX));
        assert!(pss(host.inspect("booted").number("pid")) < 192 * MIB);
        host.sh("booted", &format!("cp /blob /dev/shm/kept; {fill}"));
        free("booted");
        host.ok("snapshot create booted first --stop");

        // Here the pages are private copies, and an earlier snapshot has them.
        host.clone_of("first --name clone");
        host.sh("clone", fill);
        host.ok("snapshot create clone full");
        free("clone");
        host.ok("snapshot create clone lean");
        let [first, full, lean] = ["first", "full", "lean"].map(holding_data);
        println!("snapshots: {} MiB, {} MiB, {} MiB", first / MIB, full / MIB, lean / MIB);
        assert!(first + 140 * MIB < full && lean + 140 * MIB < full);

        host.ok(&format!("fork clone --name child {}", Host::timeout_flags()));
        host.ok("snapshot create child forked --stop");
        assert!(holding_data("forked") + 140 * MIB < full);
        host.clone_of("forked --name last");
        for vm in ["clone", "last"] {
            host.sh(
                vm,
                "for n in 1 2 3 4; do cp /blob /dev/shm/$n; done; cmp /dev/shm/1 /dev/shm/kept",
            );
        }
    });
}

#[test]
fn a_balloon_takes_memory_from_a_guest_and_gives_it_back() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        let free = || host.sh("vm", FREE_KIB).parse::<u64>().unwrap() >> 10;
        let before = free();
        host.ok("update vm --balloon 64");
        wait_until("it has inflated", || free() + 56 < before);
        host.ok("update vm --balloon 0");
        wait_until("it has deflated", || free() + 16 > before);
        assert_has(&host.fails("update vm --balloon 256"), "smaller than the VM's memory");
    });
}

#[test]
fn a_template_hides_what_lies_above_its_level_from_a_guest_and_its_clones() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name plain");
        host.run_image("busybox --name vm --cpu-template x86-64-v2");
        host.ok("snapshot create vm s --stop");
        host.clone_of("s --name masked");
        let shown = |vm| {
            host.sh(
                vm,
                "grep -m1 ^flags /proc/cpuinfo | tr ' ' '\n' | grep -x 'aes\\|sse4_2' | xargs",
            )
        };
        assert_eq!([shown("plain"), shown("masked")], ["sse4_2 aes", "sse4_2"]);
        // The level has CMPXCHG16B, which a kernel must not use where QEMU emulates it.
        let mentions = host.sh("masked", "grep -w cx16 /proc/cpuinfo | wc -l");
        assert_eq!(mentions, lab_or("0", "1"));
    });
}
