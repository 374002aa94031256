//! The freeze of a guest's processes around a capture or a commit, and what a capture leaves out.

use std::collections::HashSet;
use std::fs;
use std::os::unix::net::UnixStream;

use mvm_agent::protocol::{PORT, Request, VERSION};
use mvm_vmm::Vmm;
use mvm_wire::{Channel, Fd, frame};
use regex::bytes::Regex;

use crate::support::*;

#[test]
fn no_process_runs_in_a_clone_before_it_has_its_identity_and_the_parent_always_thaws() {
    with_linux(|| {
        let (host, patience) = (Host::with_booted(), Host::timeout_flags());
        host.clone_of("booted --name parent");
        // The second watcher shares a cgroup of the guest's own with the main command.
        host.background("parent", "exec probe watch > /tmp/first");
        host.background(
            "parent",
            "cd /sys/fs/cgroup; mkdir own idle; echo 1 > idle/cgroup.freeze; \
         echo 0 > own/cgroup.procs; echo 1 > own/cgroup.procs; exec probe watch > /tmp/second",
        );
        // Waits until both watchers have noticed this VM, and gives what they saw first.
        let first_sight = |vm: &str, lines: usize| {
            let script = format!(
                "for f in /tmp/first /tmp/second; do \
             until test $(cat $f | wc -l) -ge {lines}; do sleep 0.5; done; tail -n 1 $f; done; cat {BOOT_ID}"
            );
            let seen = host.sh(vm, &script);
            let boot_id = seen.lines().last().unwrap().to_owned();
            assert_eq!(seen, format!("{vm} {boot_id}\n{vm} {boot_id}\n{boot_id}"));
            boot_id
        };
        let parent_id = first_sight("parent", 1);
        let mut boot_ids = HashSet::from([parent_id.clone()]);
        let mut check = |vm: &str, lines| assert!(boot_ids.insert(first_sight(vm, lines)), "{vm}");

        host.ok("snapshot create parent s");
        host.clone_of("s --name restored");
        check("restored", 2);
        host.clone_of("s --replace restored");
        check("restored", 2);
        host.ok("stop restored");
        host.ok(&format!("fork parent --name forked {patience}"));
        check("forked", 2);
        // The freeze that the guest made for itself stays, and so does its right to mount a procfs.
        host.sh(
            "forked",
            "grep 1 /sys/fs/cgroup/idle/cgroup.freeze; unshare -Urpf --mount-proc true",
        );
        host.ok("stop forked");
        let timeout = TIMEOUT.as_secs();
        host.ok(&format!(
            "pool create p --snapshot s --size 1 --wait --timeout {timeout} -- sh -c \
         'until test $(cat /tmp/first /tmp/second | wc -l) = 4; do sleep 0.5; done'"
        ));
        assert_eq!(host.json(&format!("pool take p --name taken {patience}"))["from_pool"], true);
        host.ok("pool rm p");
        check("taken", 3);
        host.ok("stop taken");

        // A daemon that dies, or whose capture fails, closes this connection with no other word.
        let (ours, theirs) = UnixStream::pair().unwrap();
        let vmm = Vmm::new(host.path("home/run/vms/parent/control.sock"));
        vmm.connect(Fd::new(theirs), PORT, frame::encode(VERSION, &Request::Quiesce).unwrap())
            .unwrap();
        Channel::new(ours, VERSION).answer::<()>().unwrap();
        let is_served = format!("wget -qO- localhost; cat {BOOT_ID}");
        assert_eq!(host.sh("parent", &is_served), format!("hello\n{parent_id}"));

        // Here the daemon is gone before the freeze begins.
        host.sh("parent", "echo 'echo in the hook; sleep 1' > /tmp/pre-snapshot");
        let mut create = host.spawn("snapshot create parent abandoned");
        wait_until("the hook runs", || host.serial_log("parent").contains("in the hook"));
        signal(host.daemon_pid(), SIGKILL);
        create.wait().unwrap();
        assert_eq!(host.sh("parent", &is_served), format!("hello\n{parent_id}"));
    });
}

#[test]
fn a_commit_holds_one_instant_of_a_guest_that_writes() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        // The image's 10 MiB lie between these two files in the export.
        host.background(
            "vm",
            "n=0; while :; do n=$((n + 1)); echo first=$n. 1<> /a; echo last=$n. 1<> /z; sleep 0.02; done",
        );
        host.sh("vm", "until test -s /z; do sleep 0.5; done");
        host.ok("image commit vm committed");
        export_map(&host, "committed", "disk", &host.path("disk"));
        let disk = fs::read(host.path("disk")).unwrap();
        let [first, last] = ["first", "last"].map(|name| {
            let found = Regex::new(&format!(r"{name}=(\d+)\.\n")).unwrap().captures(&disk).unwrap();
            str::from_utf8(&found[1]).unwrap().parse::<u32>().unwrap()
        });
        assert!(first == last || first == last + 1, "{first} and {last}");
        host.sh("vm", &format!("while grep -q ={last}'\\.' /z; do sleep 0.5; done"));
    });
}

#[test]
fn what_a_guest_has_freed_is_in_no_snapshot() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        fs::write(host.path("copied"), "marker-of-cp\n".repeat(5000)).unwrap();
        host.ok("cp copied vm:/tmp/copied");
        let mut exec = host.command("exec -i -e SECRET=marker-of-env vm cat");
        fs::write(host.path("input"), "marker-of-stdin\n".repeat(5000)).unwrap();
        run(exec.stdin(fs::File::open(host.path("input")).unwrap()));
        // The last file is written on one CPU and deleted on the other.
        host.sh(
            "vm",
            "mark() { yes marker-of-$1 | head -c $2; }; mark kept 100 > /kept; \
             mark disk 300000 > /synced; sync; mark cache 300000 > /cached; mark tmpfs 300000 > /dev/shm/f; \
             mark heap 100000 | sort > /dev/null; rm /tmp/copied /synced /cached /dev/shm/f; \
             m=marker-of taskset 2 sh -c 'echo $m-batch > /dev/shm/f'; taskset 1 rm /dev/shm/f; \
             sync; sleep 0.2",
        );
        // The journal has not yet committed this deletion.
        host.sh("vm", "yes marker-of-late | head -c 300000 > /late; sync; rm /late; sleep 0.2");
        host.ok("snapshot create vm s --stop");

        let (marker, mut found) = (Regex::new("marker-of-[a-z]+").unwrap(), HashSet::new());
        for map in ["memory", "disk1"] {
            export_map(&host, "s", map, &host.path(map));
            // The disk is 10 GiB long, and nearly all holes.
            let file = fs::File::open(host.path(map)).unwrap();
            for run in mvm_vmm::PageSet::with_data_in(&file).unwrap().runs(u32::MAX) {
                let mut bytes = vec![0; run.bytes()];
                let offset = u64::from(run.first) * 4096;
                std::os::unix::fs::FileExt::read_exact_at(&file, &mut bytes, offset).unwrap();
                let words =
                    marker.find_iter(&bytes).map(|it| it.as_bytes().escape_ascii().to_string());
                found.extend(words);
            }
        }
        found.retain(|word| !"marker-of-kept".starts_with(word) || word == "marker-of-kept");
        assert_eq!(Vec::from_iter(found), ["marker-of-kept"]);
    });
}
