//! Which request goes to which VM, and when VMs start and stop. It only decides: it does no I/O, and
//! is told the time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::refusal::Refusal;
use super::settings::Rules;
use crate::types::Load;

/// More at once would each take longer, and a burst is often over before they are needed.
const PARALLEL_STARTS: usize = 8;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(u64);

/// Counts the switches of snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Generation(u64);

#[derive(Debug, PartialEq)]
pub(super) enum Step<V, W> {
    /// To be followed by `release`.
    Grant(W, Id, V),
    Refuse(W, Refusal),
    /// To be followed by `started` or `failed`.
    Start(Generation),
    /// To be followed by `stopped`.
    Stop(V),
}

struct Member<V> {
    vm: V,
    generation: Generation,
    born: Instant,
    last_used: Instant,
    active: usize,
    served: u64,
    /// It takes no more requests, and is stopped when it has none.
    is_retired: bool,
}

/// Of VMs `V`, and of waiting requests `W`.
pub(super) struct Roster<V, W> {
    pub rules: Rules,
    generation: Generation,
    members: BTreeMap<Id, Member<V>>,
    waiting: VecDeque<(Id, W)>,
    starting: usize,
    stopping: usize,
    /// Why the last start failed, until that has been acted on.
    failure: Option<Refusal>,
    resting_until: Option<Instant>,
    last_id: u64,
    is_closed: bool,
}

impl<V> Member<V> {
    fn room(&self, rules: &Rules) -> usize {
        let left = rules.requests_per_vm.saturating_sub(self.served);
        let room = rules.concurrency.saturating_sub(self.active);
        if self.is_retired { 0 } else { room.min(left.try_into().unwrap_or(usize::MAX)) }
    }

    fn retires_at(&self, rules: &Rules) -> Option<Instant> {
        let idle = (self.active == 0).then(|| self.last_used + rules.idle_timeout);
        let old = rules.max_age.map(|age| self.born + age);
        idle.into_iter().chain(old).min().filter(|_| !self.is_retired)
    }
}

