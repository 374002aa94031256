//! Keeps a page handler running, and every restored VM attached to it.

mod attachment;
mod paged;
mod process;
mod recent;
mod report;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mvm_store::{Progress, SnapshotId, Store, Trace};
use mvm_uffd_handler::{
    Attachment, CacheReport, Counters, Handler, Limits, OpenBases, Opened, VmStatus,
};
use mvm_wire::{Error as WireError, FailureKind, Fd, Refusal};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

pub(crate) use self::attachment::attachment;
use self::paged::PagedVm;
pub use self::process::HandlerProgram;
use self::recent::{Key, RecentBases};
pub use self::report::PagerReport;
use crate::error::{Error, Result};
use crate::process::{AsyncProcess, readable};

/// A VM's paging counters. The pager updates them, and they stay readable after the VM has ended.
pub(crate) type SharedCounters = Arc<Mutex<Counters>>;

/// How often the handler is asked for its status.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A handler that is silent for this long is killed and replaced.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long `ps` waits for the handler before it shows the VMs as stalled.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a handler gets to end its leases, or to finish its writes to the disk cache.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a send may hold up one of the runtime's threads.
const QUICK_SEND: Duration = Duration::from_millis(10);
/// How many handlers in a row may die under one call.
const ATTEMPTS: u32 = 3;

/// The supervisor of the page handler, through which all calls to the handler are made.
pub struct Pager {
    program: HandlerProgram,
    handler: Handler,
    /// Locked while a handler is started and given the VMs.
    slot: tokio::sync::Mutex<Slot>,
    vms: Mutex<Vec<Weak<PagedVm>>>,
    recent: RecentBases,
    /// The limits that every handler is given.
    limits: Mutex<Option<Limits>>,
    /// Lowers the memory budget in `limits` while the host has less to spare.
    budget_cap: Mutex<Option<u64>>,
    /// Locked while the handler is sent its limits, so that it ends up with the latest.
    tuning: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Slot {
    handler: Option<Arc<AsyncProcess>>,
    closed: bool,
}

impl Pager {
    pub fn new(program: HandlerProgram) -> Self {
        let handler = Handler::new(program.socket.clone());
        let (slot, vms, recent, limits, budget_cap, tuning) = Default::default();
        Self { program, handler, slot, vms, recent, limits, budget_cap, tuning }
    }

    /// Returns the descriptor of a base for each map of the request, and what opening them has cost.
    pub(crate) async fn open_bases(
        &self,
        store: &Store,
        request: OpenBases,
        progress: Arc<Progress>,
    ) -> Result<(Vec<Fd>, Counters)> {
        let key = Key::new(store, &request.maps);
        self.ensure().await?;
        if let Some(bases) = self.recent.get(&key).filter(|_| !request.eager) {
            return Ok((bases, Counters::default()));
        }
        match self.call(move |handler| handler.open_bases(request.clone(), &progress)).await? {
            Opened::Busy(count) => Err(Error::ColdStarts(count)),
            Opened::OverBudget { needed, budget } => Err(Error::OverBudget { needed, budget }),
            Opened::Bases(bases, spent) => {
                self.recent.insert(key, bases.clone());
                Ok((bases, spent))
            }
        }
    }

    /// Sets the limits of this handler and of all that follow it.
    pub async fn tune(&self, limits: &Limits) {
        if self.limits.lock().replace(limits.clone()).as_ref() != Some(limits) {
            self.send_limits().await;
        }
    }

    /// Keeps the memory budget at `cap` or below, whatever the settings say, until the next call.
    pub(crate) async fn cap_budget(&self, cap: Option<u64>) {
        if std::mem::replace(&mut *self.budget_cap.lock(), cap) != cap {
            self.send_limits().await;
        }
    }

    pub async fn caches(&self) -> Result<CacheReport> {
        self.call(|handler| handler.caches(SILENCE_LIMIT)).await
    }

    /// Like `caches`, but gives up after a short wait, and never has a slow handler killed.
    pub async fn try_caches(&self) -> Option<CacheReport> {
        let handler = self.handler.clone();
        spawn_blocking(move || handler.caches(STATUS_TIMEOUT)).await.ok()?.ok()
    }

    /// Ends this host's leases on what none of its VMs uses. Those that it cannot end run out.
    pub async fn release_leases(&self) {
        let handler = self.handler.clone();
        let _ = spawn_blocking(move || handler.release(CLEANUP_TIMEOUT)).await;
    }

    /// What a VM that is being recorded has touched.
    pub(crate) async fn trace(&self, pid: u32) -> Result<Trace> {
        self.call(move |handler| handler.trace(pid)).await
    }

