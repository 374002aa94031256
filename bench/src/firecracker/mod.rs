//! Drives the user's build of Firecracker through its API socket and its console, for comparison.

mod vm;

use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

pub use self::vm::{HANDLER_SOCKET, UnstartedVm, Vm};
use crate::child::output_of;
use crate::guest::{Kernel, Request};
use crate::wait::WaitLimit;

const HANDLER: &str = "uffd_on_demand_handler";

/// A build of Firecracker, from which VMs can be started.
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
    /// Firecracker's example handler, which copies one page at each fault.
    Userfaultfd,
}

/// A temporary folder with the two files of a full Firecracker snapshot.
pub struct Snapshot(TempDir);

impl Firecracker {
    pub fn find(build: &Path, scratch: &Path, wait_limit: WaitLimit) -> Result<Self> {
        let build = path::absolute(build)?;
        let executable = find(&build, "firecracker")?;
        Ok(Self { build, executable, scratch: scratch.to_owned(), wait_limit })
    }

    /// Returns the path of the example handler. It is looked up late, so that only the benchmarks
    /// that need the handler fail without it.
    pub fn handler(&self) -> Result<PathBuf> {
        find(&self.build, HANDLER)
    }

    pub fn executable(&self) -> &Path {
        &self.executable
    }

    pub fn version(&self) -> Result<String> {
        let text = output_of(Command::new(&self.executable).arg("--version"), &self.wait_limit)?;
        Ok(text.lines().next().unwrap_or_default().trim_start_matches("Firecracker v").to_owned())
    }

    /// Starts a Firecracker process that listens on its API socket, and has no guest yet.
    pub fn spawn(&self) -> Result<Vm> {
        let mut vm = self.unstarted()?.start()?;
        vm.wait_until_idle()?;
        Ok(vm)
    }

    /// Makes the folder for a Firecracker process, so that a clock can cover only its start.
    pub fn unstarted(&self) -> Result<UnstartedVm> {
        Ok(UnstartedVm {
            executable: self.executable.clone(),
            folder: self.folder()?,
            wait_limit: self.wait_limit.clone(),
        })
    }

    /// Like `spawn`, and also starts the example handler for `snapshot` if `backend` needs it.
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

    /// Boots a guest, sends it `request` once, and snapshots it.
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
