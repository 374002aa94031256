//! `Host`: a temporary mvm home for one test, and the `mvm` commands that run in it.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::{env, fs, thread};

use mvm_client::{BlockingClient, Client, Endpoint};
use serde_json::Value;
use tempfile::TempDir;

use super::{Bucket, Fields, TIMEOUT, scaled, witness};

/// The `mvm` program under test. The other programs lie beside it.
pub const MVM: &str = env!("CARGO_BIN_EXE_mvm");

/// The sizes of a witness guest, in MiB: its RAM, the heap that it fills, and the part of the heap that
/// each request touches. In the lab, a heap larger than `TINY`'s is `scaled` down, and its hot part too.
#[derive(Clone, Copy)]
pub struct Workload {
    pub memory: u64,
    pub heap: u64,
    pub hot: u64,
}

/// The workload that the benchmarks use.
pub const STANDARD: Workload = Workload { memory: 512, heap: 256, hot: 32 };
/// A workload whose snapshot fills more than one pack.
pub const SMALL: Workload = Workload { memory: 96, heap: 40, hot: 4 };
/// The cheapest workload, for tests that do not depend on the size.
pub const TINY: Workload = Workload { memory: 32, heap: 6, hot: 1 };

/// A temporary folder with an mvm home in `home/`. Two hosts share nothing unless they are given the
/// same store. Dropping a host shuts down its daemon and VMs, and prints their logs if the test failed.
pub struct Host {
    folder: TempDir,
    /// The `mvm` that commands run.
    pub program: PathBuf,
    /// The whole environment of each command. The last value of a name counts.
    pub environment: Vec<(OsString, OsString)>,
    /// The uid and gid to run commands as, if not the test's own.
    pub user: Option<u32>,
}

