//! One VMM with the benchmark's guest, and the host's ends of the guest's devices.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::guest::GuestFiles;
use super::network::Tap;
use crate::child::ChildProcess;
use crate::report::{Case, System};
use crate::wait::{CHECK_INTERVAL, WaitLimit};

/// These files are in the VMM's folder, whose full path may be too long for a socket address.
const CONFIG: &str = "config.json";
const DISK: &str = "disk";
const VSOCK: &str = "vsock";
/// The vsock ports to which the guest connects.
const CONTROL_PORT: u32 = 1;
const DATA_PORT: u32 = 2;

/// A booted guest that waits for commands. Dropping it kills the VMM.
pub struct Vm {
    pub system: System,
    process: ChildProcess,
    control: UnixStream,
    pub disk: File,
    /// Reads and writes on these two streams time out after `CHECK_INTERVAL`.
    pub vsock: UnixStream,
    pub net: Option<TcpStream>,
    pub wait_limit: WaitLimit,
    /// How many transfers have been prepared. Each has data of its own.
    pub transfers: u64,
}

impl Vm {
    /// Starts `program` in the new `folder`, and returns once the guest has opened its connections.
    pub fn boot(
        system: System,
        program: &Path,
        guest: &GuestFiles,
        tap: Option<Tap>,
        folder: &Path,
        wait_limit: &WaitLimit,
    ) -> Result<Self> {
        fs::create_dir(folder)?;
        fs::write(folder.join(CONFIG), configuration(guest, tap.as_ref()).to_string())?;
        let disk = File::create_new(folder.join(DISK))?;
        disk.set_len(guest.disk_bytes)?;
        let listen = |port: u32| {
            let listener: UnixListener = mvm_wire::bind(&folder.join(format!("{VSOCK}_{port}")))?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let (control, vsock) = (listen(CONTROL_PORT)?, listen(DATA_PORT)?);

        let (mut command, console) = (Command::new(program), folder.join("console"));
        command.args((system == System::Mvm).then_some("firecracker"));
        command.args(["--no-api", "--config-file", CONFIG]).current_dir(folder);
        command.stdin(Stdio::null()).stdout(File::create(&console)?);
        let mut process = ChildProcess::start(&mut command, folder.join("log"))?;
        let mut accept = |listener: UnixListener| {
            let accepted = process.wait_for(wait_limit, || listener.accept().ok());
            let context =
                || format!("Linux did not boot under {system}{}", first_failure(&console));
            accepted.map(|(stream, _)| stream).with_context(context)
        };
        let (control, vsock) = (accept(control)?, accept(vsock)?);
        vsock.set_read_timeout(Some(CHECK_INTERVAL))?;
        vsock.set_write_timeout(Some(CHECK_INTERVAL))?;
        let wait_limit = wait_limit.clone();
        let mut vm =
            Self { system, process, control, disk, vsock, net: None, wait_limit, transfers: 0 };
        vm.net = tap.map(|tap| vm.connect(&tap)).transpose()?;
        Ok(vm)
    }

    /// The case of this VM's transfer `name`, which is compared only with the same transfer.
    pub fn case(&self, name: &str) -> Case {
        Case::of(self.system, name).in_group(name)
    }

    pub fn has_network(&self) -> bool {
        self.net.is_some()
    }

    /// Sends the guest a command, and waits until the guest has carried it out.
    pub fn call(&mut self, command: &str) -> Result<()> {
        self.send(command).and_then(|()| self.await_answer())
    }

    pub fn send(&mut self, command: &str) -> Result<()> {
        let sent = self.control.write_all(format!("{command}\n").as_bytes());
        sent.with_context(|| format!("the guest under {} has ended", self.system))
    }

    pub fn await_answer(&mut self) -> Result<()> {
        let (deadline, mut answer) = (self.wait_limit.start(), Vec::new());
        while !answer.ends_with(b"\n") {
            let read = deadline.read(&mut self.control, &mut answer);
            read.with_context(|| format!("the guest under {} did not answer", self.system))?;
        }
        let answer = String::from_utf8_lossy(&answer);
        ensure!(answer == "ok\n", "in the guest under {}, {}", self.system, answer.trim_end());
        Ok(())
    }

    /// The process that runs the guest and its devices. For mvm, that is the command's only child.
    pub fn vmm_pid(&self) -> Result<u32> {
        let pid = self.process.child.id();
        if self.system != System::Mvm {
            return Ok(pid);
        }
        let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
        let mut lists =
            threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
        lists.find_map(|list| list.trim().parse().ok()).context("cannot find the VMM's process")
    }

    /// Has the guest open a TCP connection through `tap`.
    fn connect(&mut self, tap: &Tap) -> Result<TcpStream> {
        let listener = TcpListener::bind((tap.host, 0))?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        self.call(&format!("connect {} {} {port}", tap.guest, tap.host))?;
        let (stream, _) = self.wait_limit.poll_until(|| match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            accepted => Ok(Some(accepted?)),
        })?;
        stream.set_read_timeout(Some(CHECK_INTERVAL))?;
        stream.set_write_timeout(Some(CHECK_INTERVAL))?;
        Ok(stream)
    }
}

/// The configuration file, in Firecracker's format. All that it leaves out has its default.
fn configuration(guest: &GuestFiles, tap: Option<&Tap>) -> Value {
    let interface = |tap: &Tap| json!({"iface_id": "eth0", "host_dev_name": tap.name});
    json!({
        "machine-config": {"vcpu_count": 1, "mem_size_mib": guest.memory_bytes >> 20},
        "boot-source": {
            "kernel_image_path": guest.kernel.to_string_lossy(),
            "initrd_path": guest.initrd.to_string_lossy(),
            "boot_args": guest.cmdline,
        },
        "drives": [{"drive_id": "disk", "path_on_host": DISK, "is_root_device": false}],
        "network-interfaces": Vec::from_iter(tap.map(interface)),
        "vsock": {"guest_cid": 3, "uds_path": VSOCK},
    })
}

/// The first failure or panic on the console, as the end of an error message.
fn first_failure(console: &Path) -> String {
    let text = fs::read(console).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let line = text.lines().find(|line| line.contains(" failed") || line.contains("panic"));
    line.map(|line| format!(" (its console says {:?})", line.trim())).unwrap_or_default()
}
