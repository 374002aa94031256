//! What a clone has for itself, and the hooks around a snapshot.

use std::collections::HashSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, Instant, UNIX_EPOCH};

use crate::support::*;

/// The guest's wall clock is ahead of the host's by between these, in milliseconds.
fn clock_error(host: &Host, vm: &str) -> (f64, f64) {
    let mut clock =
        host.command(&format!("exec -i {vm} probe clock")).stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(clock.stdout.take().unwrap()).lines();
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1000.0;
    let (mut least, mut most, mut rounds) = (f64::MIN, f64::MAX, 0);
    wait_until("a round trip is short enough to tell", || {
        let before = now();
        writeln!(clock.stdin.as_mut().unwrap()).unwrap();
        let guest = lines.next().unwrap().unwrap().parse::<f64>().unwrap() / 1000.0;
        (least, most) = (least.max(guest - now()), most.min(guest - before));
        rounds += 1;
        rounds >= 20 && most - least < 40.0
    });
    clock.wait().unwrap();
    (least, most)
}

#[test]
fn ten_clones_each_have_their_own_randomness_and_name_and_the_right_time() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name parent");
        host.sh("parent", "! grep -qw 'rdrand\\|rdseed' /proc/cpuinfo");
        host.sh(
            "parent",
            "echo 'head -c 16 /dev/urandom | xxd -p > /tmp/first' > /tmp/post-restore",
        );
        // Without VMGenID's driver, only the agent can make them differ.
        assert_has(&host.sh("parent", "dmesg"), "crng reseeded due to virtual machine fork");
        host.sh("parent", "cd /sys/bus/platform/drivers/vmgenid; echo MVM* > unbind");
        assert_eq!(
            host.sh(
                "parent",
                "cat /sys/class/misc/hw_random/rng_current; head -c 99 /dev/hwrng | wc -c"
            ),
            "virtio_rng.0\n99"
        );
        host.sh("parent", &format!("cat {BOOT_ID}"));
        host.ok("snapshot create parent s --stop");

        // One at a time, as the lab's one CPU would otherwise decide how long a round trip takes.
        let (mut first_reads, mut boot_ids) = (HashSet::new(), HashSet::new());
        for name in (1..=10).map(|number| format!("clone-{number}")) {
            host.clone_of(&format!("s --name {name}"));
            let seen = host.sh(&name, "hostname; cat /etc/hostname; hostname -i; cat /tmp/first");
            let (names, first) = seen.rsplit_once('\n').unwrap();
            assert_eq!(names, format!("{name}\n{name}\n127.0.1.1"));
            assert!(first.len() == 32 && first_reads.insert(first.to_owned()));
            assert!(boot_ids.insert(host.ok(&format!("exec {name} cat {BOOT_ID}"))));
            let (least, most) = clock_error(&host, &name);
            println!("{name}: its clock is ahead by {least:.1} to {most:.1} ms");
            assert!(-1000.0 < least && most < 1000.0);
            host.ok(&format!("stop {name}"));
        }
    });
}

#[test]
fn on_both_clock_sources_the_wall_clock_is_set_and_uptime_does_not_leap() {
    with_linux(|| {
        const SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        let host = Host::with_booted();
        let uptime = |vm| host.sh(vm, "cut -d ' ' -f 1 /proc/uptime").parse::<f64>().unwrap();
        for source in ["kvm-clock", "tsc"] {
            host.clone_of("booted --name vm");
            assert_eq!(host.sh("vm", &format!("echo {source} > {SOURCE}; cat {SOURCE}")), source);
            let (began, before) = (Instant::now(), uptime("vm"));
            host.ok("snapshot create vm s --stop --force");
            let gap = Duration::from_secs(3);
            std::thread::sleep(gap);

            host.clone_of("s --name vm");
            let passed = uptime("vm") - before;
            assert!(0.0 < passed && passed < (began.elapsed() - gap).as_secs_f64());
            let (least, most) = clock_error(&host, "vm");
            println!("on {source}, the clock is ahead by {least:.1} to {most:.1} ms");
            assert!(-100.0 < least && most < 100.0);
            assert_eq!(host.sh("vm", &format!("cat {SOURCE}")), source);
            host.ok("stop vm");
        }
    });
}

#[test]
fn a_pause_past_the_watchdogs_limit_leaves_the_kernels_log_clean() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        // A CPU counts as locked up after twice this many seconds.
        host.sh(
            "vm",
            "echo 5 > /proc/sys/kernel/watchdog_thresh; grep 1 /proc/sys/kernel/soft_watchdog",
        );
        host.background("vm", "while :; do :; done");
        host.ok("pause vm");
        std::thread::sleep(Duration::from_secs(14));
        host.ok("resume vm");
        let log = host.sh("vm", "sleep 2; dmesg");
        assert!(
            log.contains("Linux version")
                && !log.contains("lockup")
                && !log.contains("detected stall"),
            "{log}"
        );
    });
}

