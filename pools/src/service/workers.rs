//! The VMs that answer one service's requests. This carries out what the service's scheduler decides.

use std::sync::{Arc, Weak};

use futures::FutureExt;
use mvm_api::{ErrorCode, Load};
use mvm_http::Refusal;
use mvm_runtime::Stopwatch;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::ServiceObserver;
use super::rules::Rules;
use super::scheduler::{Action, Generation, Id, Scheduler};
use super::upstream::{Upstream, check_server};
use crate::error::{Error, Result};
use crate::pool::Pool;

/// A request in the queue, which is sent its VM or a refusal.
type Waiter = oneshot::Sender<Result<VmSlot, Refusal>>;
/// The scheduler's load and deadline.
type Status = (Load, Option<Instant>);

pub(super) struct Workers {
    pub pool: Pool,
    pub observer: Arc<dyn ServiceObserver>,
    scheduler: Mutex<Scheduler<Arc<Upstream>, Waiter>>,
    status: watch::Sender<Status>,
    /// Why the last start failed, if it did.
    pub error: Mutex<Option<String>>,
}

/// One request's share of a VM. Dropping it tells the scheduler that the request has been answered.
pub(super) struct VmSlot {
    workers: Arc<Workers>,
    id: Id,
    pub upstream: Arc<Upstream>,
}

impl VmSlot {
    /// Lets no further request go to this VM.
    pub fn retire(&self) {
        self.workers.change(|scheduler, _| scheduler.retire(self.id));
    }
}

impl Drop for VmSlot {
    fn drop(&mut self) {
        self.workers.change(|scheduler, now| scheduler.release(self.id, now));
    }
}

/// A place in the queue, which a client that hangs up gives back.
struct QueueEntry<'a>(&'a Arc<Workers>, Id);

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        self.0.change(|scheduler, _| scheduler.withdraw(self.1));
    }
}

impl Workers {
    pub fn new(pool: Pool, rules: Rules, observer: Arc<dyn ServiceObserver>) -> Arc<Self> {
        let (status, statuses) = watch::channel((Load::default(), None));
        let scheduler = Mutex::new(Scheduler::new(rules));
        let workers = Arc::new(Self { pool, observer, scheduler, status, error: Mutex::default() });
        tokio::spawn(run_timer(Arc::downgrade(&workers), statuses));
        workers
    }

    pub fn rules(&self) -> Rules {
        self.scheduler.lock().rules
    }

    pub fn load(&self) -> Load {
        self.status.borrow().0
    }

    /// Waits until a VM has room for one more request. Without `may_queue`, it waits only for a start.
    pub async fn acquire(self: &Arc<Self>, may_queue: bool) -> Result<VmSlot, Refusal> {
        let (waiter, answer) = oneshot::channel();
        let _entry =
            QueueEntry(self, self.change(|scheduler, _| scheduler.admit(waiter, may_queue))?);
        let answer = timeout(self.rules().queue_timeout, answer).await;
        answer.map_err(|_| Refusal::QueueTimeout)?.unwrap_or(Err(Refusal::ShuttingDown))
    }

    /// Applies new rules. With `is_switch`, the VMs are replaced too, and the pool must have its new spec.
    pub fn update(self: &Arc<Self>, rules: Rules, is_switch: bool) {
        self.change(|scheduler, _| {
            scheduler.rules = rules;
            if is_switch {
                scheduler.switch_generation();
                *self.error.lock() = None;
            }
        });
    }

    /// Stops all VMs, and refuses all requests.
    pub fn close(self: &Arc<Self>) {
        self.change(|scheduler, _| scheduler.close());
    }

    pub async fn wait_for(&self, condition: impl Fn(Load) -> bool) {
        let _ = self.status.subscribe().wait_for(|&(load, _)| condition(load)).await;
    }

