//! The places that run a server in an mvm VM, under Linux or in a unikernel. The VM is booted from the
//! root file system, or restored from a snapshot of such a VM.

use std::collections::HashSet;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{self, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use mvm_api::{self as api, AddDisk, ImageSource, Port, Process, RunVm};
use parking_lot::Mutex;

use super::nanos::Nanos;
use super::{Instance, LISTENING, Place, Server, Testbed};
use crate::guest::Request;
use crate::mvm::{Client, Daemon, Launch, PublishedVm, Store};
use crate::print_status;
use crate::report::System;

const IMAGE: &str = "root";
const PORT: u16 = 8000;

pub enum Guest {
    /// The path of its kernel.
    Linux(PathBuf),
    Nanos(Nanos),
}

/// The daemon, store and boot settings that a guest's booted and restored place share.
pub struct VmLauncher<'a> {
    testbed: &'a Testbed<'a>,
    daemon: Daemon,
    store: Store,
    guest: Guest,
    /// The servers that have a disk for Nanos in the store.
    packed: Mutex<HashSet<&'static str>>,
}

pub struct Booted<'a>(pub System, pub Arc<VmLauncher<'a>>);
pub struct Restored<'a>(pub System, pub Arc<VmLauncher<'a>>);

struct Vm<'a> {
    launcher: &'a VmLauncher<'a>,
    client: Client,
    info: PublishedVm,
}

impl<'a> VmLauncher<'a> {
    pub fn new(testbed: &'a Testbed, guest: Guest) -> Result<Self> {
        let daemon =
            Daemon::start(&testbed.context.program, testbed.folder, testbed.timeouts.clone())?;
        let is_linux = matches!(guest, Guest::Linux(_));
        let store = Store::local(&testbed.folder.join(if is_linux { "linux" } else { "nanos" }))?;
        if is_linux {
            print_status("Importing the image");
            daemon
                .connect(&store)?
                .import_image(IMAGE, ImageSource::Path(testbed.root.folder.clone()))?;
        }
        Ok(Self { testbed, daemon, store, guest, packed: Mutex::default() })
    }

    /// A unikernel's disk says what it runs, so each server needs its own.
    fn pack(&self, server: &Server) -> Result<()> {
        if let Guest::Nanos(nanos) = &self.guest
            && self.packed.lock().insert(server.name)
        {
            let disk = nanos.make_disk(self.testbed, server, PORT)?;
            self.daemon
                .connect(&self.store)?
                .import_image(&disk_name(server), ImageSource::Disk(disk.clone()))?;
            fs::remove_file(disk)?;
        }
        Ok(())
    }

    fn boot(&self, server: &Server, host_port: Option<u16>) -> Result<Vm<'_>> {
        let command = [&server.command[..], &[PORT.to_string()]].concat();
        let machine = RunVm {
            memory_bytes: Some(self.testbed.args.memory),
            cpus: Some(1),
            ..RunVm::default()
        };
        let request = match &self.guest {
            Guest::Linux(kernel) => RunVm {
                image: Some(IMAGE.parse()?),
                kernel: Some(path::absolute(kernel)?),
                ready_line: Some(LISTENING.as_str().to_owned()),
                process: Process { command, ..Process::default() },
                ..machine
            },
            Guest::Nanos(nanos) => RunVm {
                kernel: Some(nanos.kernel.clone()),
                disks: vec![AddDisk {
                    image: disk_name(server).parse()?,
                    mount: None,
                    read_only: false,
                }],
                ready_port: Some(PORT),
                ..machine
            },
        };
        self.launch(Launch::Boot(Box::new(request)), host_port)
    }

    fn launch(&self, how: Launch, host_port: Option<u16>) -> Result<Vm<'_>> {
        let instance = api::Instance {
            ports: vec![Port::tcp(Ipv4Addr::LOCALHOST.into(), 0, PORT)],
            allow: host_port.iter().map(|port| format!("127.0.0.1/32:{port}")).collect(),
            ..api::Instance::default()
        };
        let mut client = self.daemon.connect(&self.store)?;
        Ok(Vm { launcher: self, info: client.launch(how, instance)?, client })
    }
}

fn disk_name(server: &Server) -> String {
    format!("{}-disk", server.name)
}

impl Place for Booted<'_> {
    fn system(&self) -> System {
        self.0
    }

    fn prepare(&self, server: &Server) -> Result<()> {
        self.1.pack(server)
    }

    fn start(&self, server: &Server, host_port: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        Ok(Box::new(self.1.boot(server, host_port)?))
    }
}

impl Place for Restored<'_> {
    fn system(&self) -> System {
        self.0
    }

    /// Snapshots a VM whose server has answered once, and records the working set of an answer.
    fn prepare(&self, server: &Server) -> Result<()> {
        let mut client = self.1.daemon.connect(&self.1.store)?;
        if client.has_snapshot(server.name)? {
            return Ok(());
        }
        self.1.pack(server)?;
        print_status(format_args!("Preparing the snapshot of {}", server.name));
        let request = Request::Http { port: PORT, path: "/".to_owned() };
        let vm = self.1.boot(server, None).context("cannot boot the VM to be saved")?;
        client.ask(&vm.info.name, &request)?;
        client.snapshot(&vm.info.name, server.name)?;
        drop(vm);
        client.record(server.name, &request)
    }

    fn start(&self, server: &Server, host_port: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        Ok(Box::new(self.1.launch(Launch::Restore { snapshot: server.name }, host_port)?))
    }
}

impl Instance for Vm<'_> {
    fn port(&self) -> u16 {
        self.info.host_port
    }

    fn pid(&mut self) -> Result<u32> {
        Ok(self.info.pid)
    }

    fn pause(&mut self) -> Result<()> {
        self.client.pause(&self.info.name)
    }

    fn fork(&mut self) -> Result<Option<Box<dyn Instance + '_>>> {
        let child = self.launcher.launch(Launch::Fork { parent: &self.info.name }, None)?;
        Ok(Some(Box::new(child)))
    }
}

impl Drop for Vm<'_> {
    fn drop(&mut self) {
        // If this fails, the VM ends with the daemon.
        let _ = self.client.stop(&self.info.name);
    }
}
