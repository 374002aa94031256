//! A VMM's process, from its start until a VM has it.

use std::sync::Arc;

use mvm_vmm::{Protection, Readiness, Setup, Shell};
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;

use crate::Config;
use crate::cgroup::{Cgroup, check_cgroups};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::vm::{Confinement, Reservation, VmDir, Watched, readable};

/// A VMM that runs no machine yet. Dropping it ends the process, unless that is to be kept.
pub(super) struct NewVmm {
    pub process: Arc<Watched>,
    pub keep: bool,
    pub confinement: Confinement,
    pub has_userfaultfd: bool,
    setup: Setup,
    dir: VmDir,
    /// Where its folder is until it has a VM's name.
    backstage: Option<Reservation>,
}

impl Drop for NewVmm {
    fn drop(&mut self) {
        if !self.keep {
            let process = self.process.clone();
            // A service that is leaving may never run the task.
            let _ = process.process().kill();
            tokio::spawn(async move {
                process.kill().await;
                process.process().reap();
            });
        }
    }
}

impl NewVmm {
    /// A spare, or else a new one. Its folder becomes `dir`.
    pub async fn obtain(host: &Host, shell: &Shell, dir: &VmDir) -> Result<Self> {
        let mut vmm = match host.spares.request(shell, true) {
            Some(spare) => spare,
            None => Self::spawn(host, shell).await?,
        };
        vmm.dir.move_to(dir)?;
        vmm.dir = dir.clone();
        vmm.backstage.take().into_iter().for_each(Reservation::release);
        Ok(vmm)
    }

    pub fn send(&self, send: impl FnOnce(&Setup) -> Result<(), mvm_wire::Error>) -> Result<()> {
        send(&self.setup).map_err(|error| Error::Launch(error.to_string()))
    }

    pub async fn answer<T: DeserializeOwned>(&self) -> Result<T> {
        readable(&self.setup).await.map_err(Error::system("wait for a VMM"))?;
        match self.setup.answer() {
            Ok(value) => Ok(value),
            Err(mvm_wire::Error::Closed) => {
                self.process.ended().await;
                Err(Error::Launch(self.dir.exit_record(self.process.process().reap()).reason))
            }
            Err(other) => Err(Error::Launch(other.to_string())),
        }
    }

    pub async fn spawn(host: &Host, shell: &Shell) -> Result<Self> {
        let (backstage, program) = (host.backstage.reserve_like("spare")?, host.program("mvm-vmm"));
        let (dir, own_dir) = (backstage.dir.clone(), backstage.dir.clone());
        let spawn = move || {
            let (files, log) = own_dir.create()?;
            Ok::<_, Error>((
                Setup::spawn(&program, log).map_err(Error::file("start", &program))?,
                files,
            ))
        };
        let ((setup, pid, process), files) = spawn_blocking(spawn).await??;
        let (process, confinement) =
            (Arc::new(Watched::new(pid, process)?), Confinement::default());
        let mut vmm = Self {
            process,
            keep: false,
            confinement,
            has_userfaultfd: false,
            setup,
            dir,
            backstage: Some(backstage),
        };
        let (parent, config) = (Config::load(&host.home)?.cgroup, shell.config);
        if shell.is_confined && check_cgroups(&parent).is_ok() {
            let enclose = move || {
                Cgroup::enclose(&parent, pid, config)
                    .map_err(Error::file("make a cgroup in", &parent))
            };
            match spawn_blocking(enclose).await? {
                Ok(cgroup) => vmm.confinement.cgroup = Some(cgroup),
                Err(error) => tracing::warn!("a VMM runs without limits: {error}"),
            }
        }
        vmm.send(|setup| setup.prepare(shell, &files))?;
        let Readiness { mut protections, has_userfaultfd } = vmm.answer().await?;
        vmm.has_userfaultfd = has_userfaultfd;
        protections.extend(vmm.confinement.cgroup.as_ref().map(|_| Protection::Cgroup));
        vmm.confinement.protections = protections;
        Ok(vmm)
    }
}
