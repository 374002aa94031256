//! Import, export and the page-fault protocol, against a stand-in.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::support::*;

const MIB: usize = 1 << 20;
const SIZE: usize = 16 * MIB;
const FILES: &str = "--firecracker-state state --firecracker-memory memory";

/// Bytes that pass for a state file of Firecracker's.
pub fn state(seed: &str) -> Vec<u8> {
    let state = noise(seed, 5000);
    let sum = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Redis, &state);
    [state, sum.to_le_bytes().to_vec()].concat()
}

/// Imports the snapshot `s`, and returns its memory.
fn import(host: &Host) -> Vec<u8> {
    let mut memory = noise("memory", SIZE);
    memory[5 * MIB + 4096..9 * MIB].fill(0);
    fs::write(host.path("state"), state("full"))
        .and(fs::write(host.path("memory"), &memory))
        .unwrap();
    assert_eq!(host.exits(0, &format!("snapshot import s {FILES}")), "");
    memory
}

pub fn start_serving(host: &Host, arguments: &str) -> Child {
    let mut server = host
        .spawn(&format!("--json snapshot serve {arguments} --socket uffd.sock --state-out served"));
    wait_until("it listens", || {
        host.path("uffd.sock").exists() || server.try_wait().unwrap().is_some()
    });
    server
}

