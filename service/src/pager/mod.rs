//! Keeps a page handler running, and every restored VM attached to it.

mod paged;
mod process;
mod recent;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use mvm_store::{Progress, SnapshotId, Store, Trace};
use mvm_uffd_handler::{
    Attachment, CacheReport, Counters, Handler, Limits, OpenBases, Opened, VmStatus,
};
use mvm_wire::{Error as WireError, Fd};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use self::paged::Paged;
pub(crate) use self::process::Program;
use self::recent::{Key, RecentBases};
use crate::Home;
use crate::error::{Error, Result};
use crate::vm::{Watched, readable};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A handler that is silent for this long is killed and replaced.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long `ps` waits for the handler before it shows the VMs as stalled.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a handler gets to end its leases, or to finish its writes to the disk cache.
const TIDY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a send may hold up one of the runtime's threads.
const QUICK_SEND: Duration = Duration::from_millis(10);
/// How many handlers in a row may die under one call.
const ATTEMPTS: u32 = 3;

pub(crate) struct Pager {
    program: Program,
    home: Home,
    handler: Handler,
    /// Locked while a handler is started and given the VMs.
    slot: tokio::sync::Mutex<Slot>,
    vms: Mutex<Vec<Weak<Paged>>>,
    recent: RecentBases,
    /// What every handler is given.
    limits: Mutex<Option<Limits>>,
    /// Lowers the memory budget in `limits` while the host has less to spare.
    budget_cap: Mutex<Option<u64>>,
    /// Locked while the handler is sent its limits, so that it ends up with the latest.
    tuning: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Slot {
    handler: Option<Arc<Watched>>,
    closed: bool,
}

/// What the handler says of its VMs right now.
pub(crate) struct Report {
    pub handler_pid: Option<u32>,
    /// The error is why the handler said nothing.
    vms: Result<HashMap<u32, VmStatus>, String>,
    /// Why the handler does not serve a VM, by the pid of each such VM.
    unserved: HashMap<u32, String>,
}

impl Report {
    pub fn is_answered(&self) -> bool {
        self.vms.is_ok()
    }

    pub fn stalled_vms(&self) -> usize {
        let served = self.vms.iter().flat_map(HashMap::values);
        served.filter(|vm| vm.stall.is_some()).count() + self.unserved.len()
    }

    pub fn stall(&self, pid: u32) -> Option<String> {
        match &self.vms {
            Ok(vms) => match vms.get(&pid) {
                Some(status) => status.stall.clone(),
                None => self.unserved.get(&pid).cloned(),
            },
            Err(cause) => Some(format!("the page handler does not answer: {cause}")),
        }
    }
}

impl Pager {
    pub fn new(program: Program, home: Home) -> Self {
        let handler = Handler::new(home.handler_socket());
        let (slot, vms, recent, limits, budget_cap, tuning) = Default::default();
        Self { program, home, handler, slot, vms, recent, limits, budget_cap, tuning }
    }

