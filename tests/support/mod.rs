//! What the end-to-end tests share: homes to run `mvm` in, test guests, servers, proxies that inject
//! faults, and helpers for waiting and for looking at processes and files.

mod client;
mod fixtures;
mod forge;
mod host;
mod http;
mod images;
mod lab;
mod minio;
mod proxy;
mod small_disk;
mod valkey;

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use nix::sys::signal::Signal::{self, SIGKILL};
use nix::unistd::Pid;
use serde_json::Value;

pub use self::client::{Connection, Reply, Served};
pub use self::fixtures::{
    build, describe, interrupts, linux, peer, probe, pvh_guest, server_guest, web, witness,
};
pub use self::forge::{forge, forge_with_agent, saved_state, spawn_vmm};
pub use self::host::{Host, MVM, SMALL, STANDARD, TINY, Workload};
pub use self::http::{HttpProxy, ProxyAction, serve};
pub use self::images::{BOOT_ID, busybox_image, busybox_layers, export_map};
pub(crate) use self::lab::{in_lab, lab_or, needs_kvm, scaled, with_linux};
pub use self::minio::Bucket;
pub use self::proxy::Proxy;
pub use self::small_disk::SmallDisk;
pub use self::valkey::Valkey;

/// How long a test waits for anything. It is enough for any step in the lab on a busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(240);

/// A command that prints a Linux guest's free memory in KiB. `/proc/meminfo` leaves out the free pages on
/// each CPU's own list, which can be several MiB, and which a balloon takes first.
pub const FREE_KIB: &str =
    "awk '/pages free|count:/ { pages += $NF } END { print pages * 4 }' /proc/zoneinfo";

/// Polls `condition` until it holds. `what` completes the message "gave up waiting until ...".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < TIMEOUT, "gave up waiting until {what}");
        // The lab has one CPU, so frequent polls would slow down the work that is awaited.
        sleep(Duration::from_millis(lab_or(100, 5)));
    }
}

/// Parses the name of a VM, a snapshot or a pool, for a call through the typed client.
pub fn api_name(text: &str) -> mvm_api::Name {
    text.parse().unwrap()
}

/// Fails unless `text` contains `part`.
#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// Runs a program that must succeed, and returns its output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Bytes that neither compress nor repeat.
pub fn noise(seed: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// A process's proportional set size, in bytes.
pub fn pss(pid: u64) -> u64 {
    memory_figure(pid, "Pss:")
}

/// Reads the line of a process's `smaps_rollup` that starts with `label`, in bytes.
pub fn memory_figure(pid: u64, label: &str) -> u64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let line = rollup.lines().find(|line| line.starts_with(label)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// The files that a process has open and whose paths hold `part`, by their inodes.
pub fn open_files(pid: u64, part: &str) -> HashMap<u64, fs::Metadata> {
    let links =
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|entry| entry.path());
    let links =
        links.filter(|link| link.read_link().is_ok_and(|to| to.to_string_lossy().contains(part)));
    links.filter_map(|link| link.metadata().ok()).map(|file| (file.ino(), file)).collect()
}

/// Reads a field of a JSON object, and fails with the whole object if the field is missing.
pub trait Fields {
    fn number(&self, field: &str) -> u64;
    fn text(&self, field: &str) -> &str;
}

impl Fields for Value {
    #[track_caller]
    fn number(&self, field: &str) -> u64 {
        self[field].as_u64().unwrap_or_else(|| panic!("no number {field} in {self}"))
    }

    #[track_caller]
    fn text(&self, field: &str) -> &str {
        self[field].as_str().unwrap_or_else(|| panic!("no text {field} in {self}"))
    }
}

/// Sends a signal. For SIGKILL and SIGSTOP, it also waits until the signal has taken effect.
pub fn signal(pid: u64, signal: Signal) {
    assert!(try_signal(pid, signal), "there is no process {pid}");
}

/// Like `signal`, for a process that may have ended. Returns whether the signal was sent.
pub fn try_signal(pid: u64, signal: Signal) -> bool {
    if nix::sys::signal::kill(Pid::from_raw(pid.try_into().unwrap()), signal).is_err() {
        return false;
    }
    match signal {
        SIGKILL => wait_until("the process is dead", || !is_alive(pid)),
        Signal::SIGSTOP => wait_until("the process has stopped", || !has_unstopped_thread(pid)),
        _ => {}
    }
    true
}

/// Whether any thread runs or sleeps. A thread that waits for a disk does not count, because it takes
/// the signal before it does anything else.
fn has_unstopped_thread(pid: u64) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut states = threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
    states.any(|status| status.contains("State:\tR") || status.contains("State:\tS"))
}

/// Whether the process exists and is no zombie.
pub fn is_alive(pid: u64) -> bool {
    mvm_wire::Process::open(pid.try_into().unwrap()).is_ok_and(|process| !process.has_ended())
}

/// All files under a folder, largest first.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut all: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    all.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().map_or(0, |file| file.len())));
    all
}

/// Damages a file by flipping one bit in its middle.
pub fn flip_a_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 4;
    fs::write(path, bytes).unwrap();
}

/// The `/proc` entries of the processes whose standard error is a file under `folder`. Every process
/// that mvm starts logs to a file in its home, so this finds the processes of one test.
pub fn processes_logging_under(folder: &Path) -> Vec<PathBuf> {
    let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    processes
        .filter(|path| path.join("fd/2").read_link().is_ok_and(|log| log.starts_with(folder)))
        .collect()
}

/// The content of all files under a folder, except for leases, which come and go.
pub fn contents(folder: &Path) -> std::collections::BTreeMap<PathBuf, Vec<u8>> {
    let lasting =
        files(folder).into_iter().filter(|path| !path.parent().unwrap().ends_with("leases"));
    lasting
        .filter_map(|path| Some((fs::read(&path).ok()?, path)))
        .map(|(bytes, path)| (path, bytes))
        .collect()
}

/// A loopback address whose port was free a moment ago.
pub fn free_address() -> std::net::SocketAddr {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// The data of a sparse file, without its holes.
pub fn data_of(path: &Path) -> Vec<u8> {
    let (file, mut data) = (fs::File::open(path).unwrap(), Vec::new());
    for range in mvm_files::data_ranges(&file).map(Result::unwrap) {
        let start = data.len();
        data.resize(start + usize::try_from(range.end - range.start).unwrap(), 0);
        file.read_exact_at(&mut data[start..], range.start).unwrap();
    }
    data
}

/// Writes `NAME.crt` and `NAME.key`. `subjects` are the names in OpenSSL's form, such as `DNS:a,DNS:b`.
pub fn certify(host: &Host, name: &str, subjects: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=mvm \
         -addext subjectAltName={subjects} -addext basicConstraints=CA:FALSE \
         -out {name}.crt -keyout {name}.key"
    );
    run(Command::new("openssl").args(line.split_whitespace()).current_dir(host.path("")));
}
