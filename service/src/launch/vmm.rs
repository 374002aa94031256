//! A VMM process, from its spawn until it runs its machine.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::SystemTime;

use mvm_uffd_handler::{Attachment, Counters};
use mvm_vmm::{LazyMemory, MachineConfig, Setup, VmFiles};
use mvm_wire::Process;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};
use crate::host::Host;
use crate::pager::Paged;
use crate::vm::{Live, Origin, Record, Reservation, Vm, Watched};

/// Dropping it ends the process and frees the name.
pub(super) struct NewVmm {
    child: Child,
    link: Arc<(Setup, VmFiles)>,
    reservation: Reservation,
}

struct Child {
    process: Arc<Watched>,
    keep: bool,
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.keep {
            let process = self.process.clone();
            tokio::spawn(async move {
                process.kill().await;
                process.process().reap();
            });
        }
    }
}

impl NewVmm {
    pub async fn spawn(host: &Host, reservation: Reservation) -> Result<Self> {
        let (dir, program) = (reservation.dir.clone(), host.vmm_program.clone());
        let spawn = move || {
            let (files, log) = dir.create()?;
            let start = || {
                let (ours, theirs) = UnixStream::pair()?;
                let mut command = Command::new(&program);
                command.env_clear().current_dir("/").process_group(0);
                command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(log);
                let pid = command.spawn()?.id();
                Ok((pid, Process::open(pid)?, Arc::new((Setup::new(ours), files))))
            };
            start().map_err(Error::file("start", &program))
        };
        let (pid, process, link) = spawn_blocking(spawn).await??;
        Ok(Self {
            child: Child { process: Arc::new(Watched::new(pid, process)?), keep: false },
            link,
            reservation,
        })
    }

    pub async fn step<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Setup, &VmFiles) -> Result<T, mvm_wire::Error> + Send + 'static,
    ) -> Result<T> {
        let link = self.link.clone();
        match spawn_blocking(move || step(&link.0, &link.1)).await? {
            Ok(value) => Ok(value),
            Err(mvm_wire::Error::Closed) => {
                self.child.process.ended().await;
                let how = self.child.process.process().reap();
                Err(Error::Launch(self.reservation.dir.exit_record(how).reason))
            }
            Err(other) => Err(Error::Launch(other.to_string())),
        }
    }

    pub fn attachment(&self, origin: &Origin, memory: LazyMemory) -> Result<Attachment> {
        self.reservation.dir.attachment(self.child.process.pid, origin, memory)
    }

    pub fn record(&self, config: MachineConfig) -> Record {
        let (pid, created) = (self.child.process.pid, SystemTime::now());
        Record { pid, created, config, family: None, origin: None, parent: None }
    }

    /// The record is written before the VMM is told to start, so no running VM lacks one.
    pub async fn start(
        mut self,
        record: Record,
        counters: Arc<Mutex<Counters>>,
        paged: Option<Arc<Paged>>,
    ) -> Result<Arc<Vm>> {
        self.reservation.dir.write_record(&record)?;
        self.step(|setup, _| setup.start()).await?;
        let (name, dir) = (self.reservation.name.clone(), self.reservation.dir.clone());
        let live = Live { process: self.child.process.clone(), paged };
        let vm = self.reservation.fill(Vm::new(name, dir, record, counters, Some(live)))?;
        self.child.keep = true;
        Ok(vm)
    }
}
