//! The home in which one seed runs: a real daemon and page handler, with the fake as their VMM.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use mvm_api::Shutdown;
use mvm_wire::Process;

use super::journal::{self, Entry, Event, FaultPlan, PLAN_FILE, STATE_FILE, Span};
use super::schedule::{AGENT_SNAPSHOTS, SNAPSHOTS, Schedule};
use crate::support::*;

const FAKE_VMM: &str = "fake-vmm";

/// The programs and the store that all seeds start from. The real VMM makes the snapshots, once.
pub struct Template(Host);

impl Template {
    pub fn new() -> Self {
        let mut host = Host::new();
        for (plain, with_agent) in SNAPSHOTS.into_iter().zip(AGENT_SNAPSHOTS) {
            host.snapshot(plain, TINY);
            let original = forge_with_agent(&host, plain, with_agent);
            fs::write(host.path(STATE_FILE), original.encode()).unwrap();
        }
        host.ok("shutdown --discard");
        // The seeds must not be blamed for a lease that was written here.
        leases(&host).iter().for_each(|lease| fs::remove_file(lease).unwrap());
        let fake = Path::new(MVM).with_file_name("examples").join(FAKE_VMM);
        assert!(
            fake.exists(),
            "`cargo test --test` builds no examples; add `--example {FAKE_VMM}`"
        );
        // The copies are on the same file system as each seed's folder, so hard links reach them.
        host.install();
        run(Command::new("cp").arg(fake).arg(host.path(FAKE_VMM)));
        Self(host)
    }

    /// Makes a host whose `mvm-vmm` is the fake.
    pub fn instantiate(&self, seed: u64, schedule: &Schedule) -> Host {
        let (template, mut host) = (&self.0, Host::new());
        for (from, to) in [
            ("mvm", "mvm"),
            ("mvm-uffd-handler", "mvm-uffd-handler"),
            (FAKE_VMM, "mvm-vmm"),
            (STATE_FILE, STATE_FILE),
        ] {
            fs::hard_link(template.path(from), host.path(to)).unwrap();
        }
        host.program = host.path("mvm");
        // Other tests may fill the machine's memory, which must not pause or refuse these VMs.
        let spares = schedule.spare_vmms;
        host.configure(&format!("confine = false\nmemory_guard = false\nspare_vmms = {spares}"));
        // A store never changes a file in place, so the seeds can share its files.
        run(Command::new("cp").arg("-al").arg(template.path("home/store")).arg(host.path("home")));
        let plan = FaultPlan { seed, failures_per_mille: schedule.failures_per_mille };
        fs::write(host.path(PLAN_FILE), serde_json::to_vec(&plan).unwrap()).unwrap();
        fs::write(host.path("tokens"), Served::TOKEN).unwrap();
        host
    }
}

/// A loopback address that no other test uses, so every socket that listens on it is this run's.
pub fn private_address() -> Ipv4Addr {
    static RUNS: AtomicU8 = AtomicU8::new(0);
    let [.., high, low] = process::id().to_be_bytes();
    Ipv4Addr::new(127, high | 0x80, low, RUNS.fetch_add(1, Relaxed) % 250 + 2)
}

/// An `mvm serve` that the test can kill and start again. It is killed when this is dropped.
pub struct Daemon<'a> {
    host: &'a Host,
    address: Ipv4Addr,
    child: Child,
    /// The lease files that existed when a daemon was killed. Those of the daemon stay until they expire.
    pub orphaned_leases: BTreeSet<PathBuf>,
}

impl<'a> Daemon<'a> {
    /// Starts a daemon that also listens on a TCP port of `address`, and waits until it answers.
    pub fn start(host: &'a Host, address: Ipv4Addr) -> Self {
        Self { host, address, child: spawn(host, address), orphaned_leases: BTreeSet::new() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn kill_and_restart(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "the daemon has ended by itself");
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
        self.orphaned_leases.extend(leases(self.host));
        self.start_again();
    }

    /// Ends the daemon in good order. It is told to keep its VMs, so that it hides none that leaked.
    pub fn shut_down(&mut self) {
        let request = Shutdown { keep_vms: true, discard: false };
        self.host.client().call(|mvm| mvm.shut_down(&request)).unwrap();
        assert!(self.child.wait().unwrap().success());
    }

    pub fn start_again(&mut self) {
        // A child that the old daemon had forked shares the home's lock until it calls `exec`.
        let lock = File::open(self.host.path("home/run/mvm.lock")).unwrap();
        lock.lock().and_then(|()| lock.unlock()).unwrap();
        self.child = spawn(self.host, self.address);
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.host.path("serve.log")).unwrap_or_default());
        }
    }
}

fn spawn(host: &Host, address: Ipv4Addr) -> Child {
    let log = File::options().append(true).create(true).open(host.path("serve.log")).unwrap();
    let mut command = host.command(&format!("serve --listen {address}:0 --token-file tokens"));
    let mut child = command.stdout(Stdio::null()).stderr(log).spawn().unwrap();
    let client = host.client();
    wait_until("the daemon answers", || {
        let log = || fs::read_to_string(host.path("serve.log")).unwrap();
        assert_eq!(child.try_wait().unwrap(), None, "the daemon did not start: {}", log());
        client.call(|mvm| mvm.get_server()).is_ok()
    });
    child
}

/// Kills one of this host's fake VMMs, and writes that to the journal. Any other process is left alone.
pub fn kill_vmm(host: &Host, pid: u32) {
    let Ok(process) = Process::open(pid) else { return };
    let own = host.path("mvm-vmm").canonicalize().unwrap();
    if fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program == own) {
        let began = journal::now();
        process.kill().unwrap();
        wait_until("the VMM is dead", || process.has_ended());
        let span = Span { began, ended: journal::now() };
        journal::append(&host.path(""), Entry { span, pid, event: Event::Died }).unwrap();
    }
}

pub fn leases(host: &Host) -> BTreeSet<PathBuf> {
    files(&host.path("home/store/leases")).into_iter().collect()
}

/// Counts the TCP sockets that listen on `address`.
pub fn listeners_on(address: Ipv4Addr) -> usize {
    const LISTEN: &str = "0A";
    let prefix = format!("{:08X}:", u32::from_ne_bytes(address.octets()));
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    // The table can repeat a row while other sockets come and go.
    let own = rows.filter(|row| row[1].starts_with(&prefix) && row[3] == LISTEN);
    own.map(|row| row[1]).collect::<BTreeSet<_>>().len()
}
