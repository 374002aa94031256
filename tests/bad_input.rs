//! Each mistake gets an error that names its cause, and costs nothing.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::process::Command;

use crate::support::*;

#[test]
fn a_file_that_is_no_kernel_is_refused() {
    needs_kvm!();
    let host = Host::new();
    let (elf, bzimage) = (fs::read(witness()).unwrap(), fs::read(&linux().bzimage).unwrap());
    let mut arm = elf.clone();
    arm[18] = 183;
    for (name, bytes) in [
        ("empty", &[][..]),
        ("text", &[b'x'; 5000]),
        ("short.elf", &elf[..9000]),
        ("short.bz", &bzimage[..1 << 20]),
        ("arm", &arm),
    ] {
        fs::write(host.path(name), bytes).unwrap();
    }
    nix::unistd::mkfifo(&host.path("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for (kernel, cause) in [
        ("empty", "neither an ELF file nor a bzImage"),
        ("text", "neither an ELF file nor a bzImage"),
        ("short.elf", "cut off"),
        ("short.bz", "cut off"),
        ("arm", "not built for x86-64"),
        ("/bin/sh", "a program or a library"),
        ("absent", "No such file"),
        ("fifo", "not a regular file"),
        ("home", "not a regular file"),
    ] {
        let error = host.fails(&format!("run -d --name vm --kernel {kernel}"));
        assert_has(&error, kernel);
        assert_has(&error, cause);
    }
    assert_has(
        &host.fails(&format!("run -d --kernel '{}' --initrd absent", witness())),
        "initramfs",
    );
    assert_eq!(files(&host.path("home/run/vms")).len(), 0);
    host.boot("vm", SMALL);
}

#[test]
fn what_is_past_a_limit_is_refused() {
    needs_kvm!();
    let host = Host::new();
    fs::File::create(host.path("20m")).unwrap().set_len(20 << 20).unwrap();
    fs::File::create(host.path("5g")).unwrap().set_len(5 << 30).unwrap();
    for (flags, cause) in [
        ("--memory 15", "at least 16 MiB"),
        ("--memory 0", "at least 16 MiB"),
        ("--memory 257G", "at most 256 GiB"),
        ("--memory 16 --initrd 20m", "need at least 23 MiB of memory, and the VM has 16"),
        ("--memory 8G --initrd 5g", "the first 2 GiB"),
        ("--cpus 0", "1 to 32 vCPUs"),
        ("--cpus 33", "1 to 32 vCPUs"),
        (&format!("--cmdline {}", "x".repeat(1981)), "at most 1980 bytes"),
    ] {
        assert_has(&host.fails(&format!("run -d --kernel '{}' {flags}", witness())), cause);
    }
    let bzimage = &linux().bzimage;
    assert_has(&host.fails(&format!("run -d --kernel '{bzimage}' --memory 32")), "raise --memory");
    assert_eq!(host.names("ps"), [""; 0]);

    host.boot("vm", SMALL);
    let labels: String = (0..65).map(|n| format!(" --label k{n}=v")).collect();
    assert_has(&host.fails(&format!("snapshot create vm s{labels}")), "at most 64 labels");
    assert_has(&host.fails(&format!("console vm --send {}", "x".repeat(65536))), "64 KiB");
    host.ok("snapshot create vm s");
    for count in [0, 1001] {
        assert_has(
            &host.fails(&format!("snapshot restore s --count {count}")),
            "between 1 and 1000",
        );
    }
}

#[test]
fn names_that_are_taken_unknown_or_paths_are_refused() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm-2", SMALL);
    let id = host.json("snapshot create vm-2 s")["id"].clone();
    for (command, cause) in [
        ("snapshot create vm-2 s --stop", "a snapshot named s already exists"),
        ("snapshot restore s --name vm-2", "a VM named vm-2 already exists"),
        ("snapshot restore s --name vm --count 3", "a VM named vm-2 already exists"),
        (&format!("run -d --name vm-2 --kernel '{}'", witness()), "a VM named vm-2 already exists"),
        ("snapshot create nobody t", "no VM named nobody"),
        ("snapshot restore nothing", "no snapshot nothing"),
        ("snapshot inspect nothing", "no snapshot nothing"),
        ("snapshot rm nothing", "no snapshot nothing"),
        ("snapshot copy nothing --to other", "no snapshot nothing"),
    ] {
        assert_has(&host.fails(command), cause);
    }
    for command in ["inspect", "logs", "console", "pause", "resume", "stop"] {
        assert_has(&host.fails(&format!("{command} nobody")), "no VM named nobody");
    }
    for command in ["snapshot create vm-2", "snapshot restore s --name", "snapshot rm", "stop"] {
        assert_has(&host.exits(2, &format!("{command} ../escape")), "cannot be a path");
        assert_has(
            &host.exits(2, &format!("{command} {}", "x".repeat(65))),
            "at most 64 characters",
        );
    }
    let (status, reply) = host.http("DELETE", "/v1/snapshots/..%2Fmvm-store.json", "");
    assert_eq!((status, reply["error"].text("code")), (400, "invalid"));

    assert_eq!(host.names("ps"), ["vm-2"]);
    assert_eq!(host.ask("vm-2", "v"), "OK 1");
    assert_eq!(host.json("snapshot inspect s")["id"], id);
    assert_ne!(host.json("snapshot create vm-2 s --force")["id"], id);
}