#[test]
fn metadata_reaches_one_vm_and_no_log_snapshot_or_clone() {
    with_linux(|| {
        let host = Host::with_booted();
        let secret = [b"\xef\xbb\xbf\r\n\0", &noise("secret", (64 << 10) - 6)[..]].concat();
        fs::write(host.path("secret"), &secret).unwrap();
        host.clone_of("booted --name vm --metadata secret");
        // Reading it would leave copies in the guest. So a process only keeps it open, and reads it
        // through that descriptor after the snapshot.
        host.background(
            "vm",
            "exec 3< /run/mvm/metadata; touch /tmp/open; until test -e /tmp/go; do sleep 0.1; done; wc -c <&3 > /tmp/size",
        );
        host.sh("vm", "until test -e /tmp/open; do sleep 0.1; done");
        host.ok("snapshot create vm s");
        assert_eq!(
            host.sh(
                "vm",
                "touch /tmp/go; until test -s /tmp/size; do sleep 0.1; done; cat /tmp/size"
            ),
            "65536"
        );
        assert!(host.output("exec -u app vm cat /run/mvm/metadata").stdout == secret);

        export_map(&host, "s", "memory", &host.path("memory"));
        let pieces: Vec<String> = secret[6..]
            .chunks_exact(32)
            .step_by(50)
            .map(|piece| piece.iter().map(|byte| format!("\\x{byte:02x}")).collect())
            .collect();
        let any_piece = regex::bytes::Regex::new(&format!("(?-u){}", pieces.join("|"))).unwrap();
        let holds_secret =
            |path: &std::path::Path| path.is_file() && any_piece.is_match(&data_of(path));
        assert!(holds_secret(&host.path("secret")) && !holds_secret(&host.path("memory")));
        assert!(!files(&host.path("home/run")).iter().any(|path| holds_secret(path)));
        assert!(
            !fs::read_to_string(host.path("home/run/vms/vm/record.json"))
                .unwrap()
                .contains("77u/DQoA")
        );

        host.clone_of("s --name plain");
        assert_eq!(host.sh("plain", "wc -c < /run/mvm/metadata"), "0");
        fs::write(host.path("other"), "other").unwrap();
        let mut restore = host.command(&format!(
            "snapshot restore s --name other --metadata - {}",
            Host::timeout_flags()
        ));
        run(restore.stdin(fs::File::open(host.path("other")).unwrap()));
        assert_eq!(host.sh("other", "cat /run/mvm/metadata"), "other");

        fs::write(host.path("secret"), [&secret[..], b"!"].concat()).unwrap();
        assert_has(&host.fails("snapshot restore s --metadata secret"), "limited to 64 KiB");
    });
}

#[test]
fn hooks_run_in_order_and_a_failure_aborts_what_they_are_for() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        host.sh("vm", "cd /tmp; for hook in pre-snapshot post-snapshot post-restore; do echo \"sleep 0.5; echo $hook \\$(hostname) >> /tmp/log\" > $hook; done");
        host.ok("snapshot create vm s");
        host.clone_of("s --name clone");
        assert_eq!(host.sh("vm", "cat /tmp/log"), "pre-snapshot vm\npost-snapshot vm");
        assert_eq!(host.sh("clone", "cat /tmp/log"), "pre-snapshot vm\npost-restore clone");
        host.ok("stop clone");

        for hook in ["pre-snapshot", "post-snapshot"] {
            host.sh(
                "vm",
                &format!(
                    "rm /tmp/p*; echo 'echo first; echo no way > /dev/stderr; exit 3' > /tmp/{hook}"
                ),
            );
            let cause = format!("the {hook} hook failed: it exited with status 3 (no way)");
            assert_has(&host.fails("snapshot create vm failed"), &cause);
            assert_eq!(host.names("snapshot list"), ["booted", "s"]);
        }
        assert_eq!(host.json("store stats").number("unused_bytes"), 0);
        assert_has(&host.serial_log("vm"), "first\nno way\n");

        host.sh("vm", "rm /tmp/p*; echo 'sleep 1000' > /tmp/post-restore");
        host.ok("snapshot create vm slow --stop");
        let error = host.fails("snapshot restore slow --hook-timeout 1s --ready-timeout 4m");
        assert_has(&error, "the post-restore hook failed: it did not end in 1 s");
        // The hook's time is not for an agent that has yet to answer.
        let error = host.exits(1, "snapshot restore booted --ready-timeout 1ms --hook-timeout 4m");
        assert_has(&error, "its agent did not answer in 1ms");
        assert_eq!(host.names("ps"), [""; 0]);
    });
}
