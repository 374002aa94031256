//! 0.1.0 saves a Linux guest that uses every virtio device, and this build restores it.
//!
//! The golden snapshots in `fixtures/snapshots/` are of the witness, which drives no virtio device.
//! A snapshot of Linux is too large to keep there, so this test makes one with the released programs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::thread;

use super::released_programs;
use crate::support::*;

/// Makes the guest's next read of a file go to the block device.
const DROP_CACHES: &str = "sync; echo 3 > /proc/sys/vm/drop_caches";
/// The address at which a guest reaches the host's loopback.
const GATEWAY: &str = "192.0.0.1";

/// Starts a server on loopback that answers each connection's first line in capitals.
fn start_server() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let mut line = String::new();
            BufReader::new(&socket).read_line(&mut line).unwrap();
            socket.write_all(line.to_uppercase().as_bytes()).unwrap();
        }
    });
    address
}

/// Sends `word` to the server through the guest's network device, and returns the answer.
fn round_trip(host: &Host, vm: &str, server: SocketAddr, word: &str) -> String {
    let (port, talk) = (server.port(), format!("echo {word}; head -n 1 > /tmp/answer"));
    host.sh(vm, &format!("nc {GATEWAY} {port} -e sh -c '{talk}'; cat /tmp/answer"))
}

/// A hash of some bytes from the guest's virtio-rng.
fn random_hash(host: &Host, vm: &str) -> String {
    let read = "cat /sys/class/misc/hw_random/rng_current; \
                head -c 4096 /dev/hwrng > /tmp/random; wc -c < /tmp/random";
    assert_eq!(host.sh(vm, read), "virtio_rng.0\n4096");
    host.sh(vm, "md5sum < /tmp/random")
}

fn free_mib(host: &Host, vm: &str) -> u64 {
    host.sh(vm, FREE_KIB).parse::<u64>().unwrap() >> 10
}

#[test]
fn each_virtio_device_in_a_released_snapshot_works_in_a_clone() {
    with_linux(|| {
        let (mut host, server) = (Host::for_images(), start_server());
        fs::create_dir(host.path("files")).unwrap();
        fs::write(host.path("files/imported"), "imported\n").unwrap();
        run(Command::new(mvm_runtime::find_mke2fs().unwrap())
            .args(["-q", "-t", "ext4", "-d", "files", "data.img", "16M"])
            .current_dir(host.path("")));

        // The guest uses each device first, so that no saved queue is as it was at power-on.
        host.program = released_programs().join("mvm");
        host.ok(&format!("image import '{}' busybox", busybox_image()));
        host.run_image(&format!(
            "busybox --name parent --ready-port 80 --disk data.img:/data --allow {server}"
        ));
        let write = "head -c 1000000 /blob > /data/old; echo on the root > /kept";
        host.sh("parent", &format!("{write}; {DROP_CACHES}"));
        assert_eq!(round_trip(&host, "parent", server, "parent"), "PARENT");
        let parents_hash = random_hash(&host, "parent");
        let before = free_mib(&host, "parent");
        host.ok("update parent --balloon 32");
        wait_until("the balloon has inflated", || free_mib(&host, "parent") + 24 < before);
        host.ok("snapshot create parent released --stop");
        host.make_cold();

        host.program = MVM.into();
        host.clone_of(&format!("released --name clone --allow {server}"));

        // Each command goes to the saved agent over vsock. The hostname comes from the mailbox.
        assert_eq!(host.sh("clone", "hostname"), "clone");

        // The read-only image, the root's upper layer and the added disk.
        let read = "head -c 1000000 /blob | cmp - /data/old; cat /kept /data/imported";
        assert_eq!(host.sh("clone", &format!("{DROP_CACHES}; {read}")), "on the root\nimported");
        host.sh("clone", &format!("seq 100000 | tee /new > /data/new; {DROP_CACHES}"));
        host.sh("clone", "seq 100000 | cmp - /data/new; cmp /new /data/new");

        assert_eq!(round_trip(&host, "clone", server, "clone"), "CLONE");

        let hashes = [random_hash(&host, "clone"), random_hash(&host, "clone")];
        assert!(hashes[0] != hashes[1] && !hashes.contains(&parents_hash), "{hashes:?}");

        assert_eq!(host.inspect("clone").number("balloon_bytes"), 32 << 20);
        let before = free_mib(&host, "clone");
        host.ok("update clone --balloon 96");
        wait_until("the balloon has grown", || free_mib(&host, "clone") + 48 < before);
        // This gives back the pages that the parent put in the balloon too.
        host.ok("update clone --balloon 0");
        wait_until("the balloon is empty", || free_mib(&host, "clone") > before + 16);
    });
}
