//! A handle on one VMM process, through which all calls to it are made.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mvm_api::{Name, VmHealth};
use mvm_vmm::{Activity, Clients, Vmm};
use mvm_wire::{Error as WireError, ExitRecord};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::VmDir;
use crate::error::{Error, Result};
use crate::process::AsyncProcess;

/// How long to wait for a VMM's process to end after its socket has closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// One VMM process. A handle never comes to mean another process, even after a rollback has given
/// the VM a new one: its calls then fail with `Error::VmEnded`.
#[derive(Clone)]
pub(crate) struct VmmProcess {
    /// What error messages call the VM.
    pub name: Name,
    shared: Arc<Shared>,
}

struct Shared {
    process: Arc<AsyncProcess>,
    dir: Arc<VmDir>,
    exit: OnceLock<ExitRecord>,
    health: Mutex<Option<VmHealth>>,
}

impl PartialEq for VmmProcess {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl VmmProcess {
    pub fn new(name: Name, process: AsyncProcess, dir: Arc<VmDir>) -> Self {
        let (exit, health) = Default::default();
        let shared = Shared { process: Arc::new(process), dir, exit, health };
        Self { name, shared: Arc::new(shared) }
    }

    pub fn process(&self) -> &Arc<AsyncProcess> {
        &self.shared.process
    }

    pub fn pid(&self) -> u32 {
        self.shared.process.pid
    }

    pub fn dir(&self) -> &Arc<VmDir> {
        &self.shared.dir
    }

    /// What the guest's agent has last reported of its health check, if it has one.
    pub fn health(&self) -> Option<VmHealth> {
        *self.shared.health.lock()
    }

    /// Returns the health that it had before.
    pub fn set_health(&self, health: VmHealth) -> Option<VmHealth> {
        self.shared.health.lock().replace(health)
    }

    /// Why the process has ended, or `None` while it runs.
    pub fn exit(&self) -> Option<ExitRecord> {
        self.shared.process.has_ended().then(|| self.read_exit())
    }

    /// Waits until the process has ended, and says why.
    pub async fn ended(&self) -> ExitRecord {
        self.shared.process.ended().await;
        self.read_exit()
    }

    /// Notes `reason` in the exit file, and sends SIGKILL. A VMM holds nothing that needs flushing.
    pub fn start_kill(&self, reason: &str) {
        self.shared.dir.note_exit(&ExitRecord::failure(reason));
        self.shared.process.start_kill();
    }

    /// Kills the process, and waits until it is gone.
    pub async fn kill(&self, reason: &str) -> ExitRecord {
        self.start_kill(reason);
        self.ended().await
    }

    /// Drops `resource` when the process has ended.
    pub fn keep_until_exit(&self, resource: impl Send + 'static) {
        let process = self.shared.process.clone();
        tokio::spawn(async move {
            process.ended().await;
            drop(resource);
        });
    }

    /// Makes a blocking call to the VMM on another thread. `action` completes "cannot ... the VM".
    pub async fn call<T: Send + 'static>(
        &self,
        action: &'static str,
        call: impl FnOnce(Vmm) -> Result<T, WireError> + Send + 'static,
    ) -> Result<T> {
        // The closure keeps the folder open, since the socket's path leads through its descriptor.
        let dir = self.shared.dir.clone();
        match spawn_blocking(move || call(Vmm::new(dir.socket()))).await? {
            Ok(value) => Ok(value),
            Err(cause) => Err(self.explain(action, cause).await),
        }
    }

    /// Asks the VMM whether its vCPUs run.
    pub async fn activity(&self) -> Result<Activity> {
        Ok(self.call("reach", |vmm| vmm.status()).await?.activity)
    }

    /// Asks the VMM for its count of the guest's clients. A frozen VMM answers too.
    pub async fn clients(&self) -> Result<Clients> {
        Ok(self.call("reach", |vmm| vmm.status()).await?.clients)
    }

    /// Converts the error of a call. If the VM has ended under the call, it gives the reason for that.
    pub async fn explain(&self, action: &'static str, cause: WireError) -> Error {
        if matches!(cause, WireError::Closed) {
            let _ = timeout(EXIT_TIMEOUT, self.shared.process.ended()).await;
        }
        self.ended_or(Error::Vmm { action, name: self.name.clone(), cause })
    }

    /// Returns `Error::VmEnded` if the process has ended, since that is then the cause of `error`.
    pub fn ended_or(&self, error: Error) -> Error {
        self.exit().map_or(error, |exit| self.ended_error(exit))
    }

    pub fn ended_error(&self, exit: ExitRecord) -> Error {
        Error::VmEnded { name: self.name.clone(), reason: exit.reason }
    }

    /// Collects the process and reads the exit file once, so that the reason outlasts the folder.
    fn read_exit(&self) -> ExitRecord {
        let Shared { process, dir, exit, .. } = &*self.shared;
        exit.get_or_init(|| dir.exit_record(process.reap())).clone()
    }
}

/// Kills a VMM and removes its folder when dropped. It guards a VMM that has no owner task, so that a
/// start which fails or is cancelled leaves nothing behind.
pub(crate) struct KillOnDrop(Option<VmmProcess>);

impl KillOnDrop {
    pub fn new(vmm: &VmmProcess) -> Self {
        Self(Some(vmm.clone()))
    }

    /// Lets the VMM live on.
    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let Some(vmm) = self.0.take() else { return };
        // The signal is sent here, since a daemon that is exiting may never run the task.
        vmm.process().start_kill();
        vmm.dir().remove();
        tokio::spawn(async move { vmm.ended().await });
    }
}
