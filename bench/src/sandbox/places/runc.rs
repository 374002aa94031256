//! A container with runc's default settings, but for a writable root and the host's network.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::process::Listener;
use super::{Instance, Place, Server, Stage};
use crate::program::output_of;
use crate::report::System;
use crate::say;

pub struct Runc<'a> {
    stage: &'a Stage<'a>,
    pub version: String,
    folder: PathBuf,
    defaults: Value,
    started: AtomicUsize,
}

struct Container<'a> {
    /// `runc run`, which ends once the container has started.
    starter: Listener,
    claim: Claim<'a>,
}

/// A container's id. Whatever has it is deleted when this is dropped.
struct Claim<'a> {
    runc: &'a Runc<'a>,
    id: String,
}

impl<'a> Runc<'a> {
    /// Fails unless runc is there, and this user can start a container with it.
    pub fn new(stage: &'a Stage) -> Result<Self> {
        let (folder, patience) = (stage.folder.join("runc"), &stage.limits.patience);
        let version = output_of(Command::new("runc").arg("--version"), patience)?;
        let version = version.split_whitespace().nth(2).unwrap_or_default().to_owned();
        fs::create_dir(&folder)?;
        let rootless = (!nix::unistd::geteuid().is_root()).then_some("--rootless");
        output_of(Command::new("runc").arg("spec").args(rootless).current_dir(&folder), patience)?;
        let defaults = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
        let runc = Self { stage, version, folder, defaults, started: AtomicUsize::new(0) };
        runc.prepare(&stage.root.worker)?;
        drop(runc.start(&stage.root.worker, None)?);
        Ok(runc)
    }

    fn command(&self) -> Command {
        let mut command = Command::new("runc");
        command.arg("--root").arg(self.folder.join("state")).env_remove("NOTIFY_SOCKET");
        command
    }
}

impl Place for Runc<'_> {
    fn system(&self) -> System {
        System::Runc
    }

    fn prepare(&self, server: &Server) -> Result<()> {
        let mut config = self.defaults.clone();
        config["process"]["terminal"] = false.into();
        config["process"]["args"] = [&server.command[..], &["0".to_owned()]].concat().into();
        config["root"] = json!({"path": self.stage.root.folder.to_string_lossy()});
        let namespaces = config["linux"]["namespaces"].as_array_mut();
        namespaces
            .context("runc's settings name no namespaces")?
            .retain(|it| it["type"] != "network");
        let bundle = self.folder.join(server.name);
        fs::create_dir_all(&bundle)?;
        Ok(fs::write(bundle.join("config.json"), config.to_string())?)
    }

    fn start(&self, server: &Server, _: Option<u16>) -> Result<Box<dyn Instance + '_>> {
        // It names a cgroup too, so it has the scratch folder's random name in it.
        let prefix = self.stage.folder.file_name().unwrap_or_default().display();
        let id = format!("{prefix}-{}", self.started.fetch_add(1, Relaxed));
        let mut command = self.command();
        command.args(["run", "--detach", "--bundle"]).arg(self.folder.join(server.name));
        command.arg("--pid-file").arg(self.folder.join(&id)).arg(&id);
        let claim = Claim { runc: self, id };
        Ok(Box::new(Container { starter: Listener::start(self.stage, &mut command)?, claim }))
    }
}

impl Instance for Container<'_> {
    fn port(&self) -> u16 {
        self.starter.port()
    }

    fn pid(&mut self) -> Result<u32> {
        let Claim { runc, id } = &self.claim;
        runc.stage.limits.patience.until(|| Ok(self.starter.program.has_ended().then_some(())))?;
        let pid = fs::read_to_string(runc.folder.join(id)).context("runc left no pid")?;
        Ok(pid.trim().parse()?)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let patience = self.runc.stage.limits.patience.for_cleanup();
        if let Err(error) =
            output_of(self.runc.command().args(["delete", "--force", &self.id]), &patience)
        {
            say(format_args!("The container {} may still be running: {error:#}", self.id));
        }
    }
}
