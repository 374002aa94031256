//! The two places that run a server in an mvm VM: booted from the root file system as an image, or
//! restored from a snapshot of such a VM.

use std::net::Ipv4Addr;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use mvm_api::{self as api, Port, Process, RunVm};

use super::{Instance, LISTENING, Place, Server, Testbed};
use crate::guest::Request;
use crate::mvm::{Client, Daemon, Launch, PublishedVm, Store};
use crate::print_status;
use crate::report::System;

const IMAGE: &str = "root";
const PORT: u16 = 8000;

/// The daemon, store and boot settings that the booted and the restored place share.
pub struct VmLauncher {
    daemon: Daemon,
    store: Store,
    kernel: PathBuf,
    memory_bytes: u64,
}

pub struct Booted(pub Arc<VmLauncher>);
pub struct Restored(pub Arc<VmLauncher>);

struct Vm<'a> {
    launcher: &'a VmLauncher,
    client: Client,
    info: PublishedVm,
}

impl VmLauncher {
    pub fn new(testbed: &Testbed, kernel: &Path) -> Result<Self> {
        let daemon =
            Daemon::start(&testbed.context.program, testbed.folder, testbed.timeouts.clone())?;
        let store = Store::local(&testbed.folder.join("store"))?;
        print_status("Importing the image");
        daemon.connect(&store)?.import_image(IMAGE, &testbed.root.folder)?;
        let (kernel, memory_bytes) = (path::absolute(kernel)?, testbed.args.memory);
        Ok(Self { daemon, store, kernel, memory_bytes })
    }

    fn boot(&self, server: &Server, host_port: Option<u16>) -> Result<Vm<'_>> {
        let command = [&server.command[..], &[PORT.to_string()]].concat();
        let request = RunVm {
            image: Some(IMAGE.parse()?),
            kernel: Some(self.kernel.clone()),
            memory_bytes: Some(self.memory_bytes),
            cpus: Some(1),
            ready_line: Some(LISTENING.as_str().to_owned()),
            process: Process { command, ..Process::default() },
            ..RunVm::default()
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

impl Place for Booted {
    fn system(&self) -> System {
        System::Booted
    }

    fn start(&self, server: &Server, host_port: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        Ok(Box::new(self.0.boot(server, host_port)?))
    }
}

impl Place for Restored {
    fn system(&self) -> System {
        System::Restored
    }

    /// Snapshots a VM whose server has answered once, and records the working set of an answer.
    fn prepare(&self, server: &Server) -> Result<()> {
        let mut client = self.0.daemon.connect(&self.0.store)?;
        if client.has_snapshot(server.name)? {
            return Ok(());
        }
        print_status(format_args!("Preparing the snapshot of {}", server.name));
        let request = Request::Http { port: PORT, path: "/".to_owned() };
        let vm = self.0.boot(server, None).context("cannot boot the VM to be saved")?;
        client.ask(&vm.info.name, &request)?;
        client.snapshot(&vm.info.name, server.name)?;
        drop(vm);
        client.record(server.name, &request)
    }

    fn start(&self, server: &Server, host_port: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        Ok(Box::new(self.0.launch(Launch::Restore { snapshot: server.name }, host_port)?))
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
