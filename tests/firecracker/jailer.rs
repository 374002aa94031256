//! `mvm jailer`. It needs root, so its tests run in the lab.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::process::Command;

use serde_json::{Value, json};

use super::api::vmm_of;
use super::client::Machine;
use crate::support::*;

const USER: u32 = 1234;
const FLAGS: &str = "--exec-file firecracker --uid 1234 --gid 1234 --chroot-base-dir jails";

/// A host with links named as Firecracker's two programs.
fn host_with_links() -> Host {
    let host = Host::new();
    ["firecracker", "jailer"].iter().for_each(|name| symlink(MVM, host.path(name)).unwrap());
    fs::create_dir(host.path("jails")).unwrap();
    host
}

#[test]
fn a_vm_and_its_snapshot_work_in_a_jail_that_has_all_that_was_asked_for() {
    in_lab(|| {
        let host = host_with_links();
        let ip = |line: &str| run(Command::new("ip").args(line.split(' ')));
        ip("netns add jail");
        let limits = "--cgroup-version 2 --cgroup pids.max=99 --resource-limit no-file=512";
        let namespaces = "--netns /run/netns/jail --new-pid-ns";
        let start = |id: &str, flags: &str| {
            let root = format!("jails/firecracker/{id}/root");
            let mut command = Command::new(host.path("jailer"));
            command
                .args(format!("--id {id} {FLAGS} {flags}").split_whitespace())
                .current_dir(host.path(""));
            (Machine::spawn(command, host.path(&format!("{root}/run/firecracker.socket"))), root)
        };
        // An earlier VM with this id has left a link in the place of the pid.
        fs::create_dir_all(host.path("jails/firecracker/a/root")).unwrap();
        symlink("kernel", host.path("jails/firecracker/a/root/firecracker.pid")).unwrap();
        let (mut vm, root) = start("a", &format!("{limits} {namespaces}"));
        let pid = fs::read_to_string(host.path(&format!("{root}/firecracker.pid"))).unwrap();
        assert!(!host.path(&format!("{root}/kernel")).exists());
        assert_has(&host.fails(&format!("jailer --id a {FLAGS}")), "a VM with this id is running");
        fs::copy(witness(), host.path(&format!("{root}/kernel"))).unwrap();
        assert_eq!(vm.call("GET /", Value::Null).1["id"], "a");
        assert_eq!(vm.call("PUT /boot-source", json!({"kernel_image_path": witness()})).0, 400);
        vm.boot("/kernel");
        assert_eq!(vm.ask("w"), "OK 1");

        for pid in [pid.parse().unwrap(), vmm_of(pid.parse().unwrap())] {
            let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
            for line in
                ["Uid:\t1234\t1234\t1234", "Gid:\t1234\t1234\t1234", "CapEff:\t0000000000000000"]
            {
                assert_has(&read("status"), line);
            }
            assert_eq!(read("cgroup"), "0::/firecracker/a\n");
            let space = |path: String| fs::metadata(path).unwrap().ino();
            assert_eq!(space(format!("/proc/{pid}/ns/net")), space("/run/netns/jail".to_owned()));
            assert_ne!(space(format!("/proc/{pid}/ns/pid")), space("/proc/1/ns/pid".to_owned()));
            assert!(fs::metadata(format!("/proc/{pid}/root/etc/passwd")).is_err());
            let limits = read("limits");
            let files = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
            assert_eq!(files.split_whitespace().nth(4), Some("512"));
        }
        assert_eq!(fs::read_to_string("/sys/fs/cgroup/firecracker/a/pids.max").unwrap(), "99\n");

        vm.snapshot("Full", "s");
        let (mut clone, other) = start("b", "");
        for file in ["s.state", "s.memory"] {
            let target = host.path(&format!("{other}/{file}"));
            fs::copy(host.path(&format!("{root}/{file}")), &target).unwrap();
            chown(target, Some(USER), None).unwrap();
        }
        clone.load("s.state", "File", "s.memory");
        assert_eq!(clone.ask("v"), "OK 2");
        let (mut limited, root) = start("c", "--resource-limit fsize=1000000");
        fs::copy(witness(), host.path(&format!("{root}/kernel"))).unwrap();
        limited.boot("/kernel");
        assert_eq!(limited.ask("v"), "OK 1");
        vm.type_line("q");
        wait_until("it has ended", || !is_alive(pid.parse().unwrap()));
        ip("netns delete jail");
    });
}

#[test]
fn bad_flags_and_a_link_that_an_earlier_vm_has_left_are_refused() {
    in_lab(|| {
        let host = host_with_links();
        for flags in ["--id ../a", "--id a --cgroup ../x.y=1", "--id a --resource-limit nproc=1"] {
            host.exits(2, &format!("jailer {FLAGS} {flags}"));
        }
        fs::create_dir_all(host.path("jails/firecracker/old/root")).unwrap();
        fs::create_dir(host.path("outside")).unwrap();
        symlink(host.path("outside"), host.path("jails/firecracker/old/root/dev")).unwrap();
        for (flags, cause) in [
            ("--id a --netns absent", "cannot join the network namespace absent"),
            ("--id a --cgroup-version 2 --cgroup none.max=1", "none"),
            ("--id old", "remove the old jail"),
        ] {
            assert_has(&host.fails(&format!("jailer {FLAGS} {flags}")), cause);
        }
        assert_eq!(files(&host.path("outside")), [""; 0].map(std::path::PathBuf::from));
    });
}
