//! A private mvm service, in a home that lasts as long as it does.

mod client;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::client::{Client, Published, Started, Store};
use crate::http::Connection;
use crate::patience::{Limits, Patience};
use crate::program::Program;
use crate::say;

pub struct Service {
    process: Program,
    executable: PathBuf,
    home: TempDir,
    limits: Limits,
}

impl Service {
    /// Returns once it answers. Its home is a new folder in `parent`.
    pub fn start(executable: &Path, parent: &Path, limits: Limits) -> Result<Self> {
        let home = TempDir::with_prefix_in("home-", parent)?;
        let process = serve(executable, home.path())?;
        let mut service = Self { process, executable: executable.to_owned(), home, limits };
        service.wait_until_up(&service.limits.patience.clone())?;
        Ok(service)
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    pub fn configure(&self, toml: &str) -> Result<()> {
        Ok(std::fs::write(self.home.path().join("config.toml"), toml)?)
    }

    pub fn connect(&self, store: &Store) -> Result<Client> {
        self.connect_with(store, self.limits.patience.clone())
    }

    /// A connection that an interruption does not break.
    pub fn connect_for_cleanup(&self, store: &Store) -> Result<Client> {
        self.connect_with(store, self.limits.patience.for_cleanup())
    }

    fn connect_with(&self, store: &Store, patience: Patience) -> Result<Client> {
        let stream = mvm_wire::connect(&self.socket()).context("cannot reach the service")?;
        let connection = Connection::new(stream, &[("Mvm-Store", store.header())], patience);
        Ok(Client::new(connection, self.limits.timeout))
    }

    fn socket(&self) -> PathBuf {
        self.home.path().join("run/mvm.sock")
    }

    fn wait_until_up(&mut self, patience: &Patience) -> Result<()> {
        let socket = self.socket();
        self.process.wait_for(patience, || mvm_wire::connect(&socket).ok())?;
        self.connect_with(&Store::default(), patience.clone())?.version().map(drop)
    }

    fn shut_down(&mut self) -> Result<()> {
        let patience = self.limits.patience.for_cleanup();
        if self.process.has_ended() {
            if !self.socket().exists() {
                return Ok(());
            }
            // Its VMs and its handler live on. A successor adopts them, and can then end them.
            self.process = serve(&self.executable, self.home.path())?;
            self.wait_until_up(&patience)?;
        }
        self.connect_for_cleanup(&Store::default())?.shut_down()?;
        patience.until(|| Ok(self.process.has_ended().then_some(())))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // The second attempt is for a service that was dying during the first.
        if let Err(error) = self.shut_down().or_else(|_| self.shut_down()) {
            say(format_args!("The benchmark's VMs may still be running: {error:#}"));
        }
    }
}

fn serve(executable: &Path, home: &Path) -> Result<Program> {
    let mut command = command(executable, home);
    Program::start(
        command.arg("serve").stdin(Stdio::null()).stdout(Stdio::null()),
        home.join("serve.log"),
    )
}

/// `mvm` without the caller's settings, which would change what is measured, and where.
pub fn command(executable: &Path, home: &Path) -> Command {
    let is_setting = |name: &str| name.starts_with("AWS_") || name.starts_with("MVM_");
    let rest = env::vars_os().filter(|(name, _)| !is_setting(&name.to_string_lossy()));
    let mut command = Command::new(executable);
    command.env_clear().envs(rest).env("MVM_HOME", home);
    command
}
