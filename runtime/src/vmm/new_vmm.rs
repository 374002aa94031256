//! A VMM process from its spawn until it runs a machine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvm_api::Name;
use mvm_vmm::{MachineShape, Protection, Readiness, Setup};
use mvm_wire::{Error as WireError, FailureKind, Refusal};
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;

use super::{KillOnDrop, VmDir, VmmProcess};
use crate::cgroup::{Cgroup, check_cgroups};
use crate::error::{Error, Result};
use crate::process::{AsyncProcess, readable};
use crate::record::Confinement;

/// A VMM that has built its KVM VM and applied its sandbox, and has not been told what to run.
/// Dropping it kills the process and removes its folder.
pub(crate) struct NewVmm {
    pub process: VmmProcess,
    pub cleanup: KillOnDrop,
    pub confinement: Confinement,
    pub has_userfaultfd: bool,
    setup: Setup,
}

impl NewVmm {
    /// Starts `program` with its files in a new `folder`. If the shape is confined, the VMM gets a
    /// cgroup under `cgroup_parent` where the host allows that.
    pub(super) async fn spawn(
        program: &Path,
        (name, folder): (Name, PathBuf),
        shape: &MachineShape,
        cgroup_parent: &Path,
    ) -> Result<Self> {
        let program = program.to_owned();
        // The guard is made inside the blocking task, so it cleans up even if this future is dropped.
        let spawn = move || {
            let dir = Arc::new(VmDir::create(folder)?);
            let start = || {
                let (files, log) = dir.create_vmm_files()?;
                let (setup, pid, pidfd) =
                    Setup::spawn(&program, log).map_err(Error::file("start", &program))?;
                Ok::<_, Error>((setup, AsyncProcess::new(pid, pidfd)?, files))
            };
            let (setup, process, files) = start().inspect_err(|_| dir.remove())?;
            let process = VmmProcess::new(name, process, dir);
            let (cleanup, confinement) = (KillOnDrop::new(&process), Confinement::default());
            Ok::<_, Error>((
                Self { process, cleanup, confinement, has_userfaultfd: false, setup },
                files,
            ))
        };
        let (mut vmm, files) = spawn_blocking(spawn).await??;
        if shape.is_confined && check_cgroups(cgroup_parent).is_ok() {
            let (parent, pid, config) = (cgroup_parent.to_owned(), vmm.process.pid(), shape.config);
            let create = move || {
                Cgroup::create_for_process(&parent, pid, config)
                    .map_err(Error::file("make a cgroup in", &parent))
            };
            match spawn_blocking(create).await? {
                Ok(cgroup) => vmm.confinement.cgroup = Some(cgroup),
                Err(error) => tracing::warn!("a VMM runs without limits: {error}"),
            }
        }
        vmm.send(|setup| setup.prepare(shape, &files))?;
        let Readiness { mut protections, has_userfaultfd } = vmm.answer().await?;
        vmm.has_userfaultfd = has_userfaultfd;
        protections.extend(vmm.confinement.cgroup.as_ref().map(|_| Protection::Cgroup));
        vmm.confinement.protections = protections;
        Ok(vmm)
    }

    /// Sends one of the set-up messages, without waiting for its answer.
    pub fn send(&self, send: impl FnOnce(&Setup) -> Result<(), WireError>) -> Result<()> {
        send(&self.setup).map_err(|error| Error::start(FailureKind::Host, error))
    }

    /// Waits for the answer to the oldest set-up message that has none yet.
    pub async fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        readable(&self.setup).await.map_err(Error::system("wait for a VMM"))?;
        Err(Error::Start(match self.setup.answer() {
            Ok(value) => return Ok(value),
            Err(WireError::Refused(refusal)) => refusal,
            Err(WireError::Closed) => {
                let exit = self.process.ended().await;
                // No guest has run yet, so an unexplained death is the host's failure.
                let kind = exit.outcome.err().filter(|&kind| kind != FailureKind::Unspecified);
                Refusal::new(kind.unwrap_or(FailureKind::Host), exit.reason)
            }
            Err(other) => Refusal::new(FailureKind::Host, other),
        }))
    }
}
