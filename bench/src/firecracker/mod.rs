//! Drives a build of Firecracker that the user has, through its API socket and its console.

mod vm;

use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::vm::{HANDLER_SOCKET, Vm};
use crate::child::output_of;
use crate::guest::{Kernel, Request};
use crate::wait::WaitLimit;

const HANDLER: &str = "uffd_on_demand_handler";

pub struct Firecracker {
    build: PathBuf,
    executable: PathBuf,
    scratch: PathBuf,
    wait_limit: WaitLimit,
}

/// Where a restored guest's memory comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    File,
    /// The example handler, which copies a page at each fault.
    Userfaultfd,
}

/// The two files of a full snapshot.
pub struct Snapshot(TempDir);

impl Firecracker {
    pub fn find(build: &Path, scratch: &Path, wait_limit: WaitLimit) -> Result<Self> {
        let build = path::absolute(build)?;
        let executable = find(&build, "firecracker")?;
        Ok(Self { build, executable, scratch: scratch.to_owned(), wait_limit })
    }

    /// Only restores need it, so only they miss it.
    pub fn handler(&self) -> Result<PathBuf> {
        find(&self.build, HANDLER)
    }

    pub fn version(&self) -> Result<String> {
        let text = output_of(Command::new(&self.executable).arg("--version"), &self.wait_limit)?;
        Ok(text.lines().next().unwrap_or_default().trim_start_matches("Firecracker v").to_owned())
    }

    /// A process that is listening, and has no guest yet.
    pub fn spawn(&self) -> Result<Vm> {
        Vm::spawn(&self.executable, self.folder()?, self.wait_limit.clone())
    }

    /// Likewise, with the handler for `snapshot` beside it if `backend` needs one.
    pub fn spawn_for(&self, snapshot: &Snapshot, backend: Backend) -> Result<Vm> {
        let mut vm = self.spawn()?;
        if backend == Backend::Userfaultfd {
            vm.start_handler(
                Command::new(self.handler()?).arg(HANDLER_SOCKET).arg(snapshot.memory()),
            )?;
        }
        Ok(vm)
    }

    pub fn empty_snapshot(&self) -> Result<Snapshot> {
        self.folder().map(Snapshot)
    }

    /// Snapshots a guest that has answered once.
    pub fn prepare(&self, kernel: &Kernel, request: &Request) -> Result<Snapshot> {
        let (mut vm, snapshot) = (self.spawn()?, self.empty_snapshot()?);
        vm.boot(kernel)?;
        vm.ask(request)?;
        vm.snapshot(&snapshot)?;
        Ok(snapshot)
    }

    fn folder(&self) -> Result<TempDir> {
        Ok(TempDir::with_prefix_in("firecracker-", &self.scratch)?)
    }
}

impl Snapshot {
    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok(self.state().metadata()?.len() + self.memory().metadata()?.len())
    }

    pub fn state(&self) -> PathBuf {
        self.folder().join("state")
    }

    pub fn memory(&self) -> PathBuf {
        self.folder().join("memory")
    }
}

fn find(build: &Path, name: &str) -> Result<PathBuf> {
    let found = [build.join(name), build.join("examples").join(name)];
    let found = found.into_iter().find(|path| path.is_file());
    found.with_context(|| format!("there is no {name} in {} or its examples/", build.display()))
}
