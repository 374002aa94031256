//! A VM of mvm's, booted from the root as an image, or restored from a snapshot of such a VM.

use std::path::{self, Path};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Instance, LISTENING, Place, Server, Stage};
use crate::guest::Request;
use crate::mvm::{Client, Published, Service, Store};
use crate::report::System;
use crate::say;

const IMAGE: &str = "root";
const PORT: u16 = 8000;

/// The service that runs the VMs of both kinds.
pub struct Machines {
    service: Service,
    store: Store,
    /// What every boot asks for.
    machine: Value,
}

pub struct Booted(pub Arc<Machines>);
pub struct Restored(pub Arc<Machines>);

struct Vm<'a> {
    machines: &'a Machines,
    client: Client,
    info: Published,
}

impl Machines {
    pub fn new(stage: &Stage, kernel: &Path) -> Result<Self> {
        let service = Service::start(&stage.context.program, stage.folder, stage.limits.clone())?;
        let store = Store::local(&stage.folder.join("store"))?;
        say("Importing the image");
        service.connect(&store)?.import_image(IMAGE, &stage.root.folder)?;
        let machine = json!({
            "image": IMAGE,
            "kernel": path::absolute(kernel)?.to_string_lossy(),
            "memory_bytes": stage.args.memory,
            "cpus": 1,
            "ready_line": LISTENING.as_str(),
        });
        Ok(Self { service, store, machine })
    }

    fn boot(&self, server: &Server, peer: Option<u16>) -> Result<Vm<'_>> {
        let mut order = self.machine.clone();
        order["command"] = [&server.command[..], &[PORT.to_string()]].concat().into();
        self.launch(&["vms"], order, peer)
    }

    fn launch(&self, route: &[&str], mut order: Value, peer: Option<u16>) -> Result<Vm<'_>> {
        order["ports"] = json!([{"host": 0, "guest": PORT}]);
        order["allow"] = peer.iter().map(|port| format!("127.0.0.1/32:{port}")).collect();
        let mut client = self.service.connect(&self.store)?;
        Ok(Vm { machines: self, info: client.launch(route, order)?, client })
    }
}

impl Place for Booted {
    fn system(&self) -> System {
        System::Booted
    }

    fn start(&self, server: &Server, peer: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        Ok(Box::new(self.0.boot(server, peer)?))
    }
}

impl Place for Restored {
    fn system(&self) -> System {
        System::Restored
    }

    /// Saves a VM whose server has answered once, and records the working set of an answer.
    fn prepare(&self, server: &Server) -> Result<()> {
        let mut client = self.0.service.connect(&self.0.store)?;
        if client.has_snapshot(server.name)? {
            return Ok(());
        }
        say(format_args!("Preparing the snapshot of {}", server.name));
        let request = Request::Http { port: PORT, path: "/".to_owned() };
        let vm = self.0.boot(server, None).context("cannot boot the VM to be saved")?;
        client.ask(&vm.info.name, &request)?;
        client.snapshot(&vm.info.name, server.name)?;
        drop(vm);
        client.record(server.name, &request)
    }

    fn start(&self, server: &Server, peer: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        Ok(Box::new(self.0.launch(&["snapshots", server.name, "restore"], json!({}), peer)?))
    }
}

impl Instance for Vm<'_> {
    fn port(&self) -> u16 {
        self.info.ports[0].host
    }

    fn pid(&mut self) -> Result<u32> {
        Ok(self.info.pid)
    }

    fn pause(&mut self) -> Result<()> {
        self.client.pause(&self.info.name)
    }

    fn fork(&mut self) -> Result<Option<Box<dyn Instance + '_>>> {
        let child = self.machines.launch(&["vms", &self.info.name, "fork"], json!({}), None)?;
        Ok(Some(Box::new(child)))
    }
}

impl Drop for Vm<'_> {
    fn drop(&mut self) {
        // If this fails, the VM ends with the service.
        let _ = self.client.stop(&self.info.name);
    }
}
