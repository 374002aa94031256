//! The VMs of this host, as the service knows them.

mod adopt;
mod console;
mod record;
mod registry;
mod watched;

use std::sync::Arc;
use std::time::Duration;

use mvm_store::{Name, SnapshotId};
use mvm_uffd_handler::Counters;
use mvm_vmm::Vmm;
use mvm_wire::ExitRecord;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

pub(crate) use self::adopt::adopt_all;
pub use self::console::Lines;
pub(crate) use self::record::{Origin, Record, VmDir};
pub(crate) use self::registry::{Registry, Reservation};
pub(crate) use self::watched::Watched;
use crate::error::{Error, Result};
use crate::pager::{Paged, Report};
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
}

/// A VMM that is running.
pub(crate) struct Live {
    pub process: Arc<Watched>,
    pub paged: Option<Arc<Paged>>,
}

impl Vm {
    /// Watches the VMM until it ends, and then lets go of its memory.
    pub fn new(
        name: Name,
        dir: VmDir,
        record: Record,
        counters: Arc<Mutex<Counters>>,
        live: Option<Live>,
    ) -> Arc<Self> {
        let (sender, exit) = watch::channel(live.is_none().then(|| dir.exit_record(None)));
        let process = live.as_ref().map(|live| live.process.clone());
        if let Some(Live { process, paged }) = live {
            let dir = dir.clone();
            tokio::spawn(async move {
                process.ended().await;
                drop(paged);
                sender.send_replace(Some(dir.exit_record(process.process().reap())));
            });
        }
        Arc::new(Self { name, dir, record: Mutex::new(record), counters, process, exit })
    }

    pub fn record(&self) -> Record {
        self.record.lock().clone()
    }

    /// The next snapshot names this one as its parent, and shares pages with it.
    pub fn note_snapshot(&self, id: SnapshotId) {
        let mut record = self.record.lock();
        record.parent = Some(id);
        if let Err(error) = self.dir.write_record(&record) {
            tracing::warn!("{error}");
        }
    }

    pub fn is_restored(&self) -> bool {
        self.record.lock().origin.is_some()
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

    /// `report` is needed for a restored VM.
    pub async fn info(&self, report: Option<&Report>) -> VmInfo {
        let paused = self.call("reach", |vmm| vmm.with_timeout(STATUS_TIMEOUT).is_paused()).await;
        let (record, exit) = (self.record(), self.exit.borrow().clone());
        let report = report.filter(|_| record.origin.is_some() && exit.is_none());
        let (state, stall_reason) = match (&exit, paused, report.and_then(|r| r.stall(record.pid)))
        {
            (Some(exit), ..) if exit.code == 0 => (VmState::Exited, None),
            (Some(_), ..) => (VmState::Failed, None),
            (None, Err(error), _) => (VmState::Stalled, Some(error.to_string())),
            (None, Ok(true), _) => (VmState::Paused, None),
            (None, Ok(false), Some(stall)) => (VmState::Stalled, Some(stall)),
            (None, Ok(false), None) => (VmState::Running, None),
        };
        let Counters { faults, fetched_bytes, store_requests } = *self.counters.lock();
        VmInfo {
            name: self.name.clone(),
            state,
            pid: record.pid,
            ports: Vec::new(),
            cpus: record.config.cpus(),
            memory_bytes: record.config.memory_bytes(),
            created: types::timestamp(record.created),
            stall_reason,
            exit_code: exit.as_ref().map(|exit| exit.code),
            exit_reason: exit.map(|exit| exit.reason),
            restored: record.origin.map(|origin| PagingInfo {
                snapshot: origin.name,
                snapshot_id: origin.id,
                handler_pid: report.and_then(|report| report.handler_pid),
                faults,
                fetched_bytes,
                store_requests,
            }),
        }
    }

    /// Its writes are discarded anyway, so there is nothing to wind down.
    async fn kill(&self) {
        if let Some(process) = &self.process {
            self.dir.note_exit(&ExitRecord::failure("it was stopped"));
            process.kill().await;
            self.ended().await;
        }
    }
}