    /// Changes the scheduler, and carries out the actions that follow.
    fn change<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Scheduler<Arc<Upstream>, Waiter>, Instant) -> T,
    ) -> T {
        let (mut scheduler, now) = (self.scheduler.lock(), Instant::now());
        let (value, actions) = (change(&mut scheduler, now), scheduler.settle(now));
        self.status.send_replace((scheduler.load(), scheduler.deadline()));
        // A slot that nobody takes is dropped here, which needs the lock.
        drop(scheduler);
        for action in actions {
            let workers = self.clone();
            match action {
                Action::Grant(waiter, id, upstream) => {
                    drop(waiter.send(Ok(VmSlot { workers, id, upstream })))
                }
                Action::Refuse(waiter, why) => drop(waiter.send(Err(why))),
                Action::Start(generation) => workers.start(generation),
                Action::Stop(upstream) => workers.stop(upstream),
            }
        }
        value
    }

    fn stop(self: Arc<Self>, upstream: Arc<Upstream>) {
        tokio::spawn(async move {
            let (service, Upstream { vm, view, .. }) = (&self.pool.name, &*upstream);
            // The stop removes the VM's exit reason and its log, so they are reported first.
            if let Some(last) = vm.ended_after(view.clone()).now_or_never()
                && let Some(exit) = last.exit()
            {
                let log = last.console().last_lines().await;
                tracing::warn!(%service, vm = %vm.name(), "a VM has ended: {}{log}", exit.reason);
            }
            vm.stop_unless_replaced(view).await;
            self.change(|scheduler, _| scheduler.stopped());
        });
    }

    fn start(self: Arc<Self>, generation: Generation) {
        tokio::spawn(async move {
            let taken = self.take().await;
            self.note_start(taken.as_ref().err());
            match taken {
                Ok(upstream) => {
                    let (vm, view) = (upstream.vm.clone(), upstream.view.clone());
                    let id =
                        self.change(|scheduler, now| scheduler.started(upstream, generation, now));
                    vm.ended_after(view).await;
                    self.change(|scheduler, _| scheduler.retire(id));
                }
                Err(error) => {
                    let why = match error.code() {
                        ErrorCode::HostFull | ErrorCode::TooManyColdStarts => Refusal::HostBusy,
                        ErrorCode::ShuttingDown => Refusal::ShuttingDown,
                        _ => Refusal::StartFailed,
                    };
                    self.change(|scheduler, now| scheduler.failed(generation, why, now));
                }
            }
        });
    }

    async fn take(&self) -> Result<Arc<Upstream>> {
        let (spec, name) = (self.pool.spec(), &self.pool.name);
        let settings = spec.service.clone().ok_or_else(|| Error::UnknownService(name.clone()))?;
        let (started, from_pool) =
            self.pool.take(&spec, &settings.instance, Stopwatch::start()).await?;
        let vm = started.vm;
        tracing::debug!(service = %name, vm = %vm.name(), from_pool, "started a VM");
        self.observer.worker_started(name, from_pool);
        let check = async {
            let servers = vm.servers().await?;
            // An older guest must be prepared for remote clients, which the check does.
            if !settings.listen.ip().to_canonical().is_loopback() {
                check_server(&servers, &spec.standby.snapshot.name, &settings).await?;
            }
            Ok::<_, Error>(servers)
        };
        match check.await {
            Ok(servers) => Ok(Upstream::new(vm, servers, &settings)),
            Err(error) => {
                vm.stop().await;
                Err(error)
            }
        }
    }

    /// Remembers the outcome of a start, and logs a failure unless it is the same as the last.
    fn note_start(&self, error: Option<&Error>) {
        let (new, mut old) = (error.map(Error::to_string), self.error.lock());
        if let Some(error) = new.as_ref().filter(|_| new != *old) {
            tracing::warn!(service = %self.pool.name, "cannot start a VM: {error}");
        }
        *old = new;
    }
}

/// Has the scheduler settle at each of its deadlines, for as long as it exists.
async fn run_timer(workers: Weak<Workers>, mut statuses: watch::Receiver<Status>) {
    while statuses.has_changed().is_ok() {
        let (_, deadline) = *statuses.borrow_and_update();
        tokio::select! {
            _ = statuses.changed() => {}
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                workers.upgrade().iter().for_each(|workers| workers.change(|_, _| ()));
            }
        }
    }
}