/// Were they passed over, a call that names no key would be stored in the clear.
#[test]
fn the_daemon_refuses_the_flags_that_belong_to_each_call() {
    let host = Host::new();
    for flag in ["--store elsewhere", "--key none", "--no-compression"] {
        assert_has(&host.fails(&format!("serve {flag}")), "config.toml");
    }
}

#[test]
fn a_guest_that_does_not_get_ready_is_explained_and_removed() {
    needs_kvm!();
    let host = Host::new();
    let run = format!("run -d --name vm --kernel '{}' --cmdline witness.heap=1", witness());
    let limit = lab_or("20s", "5s");
    let error = host.exits(1, &format!("{run} --ready-line login: --ready-timeout {limit}"));
    assert_has(&error, &format!("no line matched \"login:\" in {limit}\n  | READY"));
    assert_eq!(host.names("ps"), [""; 0]);
}

#[test]
fn a_store_from_a_newer_version_is_left_alone() {
    needs_kvm!();
    let host = Host::new();
    host.boot("vm", SMALL);
    host.ok("snapshot create vm s");
    fs::write(host.path("home/store/mvm-store.json"), r#"{"format": 2, "more": true}"#).unwrap();
    let before = files(&host.path("home/store")).len();
    for command in [
        "snapshot create vm t --stop",
        "snapshot restore s",
        "snapshot list",
        "snapshot rm s",
        "store stats",
        "store verify",
    ] {
        assert_has(&host.fails(command), "has format 2, and this mvm reads up to 1; upgrade mvm");
    }
    assert_eq!(files(&host.path("home/store")).len(), before);
    assert_eq!(host.ask("vm", "p"), "OK 1");
}

#[test]
fn a_snapshot_from_another_cpu_is_refused_with_the_difference() {
    needs_kvm!();
    let host = Host::new();
    host.snapshot("s", SMALL);
    assert!(host.json("snapshot inspect s")["incompatibility"].is_null());
    for (leaf, register, bits, difference) in [
        (0, 1, 0x20, "its vendor is"),
        // This bit is reserved, so no host has it.
        (1, 3, 1 << 10, "this host lacks the features CPUID 0x1.0 EDX 0x400"),
    ] {
        forge(&host, |state| {
            let entry = state.cpu.cpuid.iter_mut().find(|entry| entry.leaf == leaf).unwrap();
            entry.registers[register] ^= bits;
        });
        assert_has(&host.fails("snapshot restore other"), difference);
        assert_has(host.json("snapshot inspect other").text("incompatibility"), difference);
    }
    assert_eq!(host.names("ps"), [""; 0]);
}

#[test]
fn a_full_disk_fails_the_snapshot_and_nothing_else() {
    in_lab(|| {
        let mut host = Host::new();
        let disk = host.path("disk");
        fs::create_dir(&disk).unwrap();
        let mount = |options| {
            let mut command = Command::new("mount");
            assert!(
                command
                    .args(["-t", "tmpfs", "-o", options, "disk"])
                    .arg(&disk)
                    .status()
                    .unwrap()
                    .success()
            );
        };
        mount("size=2m");
        host.set("MVM_STORE", &disk);
        host.boot("vm", SMALL);

        assert_has(&host.fails("snapshot create vm s --stop"), "No space left on device");
        assert_eq!(files(&disk), [disk.join("mvm-store.json")]);
        assert_eq!(host.ask("vm", "r"), "OK 1");

        mount("remount,size=64m");
        host.ok("snapshot create vm s --stop");
        host.restore("s", "clone");
        assert_eq!(host.ask("clone", "v"), "OK 2");
        assert!(Command::new("umount").arg(&disk).status().unwrap().success());
    });
}

#[test]
fn an_ordinary_user_is_told_what_access_is_missing_and_then_succeeds() {
    in_lab(|| {
        const NOBODY: u32 = 65534;
        let mut host = Host::new();
        chown(host.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
        host.install();
        fs::copy(witness(), host.path("kernel")).unwrap();
        host.user = Some(NOBODY);
        let run = "run -d --name vm --kernel kernel --memory 32 --cmdline witness.heap=4 --ready-line READY";
        let sysctl = |value| fs::write("/proc/sys/vm/unprivileged_userfaultfd", value).unwrap();
        let mode = |path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        let remedies = || String::from_utf8(host.output("doctor").stdout).unwrap();

        assert_has(&host.fails(run), "cannot open /dev/kvm: Permission denied");
        assert_has(&remedies(), "usermod -aG kvm");
        mode("/dev/kvm", 0o666);
        host.ok(run);
        host.ok("snapshot create vm s --stop");

        assert_has(
            &host.fails("snapshot restore s"),
            "cannot use userfaultfd: Operation not permitted",
        );
        assert_has(&remedies(), "/dev/userfaultfd");
        assert_has(&host.fails("health"), "it cannot use userfaultfd");
        host.exits(1, "doctor");
        assert_eq!(host.names("ps"), [""; 0]);

        sysctl("1");
        host.restore("s", "by-sysctl");
        sysctl("0");
        mode("/dev/userfaultfd", 0o666);
        host.restore("s", "by-device");
        host.ok("doctor");
        signal(host.inspect("by-device").number("handler_pid"), SIGKILL);
        assert_eq!([host.ask("by-sysctl", "v"), host.ask("by-device", "v")], ["OK 1"; 2]);
    });
}
