//! A client of Firecracker's API, for the real one and for `mvm firecracker` alike.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

pub struct Machine {
    pub process: Child,
    socket: PathBuf,
    console: BufReader<ChildStdout>,
}

impl Machine {
    /// `command` runs in the host's folder, and is given `--api-sock NAME`.
    pub fn start(host: &Host, mut command: Command, name: &str) -> Self {
        command.args(["--api-sock", name]).current_dir(host.path(""));
        Self::spawn(command, host.path(name))
    }

    /// Waits until `command` serves the API on `socket`. A jailer may have returned by then.
    pub fn spawn(mut command: Command, socket: PathBuf) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::inherit());
        let mut process = command.spawn().unwrap();
        wait_until("it listens", || {
            assert!(process.try_wait().unwrap().is_none_or(|status| status.success()));
            mvm_wire::connect(&socket).is_ok()
        });
        Self { console: BufReader::new(process.stdout.take().unwrap()), process, socket }
    }

    /// `request` is a method and a path. The body of the reply is null if there is none.
    pub fn call(&self, request: &str, body: Value) -> (u16, Value) {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut socket = BufReader::new(mvm_wire::connect(&self.socket).unwrap());
        let text = format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket.get_mut().write_all(text.as_bytes()).unwrap();
        let head: Vec<String> =
            (&mut socket).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
        let len = head
            .iter()
            .find_map(|it| it.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut reply = vec![0; len.unwrap_or(0)];
        socket.read_exact(&mut reply).unwrap();
        (head[0][9..12].parse().unwrap(), serde_json::from_slice(&reply).unwrap_or_default())
    }

    #[track_caller]
    pub fn ok(&self, request: &str, body: Value) {
        assert_eq!(self.call(request, body), (204, Value::Null), "{request}");
    }

    pub fn boot_witness(&mut self) {
        self.boot(witness());
    }

    /// `kernel` is the path at which the VMM finds the witness.
    pub fn boot(&mut self, kernel: &str) {
        self.ok(
            "PUT /machine-config",
            json!({"vcpu_count": 1, "mem_size_mib": 64, "track_dirty_pages": true}),
        );
        self.ok(
            "PUT /boot-source",
            json!({"kernel_image_path": kernel, "boot_args": "witness.heap=12 witness.hot=2"}),
        );
        self.ok("PUT /actions", json!({"action_type": "InstanceStart"}));
        self.expect("READY");
    }

    /// Writes `NAME.state` and `NAME.memory`, and lets the guest go on.
    pub fn snapshot(&self, kind: &str, name: &str) {
        let (state, memory) = (format!("{name}.state"), format!("{name}.memory"));
        self.ok("PATCH /vm", json!({"state": "Paused"}));
        self.ok(
            "PUT /snapshot/create",
            json!({"snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory}),
        );
        self.ok("PATCH /vm", json!({"state": "Resumed"}));
    }

    pub fn load(&self, state: &str, kind: &str, path: &str) {
        let backend = json!({"backend_type": kind, "backend_path": path});
        self.ok(
            "PUT /snapshot/load",
            json!({"snapshot_path": state, "mem_backend": backend, "resume_vm": true}),
        );
    }

    pub fn type_line(&mut self, line: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub fn ask(&mut self, request: &str) -> String {
        self.type_line(request);
        self.expect("OK|BAD")
    }

    /// The next line that starts with a match.
    #[track_caller]
    pub fn expect(&mut self, start: &str) -> String {
        let pattern = regex::Regex::new(&format!("^({start})")).unwrap();
        let lines = (&mut self.console).lines().map(Result::unwrap);
        lines
            .inspect(|line| println!("{line}"))
            .find(|line| pattern.is_match(line))
            .expect("the console has ended")
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