    pub async fn open_bases(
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

    pub async fn tune(&self, limits: &Limits) {
        if self.limits.lock().replace(limits.clone()).as_ref() != Some(limits) {
            self.send_limits().await;
        }
    }

    /// Keeps the memory budget at `cap` or below, whatever the settings say, until the next call.
    pub async fn cap_budget(&self, cap: Option<u64>) {
        if std::mem::replace(&mut *self.budget_cap.lock(), cap) != cap {
            self.send_limits().await;
        }
    }

    pub async fn caches(&self) -> Result<CacheReport> {
        self.call(|handler| handler.caches(SILENCE_LIMIT)).await
    }

    /// For an onlooker, who must neither wait long nor get a slow handler killed.
    pub async fn peek(&self) -> Option<CacheReport> {
        let handler = self.handler.clone();
        spawn_blocking(move || handler.caches(STATUS_TIMEOUT)).await.ok()?.ok()
    }

    /// Ends this host's leases on what none of its VMs uses. Those that it cannot end run out.
    pub async fn release(&self) {
        let handler = self.handler.clone();
        let _ = spawn_blocking(move || handler.release(TIDY_TIMEOUT)).await;
    }

    /// What a VM that is being recorded has touched.
    pub async fn trace(&self, pid: u32) -> Result<Trace> {
        self.call(move |handler| handler.trace(pid)).await
    }

    /// Call it when a snapshot has a new working set.
    pub async fn forget(&self, snapshot: SnapshotId) -> Result<()> {
        self.call(move |handler| handler.forget(snapshot)).await
    }

    /// Has the VM served, by this handler and all that follow it.
    pub async fn attach(
        &self,
        attachment: Attachment,
        counters: Arc<Mutex<Counters>>,
    ) -> Result<Arc<Paged>> {
        let paged = self.enrol(attachment, counters);
        // The first try is on the restore path. Whatever goes wrong in it, the second deals with.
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
    pub fn enrol(&self, attachment: Attachment, counters: Arc<Mutex<Counters>>) -> Arc<Paged> {
        let paged = Arc::new(Paged::new(attachment, counters));
        self.vms.lock().push(Arc::downgrade(&paged));
        paged
    }

    /// Gives an enrolled VM to the handler that runs. If that fails, `supervise` tries again.
    pub async fn hand_over(&self, vm: Arc<Paged>) {
        let offered = vm.clone();
        if let Err(error) = self.call(move |handler| offered.hand_over(handler)).await {
            vm.mark_unserved(&error);
        }
    }

    /// Also brings each VM's counters up to date.
    pub async fn report(&self) -> Report {
        let ask = async {
            let pid = self.ensure().await.map_err(|error| error.to_string())?.pid;
            Ok((pid, self.status(STATUS_TIMEOUT).await.map_err(|error| error.to_string())))
        };
        let (handler_pid, vms) = match timeout(2 * STATUS_TIMEOUT, ask).await {
            Ok(Ok((pid, vms))) => (Some(pid), vms),
            Ok(Err(cause)) => (None, Err(cause)),
            Err(_) => (None, Err("it is being replaced".to_owned())),
        };
        let cause = |vm: Arc<Paged>| Some((vm.attachment.pid, vm.unserved_cause()?));
        let unserved = self.live_vms().into_iter().filter_map(cause).collect();
        Report { handler_pid, vms, unserved }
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
        let flush = spawn_blocking(move || handler.flush_cache(TIDY_TIMEOUT));
        let _ = tokio::join!(self.release(), flush);
        let mut slot = self.slot.lock().await;
        slot.closed = true;
        if let Some(handler) = slot.handler.take() {
            handler.kill().await;
        }
    }

    /// Returns when the handler is gone.
    async fn watch(&self, running: &Watched) {
        let silence = async {
            loop {
                match self.status(SILENCE_LIMIT).await {
                    Ok(_) => self.offer_unserved().await,
                    Err(error) if error.is_shortage() => tracing::warn!("{}", out_of_reach(&error)),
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
        let how = running.process().reap().unwrap_or_else(|| "has ended".to_owned());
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
        let _turn = self.tuning.lock().await;
        let has_handler = self.slot.lock().await.handler.is_some();
        if let Some(limits) = self.capped_limits().filter(|_| has_handler) {
            // If this handler is past help, the next is given them.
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
                Err(WireError::Refused(reason)) => return Err(Error::Handler(reason)),
                Err(error) if error.is_shortage() => return Err(out_of_reach(&error)),
                Err(_) => running.kill().await,
            }
        }
        Err(self.failure("keeps failing"))
    }

    /// The live handler, which is found or started if need be, and has been given every VM.
    async fn ensure(&self) -> Result<Arc<Watched>> {
        let mut slot = self.slot.lock().await;
        if slot.closed {
            return Err(Error::ShuttingDown);
        }
        if let Some(running) = slot.handler.clone().filter(|own| !own.process().has_ended()) {
            return Ok(running);
        }
        self.recent.clear();
        for _ in 0..ATTEMPTS {
            let running = process::find_or_start(&self.program, &self.home).await?;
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
                Err(error) if error.is_shortage() => return Err(out_of_reach(&error)),
                Err(error) => {
                    tracing::warn!("replacing the page handler (pid {}): {error}", running.pid);
                    running.kill().await;
                    running.process().reap();
                }
            }
        }
        Err(self.failure("keeps failing"))
    }

    fn live_vms(&self) -> Vec<Arc<Paged>> {
        let mut vms = self.vms.lock();
        vms.retain(|vm| vm.strong_count() > 0);
        vms.iter().filter_map(Weak::upgrade).collect()
    }

    fn failure(&self, what: &str) -> Error {
        Error::Handler(format!("the page handler {what}; see {}", self.home.log().display()))
    }
}

fn out_of_reach(cause: &WireError) -> Error {
    Error::Handler(format!("cannot reach the page handler: {cause}"))
}
