//! The VMs of this host, as the service knows them.

mod adjust;
mod adopt;
mod agent;
mod ask;
mod console;
mod dir;
mod info;
mod memory_pause;
mod record;
mod record_file;
mod registry;
mod still;
mod watched;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mvm_store::{Name, SnapshotId, StoreConfig};
use mvm_uffd_handler::Counters;
use mvm_vmm::Vmm;
use mvm_wire::ExitRecord;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet, spawn_blocking};
use tokio::time::timeout;

pub(crate) use self::adopt::adopt_all;
pub(crate) use self::agent::{HttpConnection, greeting};
pub(crate) use self::ask::{Question, collect};
pub use self::console::Lines;
pub(crate) use self::dir::VmDir;
pub(crate) use self::info::disk_infos;
pub(crate) use self::record::{Confinement, Descent, Record};
pub(crate) use self::registry::{Registry, Reservation};
pub(crate) use self::watched::{Watched, readable};
use crate::error::{Error, Result};

/// A VMM's socket closes a little before its process is gone.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

const STOPPED: &str = "it was stopped";
const REPLACED: &str = "it was replaced";

pub(crate) struct Vm {
    pub name: Name,
    pub dir: VmDir,
    /// Whether `dir` is still its own. Whoever has its name next has that path too.
    has_dir: Arc<Mutex<bool>>,
    registry: Weak<Registry>,
    /// Shared with the VMs that replace it, and with no other that comes by its name.
    tenure: Arc<()>,
    record: Mutex<Record>,
    counters: Arc<Mutex<Counters>>,
    /// `None` if the VMM had ended before this service began.
    process: Option<Arc<Watched>>,
    exit: watch::Receiver<Option<ExitRecord>>,
    /// The task that fills `exit` in.
    undertaker: Option<AbortHandle>,
    /// From a boot until the agent has mounted the root.
    pub is_booting: AtomicBool,
    /// Holds the task that stops the VM when its time is over.
    expiry: Mutex<JoinSet<()>>,
    /// Locked while its limits are read and written back.
    adjusting: tokio::sync::Mutex<()>,
    /// Locked by whoever pauses or resumes it, and by a capture that needs it running.
    pausing: tokio::sync::Mutex<()>,
    /// Whether the service has paused it because the host is short of memory.
    paused_for_memory: AtomicBool,
}

impl Vm {
    fn new(
        place: &Reservation,
        record: Record,
        counters: Arc<Mutex<Counters>>,
        process: Option<Arc<Watched>>,
    ) -> Arc<Self> {
        let (name, dir, registry) =
            (place.name.clone(), place.dir.clone(), Arc::downgrade(&place.registry));
        let (sender, exit) = watch::channel(process.is_none().then(|| dir.exit_record(None)));
        let has_dir = Arc::new(Mutex::new(true));
        let undertaker = process.clone().map(|process| {
            let (dir, has_dir) = (dir.clone(), has_dir.clone());
            let task = tokio::spawn(async move {
                process.ended().await;
                let (how, has_dir) = (process.process().reap(), has_dir.lock());
                let record =
                    if *has_dir { dir.exit_record(how) } else { ExitRecord::failure(REPLACED) };
                sender.send_replace(Some(record));
            });
            task.abort_handle()
        });
        let is_booting = AtomicBool::new(record.is_starting && !record.descent.is_clone());
        let (record, expiry) = (Mutex::new(record), Mutex::default());
        let paused_for_memory = AtomicBool::new(dir.memory_pause_marker().exists());
        Arc::new(Self {
            name,
            dir,
            has_dir,
            registry,
            tenure: place.tenure.clone(),
            record,
            counters,
            process,
            exit,
            undertaker,
            is_booting,
            expiry,
            adjusting: Default::default(),
            pausing: Default::default(),
            paused_for_memory,
        })
    }

    /// Ends it, removes its files and frees its name.
    pub async fn stop(self: &Arc<Self>) {
        self.kill(STOPPED).await;
        drop(self.vacate());
    }

    pub fn has_ended(&self) -> bool {
        self.process.as_ref().is_none_or(|process| process.process().has_ended())
    }

    /// Its VMM's pid, while that runs.
    pub fn live_pid(&self) -> Option<u32> {
        self.process.as_ref().filter(|_| self.exit.borrow().is_none()).map(|process| process.pid)
    }

    pub fn is_clone(&self) -> bool {
        self.record.lock().descent.is_clone()
    }

    /// What it was restored from.
    pub fn descends_from(&self, snapshot: SnapshotId, store: &StoreConfig) -> bool {
        let descent = &self.record.lock().descent;
        descent.snapshot_id() == Some(snapshot) && descent.store.as_ref() == Some(store)
    }

    pub fn has_agent(&self) -> bool {
        self.record.lock().descent.layout.has_agent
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
        let has_dir = self.has_dir.lock();
        if *has_dir { self.dir.write_record(&record) } else { Ok(()) }
    }

    /// Whether it needs the page handler.
    pub fn is_paged(&self) -> bool {
        self.record.lock().descent.store.is_some()
    }

    pub async fn ended(&self) -> ExitRecord {
        let mut exit = self.exit.clone();
        let record = exit.wait_for(Option::is_some).await.ok().and_then(|record| record.clone());
        record.unwrap_or_else(|| ExitRecord::failure("the service is shutting down"))
    }

    /// The way to the VMM, if that is still there.
    pub fn vmm(&self) -> Result<Vmm> {
        let reason = self.exit.borrow().clone().map(|exit| exit.reason);
        match reason.or_else(|| (!*self.has_dir.lock()).then(|| REPLACED.to_owned())) {
            Some(reason) => Err(Error::VmEnded { name: self.name.clone(), reason }),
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

    /// Its writes are discarded anyway, so there is nothing to wind down.
    pub async fn kill(&self, reason: &str) {
        if let Some(process) = &self.process {
            self.has_dir.lock().then(|| self.dir.note_exit(&ExitRecord::failure(reason)));
            process.kill().await;
            self.ended().await;
        }
    }
}
