//! Decides which of a service's requests goes to which VM, and when VMs start and stop. It does no I/O,
//! and is told the time, so its rules are tested without a VM.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use mvm_api::Load;
use mvm_http::Refusal;
use tokio::time::Instant;

use super::rules::Rules;

/// How many VMs may be starting at once. With more, each start would take longer, and a burst of
/// requests is often over before the extra VMs are ready.
const PARALLEL_STARTS: usize = 8;
/// How long no VM is started after a start has failed.
const BACKOFF_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// How long after a failed start a router's requests are taken only by VMs that run. Another host may do
/// better.
const PASS_ON_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// Identifies a VM or a waiting request. Later ones have higher ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(u64);

/// Counts the updates that have changed what the VMs run. A VM of an earlier generation is retired.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Generation(u64);

/// What the caller must do, with a VM `V` or a waiting request `W`.
#[derive(Debug, PartialEq)]
pub(super) enum Action<V, W> {
    /// Send the request to this VM, and call `release` with the VM's id when it has been answered.
    Grant(W, Id, V),
    Refuse(W, Refusal),
    /// Start a VM, and then call `started` or `failed`.
    Start(Generation),
    /// Stop the VM, and then call `stopped`.
    Stop(V),
}

/// A VM that takes requests.
struct Worker<V> {
    vm: V,
    generation: Generation,
    started_at: Instant,
    last_used: Instant,
    /// How many requests it is answering now.
    active: usize,
    /// How many requests it has been given in all, including the active ones.
    granted: u64,
    /// It takes no more requests, and is stopped when it has none.
    is_retired: bool,
}

/// The state of one service: its VMs `V`, and its waiting requests `W`.
pub(super) struct Scheduler<V, W> {
    pub rules: Rules,
    generation: Generation,
    workers: BTreeMap<Id, Worker<V>>,
    /// Each has a flag that says whether it may queue.
    waiting: VecDeque<(Id, W, bool)>,
    starting: usize,
    stopping: usize,
    /// Why the last start failed, until that has been acted on.
    failure: Option<Refusal>,
    backoff_until: Option<Instant>,
    pass_on_until: Option<Instant>,
    last_id: u64,
    is_closed: bool,
}

impl<V> Worker<V> {
    /// How many more requests it can take now.
    fn room(&self, rules: &Rules) -> usize {
        let left = rules.requests_per_vm.saturating_sub(self.granted);
        let room = rules.concurrency.saturating_sub(self.active);
        if self.is_retired { 0 } else { room.min(left.try_into().unwrap_or(usize::MAX)) }
    }

    /// When it reaches its idle timeout or its maximum age.
    fn retires_at(&self, rules: &Rules) -> Option<Instant> {
        let idle = (self.active == 0).then(|| self.last_used + rules.idle_timeout);
        let old = rules.max_age.map(|age| self.started_at + age);
        idle.into_iter().chain(old).min().filter(|_| !self.is_retired)
    }
}

