//! Disks: lazy, private, and saved at one instant with the memory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use crate::support::*;

const DROP_CACHES: &str = "sync; echo 3 > /proc/sys/vm/drop_caches";

#[test]
fn the_image_is_paged_in_as_it_is_read_and_its_pages_in_memory_are_not_stored_again() {
    with_linux(|| {
        let host = Host::with_booted();
        fs::write(host.path("blob"), noise("blob", 8 << 20)).unwrap();
        let sum = run(Command::new("md5sum").arg("blob").current_dir(host.path("")));
        host.clone_of("booted --name vm --no-prefetch");
        host.sh("vm", "md5sum /bin/probe");
        let (before, handler) =
            (host.inspect("vm").number("fetched_bytes"), host.inspect("vm").number("handler_pid"));
        // Only the VMM writes to the guest's cache here, and KVM's dirty log would miss that.
        host.sh("vm", "dd if=/blob of=/dev/null bs=1M count=4");
        let halfway = host.inspect("vm").number("fetched_bytes") - before;
        assert!((4 << 20..7 << 20).contains(&halfway), "{halfway}");
        signal(handler, SIGKILL);
        host.sh("vm", "cat /blob > /dev/null");
        assert!(host.inspect("vm").number("fetched_bytes") > before + (7 << 20));

        let stored = host.json("snapshot create vm s --stop").number("stored_bytes");
        println!("with 8 MiB of the image in its cache, the guest added {stored} bytes");
        assert!(stored < 4 << 20);
        // A snapshot needs neither the image's name nor its store.
        host.ok("snapshot copy s --to elsewhere");
        host.ok("shutdown --discard");
        host.remove("home/store");
        host.clone_of("s --name vm --store elsewhere");
        let script = "reads() { awk '{print $3}' /sys/block/vda/stat; }; cd /; a=$(reads); md5sum blob; echo $((($(reads) - a) / 8192))";
        assert_eq!(
            host.sh("vm", script),
            format!("{sum}0"),
            "it is to come from the guest's cache"
        );
    });
}

#[test]
fn the_root_is_a_private_sparse_disk_that_forgets_deleted_files() {
    with_linux(|| {
        let host = Host::with_booted();
        host.clone_of("booted --name vm");
        let used = |vm: &str| {
            let pid = host.inspect(vm).number("pid");
            open_files(pid, "/overlay-").values().map(|file| file.blocks() * 512).sum::<u64>()
        };
        let gib: f64 = host.sh("vm", "df -k / | awk 'END {print $2 / 1048576}'").parse().unwrap();
        assert!((9.5..10.0).contains(&gib) && used("vm") < 1 << 20);
        // The counter makes each block differ, without the cost of random numbers in the lab.
        host.sh(
            "vm",
            &format!(
                "seq 400000 | cat - /blob > /kept; seq 9 | cat - /blob > /deleted; {DROP_CACHES}"
            ),
        );
        assert!(used("vm") > 18 << 20);
        let sum = host.sh("vm", "md5sum /kept");
        host.ok("snapshot create vm both --stop");

        host.clone_of("both --name vm");
        host.clone_of("both --name sibling");
        host.sh("vm", "rm /deleted; sync");
        host.sh("sibling", "echo mine | dd of=/kept bs=5 seek=1000 conv=notrunc,fsync");
        host.ok("snapshot create vm one --stop");
        let size = |snapshot| {
            export_map(&host, snapshot, "disk1", &host.path("disk"));
            host.path("disk").metadata().unwrap().blocks() * 512
        };
        assert!(size("both") > 18 << 20 && size("one") < size("both") - (7 << 20));
        host.clone_of("one --name vm");
        assert_eq!(host.sh("vm", &format!("{DROP_CACHES}; test ! -e /deleted; md5sum /kept")), sum);
        assert_ne!(
            host.sh("sibling", &format!("{DROP_CACHES}; test -e /deleted; md5sum /kept")),
            sum
        );
    });
}

#[test]
fn an_added_disk_is_saved_whole_under_writes_and_its_file_never_changes() {
    with_linux(|| {
        let host = Host::with_booted();
        fs::create_dir(host.path("files")).unwrap();
        fs::write(host.path("files/hello"), "hello").unwrap();
        let tool = |name| Command::new(mvm_runtime::find_mke2fs().unwrap().with_file_name(name));
        run(tool("mke2fs")
            .args(["-q", "-t", "ext4", "-b", "1024", "-d", "files", "data.img", "32M"])
            .current_dir(host.path("")));
        let original = fs::read(host.path("data.img")).unwrap();
        host.run_image(
            "busybox --name vm --disk-size 16 --disk data.img:/data --disk data.img:/fixed:ro",
        );
        assert_eq!(host.sh("vm", "cat /data/hello /fixed/hello; touch /fixed/x || echo -n ' ro'; cat /blob /blob /blob > /big || echo ' full'; rm /big"), "hellohello ro full");

        let writer = "n=0; until test -e /stop; do n=$((n + 1)); seq $n $((n + 3000)) > /data/$n; \
                      test $((n % 3)) = 0 && rm /data/$((n - 1)) && sync; done; touch /stopped";
        host.background("vm", writer);
        wait_until("it is at work", || {
            host.sh("vm", "ls /data | wc -l").parse::<u32>().unwrap() > 8
        });
        host.ok("snapshot create vm s");
        host.sh(
            "vm",
            "touch /stop; until test -e /stopped; do sleep 0.1; done; rm /data/[0-9]*; sync",
        );
        host.ok("stop vm");

        host.clone_of("s --name vm");
        host.sh(
            "vm",
            &format!("touch /stop; until test -e /stopped; do sleep 0.1; done; {DROP_CACHES}"),
        );
        host.sh("vm", "cd /data; test -e 1; for n in [0-9]*; do seq $n $((n + 3000)) | cmp - $n; done; cd /; umount /data");
        host.ok("snapshot create vm unmounted --stop");
        export_map(&host, "unmounted", "disk2", &host.path("saved.img"));
        run(tool("e2fsck").arg("-fn").arg(host.path("saved.img")));
        assert!(fs::read(host.path("data.img")).unwrap() == original);
    });
}