    /// Has the handler drop its copy of a snapshot's working set, which has been recorded anew.
    pub(crate) async fn forget_working_set(&self, snapshot: SnapshotId) -> Result<()> {
        self.call(move |handler| handler.forget(snapshot)).await
    }

    /// Whether the handler has loaded a working set of the snapshot.
    pub(crate) async fn has_working_set(&self, snapshot: SnapshotId) -> Result<bool> {
        self.call(move |handler| handler.has_working_set(snapshot, SILENCE_LIMIT)).await
    }

    /// Has the VM served, by this handler and all that follow it.
    pub(crate) async fn attach(
        &self,
        attachment: Attachment,
        counters: SharedCounters,
    ) -> Result<Arc<PagedVm>> {
        let paged = self.register(attachment, counters);
        // The first try is on the restore path. If it fails, the second try has the usual retries.
        let quick = async {
            let attaching = self.handler.begin_attach(
                &paged.attachment,
                *paged.counters.lock(),
                true,
                QUICK_SEND,
            )?;
            readable(&attaching).await?;
            attaching.wait()
        };
        if !matches!(timeout(HEARTBEAT, quick).await, Ok(Ok(()))) {
            let vm = paged.clone();
            self.call(move |handler| vm.attach_to(handler, true)).await?;
        }
        Ok(paged)
    }

    /// Has the VM served by every handler that starts from now on.
    pub(crate) fn register(
        &self,
        attachment: Attachment,
        counters: SharedCounters,
    ) -> Arc<PagedVm> {
        let paged = Arc::new(PagedVm::new(attachment, counters));
        self.vms.lock().push(Arc::downgrade(&paged));
        paged
    }

    /// Gives a registered VM to the handler that runs. If that fails, `supervise` tries again.
    pub(crate) async fn hand_over(&self, vm: Arc<PagedVm>) {
        let offered = vm.clone();
        if let Err(error) = self.call(move |handler| offered.hand_over(handler)).await {
            vm.mark_unserved(&error);
        }
    }

    /// Asks the handler how its VMs are doing, and brings each VM's counters up to date.
    pub async fn report(&self) -> PagerReport {
        let ask = async {
            let pid = self.ensure().await.map_err(|error| error.to_string())?.pid;
            Ok((pid, self.status(STATUS_TIMEOUT).await.map_err(|error| error.to_string())))
        };
        let (handler_pid, vms) = match timeout(2 * STATUS_TIMEOUT, ask).await {
            Ok(Ok((pid, vms))) => (Some(pid), vms),
            Ok(Err(cause)) => (None, Err(cause)),
            Err(_) => (None, Err("it is being replaced".to_owned())),
        };
        let cause = |vm: Arc<PagedVm>| Some((vm.attachment.pid, vm.unserved_cause()?));
        let unserved = self.live_vms().into_iter().filter_map(cause).collect();
        PagerReport { handler_pid, vms, unserved }
    }

