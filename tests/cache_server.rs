//! The shared cache on `mvm cache-server`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::firecracker::pages::state;
use crate::support::*;

const PASSWORD: &str = "only-for-tests";

struct Server {
    process: Child,
    address: SocketAddr,
}

impl Server {
    fn start(host: &Host, address: SocketAddr, memory_mib: u64) -> Self {
        let line = format!(
            "cache-server --listen {address} --dir {} --memory {memory_mib}",
            address.port()
        );
        let mut command = host.command(&format!("{line} --password-file password"));
        let mut process = command.stderr(Stdio::inherit()).spawn().unwrap();
        wait_until("it listens", || {
            assert_eq!(process.try_wait().unwrap(), None);
            TcpStream::connect(address).is_ok()
        });
        Self { process, address }
    }

    /// Sends commands, and returns the lines of their replies.
    fn ask(&self, commands: &[&[&str]]) -> Vec<String> {
        let mut socket = TcpStream::connect(self.address).unwrap();
        for words in commands {
            write!(socket, "*{}\r\n", words.len()).unwrap();
            words.iter().for_each(|it| write!(socket, "${}\r\n{it}\r\n", it.len()).unwrap());
        }
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        BufReader::new(socket).lines().map(Result::unwrap).collect()
    }

    fn counter(&self, name: &str) -> u64 {
        let lines = self.ask(&[&["AUTH", PASSWORD], &["INFO"]]);
        lines
            .iter()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok())
            .unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

struct Fleet {
    servers: Vec<Server>,
    /// The host on which the servers run.
    machine: Host,
    proxy: HttpProxy,
    /// How many bytes of packs have been asked of S3.
    read_from_s3: Arc<AtomicU64>,
}

impl Fleet {
    fn new(count: usize, memory_mib: u64) -> Self {
        let (machine, proxy) = (Host::new(), HttpProxy::new(&Bucket::new()));
        fs::write(machine.path("password"), format!("\u{feff}{PASSWORD}\r\n")).unwrap();
        let servers = (0..count).map(|_| Server::start(&machine, free_address(), memory_mib));
        let read_from_s3 = Arc::new(AtomicU64::new(0));
        let counted = read_from_s3.clone();
        proxy.set_rule(move |request| {
            if request.line().starts_with("GET") && request.line().contains("/packs/") {
                let range = request.header("range").unwrap().strip_prefix("bytes=").unwrap();
                let (first, last) = range.split_once('-').unwrap();
                let [first, last] = [first, last].map(|it| it.parse::<u64>().unwrap());
                counted.fetch_add(last + 1 - first, Relaxed);
            }
            ProxyAction::Pass
        });
        Self { servers: servers.collect(), machine, proxy, read_from_s3 }
    }

    fn host(&self, settings: &str) -> Host {
        let urls = self.servers.iter().map(|it| format!("redis://:{PASSWORD}@{}", it.address));
        let host = Host::on(&self.proxy.bucket);
        host.configure(&format!("shared_cache = {:?}\n{settings}", Vec::from_iter(urls)));
        host
    }

