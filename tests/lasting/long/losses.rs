//! What is left of a VM after a power cut, and after the loss of its host.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;

use mvm_linux::Kernel;

use crate::lasting::cut_power;
use crate::support::*;

/// The ioctl `EXT4_IOC_SHUTDOWN`, with the flag that writes out neither data nor the journal.
const DROP_UNSYNCED: &str = r#"perl -e 'open(my $home, "<", "home"); my $flags = pack("L", 2); ioctl($home, 0x8004587d, $flags) or die $!'"#;

#[test]
fn what_a_guest_has_synced_outlasts_a_file_system_that_loses_all_else() {
    in_lab(|| {
        let host = Host::with_booted();
        for module in Kernel::find().unwrap().modules(&["loop", "crc32c_generic", "ext4"]).unwrap()
        {
            fs::write(host.path("module.ko"), module.bytes).unwrap();
            run(Command::new("busybox").arg("insmod").arg(host.path("module.ko")));
        }
        let sh =
            |script: &str| run(Command::new("sh").args(["-ec", script]).current_dir(host.path("")));
        // With this commit interval, only a sync makes anything durable.
        let mount = "mount -o loop,commit=3600 disk home";
        host.ok("shutdown");
        sh(&format!(
            "mv home old; mkdir home; truncate -s 2G disk; mkfs.ext4 -q disk; {mount}; cp -aL old/. home; sync -f home"
        ));
        host.ok("volume create data --size 64M");
        sh("mkdir folder; echo folder > folder/file");
        host.run_image("busybox --name booted -v data:/data -v ./folder:/f:ro");
        host.sh("booted", "echo root > /file; echo volume > /data/file; sync");
        host.clone_of("booted --name sleeper");
        host.sh("sleeper", "echo memory > /dev/shm/file; echo unsynced > /file");
        host.ok("sleep sleeper");
        host.clone_of("booted --name clone");
        host.sh("clone", "echo clone > /file; sync");

        fs::write(host.path("home/control"), "not synced").unwrap();
        sh(DROP_UNSYNCED);
        cut_power(&host);
        sh(&format!("until umount home; do sleep 1; done; {mount}; test ! -s home/control"));

        host.ok("start booted");
        assert_eq!(host.sh("booted", "cat /file /data/file /f/file"), "root\nvolume\nfolder");
        host.ok("stop booted");
        host.ok("start clone");
        assert_eq!(host.sh("clone", "cat /file"), "clone");
        assert_eq!(host.sh("sleeper", "cat /dev/shm/file /file"), "memory\nunsynced");
        host.ok("shutdown --discard");
        sh("umount --lazy home");
    });
}

#[test]
fn a_running_vms_volume_is_saved_at_intervals_and_outlasts_its_host() {
    with_linux(|| {
        let (lost, mut other) = (Host::with_booted(), Host::for_images());
        other.set("MVM_STORE", lost.path("home/store"));
        lost.configure("volume_save_interval = '2s'");
        lost.ok("volume create data --size 64M");
        lost.run_image("busybox --name vm -v data:/data");
        let saved = || other.json("volume inspect data").text("saved").to_owned();
        // The second save from now on has begun after the guest's sync.
        let wait_for_checkpoint = || {
            for _ in 0..2 {
                let before = saved();
                wait_until("it is saved", || {
                    lost.sh("vm", "echo >> /data/more; sync");
                    saved() != before
                });
            }
        };
        lost.sh("vm", "head -c 3000000 /blob > /data/big; echo 1 > /data/log; sync");
        wait_for_checkpoint();
        // Neither a capture nor a new daemon takes writes away from the next checkpoint.
        lost.sh("vm", "echo 2 >> /data/log; sync");
        lost.ok("snapshot create vm s");
        signal(lost.daemon_pid(), SIGKILL);
        lost.sh("vm", "echo 3 >> /data/log; sync");
        wait_for_checkpoint();
        cut_power(&lost);

        other.ok("volume unlock data");
        other.run_image("busybox --name vm -v data:/data");
        let check = "head -c 3000000 /blob | cmp - /data/big; cat /data/log";
        assert_eq!(other.sh("vm", check), "1\n2\n3");

        // The end of its time to live costs a volume nothing, synced or not.
        other.sh("vm", "echo 4 >> /data/log");
        other.ok("update vm --ttl 1s");
        wait_until("it is gone", || other.names("ps").is_empty());
        other.run_image("busybox --name vm -v data:/data:ro");
        assert_eq!(other.sh("vm", check), "1\n2\n3\n4");
    });
}

#[test]
fn a_stop_keeps_unsynced_writes_while_the_attached_caller_does_not_read() {
    with_linux(|| {
        let (host, flags) = (Host::with_booted(), Host::timeout_flags());
        host.ok("volume create data --size 64M");
        let script = "sysctl vm.dirty_writeback_centisecs=0; echo kept >/data/file; yes";
        let run = format!("run busybox --memory 256 {flags} -v data:/data");
        let mut stalled = host.spawn(&format!("{run} --name vm -- sh -c '{script}'"));
        let mut output = BufReader::new(stalled.stdout.take().unwrap()).lines();
        assert!(output.any(|line| line.unwrap() == "y"));
        host.ok("stop vm");
        stalled.kill().and_then(|()| stalled.wait()).unwrap();
        assert_eq!(host.ok(&format!("{run} -- cat /data/file")), "kept\n");
    });
}

#[test]
fn a_capture_trims_the_root_once_ext4_may_have_forgotten_its_discards() {
    with_linux(|| {
        let host = Host::with_booted();
        host.run_image("busybox --name vm --disk-size 64");
        // This is what a forgotten discard leaves: data in a block that no file has.
        let leave_data = || {
            host.sh(
                "vm",
                "mknod /dev/shm/d b $(tr : ' ' < /sys/block/vdb/dev); mv /dev/shm/d /dev/layer; \
                           echo forgotten | dd of=/dev/layer bs=1M seek=60 conv=fsync",
            )
        };
        let is_in_snapshot = || {
            host.ok("snapshot create vm s --force");
            export_map(&host, "s", "disk1", &host.path("disk"));
            fs::read(host.path("disk")).unwrap()[60 << 20..].starts_with(b"forgotten")
        };
        leave_data();
        assert!(is_in_snapshot(), "an ordinary capture is to trim nothing");
        signal(host.inspect("vm").number("pid"), SIGKILL);
        // This boots on the files too, and ends in good order.
        host.ok("cp vm:/etc/passwd passwd");
        host.ok("start vm");
        assert!(!is_in_snapshot());

        host.sh("vm", "fallocate -l 45M /filler; sync; rm /filler; sync");
        leave_data();
        assert!(!is_in_snapshot());
    });
}