    /// Replaces the handler whenever it dies or falls silent, until `stop`.
    pub async fn supervise(&self) {
        let mut is_failing = false;
        loop {
            match self.ensure().await {
                Ok(running) => {
                    is_failing = false;
                    self.watch(&running).await;
                }
                Err(Error::ShuttingDown) => return,
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::error!("{error}");
                    }
                    self.live_vms().iter().for_each(|vm| vm.mark_unserved(&error));
                    sleep(HEARTBEAT).await;
                }
            }
        }
    }

    /// Kills the handler, and lets no other start.
    pub async fn stop(&self) {
        let handler = self.handler.clone();
        let flush = spawn_blocking(move || handler.flush_cache(CLEANUP_TIMEOUT));
        let _ = tokio::join!(self.release_leases(), flush);
        let mut slot = self.slot.lock().await;
        slot.closed = true;
        if let Some(handler) = slot.handler.take() {
            handler.kill().await;
        }
    }

    /// Returns when the handler is gone.
    async fn watch(&self, running: &AsyncProcess) {
        let silence = async {
            loop {
                match self.status(SILENCE_LIMIT).await {
                    Ok(_) => self.offer_unserved().await,
                    Err(error) if error.is_shortage() => {
                        tracing::warn!("{}", unreachable_error(&error))
                    }
                    Err(_) => break,
                }
                self.recent.sweep();
                sleep(HEARTBEAT).await;
            }
        };
        tokio::select! {
            () = running.ended() => {}
            () = silence => running.kill().await,
        }
        let how = running.reap().unwrap_or_else(|| "has ended".to_owned());
        if !self.slot.lock().await.closed {
            tracing::warn!("the page handler (pid {}) {how}", running.pid);
        }
    }

    /// Offers the handler each VM that it could not take before, since the cause may have passed.
    async fn offer_unserved(&self) {
        let (handler, mut vms) = (self.handler.clone(), self.live_vms());
        vms.retain(|vm| vm.unserved_cause().is_some());
        if !vms.is_empty() {
            // If the handler itself has failed, the next heartbeat finds that out.
            let _ =
                spawn_blocking(move || vms.iter().try_for_each(|vm| vm.hand_over(&handler))).await;
        }
    }

    fn capped_limits(&self) -> Option<Limits> {
        let (limits, cap) = (self.limits.lock().clone()?, *self.budget_cap.lock());
        Some(Limits { memory_budget: limits.memory_budget.min(cap.unwrap_or(u64::MAX)), ..limits })
    }

    async fn send_limits(&self) {
        let _lock = self.tuning.lock().await;
        let has_handler = self.slot.lock().await.handler.is_some();
        if let Some(limits) = self.capped_limits().filter(|_| has_handler) {
            // If this handler fails, the next is given the limits when it starts.
            let _ = self.call(move |handler| handler.tune(limits.clone(), SILENCE_LIMIT)).await;
        }
    }

    async fn status(&self, limit: Duration) -> Result<HashMap<u32, VmStatus>, WireError> {
        let handler = self.handler.clone();
        let statuses =
            spawn_blocking(move || handler.status(limit)).await.map_err(io::Error::other)??;
        for vm in self.live_vms() {
            if let Some(status) = statuses.get(&vm.attachment.pid) {
                *vm.counters.lock() = status.counters;
            }
        }
        Ok(statuses)
    }

    /// Makes a call, and makes it again to the next handler if this one dies meanwhile.
    async fn call<T: Send + 'static>(
        &self,
        call: impl Fn(&Handler) -> Result<T, WireError> + Send + Sync + 'static,
    ) -> Result<T> {
        let call = Arc::new(call);
        for _ in 0..ATTEMPTS {
            let running = self.ensure().await?;
            let (handler, call) = (self.handler.clone(), call.clone());
            match spawn_blocking(move || call(&handler)).await? {
                Ok(value) => return Ok(value),
                Err(WireError::Refused(refusal)) => return Err(Error::Handler(refusal)),
                Err(error) if error.is_shortage() => return Err(unreachable_error(&error)),
                Err(_) => running.kill().await,
            }
        }
        Err(self.failure("keeps failing"))
    }

    /// The live handler, which is found or started if need be, and has been given every VM.
    async fn ensure(&self) -> Result<Arc<AsyncProcess>> {
        let mut slot = self.slot.lock().await;
        if slot.closed {
            return Err(Error::ShuttingDown);
        }
        if let Some(running) = slot.handler.clone().filter(|own| !own.has_ended()) {
            return Ok(running);
        }
        self.recent.clear();
        for _ in 0..ATTEMPTS {
            let running = process::find_or_start(&self.program).await?;
            let running = running.ok_or_else(|| self.failure("does not start"))?;
            let (handler, vms) = (self.handler.clone(), self.live_vms());
            let limits = self.capped_limits();
            let prepare = move || {
                handler.check_revision(SILENCE_LIMIT)?;
                limits.into_iter().try_for_each(|limits| handler.tune(limits, SILENCE_LIMIT))?;
                vms.iter().try_for_each(|vm| vm.hand_over(&handler))
            };
            match spawn_blocking(prepare).await? {
                Ok(()) => return Ok(slot.handler.insert(Arc::new(running)).clone()),
                Err(error) if error.is_shortage() => return Err(unreachable_error(&error)),
                Err(error) => {
                    tracing::warn!("replacing the page handler (pid {}): {error}", running.pid);
                    running.kill().await;
                    running.reap();
                }
            }
        }
        Err(self.failure("keeps failing"))
    }

    fn live_vms(&self) -> Vec<Arc<PagedVm>> {
        let mut vms = self.vms.lock();
        vms.retain(|vm| vm.strong_count() > 0);
        vms.iter().filter_map(Weak::upgrade).collect()
    }

    fn failure(&self, what: &str) -> Error {
        let message = format!("the page handler {what}; see {}", self.program.log.display());
        Error::Handler(Refusal::new(FailureKind::Host, message))
    }
}

fn unreachable_error(cause: &WireError) -> Error {
    let message = format!("cannot reach the page handler: {cause}");
    Error::Handler(Refusal::new(FailureKind::Host, message))
}