impl Host {
    /// Makes a host with a directory store. Its commands get none of the tester's settings or credentials.
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("mvm-test-").tempdir().unwrap();
        let mut host = Self { folder, program: MVM.into(), environment: Vec::new(), user: None };
        host.set("PATH", env::var_os("PATH").unwrap());
        host.set("HOME", host.path(""));
        host.set("MVM_HOME", host.path("home"));
        host
    }

    /// Makes a host whose store is in `bucket`.
    pub fn on(bucket: &Bucket) -> Self {
        let mut host = Self::new();
        bucket.environment().into_iter().for_each(|(name, value)| host.set(name, value));
        host
    }

    /// Sets an environment variable for later commands.
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.environment.push((name.into(), value.into()));
    }

    /// Writes the home's `config.toml`.
    pub fn configure(&self, text: &str) {
        fs::create_dir_all(self.path("home")).unwrap();
        fs::write(self.path("home/config.toml"), text).unwrap();
    }

    /// Switches to copies of the programs, in this host's folder.
    pub fn install(&mut self) {
        for name in ["mvm", "mvm-vmm", "mvm-uffd-handler", "mvm-agent", "mvm-envd"] {
            // `cp` writes the file, because a child that another test is forking would inherit this
            // process's descriptor, and running the program would then fail with ETXTBSY.
            let source = Path::new(MVM).with_file_name(name);
            assert!(
                Command::new("cp").arg(source).arg(self.path(name)).status().unwrap().success()
            );
        }
        self.program = self.path("mvm");
    }

    pub fn unset(&mut self, name: &str) {
        self.environment.retain(|(own, _)| own != name);
    }

    /// A path in the host's folder, which is also the working directory of its commands.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// Removes a folder in one step, since a daemon may be writing its leases there.
    pub fn remove(&self, relative: &str) {
        let trash = tempfile::tempdir_in(self.path("")).unwrap();
        fs::rename(self.path(relative), trash.path().join("removed")).unwrap();
    }

    /// Ends the VMs and the page handler and removes the cache, so that the next restore reads the store.
    /// The daemon is shut down too, because it might write to the cache again.
    pub fn make_cold(&self) {
        // The released program has no such flag, and always discards.
        self.ok(if self.program == Path::new(MVM) { "shutdown --discard" } else { "shutdown" });
        if self.path("home/cache").exists() {
            self.remove("home/cache");
        }
    }

    /// Prepares `mvm` with the arguments in `line`, which is split at spaces, except within single quotes.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.program);
        for (index, part) in line.split('\'').enumerate() {
            match index % 2 {
                0 => command.args(part.split_whitespace()),
                _ => command.arg(part),
            };
        }
        command.env_clear().envs(self.environment.clone()).current_dir(self.path(""));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    pub fn spawn(&self, line: &str) -> Child {
        self.command(line).spawn().unwrap()
    }

    pub fn output(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// Runs a command that must succeed, and returns its standard output.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let output = self.output(line);
        assert!(output.status.success(), "mvm {line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a command with `--json` that must succeed, and parses its output.
    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {line}"))).unwrap()
    }

    /// Runs a command that must exit with `status`, and returns its standard error.
    #[track_caller]
    pub fn exits(&self, status: i32, line: &str) -> String {
        let output = self.output(line);
        assert_eq!(output.status.code(), Some(status), "mvm {line}: {output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Runs a command that must fail, and returns its error message, which must be one or two lines.
    #[track_caller]
    pub fn fails(&self, line: &str) -> String {
        let error = self.exits(1, line);
        assert!((1..=2).contains(&error.lines().count()), "mvm {line}: {error}");
        error
    }

    /// Boots the witness, and waits until it has filled its heap.
    #[track_caller]
    pub fn boot(&self, name: &str, Workload { memory, heap, hot }: Workload) -> Value {
        let [heap, hot] = if heap > TINY.heap { [heap, hot].map(scaled) } else { [heap, hot] };
        self.json(&format!(
            "run -d --name {name} --kernel '{}' --memory {memory} --ready-line ^READY$ \
             --ready-timeout {} --cmdline 'witness.heap={heap} witness.hot={hot}'",
            witness(),
            TIMEOUT.as_secs(),
        ))
    }

    /// Makes a snapshot of a witness that has answered one request, and leaves no VM.
    #[track_caller]
    pub fn snapshot(&self, name: &str, workload: Workload) -> Value {
        self.boot("source", workload);
        assert_eq!(self.ask("source", "r"), "OK 1");
        self.json(&format!("snapshot create source {name} --stop"))
    }

    #[track_caller]
    pub fn restore(&self, snapshot: &str, name: &str) -> Value {
        self.json(&format!("snapshot restore {snapshot} --name {name}"))
    }

    /// The command line that sends the witness a request and waits for its answer.
    pub fn asking(vm: &str, request: &str) -> String {
        let answer = "^(OK|BAD|check|holding|released|resting|loader)";
        format!("console {vm} --send {request} --expect {answer} --timeout {}", TIMEOUT.as_secs())
    }

    /// Records the snapshot's working set while a clone answers `request`.
    #[track_caller]
    pub fn record(&self, snapshot: &str, request: &str) -> Value {
        self.json(&format!(
            "snapshot record {snapshot} --send {request} --expect ^OK --timeout {}",
            TIMEOUT.as_secs()
        ))
    }

    /// Sends the guest a request, and returns the line that answers it.
    #[track_caller]
    pub fn ask(&self, vm: &str, request: &str) -> String {
        self.ok(&Self::asking(vm, request)).lines().last().unwrap().to_owned()
    }

    #[track_caller]
    pub fn inspect(&self, vm: &str) -> Value {
        self.json(&format!("inspect {vm}"))
    }

    /// Waits until the VM is in `state`, and returns its description. It fails if the VM ends otherwise.
    #[track_caller]
    pub fn wait_for_state(&self, vm: &str, state: &str) -> Value {
        let mut seen = Value::Null;
        super::wait_until(&format!("{vm} is {state}"), || {
            seen = self.inspect(vm);
            assert!(seen["state"] == state || seen["exit_code"].is_null(), "it has ended: {seen}");
            seen["state"] == state
        });
        seen
    }

    /// The names that `ps` or `snapshot list` prints.
    #[track_caller]
    pub fn names(&self, line: &str) -> Vec<String> {
        self.json(line)
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item.text("name").to_owned())
            .collect()
    }

    /// Makes a raw HTTP request on the Unix socket, and returns the status and the JSON body.
    pub fn http(&self, method: &str, path: &str, body: &str) -> (u16, Value) {
        let mut socket = mvm_wire::connect(&self.path("home/run/mvm.sock")).unwrap();
        let head = format!("{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len());
        socket.write_all((head + body).as_bytes()).unwrap();
        let mut reply = String::new();
        socket.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), serde_json::from_str(body).unwrap())
    }

    /// A typed client of the daemon's Unix socket. Unlike a command, it does not start a daemon.
    pub fn client(&self) -> BlockingClient {
        let client = Client::new(Endpoint::unix(self.path("home/run/mvm.sock")));
        BlockingClient::new(&client).unwrap()
    }

    /// The pid of the daemon, which must be running.
    pub fn daemon_pid(&self) -> u64 {
        self.client().call(|mvm| mvm.get_server()).unwrap().pid.into()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!(
                "{}",
                fs::read_to_string(self.path("home/run/service.log")).unwrap_or_default()
            );
            for vm in fs::read_dir(self.path("home/run/vms")).into_iter().flatten().flatten() {
                for file in ["vmm.log", "console.log"].map(|name| vm.path().join(name)) {
                    let bytes = fs::read(&file).unwrap_or_default();
                    eprintln!(
                        "{}: {}",
                        file.display(),
                        String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(8000)..])
                    );
                }
            }
        }
        let output = self.output("shutdown --discard");
        assert!(output.status.success() || thread::panicking(), "{output:?}");
    }
}