pub fn summary(server: Child) -> Value {
    let output = server.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

struct Peer(Child);

impl Peer {
    fn start(host: &Host, bytes: usize, page_size: usize, field: &str) -> Self {
        let mut command = Command::new(peer());
        command.args(["uffd.sock", &bytes.to_string(), &page_size.to_string(), field]);
        Self(
            command
                .current_dir(host.path(""))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    fn send(&mut self, line: &str) {
        // It may have been ended already.
        let _ = writeln!(self.0.stdin.as_mut().unwrap(), "{line}");
    }

    fn ask(&mut self, line: &str) {
        self.send(line);
        let answer = BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next();
        assert_eq!(answer.unwrap().unwrap(), "done");
    }

    fn memory(&mut self, host: &Host) -> Vec<u8> {
        self.ask("dump dump");
        fs::read(host.path("dump")).unwrap()
    }

    fn was_killed(mut self) -> bool {
        wait_until("it has ended", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().signal() == Some(9)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn export_gives_the_files_back_and_a_diff_is_laid_over_its_parent() {
    let host = Host::new();
    let mut memory = import(&host);
    let exported = |name: &str| {
        host.ok(&format!(
            "snapshot export {name} --firecracker-state a --firecracker-memory b --force"
        ));
        ["a", "b"].map(|file| fs::read(host.path(file)).unwrap())
    };
    assert!(exported("s") == [state("full"), memory.clone()]);

    let diff = File::create(host.path("memory")).unwrap();
    for (at, page) in
        [(4096, noise("new", 4096)), (MIB, vec![0; 4096]), (6 * MIB, noise("more", 8192))]
    {
        diff.set_len(SIZE as u64).and(diff.write_all_at(&page, at as u64)).unwrap();
        memory[at..at + page.len()].copy_from_slice(&page);
    }
    fs::write(host.path("state"), state("diff")).unwrap();
    assert!(
        host.json(&format!("snapshot import d {FILES} --parent s")).number("stored_bytes")
            < 64 << 10
    );
    assert!(exported("d") == [state("diff"), memory]);
    let details = host.json("snapshot inspect d");
    assert!(
        details["firecracker"] == true
            && details["parent"] == host.json("snapshot inspect s")["id"]
    );
    assert_has(&host.exits(0, &format!("snapshot import orphan {FILES}")), "a diff needs --parent");

    fs::write(host.path("short"), vec![1; MIB])
        .and(fs::write(host.path("cut"), &state("x")[..99]))
        .unwrap();
    for (line, cause) in [
        ("import x --firecracker-state memory --firecracker-memory state", "no state file"),
        ("import x --firecracker-state cut --firecracker-memory memory", "is damaged"),
        ("import x --firecracker-state state --firecracker-memory cut", "whole MiB"),
        (
            "import x --firecracker-state state --firecracker-memory short --parent s",
            "and the parent 16 MiB",
        ),
        ("export s --firecracker-state new --firecracker-memory b", "it exists"),
        ("serve s --socket state --state-out new", "no socket"),
        ("serve s --socket new --state-out b", "it exists"),
        ("serve s --socket new --state-out home/../new", "a path each"),
        ("export s --firecracker-state new --firecracker-memory home/../new", "a file each"),
        ("restore s", "see `mvm snapshot serve`"),
    ] {
        assert_has(&host.fails(&format!("snapshot {line}")), cause);
    }
    assert!(host.names("snapshot list") == ["s", "d", "orphan"] && !host.path("new").exists());
    for line in ["import x", "import f x --parent s", &format!("import f x {FILES}"), "export s"] {
        host.exits(2, &format!("snapshot {line}"));
    }
}

#[test]
fn each_vm_reads_the_snapshot_but_for_what_it_has_removed_and_the_server_ends_with_the_last() {
    let host = Host::on(&Bucket::new());
    let memory = import(&host);
    let server = start_serving(&host, "s");
    assert!(fs::read(host.path("served")).unwrap() == state("full"));
    drop(mvm_wire::connect(&host.path("uffd.sock")).unwrap());
    let [mut first, mut second, mut third] =
        ["page_size", "page_size_kib", "none"].map(|field| Peer::start(&host, SIZE, 4096, field));

    let (start, end, mut expected) = (7 * MIB, 10 * MIB + 4096, memory.clone());
    expected[start..end].fill(0);
    first.ask(&format!("race {start} {end}"));
    second.ask(&format!("touch {} {end}", 10 * MIB));
    second.ask(&format!("remove {start} {end}"));
    assert!(first.memory(&host) == expected && second.memory(&host) == expected);
    // The server would end if this one had not come yet.
    third.ask("touch 0 4096");
    drop((first, second));
    assert!(third.memory(&host) == memory);
    drop(third);
    assert_eq!(summary(server).number("vms"), 3);
    assert!(!host.path("uffd.sock").exists());
}

#[test]
fn a_page_that_is_removed_while_it_is_fetched_stays_zero() {
    let bucket = Bucket::new();
    let (memory, proxy) = (import(&Host::on(&bucket)), Proxy::new(&bucket));
    let host = Host::on(&proxy.bucket);
    let server = start_serving(&host, "s --no-prefetch");
    let mut peer = Peer::start(&host, SIZE, 4096, "page_size");
    proxy.hold_request_with("/packs/");
    peer.ask("begin");
    proxy.wait_until_reached();
    peer.ask("remove 0 65536");
    proxy.release();
    peer.ask("touch 65536 1048576");
    assert!(peer.memory(&host) == [&[0; 65536], &memory[65536..]].concat());
    drop(peer);
    summary(server);
}

#[test]
fn a_recording_is_fetched_ahead_on_another_host_in_few_requests() {
    let bucket = Bucket::new();
    let [builder, host] = [(); 2].map(|()| Host::on(&bucket));
    let memory = import(&builder);
    let run = |host: &Host, flags: &str| {
        let (server, mut peer) = (
            start_serving(host, &format!("s {flags}")),
            Peer::start(host, SIZE, 4096, "page_size"),
        );
        (0..16).for_each(|mib| peer.ask(&format!("touch {} {}", mib * MIB, mib * MIB + 8192)));
        drop(peer);
        summary(server)
    };
    let recorded = run(&builder, "--record");
    assert_eq!(recorded.number("recorded_pages"), 32);
    let replayed = run(&host, "");
    assert!(
        replayed.number("fetched_bytes") * 2 < recorded.number("fetched_bytes"),
        "{replayed} {recorded}"
    );

    let (server, mut peer) =
        (start_serving(&host, "s --keep"), Peer::start(&host, SIZE, 4096, "page_size"));
    assert!(peer.memory(&host) == memory);
    signal(server.id().into(), Signal::SIGTERM);
    assert!(peer.was_killed() && summary(server)["failed"] == 0);
}

#[test]
fn a_vm_that_cannot_be_served_is_ended_with_the_cause() {
    let host = Host::new();
    import(&host);
    flip_a_bit(&files(&host.path("home/store/packs"))[0]);
    for (bytes, cause) in [(2 * SIZE, "is its state another's?"), (SIZE, "is damaged")] {
        let (server, mut peer) =
            (start_serving(&host, "s"), Peer::start(&host, bytes, 4096, "page_size"));
        peer.send("dump dump");
        let output = server.wait_with_output().unwrap();
        assert!(peer.was_killed() && output.status.code() == Some(1));
        assert_has(&String::from_utf8_lossy(&output.stderr), cause);
    }
}

#[test]
fn huge_pages_are_served_removed_and_recorded_whole() {
    in_lab(|| {
        let host = Host::new();
        let mut memory = import(&host);
        memory[2 * MIB..4 * MIB].fill(0);
        fs::write("/proc/sys/vm/nr_hugepages", "10").unwrap();
        for flags in ["--record", ""] {
            let server = start_serving(&host, &format!("s {flags}"));
            let mut peer = Peer::start(&host, SIZE, 2 * MIB, "page_size_kib");
            peer.ask(&format!("touch 0 {}", 6 * MIB));
            peer.ask(&format!("remove {} {}", 2 * MIB, 4 * MIB));
            assert!(peer.memory(&host) == memory);
            drop(peer);
            assert_eq!(
                summary(server)["recorded_pages"].as_u64(),
                (!flags.is_empty()).then_some(4096)
            );
        }
        fs::write("/proc/sys/vm/nr_hugepages", "0").unwrap();
    });
}
