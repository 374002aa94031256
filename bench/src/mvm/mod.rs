//! Starts and stops the private daemons that the benchmarks measure.

mod client;
mod store;

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use mvm_client::Endpoint;
use tempfile::TempDir;

pub use self::client::{Client, Launch, PublishedVm};
pub use self::store::Store;
use crate::child::ChildProcess;
use crate::print_status;
use crate::wait::{Timeouts, WaitLimit};

/// An `mvm serve` process with a temporary home. Dropping it stops its VMs and removes the home.
pub struct Daemon {
    process: ChildProcess,
    executable: PathBuf,
    home: TempDir,
    timeouts: Timeouts,
}

impl Daemon {
    /// Starts a daemon whose home is a new folder in `parent`, and returns once it answers.
    pub fn start(executable: &Path, parent: &Path, timeouts: Timeouts) -> Result<Self> {
        let home = TempDir::with_prefix_in("home-", parent)?;
        let process = serve(executable, home.path())?;
        let mut daemon = Self { process, executable: executable.to_owned(), home, timeouts };
        daemon.wait_until_up(&daemon.timeouts.wait_limit.clone())?;
        Ok(daemon)
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    /// Writes the daemon's `config.toml`.
    pub fn configure(&self, toml: &str) -> Result<()> {
        Ok(std::fs::write(self.home.path().join("config.toml"), toml)?)
    }

    /// Lifts the limit on the sum of the VMs' sizes, for a benchmark that has checked what they
    /// really need. It replaces the daemon's `config.toml`.
    pub fn allow_any_oversubscription(&self) -> Result<()> {
        self.configure("oversubscription = 100000")
    }

    pub fn connect(&self, store: &Store) -> Result<Client> {
        self.connect_with(Some(store), self.timeouts.wait_limit.clone())
    }

    /// Like `connect`, but the client's calls still work after an interruption.
    pub fn connect_for_cleanup(&self, store: &Store) -> Result<Client> {
        self.connect_with(Some(store), self.timeouts.wait_limit.for_cleanup())
    }

    fn connect_with(&self, store: Option<&Store>, wait_limit: WaitLimit) -> Result<Client> {
        let options = store.map(Store::to_options).unwrap_or_default();
        let client = mvm_client::Client::new(Endpoint::unix(self.socket())).with_store(&options);
        Client::connect(&client, wait_limit, self.timeouts.step).context("cannot reach the daemon")
    }

    /// Returns an `mvm` command that uses this daemon.
    pub fn command(&self) -> Command {
        command(&self.executable, self.home.path())
    }

    pub fn socket(&self) -> PathBuf {
        self.home.path().join("run/mvm.sock")
    }

    fn wait_until_up(&mut self, wait_limit: &WaitLimit) -> Result<()> {
        let socket = self.socket();
        self.process.wait_for(wait_limit, || mvm_wire::connect(&socket).ok())?;
        self.connect_with(None, wait_limit.clone())?.version().map(drop)
    }

    fn shut_down(&mut self) -> Result<()> {
        let wait_limit = self.timeouts.wait_limit.for_cleanup();
        if self.process.has_ended() {
            if !self.socket().exists() {
                return Ok(());
            }
            // The daemon crashed, and its VMs and handler live on. A new daemon can stop them.
            self.process = serve(&self.executable, self.home.path())?;
            self.wait_until_up(&wait_limit)?;
        }
        self.connect_with(None, wait_limit.clone())?.shut_down()?;
        wait_limit.poll_until(|| Ok(self.process.has_ended().then_some(())))
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // The second attempt is for a daemon that was dying during the first.
        if let Err(error) = self.shut_down().or_else(|_| self.shut_down()) {
            print_status(format_args!("The benchmark's VMs may still be running: {error:#}"));
        }
    }
}

fn serve(executable: &Path, home: &Path) -> Result<ChildProcess> {
    let mut command = command(executable, home);
    ChildProcess::start(
        command.arg("serve").stdin(Stdio::null()).stdout(Stdio::null()),
        home.join("serve.log"),
    )
}

/// Returns an `mvm` command for `home`. It lacks the user's `MVM_*` and `AWS_*` variables, which
/// would change what is measured and which store is written. `MVM_LINUX` only says where the kernel is.
pub fn command(executable: &Path, home: &Path) -> Command {
    let is_setting =
        |name: &str| name.starts_with("AWS_") || name.starts_with("MVM_") && name != "MVM_LINUX";
    let rest = env::vars_os().filter(|(name, _)| !is_setting(&name.to_string_lossy()));
    let mut command = Command::new(executable);
    command.env_clear().envs(rest).env("MVM_HOME", home);
    command
}
