//! The places that run a server in a container, under runc or gVisor's runsc. Each runtime has its
//! default settings, except for a writable root and the host's network.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::process::ServerProcess;
use super::{Instance, Place, Server, Testbed};
use crate::child::output_of;
use crate::print_status;
use crate::report::System;

pub struct Runtime<'a> {
    testbed: &'a Testbed<'a>,
    system: System,
    program: &'static str,
    pub version: String,
    folder: PathBuf,
    defaults: Value,
    started: AtomicUsize,
}

struct Container<'a> {
    /// The `run --detach` process, which exits once the container has started.
    starter: ServerProcess,
    guard: ContainerGuard<'a>,
}

/// Deletes the container with this id when dropped. It is made before the container starts, so that
/// a failed start leaves nothing behind.
struct ContainerGuard<'a> {
    runtime: &'a Runtime<'a>,
    id: String,
}

impl<'a> Runtime<'a> {
    /// Fails unless `program` is there, and this user can start a container with it.
    pub fn new(testbed: &'a Testbed, system: System, program: &'static str) -> Result<Self> {
        let (folder, wait_limit) = (testbed.folder.join(program), &testbed.timeouts.wait_limit);
        let version = output_of(Command::new(program).arg("--version"), wait_limit)?;
        let version = version.split_whitespace().nth(2).unwrap_or_default().to_owned();
        fs::create_dir(&folder)?;
        let rootless = (!nix::unistd::geteuid().is_root()).then_some("--rootless");
        ensure!(rootless.is_none() || system == System::Runc, "{program} needs root");
        output_of(
            Command::new(program).arg("spec").args(rootless).current_dir(&folder),
            wait_limit,
        )?;
        let defaults = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
        let runtime = Self {
            testbed,
            system,
            program,
            version,
            folder,
            defaults,
            started: AtomicUsize::new(0),
        };
        runtime.prepare(&testbed.root.worker)?;
        drop(runtime.start(&testbed.root.worker, None)?);
        Ok(runtime)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(self.program);
        command.args((self.system == System::Gvisor).then_some("--network=host"));
        command.arg("--root").arg(self.folder.join("state")).env_remove("NOTIFY_SOCKET");
        command
    }
}

impl Place for Runtime<'_> {
    fn system(&self) -> System {
        self.system
    }

    fn prepare(&self, server: &Server) -> Result<()> {
        let mut config = self.defaults.clone();
        config["process"]["terminal"] = false.into();
        config["process"]["args"] = [&server.command[..], &["0".to_owned()]].concat().into();
        config["root"] = json!({"path": self.testbed.root.folder.to_string_lossy()});
        let namespaces = config["linux"]["namespaces"].as_array_mut();
        namespaces
            .context("the runtime's settings name no namespaces")?
            .retain(|it| it["type"] != "network");
        let bundle = self.folder.join(server.name);
        fs::create_dir_all(&bundle)?;
        Ok(fs::write(bundle.join("config.json"), config.to_string())?)
    }

    fn start(&self, server: &Server, _: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        // The id also names a cgroup, so the scratch folder's random name makes it unique.
        let prefix = self.testbed.folder.file_name().unwrap_or_default().display();
        let id = format!("{prefix}-{}-{}", self.program, self.started.fetch_add(1, Relaxed));
        let mut command = self.command();
        command.args(["run", "--detach", "--bundle"]).arg(self.folder.join(server.name));
        command.arg("--pid-file").arg(self.folder.join(&id)).arg(&id);
        let guard = ContainerGuard { runtime: self, id };
        Ok(Box::new(Container {
            starter: ServerProcess::start(self.testbed, &mut command)?,
            guard,
        }))
    }
}

impl Instance for Container<'_> {
    fn port(&self) -> u16 {
        self.starter.port()
    }

    fn pid(&mut self) -> Result<u32> {
        let ContainerGuard { runtime, id } = &self.guard;
        runtime
            .testbed
            .timeouts
            .wait_limit
            .poll_until(|| Ok(self.starter.program.has_ended().then_some(())))?;
        let pid = fs::read_to_string(runtime.folder.join(id)).context("the runtime left no pid")?;
        Ok(pid.trim().parse()?)
    }
}

impl Drop for ContainerGuard<'_> {
    fn drop(&mut self) {
        let wait_limit = self.runtime.testbed.timeouts.wait_limit.for_cleanup();
        if let Err(error) =
            output_of(self.runtime.command().args(["delete", "--force", &self.id]), &wait_limit)
        {
            print_status(format_args!("The container {} may still be running: {error:#}", self.id));
        }
    }
}