impl<V: Clone, W> Scheduler<V, W> {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            generation: Generation::default(),
            workers: BTreeMap::new(),
            waiting: VecDeque::new(),
            starting: 0,
            stopping: 0,
            failure: None,
            backoff_until: None,
            pass_on_until: None,
            last_id: 0,
            is_closed: false,
        }
    }

    /// Queues a request, unless the queue is full. The requests that running VMs or VMs yet to start could
    /// take do not count against its length, which is zero without `may_queue`.
    pub fn admit(&mut self, request: W, may_queue: bool) -> Result<Id, Refusal> {
        let room: usize = self.workers.values().map(|worker| worker.room(&self.rules)).sum();
        let room_in_new_vms =
            self.rules.max_vms.saturating_sub(self.current_vms()) * self.rules.room_in_new_vm();
        if self.waiting.len()
            >= room + room_in_new_vms + if may_queue { self.rules.queue } else { 0 }
        {
            return Err(Refusal::QueueFull);
        }
        let id = self.new_id();
        self.waiting.push_back((id, request, may_queue));
        Ok(id)
    }

    /// Takes a request out of the queue, if it is still there.
    pub fn withdraw(&mut self, request: Id) {
        if let Ok(position) = self.waiting.binary_search_by_key(&request, |(id, ..)| *id) {
            self.waiting.remove(position);
        }
    }

    /// Notes that a VM has answered one of its requests.
    pub fn release(&mut self, vm: Id, now: Instant) {
        if let Some(worker) = self.workers.get_mut(&vm) {
            (worker.active, worker.last_used) = (worker.active - 1, now);
        }
    }

    /// Gives a VM no more requests. It is stopped once it has answered those that it has.
    pub fn retire(&mut self, vm: Id) {
        self.workers.entry(vm).and_modify(|worker| worker.is_retired = true);
    }

    /// Adds a VM that has started, and returns its id.
    pub fn started(&mut self, vm: V, generation: Generation, now: Instant) -> Id {
        let (id, is_retired) = (self.new_id(), generation != self.generation);
        let worker = Worker {
            vm,
            generation,
            started_at: now,
            last_used: now,
            active: 0,
            granted: 0,
            is_retired,
        };
        self.workers.insert(id, worker);
        self.starting -= 1;
        id
    }

    pub fn failed(&mut self, generation: Generation, why: Refusal, now: Instant) {
        self.starting -= 1;
        if generation == self.generation {
            (self.failure, self.backoff_until) = (Some(why), Some(now + BACKOFF_AFTER_FAILURE));
            self.pass_on_until = Some(now + PASS_ON_AFTER_FAILURE);
        }
    }

    pub fn stopped(&mut self) {
        self.stopping -= 1;
    }

    /// Begins a new generation. The VMs that run or are starting get no more requests.
    pub fn switch_generation(&mut self) {
        self.generation.0 += 1;
        (self.failure, self.backoff_until, self.pass_on_until) = (None, None, None);
        self.workers.values_mut().for_each(|worker| worker.is_retired = true);
    }

    /// Stops every VM, busy or not, and refuses every request.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// Returns what has to be done now. Call it after each change, and at the `deadline`.
    pub fn settle(&mut self, now: Instant) -> Vec<Action<V, W>> {
        let mut actions = Vec::new();
        self.backoff_until.take_if(|until| *until <= now);
        for worker in self.workers.values_mut() {
            worker.is_retired |= self.is_closed
                || worker.granted >= self.rules.requests_per_vm
                || worker.retires_at(&self.rules).is_some_and(|at| at <= now);
        }
        // If `max_vms` has been lowered, the oldest VMs are retired.
        let in_use = self.workers.values().filter(|worker| !worker.is_retired).count();
        let oldest_first = self.workers.values_mut().filter(|worker| !worker.is_retired);
        oldest_first
            .take(in_use.saturating_sub(self.rules.max_vms))
            .for_each(|worker| worker.is_retired = true);
        actions.extend(std::iter::from_fn(|| self.grant()));

        let is_done = |_: &Id, worker: &mut Worker<V>| {
            worker.is_retired && worker.active == 0 || self.is_closed
        };
        let before = actions.len();
        actions.extend(
            self.workers.extract_if(.., is_done).map(|(_, worker)| Action::Stop(worker.vm)),
        );
        self.stopping += actions.len() - before;

        if self.pass_on_until.is_some_and(|until| now < until) {
            let (staying, leaving) = self.waiting.drain(..).partition(|&(.., may_queue)| may_queue);
            self.waiting = staying;
            actions.extend(
                leaving.into_iter().map(|(_, it, _)| Action::Refuse(it, Refusal::QueueFull)),
            );
        }
        if let Some(why) = self.refusal_for_all() {
            actions
                .extend(self.waiting.drain(..).map(|(_, request, _)| Action::Refuse(request, why)));
        }
        let starts = self.starts_due();
        self.starting += starts;
        actions.extend((0..starts).map(|_| Action::Start(self.generation)));
        actions
    }

    /// The next time at which `settle` has work without any other change.
    pub fn deadline(&self) -> Option<Instant> {
        let retirements = self.workers.values().filter_map(|worker| worker.retires_at(&self.rules));
        retirements.chain(self.backoff_until).min()
    }

    pub fn load(&self) -> Load {
        Load {
            vms: self.workers.len() + self.starting + self.stopping,
            active: self.workers.values().map(|worker| worker.active).sum(),
            waiting: self.waiting.len(),
        }
    }

    /// The least busy VM gets the request. Among equals the one used last does, so that the others
    /// reach their idle timeout.
    fn grant(&mut self) -> Option<Action<V, W>> {
        self.waiting.front()?;
        let free = self.workers.iter_mut().filter(|(_, worker)| worker.room(&self.rules) > 0);
        let (&id, worker) =
            free.min_by_key(|(_, worker)| (worker.active, std::cmp::Reverse(worker.last_used)))?;
        (worker.active, worker.granted) = (worker.active + 1, worker.granted + 1);
        Some(Action::Grant(self.waiting.pop_front()?.1, id, worker.vm.clone()))
    }

    /// The refusal for all waiting requests, if no VM will come for them. After a failed start, they go on
    /// waiting only if a VM runs or is starting.
    fn refusal_for_all(&mut self) -> Option<Refusal> {
        let failure = self.failure.take_if(|_| self.starting == 0);
        if self.is_closed {
            Some(Refusal::ShuttingDown)
        } else {
            failure.filter(|_| self.current_vms() == 0)
        }
    }

    fn starts_due(&self) -> usize {
        let wanted = self.waiting.len().div_ceil(self.rules.room_in_new_vm());
        let allowed = self.rules.max_vms.saturating_sub(self.current_vms() + self.stopping);
        let due = wanted.min(allowed).min(PARALLEL_STARTS).saturating_sub(self.starting);
        if self.backoff_until.is_some() { 0 } else { due }
    }

    /// The number of VMs of this generation. Earlier ones do not count against the maximum, or one long
    /// request could hold up all others after an update.
    fn current_vms(&self) -> usize {
        self.workers.values().filter(|worker| worker.generation == self.generation).count()
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }
}

#[cfg(test)]
mod tests;
