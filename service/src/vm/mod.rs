//! The VMs of this host, as the service knows them.

mod adopt;
mod agent;
mod console;
mod record;
mod registry;
mod watched;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use mvm_store::Name;
use mvm_uffd_handler::Counters;
use mvm_vmm::{Activity, Vmm};
use mvm_wire::ExitRecord;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

pub(crate) use self::adopt::adopt_all;
pub(crate) use self::agent::greeting;
pub use self::console::Lines;
pub(crate) use self::record::{Record, VmDir, disk_infos};
pub(crate) use self::registry::{Registry, Reservation};
pub(crate) use self::watched::Watched;
use crate::error::{Error, Result};
use crate::pager::Report;
use crate::types::{self, PagingInfo, VmInfo, VmState};

/// How long `ps` waits for a VMM before it shows it as stalled.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// A VMM's socket closes a little before its process is gone.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Vm {
    pub name: Name,
    dir: VmDir,
    record: Mutex<Record>,
    counters: Arc<Mutex<Counters>>,
    /// `None` if the VMM had ended before this service began.
    process: Option<Arc<Watched>>,
    exit: watch::Receiver<Option<ExitRecord>>,
    /// From a boot until the agent has mounted the root.
    pub is_booting: AtomicBool,
    /// Holds the task that stops the VM when its time is over.
    expiry: Mutex<JoinSet<()>>,
}

impl Vm {
    pub fn new(
        name: Name,
        dir: VmDir,
        record: Record,
        counters: Arc<Mutex<Counters>>,
        process: Option<Arc<Watched>>,
    ) -> Arc<Self> {
        let (sender, exit) = watch::channel(process.is_none().then(|| dir.exit_record(None)));
        if let Some(process) = process.clone() {
            let dir = dir.clone();
            tokio::spawn(async move {
                process.ended().await;
                sender.send_replace(Some(dir.exit_record(process.process().reap())));
            });
        }
        let is_booting = AtomicBool::new(record.is_starting && record.origin.is_none());
        let (record, expiry) = (Mutex::new(record), Mutex::default());
        Arc::new(Self { name, dir, record, counters, process, exit, is_booting, expiry })
    }

    /// Drops `resource` when the VMM has ended.
    pub fn keep_while_live(&self, resource: impl Send + 'static) {
        if let Some(process) = self.process.clone() {
            tokio::spawn(async move {
                process.ended().await;
                drop(resource);
            });
        }
    }

    pub fn record(&self) -> Record {
        self.record.lock().clone()
    }

    /// The change holds for this service even if it cannot be written down for the next.
    pub fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record.lock();
        change(&mut record);
        self.dir.write_record(&record)
    }

    /// Whether it needs the page handler.
    pub fn is_paged(&self) -> bool {
        self.record.lock().store.is_some()
    }

    pub async fn ended(&self) -> ExitRecord {
        let mut exit = self.exit.clone();
        let record = exit.wait_for(Option::is_some).await.ok().and_then(|record| record.clone());
        record.unwrap_or_else(|| ExitRecord::failure("the service is shutting down"))
    }

    /// The way to the VMM, if that is still there.
    pub fn vmm(&self) -> Result<Vmm> {
        match self.exit.borrow().clone() {
            Some(exit) => Err(Error::VmEnded { name: self.name.clone(), reason: exit.reason }),
            None => Ok(Vmm::new(self.dir.socket())),
        }
    }

    pub async fn call<T: Send + 'static>(
        &self,
        action: &'static str,
        call: impl FnOnce(Vmm) -> Result<T, mvm_wire::Error> + Send + 'static,
    ) -> Result<T> {
        let vmm = self.vmm()?;
        match spawn_blocking(move || call(vmm)).await? {
            Ok(value) => Ok(value),
            Err(cause) => Err(self.explain(action, cause).await),
        }
    }

    /// A call that failed because the VM ended under it is reported with the reason for that.
    pub async fn explain(&self, action: &'static str, cause: mvm_wire::Error) -> Error {
        let name = self.name.clone();
        if matches!(cause, mvm_wire::Error::Closed)
            && let Ok(exit) = timeout(EXIT_TIMEOUT, self.ended()).await
        {
            return Error::VmEnded { name, reason: exit.reason };
        }
        Error::Vmm { action, name, cause }
    }

    /// `report` is needed for a paged VM.
    pub async fn info(&self, report: Option<&Report>) -> VmInfo {
        let activity = self.call("reach", |vmm| vmm.with_timeout(STATUS_TIMEOUT).activity()).await;
        let (record, exit) = (self.record(), self.exit.borrow().clone());
        let report = report.filter(|_| record.store.is_some() && exit.is_none());
        let (state, stall_reason) =
            match (&exit, activity, report.and_then(|r| r.stall(record.pid))) {
                (Some(exit), ..) if exit.status.is_some() => (VmState::Exited, None),
                (Some(_), ..) => (VmState::Failed, None),
                (None, Err(error), _) => (VmState::Stalled, Some(error.to_string())),
                (None, Ok(Activity::Paused), _) => (VmState::Paused, None),
                (None, Ok(_), Some(stall)) => (VmState::Stalled, Some(stall)),
                (None, Ok(Activity::Frozen), None) => {
                    (VmState::Stalled, Some("a snapshot is reading it out".to_owned()))
                }
                (None, Ok(Activity::Running), None) => (VmState::Running, None),
            };
        let Counters { faults, fetched_bytes, store_requests, .. } = *self.counters.lock();
        let handler_pid = report.and_then(|report| report.handler_pid);
        VmInfo {
            name: self.name.clone(),
            state,
            pid: record.pid,
            ports: if exit.is_none() { record.ports } else { Vec::new() },
            cpus: record.layout.config.cpus(),
            memory_bytes: record.layout.config.memory_bytes(),
            disks: disk_infos(&record.layout),
            created: types::timestamp(record.created),
            expires: record.expires.map(types::timestamp),
            image: record.image,
            stall_reason,
            exit_code: exit.as_ref().map(ExitRecord::code),
            exit_reason: exit.map(|exit| exit.reason),
            origin: record.origin,
            paging: record.store.map(|_| PagingInfo {
                handler_pid,
                faults,
                fetched_bytes,
                store_requests,
            }),
        }
    }

    /// Its writes are discarded anyway, so there is nothing to wind down.
    async fn kill(&self, reason: &str) {
        if let Some(process) = &self.process {
            self.dir.note_exit(&ExitRecord::failure(reason));
            process.kill().await;
            self.ended().await;
        }
    }
}
