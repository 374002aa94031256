//! The VMs of one service. This carries out what its roster decides.

use std::sync::{Arc, Weak};

use mvm_agent::protocol::REMOTE_PORT;
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::refusal::Refusal;
use super::roster::{Generation, Id, Roster, Step};
use super::settings::Rules;
use super::upstream::{Upstream, check_server};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::launch::remote;
use crate::pool::Pool;
use crate::stopwatch::Stopwatch;
use crate::types::Load;

type Waiter = oneshot::Sender<Result<Lease, Refusal>>;
/// The roster's load and deadline.
type State = (Load, Option<Instant>);

pub(super) struct Workers {
    pub host: Arc<Host>,
    pub pool: Arc<Pool>,
    roster: Mutex<Roster<Arc<Upstream>, Waiter>>,
    state: watch::Sender<State>,
    /// Why the last start failed, if it did.
    pub error: Mutex<Option<String>>,
}

/// One request's share of a VM.
pub(super) struct Lease {
    workers: Arc<Workers>,
    id: Id,
    pub upstream: Arc<Upstream>,
}

impl Lease {
    /// Lets no further request go to this VM.
    pub fn retire(&self) {
        self.workers.change(|roster, _| roster.retire(self.id));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.workers.change(|roster, now| roster.release(self.id, now));
    }
}

/// A place in the queue, which a client that hangs up gives back.
struct Ticket<'a>(&'a Arc<Workers>, Id);

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.change(|roster, _| roster.withdraw(self.1));
    }
}

/// Retires a VM when it is dropped.
struct Obituary(Arc<Workers>, Id);

impl Drop for Obituary {
    fn drop(&mut self) {
        self.0.change(|roster, _| roster.retire(self.1));
    }
}

impl Workers {
    pub fn new(host: Arc<Host>, pool: Arc<Pool>, rules: Rules) -> Arc<Self> {
        let (state, states) = watch::channel((Load::default(), None));
        let roster = Mutex::new(Roster::new(rules));
        let workers = Arc::new(Self { host, pool, roster, state, error: Mutex::default() });
        tokio::spawn(keep_time(Arc::downgrade(&workers), states));
        workers
    }

    pub fn rules(&self) -> Rules {
        self.roster.lock().rules
    }

    pub fn load(&self) -> Load {
        self.state.borrow().0
    }

    pub async fn lease(self: &Arc<Self>) -> Result<Lease, Refusal> {
        let (waiter, answer) = oneshot::channel();
        let _ticket = Ticket(self, self.change(|roster, _| roster.admit(waiter))?);
        let answer = timeout(self.rules().queue_timeout, answer).await;
        answer.map_err(|_| Refusal::QueueTimeout)?.unwrap_or(Err(Refusal::ShuttingDown))
    }

    /// If `is_switch`, the pool must have its new recipe already.
    pub fn update(self: &Arc<Self>, rules: Rules, is_switch: bool) {
        self.change(|roster, _| {
            roster.rules = rules;
            if is_switch {
                roster.switch();
                *self.error.lock() = None;
            }
        });
    }

    pub fn close(self: &Arc<Self>) {
        self.change(|roster, _| roster.close());
    }

    pub async fn wait_for(&self, condition: impl Fn(Load) -> bool) {
        let _ = self.state.subscribe().wait_for(|&(load, _)| condition(load)).await;
    }

    fn change<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Roster<Arc<Upstream>, Waiter>, Instant) -> T,
    ) -> T {
        let (mut roster, now) = (self.roster.lock(), Instant::now());
        let (value, steps) = (change(&mut roster, now), roster.settle(now));
        self.state.send_replace((roster.load(), roster.deadline()));
        // A lease that nobody takes is dropped here, which needs the lock.
        drop(roster);
        for step in steps {
            let workers = self.clone();
            match step {
                Step::Grant(waiter, id, upstream) => {
                    drop(waiter.send(Ok(Lease { workers, id, upstream })))
                }
                Step::Refuse(waiter, why) => drop(waiter.send(Err(why))),
                Step::Start(generation) => workers.start(generation),
                Step::Stop(upstream) => workers.stop(upstream),
            }
        }
        value
    }

    fn stop(self: Arc<Self>, upstream: Arc<Upstream>) {
        tokio::spawn(async move {
            let (service, vm) = (&self.pool.name, &upstream.vm);
            if vm.has_ended() {
                // The stop removes both.
                let (reason, log) = (vm.ended().await.reason, vm.last_lines().await);
                let log = log.unwrap_or_default();
                tracing::warn!(%service, vm = %vm.name, "a VM has ended: {reason}{log}");
            }
            vm.stop().await;
            self.change(|roster, _| roster.stopped());
        });
    }

    fn start(self: Arc<Self>, generation: Generation) {
        tokio::spawn(async move {
            let taken = self.take().await;
            self.note(taken.as_ref().err());
            match taken {
                Ok(upstream) => {
                    let vm = upstream.vm.clone();
                    let id = self.change(|roster, now| roster.started(upstream, generation, now));
                    vm.keep_while_live(Obituary(self, id));
                }
                Err(error) => {
                    let why = match error {
                        Error::HostFull { .. } | Error::LowMemory(_) | Error::ColdStarts(_) => {
                            Refusal::HostBusy
                        }
                        Error::ShuttingDown => Refusal::ShuttingDown,
                        _ => Refusal::StartFailed,
                    };
                    self.change(|roster, now| roster.failed(generation, why, now));
                }
            }
        });
    }

    async fn take(&self) -> Result<Arc<Upstream>> {
        let (spec, name) = (self.pool.spec(), &self.pool.name);
        let settings = spec.service.clone().ok_or_else(|| Error::UnknownService(name.clone()))?;
        let taken =
            self.pool.take(&self.host, &spec, &settings.instance, Stopwatch::start()).await?;
        let vm = self.host.vms.get(&taken.vm.name)?;
        tracing::debug!(service = %name, vm = %vm.name, from_pool = taken.from_pool, "started a VM");
        self.host.metrics.note_service_start(name, taken.from_pool);
        let agent_port = remote::agent_port(settings.listen.ip());
        if agent_port == REMOTE_PORT
            && let Err(error) = check_server(&vm, &spec.recipe.snapshot.name, &settings).await
        {
            vm.stop().await;
            return Err(error);
        }
        Ok(Arc::new(Upstream::new(vm, settings.port, agent_port)))
    }

    fn note(&self, error: Option<&Error>) {
        let (new, mut old) = (error.map(Error::to_string), self.error.lock());
        if let Some(error) = new.as_ref().filter(|_| new != *old) {
            tracing::warn!(service = %self.pool.name, "cannot start a VM: {error}");
        }
        *old = new;
    }
}

/// Has the roster settle at each of its deadlines, for as long as it exists.
async fn keep_time(workers: Weak<Workers>, mut states: watch::Receiver<State>) {
    while states.has_changed().is_ok() {
        let (_, deadline) = *states.borrow_and_update();
        tokio::select! {
            _ = states.changed() => {}
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                workers.upgrade().iter().for_each(|workers| workers.change(|_, _| ()));
            }
        }
    }
}
