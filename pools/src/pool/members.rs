//! The standby VMs that wait in one pool, and which of them is taken or stopped first.

use std::collections::VecDeque;

use mvm_runtime::Vm;
use tokio::task::{AbortHandle, JoinSet};

use crate::spec::PoolSpec;

/// A pool's VMs. A VM is *outdated* if it is of another snapshot than the pool's, as after an update.
#[derive(Default)]
pub(super) struct Members {
    /// Oldest first.
    queue: VecDeque<Member>,
    /// Has a task for each member, which ends when the member's process does.
    exits: JoinSet<()>,
}

struct Member {
    vm: Vm,
    /// Kept, since it is counted at each change of a pool that may have a thousand members.
    is_outdated: bool,
    exit: AbortHandle,
}

impl Members {
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn outdated(&self) -> usize {
        self.queue.iter().filter(|member| member.is_outdated).count()
    }

    /// How many more VMs of its snapshot the pool should have.
    pub fn missing(&self, spec: &PoolSpec) -> usize {
        (spec.size as usize).saturating_sub(self.len() - self.outdated())
    }

    pub fn push(&mut self, vm: Vm, spec: &PoolSpec) {
        let view = vm.view();
        let exit = self.exits.spawn(async move { view.ended().await });
        let is_outdated = !spec.standby.snapshot.is_source_of(&vm);
        self.queue.push_back(Member { vm, is_outdated, exit });
    }

    /// Works out again which members are outdated. Call it when the pool's spec has changed.
    pub fn compare_with(&mut self, spec: &PoolSpec) {
        self.queue.iter_mut().for_each(|member| member.is_outdated = !member.is_of(spec));
    }

    /// Takes out the oldest live VM of the snapshot in `spec`. A plain pool falls back on an outdated
    /// VM, and a service's pool does not.
    pub fn pop(&mut self, spec: &PoolSpec) -> Option<Vm> {
        let live = || self.queue.iter().enumerate().filter(|(_, member)| !member.has_ended());
        let best = live().find(|(_, member)| member.is_of(spec));
        let (position, _) = best.or_else(|| live().next().filter(|_| spec.service.is_none()))?;
        self.remove(position)
    }

    /// Takes out the VMs that have ended, for the caller to stop.
    pub fn take_ended(&mut self) -> Vec<Vm> {
        self.take_all(Member::has_ended)
    }

    /// Takes out the VMs beyond `size`, the outdated ones first, for the caller to stop. A service's pool
    /// keeps no outdated VM at all.
    pub fn take_surplus(&mut self, spec: &PoolSpec, size: usize) -> Vec<Vm> {
        let mut surplus = self.take_all(|member| spec.service.is_some() && member.is_outdated);
        while self.len() > size {
            let outdated = self.queue.iter().position(|member| member.is_outdated);
            surplus.extend(self.remove(outdated.unwrap_or(0)));
        }
        surplus
    }

    /// Waits until the process of some member has ended.
    pub async fn one_has_ended(&mut self) {
        loop {
            match self.exits.join_next().await {
                Some(Ok(())) => return,
                // That member has been taken out.
                Some(Err(_)) => {}
                None => std::future::pending().await,
            }
        }
    }

    fn take_all(&mut self, is_taken: impl Fn(&Member) -> bool) -> Vec<Vm> {
        let positions: Vec<usize> =
            (0..self.len()).filter(|&it| is_taken(&self.queue[it])).collect();
        positions.into_iter().rev().filter_map(|position| self.remove(position)).collect()
    }

    fn remove(&mut self, position: usize) -> Option<Vm> {
        let Member { vm, exit, .. } = self.queue.remove(position)?;
        exit.abort();
        Some(vm)
    }
}

impl Member {
    fn is_of(&self, spec: &PoolSpec) -> bool {
        spec.standby.snapshot.is_source_of(&self.vm)
    }

    fn has_ended(&self) -> bool {
        self.vm.view().exit().is_some()
    }
}