impl<V: Clone, W> Roster<V, W> {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            generation: Generation::default(),
            members: BTreeMap::new(),
            waiting: VecDeque::new(),
            starting: 0,
            stopping: 0,
            failure: None,
            resting_until: None,
            last_id: 0,
            is_closed: false,
        }
    }

    /// A request that a VM yet to start could take is not counted against the queue.
    pub fn admit(&mut self, request: W) -> Result<Id, Refusal> {
        let room: usize = self.members.values().map(|member| member.room(&self.rules)).sum();
        let to_come =
            self.rules.max_vms.saturating_sub(self.current()) * self.rules.room_in_new_vm();
        if self.waiting.len() >= room + to_come + self.rules.queue {
            return Err(Refusal::QueueFull);
        }
        let id = self.new_id();
        self.waiting.push_back((id, request));
        Ok(id)
    }

    /// For a request that waits no longer.
    pub fn withdraw(&mut self, request: Id) {
        if let Ok(position) = self.waiting.binary_search_by_key(&request, |(id, _)| *id) {
            self.waiting.remove(position);
        }
    }

    pub fn release(&mut self, vm: Id, now: Instant) {
        if let Some(member) = self.members.get_mut(&vm) {
            (member.active, member.last_used) = (member.active - 1, now);
        }
    }

    pub fn retire(&mut self, vm: Id) {
        self.members.entry(vm).and_modify(|member| member.is_retired = true);
    }

    pub fn started(&mut self, vm: V, generation: Generation, now: Instant) -> Id {
        let (id, is_retired) = (self.new_id(), generation != self.generation);
        let member =
            Member { vm, generation, born: now, last_used: now, active: 0, served: 0, is_retired };
        self.members.insert(id, member);
        self.starting -= 1;
        id
    }

    pub fn failed(&mut self, generation: Generation, why: Refusal, now: Instant) {
        self.starting -= 1;
        if generation == self.generation {
            (self.failure, self.resting_until) = (Some(why), Some(now + REST_AFTER_FAILURE));
        }
    }

    pub fn stopped(&mut self) {
        self.stopping -= 1;
    }

    /// The VMs that are there, or starting, get no more requests.
    pub fn switch(&mut self) {
        self.generation.0 += 1;
        (self.failure, self.resting_until) = (None, None);
        self.members.values_mut().for_each(|member| member.is_retired = true);
    }

    /// Stops every VM, busy or not, and refuses every request.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// What has to be done now. Call it after each change, and at the `deadline`.
    pub fn settle(&mut self, now: Instant) -> Vec<Step<V, W>> {
        let mut steps = Vec::new();
        self.resting_until.take_if(|until| *until <= now);
        for member in self.members.values_mut() {
            member.is_retired |= self.is_closed
                || member.served >= self.rules.requests_per_vm
                || member.retires_at(&self.rules).is_some_and(|at| at <= now);
        }
        // A lowered maximum takes the oldest first.
        let in_use = self.members.values().filter(|member| !member.is_retired).count();
        let surplus = self.members.values_mut().filter(|member| !member.is_retired);
        surplus
            .take(in_use.saturating_sub(self.rules.max_vms))
            .for_each(|member| member.is_retired = true);
        steps.extend(std::iter::from_fn(|| self.grant()));

        let is_done = |_: &Id, member: &mut Member<V>| {
            member.is_retired && member.active == 0 || self.is_closed
        };
        let before = steps.len();
        steps.extend(self.members.extract_if(.., is_done).map(|(_, member)| Step::Stop(member.vm)));
        self.stopping += steps.len() - before;

        if let Some(why) = self.hopeless() {
            steps.extend(self.waiting.drain(..).map(|(_, request)| Step::Refuse(request, why)));
        }
        let starts = self.starts_due();
        self.starting += starts;
        steps.extend((0..starts).map(|_| Step::Start(self.generation)));
        steps
    }

    pub fn deadline(&self) -> Option<Instant> {
        let retirements = self.members.values().filter_map(|member| member.retires_at(&self.rules));
        retirements.chain(self.resting_until).min()
    }

    pub fn load(&self) -> Load {
        Load {
            vms: self.members.len() + self.starting + self.stopping,
            active: self.members.values().map(|member| member.active).sum(),
            waiting: self.waiting.len(),
        }
    }

    /// The least busy VM gets the request. Among equals the one used last does, so that the others
    /// reach their idle time.
    fn grant(&mut self) -> Option<Step<V, W>> {
        self.waiting.front()?;
        let free = self.members.iter_mut().filter(|(_, member)| member.room(&self.rules) > 0);
        let (&id, member) =
            free.min_by_key(|(_, member)| (member.active, std::cmp::Reverse(member.last_used)))?;
        (member.active, member.served) = (member.active + 1, member.served + 1);
        Some(Step::Grant(self.waiting.pop_front()?.1, id, member.vm.clone()))
    }

    /// Why those who wait would do so in vain. After a failed start they wait only for a VM that
    /// is there, or on its way.
    fn hopeless(&mut self) -> Option<Refusal> {
        let failure = self.failure.take_if(|_| self.starting == 0);
        if self.is_closed {
            Some(Refusal::ShuttingDown)
        } else {
            failure.filter(|_| self.current() == 0)
        }
    }

    fn starts_due(&self) -> usize {
        let wanted = self.waiting.len().div_ceil(self.rules.room_in_new_vm());
        let allowed = self.rules.max_vms.saturating_sub(self.current() + self.stopping);
        let due = wanted.min(allowed).min(PARALLEL_STARTS).saturating_sub(self.starting);
        if self.resting_until.is_some() { 0 } else { due }
    }

    /// VMs of an earlier snapshot do not count against the maximum, or one long request could hold
    /// up all after a switch.
    fn current(&self) -> usize {
        self.members.values().filter(|member| member.generation == self.generation).count()
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }
}

#[cfg(test)]
mod tests;