    /// How many bytes of packs a new host reads from S3 during `work`.
    fn cost_of(&self, work: impl FnOnce(&Host)) -> u64 {
        let (host, before) = (self.host(""), self.read_from_s3.load(Relaxed));
        work(&host);
        self.read_from_s3.load(Relaxed) - before
    }
}

/// Makes a snapshot that does not compress.
fn import_noise(host: &Host, name: &str, mib: u64) {
    fs::write(host.path("memory"), noise(name, (mib << 20).try_into().unwrap())).unwrap();
    fs::write(host.path("state"), state(name)).unwrap();
    host.ok(&format!(
        "snapshot import {name} --firecracker-state state --firecracker-memory memory"
    ));
}

#[test]
fn a_primed_snapshot_needs_no_chunk_from_s3_and_loads_the_servers_evenly() {
    needs_kvm!();
    let fleet = Fleet::new(8, 8);
    let builder = fleet.host("prime_shared_cache = true");
    builder.snapshot("s", SMALL);
    let restore = || {
        fleet.cost_of(|host| {
            host.restore("s", "vm");
            assert_eq!(host.ask("vm", "v"), "OK 2");
        })
    };
    let loads = || fleet.servers.iter().map(|it| it.counter("keyspace_hits")).collect::<Vec<_>>();
    assert_eq!(restore(), 0);
    builder.record("s", "r");
    let before = loads();
    assert_eq!(restore(), 0);
    let added = Vec::from_iter(loads().iter().zip(before).map(|(now, then)| now - then));
    let (most, total) = (added.iter().max().unwrap(), added.iter().sum::<u64>());
    println!("loads: {added:?}");
    assert!(total > 0 && most * 8 * 100 <= total * 125, "{added:?}");

    let builder = fleet.host("");
    builder.boot("other", TINY);
    builder.ask("other", "w");
    builder.ok("snapshot create other unprimed");
    assert!(fleet.cost_of(|host| drop(host.ok("snapshot pull unprimed"))) > 1 << 20);
}

#[test]
fn it_needs_its_password_lists_no_keys_and_refuses_sizes_that_cannot_work() {
    let fleet = Fleet::new(5, 4);
    let set = ["SET", "k", "value", "EX", "60"];
    let replies = fleet.servers[0].ask(&[
        &set,
        &["AUTH", "wrong"],
        &["AUTH", PASSWORD],
        &["KEYS", "*"],
        &set,
        &["GETRANGE", "k", "0", "2"],
    ]);
    let words = Vec::from_iter(replies.iter().map(|it| it.split(' ').next().unwrap()));
    assert_eq!(words, ["-NOAUTH", "-WRONGPASS", "+OK", "-ERR", "+OK", "$3", "val"]);
    let host = Host::on(&fleet.proxy.bucket);
    let urls = fleet.servers.iter().map(|it| format!("redis://:wrong@{}", it.address));
    host.configure(&format!("shared_cache = {:?}", Vec::from_iter(urls)));
    import_noise(&host, "s", 1);
    assert_has(&host.exits(0, "snapshot pull s"), "(its password was refused)");
    let in_use = format!("--dir {}", fleet.servers[0].address.port());
    for (flags, cause) in [
        ("--dir new --memory 1G --disk 100", "--disk must be at least 1024 MiB"),
        ("--dir unmounted/new --memory 4", "No such file"),
        ("--dir password --memory 8", "cannot use password"),
        (&in_use, "another server has it"),
    ] {
        assert_has(&fleet.machine.fails(&format!("cache-server --listen 0 {flags}")), cause);
    }
}

mod long {
    use super::*;

    #[test]
    fn five_times_the_memory_comes_from_flash_after_a_crash_and_after_a_scan() {
        const MEMORY_MIB: u64 = 8;
        let mut fleet = Fleet::new(5, MEMORY_MIB);
        // With their parity, the first is five times the servers' memory, and the second 1.5 times their flash.
        let [hot, scan] = [("hot", 20), ("scan", 60)].map(|(name, factor)| {
            import_noise(&fleet.host(""), name, factor * MEMORY_MIB);
            (factor * MEMORY_MIB) << 20
        });
        let pull = |fleet: &Fleet, name: &str| {
            let bytes = fleet.cost_of(|host| drop(host.ok(&format!("snapshot pull {name}"))));
            println!("{name}: {bytes} bytes from S3");
            bytes
        };
        assert!(pull(&fleet, "hot") >= hot);
        assert!(pull(&fleet, "hot") < hot / 100);
        for server in &fleet.servers {
            assert!(server.counter("used_memory") <= MEMORY_MIB << 20);
            assert!(server.counter("flash_hits") * 2 > server.counter("keyspace_hits"));
        }

        let address = fleet.servers.remove(0).address;
        fleet.servers.push(Server::start(&fleet.machine, address, MEMORY_MIB));
        assert!(pull(&fleet, "hot") < hot / 100);
        let [hits, misses] =
            ["keyspace_hits", "keyspace_misses"].map(|it| fleet.servers[4].counter(it));
        assert!(misses * 100 < hits, "the restarted server had {hits} hits and {misses} misses");

        assert!(pull(&fleet, "scan") >= scan);
        assert!(pull(&fleet, "hot") < hot / 100);
    }
}
