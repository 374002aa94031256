//! One Firecracker process, and the API calls that the benchmarks make to it.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Snapshot;
use crate::child::ChildProcess;
use crate::console::Console;
use crate::guest::{Kernel, Request};
use crate::http::Connection;
use crate::wait::WaitLimit;

/// The kernel arguments before the guest's own, as close to mvm's as Firecracker allows.
const BASE_CMDLINE: &str = "console=ttyS0 reboot=k panic=-1 pci=off";
/// The sockets' paths are relative to the process's folder, whose full path may be too long for a
/// socket address.
const API_SOCKET: &str = "api.sock";
pub const HANDLER_SOCKET: &str = "handler.sock";

/// A Firecracker process with its console and optional page handler. Dropping it kills both.
pub struct Vm {
    // Dropped in this order, so that the guest never runs without its handler.
    process: ChildProcess,
    handler: Option<ChildProcess>,
    folder: TempDir,
    api: Connection,
    input: PipeWriter,
    console: Console<PipeReader>,
    wait_limit: WaitLimit,
}

/// What a Firecracker process is started from.
pub struct UnstartedVm {
    pub(super) executable: PathBuf,
    pub(super) folder: TempDir,
    pub(super) wait_limit: WaitLimit,
}

impl UnstartedVm {
    /// Starts the process, and returns as soon as its API socket has taken a connection.
    pub fn start(self) -> Result<Vm> {
        let Self { executable, folder, wait_limit } = self;
        let ((stdin, input), (output, stdout)) = (io::pipe()?, io::pipe()?);
        let mut command = Command::new(executable);
        // Firecracker's log would otherwise be mixed into the console.
        command.args(["--api-sock", API_SOCKET, "--level", "Off"]);
        command.current_dir(&folder).stdin(stdin).stdout(stdout);
        let mut process = ChildProcess::start(&mut command, folder.path().join("log"))?;
        let socket = folder.path().join(API_SOCKET);
        let stream = process.wait_for(&wait_limit, || mvm_wire::connect(&socket).ok())?;
        let (api, console) = (Connection::new(stream, wait_limit.clone()), Console::new(output));
        Ok(Vm { process, handler: None, folder, api, input, console, wait_limit })
    }
}

impl Vm {
    /// Firecracker listens before it has finished starting. A first call waits for the rest.
    pub(super) fn wait_until_idle(&mut self) -> Result<()> {
        self.call("GET", "/", None)
    }

    /// Starts a page handler, and returns once the handler listens on `HANDLER_SOCKET`.
    pub fn start_handler(&mut self, command: &mut Command) -> Result<()> {
        let folder = self.folder.path();
        command.current_dir(folder).stdin(Stdio::null()).stdout(Stdio::null());
        let handler =
            self.handler.insert(ChildProcess::start(command, folder.join("handler.log"))?);
        // The handler accepts only one connection, so wait for the path instead of connecting.
        handler.wait_for(&self.wait_limit, || folder.join(HANDLER_SOCKET).exists().then_some(()))
    }

    /// Kills Firecracker, waits for its page handler to exit, and says whether the handler
    /// succeeded.
    pub fn end(&mut self) -> Result<bool> {
        self.process.child.kill()?;
        let Some(handler) = &mut self.handler else { return Ok(true) };
        Ok(self.wait_limit.poll_until(|| Ok(handler.child.try_wait()?))?.success())
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    /// Boots `kernel`, and returns once the guest prints its ready line.
    pub fn boot(&mut self, kernel: &Kernel) -> Result<()> {
        let machine = json!({"vcpu_count": 1, "mem_size_mib": kernel.memory_bytes >> 20});
        self.call("PUT", "/machine-config", Some(machine))?;
        let source = json!({
            "kernel_image_path": kernel.image.to_string_lossy(),
            "initrd_path": kernel.initrd.as_deref().map(Path::to_string_lossy),
            "boot_args": format!("{BASE_CMDLINE} {}", kernel.cmdline),
        });
        self.call("PUT", "/boot-source", Some(source))?;
        self.call("PUT", "/actions", Some(json!({"action_type": "InstanceStart"})))?;
        self.console.expect(&kernel.ready_line, &self.wait_limit).map(drop)
    }

    pub fn ask(&mut self, request: &Request) -> Result<String> {
        let Request::Console { send, expect } = request else {
            bail!("Firecracker's guest can be asked only with --send and --expect");
        };
        let sent = self.input.write_all(format!("{send}\n").as_bytes());
        sent.context("cannot type on Firecracker's console")?;
        self.console.expect(expect, &self.wait_limit)
    }

    /// Pauses the guest, writes a full snapshot, and resumes the guest.
    pub fn snapshot(&mut self, snapshot: &Snapshot) -> Result<()> {
        let files = json!({
            "snapshot_type": "Full",
            "snapshot_path": snapshot.state().to_string_lossy(),
            "mem_file_path": snapshot.memory().to_string_lossy(),
        });
        self.call("PATCH", "/vm", Some(json!({"state": "Paused"})))?;
        self.call("PUT", "/snapshot/create", Some(files))?;
        self.call("PATCH", "/vm", Some(json!({"state": "Resumed"})))
    }

    /// Restores `snapshot`, through the handler if one was started, and returns once the guest
    /// runs.
    pub fn load(&mut self, snapshot: &Snapshot) -> Result<()> {
        let (kind, path) = match self.handler {
            Some(_) => ("Uffd", HANDLER_SOCKET.into()),
            None => ("File", snapshot.memory()),
        };
        let body = json!({
            "snapshot_path": snapshot.state().to_string_lossy(),
            "mem_backend": {"backend_type": kind, "backend_path": path.to_string_lossy()},
            "resume_vm": true,
        });
        self.call("PUT", "/snapshot/load", Some(body))
    }

    fn call(&mut self, method: &str, path: &str, body: Option<Value>) -> Result<()> {
        let result = self.api.call(method, path, body.as_ref()).and_then(|response| {
            ensure!(response.is_success(), "{}", String::from_utf8_lossy(&response.body));
            Ok(())
        });
        result.with_context(|| format!("Firecracker's {method} {path}"))
    }
}
