//! One pool: the VMs that wait in it, and the task that keeps it full.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures::future::join_all;
use mvm_store::{Hold, Name};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::spec::{Spec, SpecFile};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::launch::{self, Claim, Recipe};
use crate::stopwatch::Stopwatch;
use crate::types::{Instance, PoolInfo, Taken};
use crate::vm::Vm;

/// A refill waits this long, to leave the cores to the first reply of the VM that was taken.
const REFILL_DELAY: Duration = Duration::from_millis(25);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

pub(crate) struct Pool {
    pub name: Name,
    file: SpecFile,
    state: watch::Sender<State>,
    /// Locked while VMs are stopped that are members no more.
    draining: tokio::sync::Mutex<()>,
}

struct State {
    spec: Spec,
    /// Oldest first.
    members: VecDeque<Arc<Vm>>,
    error: Option<String>,
    is_removed: bool,
}

/// Has the pool look at its members again when it is dropped.
struct Alarm(Arc<Pool>);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.state.send_modify(|_| ());
    }
}

impl State {
    fn is_current(&self, vm: &Vm) -> bool {
        self.spec.recipe.snapshot.is_source_of(vm)
    }

    fn missing(&self) -> usize {
        (self.spec.size as usize)
            .saturating_sub(self.members.iter().filter(|vm| self.is_current(vm)).count())
    }

    /// Takes out the VMs that have ended, and those beyond the size, the outdated ones first. A
    /// service has no use for any of those.
    fn prune(&mut self) -> Vec<Arc<Vm>> {
        let members = std::mem::take(&mut self.members);
        let is_useless =
            |vm: &Arc<Vm>| vm.has_ended() || self.spec.service.is_some() && !self.is_current(vm);
        let (mut unwanted, alive): (Vec<_>, Vec<_>) = members.into_iter().partition(is_useless);
        self.members = alive.into();
        while self.members.len() > if self.is_removed { 0 } else { self.spec.size as usize } {
            let outdated = self.members.iter().position(|vm| !self.is_current(vm));
            unwanted.extend(self.members.remove(outdated.unwrap_or(0)));
        }
        unwanted
    }
}

impl Pool {
    pub fn new(host: &Host, name: Name, spec: Spec) -> Arc<Self> {
        let state = State { spec, members: VecDeque::new(), error: None, is_removed: false };
        Arc::new(Self {
            file: SpecFile::new(host, &name),
            name,
            state: watch::Sender::new(state),
            draining: Default::default(),
        })
    }

    pub fn spec(&self) -> Spec {
        self.state.borrow().spec.clone()
    }

    /// Changes nothing unless the file can be written.
    pub fn set(&self, spec: Spec) -> Result<()> {
        let mut result = Err(Error::UnknownPool(self.name.clone()));
        self.state.send_modify(|state| {
            if !state.is_removed {
                result = self.file.write(&spec);
            }
            if result.is_ok() {
                (state.spec, state.error) = (spec, None);
            }
        });
        result
    }

    pub fn info(&self) -> PoolInfo {
        let state = self.state.borrow();
        let Recipe { snapshot, warm, .. } = &*state.spec.recipe;
        PoolInfo {
            name: self.name.clone(),
            snapshot: snapshot.name.clone(),
            snapshot_id: snapshot.id,
            size: state.spec.size,
            ready: state.members.len(),
            outdated: state.members.iter().filter(|vm| !state.is_current(vm)).count(),
            warm: warm.clone(),
            error: state.error.clone(),
        }
    }

    pub async fn add(self: &Arc<Self>, vm: Arc<Vm>) {
        vm.keep_while_live(Alarm(self.clone()));
        self.state.send_modify(|state| state.members.push_back(vm));
        self.drain().await;
    }

    /// If it has no VM that will do, one is restored.
    pub async fn take(
        self: &Arc<Self>,
        host: &Arc<Host>,
        spec: &Spec,
        instance: &Instance,
        watch: Stopwatch,
    ) -> Result<Taken> {
        loop {
            let mut claim = Claim::new(host, &self.name, instance.clone(), &spec.recipe)?;
            if spec.service.is_some() {
                claim = claim.for_service(&self.name);
            }
            let Some(member) = self.pop(spec) else {
                return Ok(Taken {
                    vm: claim.restore(host, &spec.recipe, watch).await?,
                    from_pool: false,
                });
            };
            if !claim.accepts(&member) {
                member.stop().await;
                continue;
            }
            match claim.fill(host, member, |unused| self.put_back(unused), watch.clone()).await {
                // It had died in the pool, just now.
                Err(Error::VmEnded { .. }) => {}
                other => return other.map(|vm| Taken { vm, from_pool: true }),
            }
        }
    }

    /// The oldest VM of the snapshot, or else of an earlier one. A service takes no such.
    fn pop(&self, spec: &Spec) -> Option<Arc<Vm>> {
        let mut taken = None;
        self.state.send_modify(|state| {
            let alive = || state.members.iter().enumerate().filter(|(_, vm)| !vm.has_ended());
            let best = alive().find(|(_, vm)| spec.recipe.snapshot.is_source_of(vm));
            let best = best.or_else(|| alive().next().filter(|_| spec.service.is_none()));
            taken = best.map(|(position, _)| position).and_then(|it| state.members.remove(it));
        });
        taken
    }

    fn put_back(self: &Arc<Self>, vm: Arc<Vm>) {
        self.state.send_modify(|state| state.members.push_front(vm));
        let pool = self.clone();
        tokio::spawn(async move { pool.drain().await });
    }

    /// Waits until it is full of VMs of its snapshot, or a refill has failed.
    pub async fn filled(&self) -> Result<()> {
        let mut states = self.state.subscribe();
        let is_settled =
            |state: &State| state.missing() == 0 || state.error.is_some() || state.is_removed;
        let settled = states
            .wait_for(is_settled)
            .await
            .ok()
            .filter(|state| !state.is_removed)
            .map(|state| state.error.clone());
        self.drain().await;
        match settled {
            None => Err(Error::UnknownPool(self.name.clone())),
            Some(Some(cause)) => Err(Error::Refill { name: self.name.clone(), cause }),
            Some(None) => Ok(()),
        }
    }

    pub fn erase(&self) -> Result<()> {
        self.file.remove()?;
        self.state.send_modify(|state| state.is_removed = true);
        Ok(())
    }

    /// Returns once the VMs that it has no use for are gone, whoever began to stop them.
    pub async fn drain(&self) {
        let (_turn, mut unwanted) = (self.draining.lock().await, Vec::new());
        self.state.send_if_modified(|state| {
            unwanted = state.prune();
            !unwanted.is_empty()
        });
        join_all(unwanted.iter().map(Vm::stop)).await;
    }

    pub fn keep_full(self: &Arc<Self>, host: &Arc<Host>) {
        let (pool, host) = (self.clone(), host.clone());
        tokio::spawn(async move {
            let (mut states, mut retry) = (pool.state.subscribe(), FIRST_RETRY);
            let mut held: Option<(Arc<Recipe>, Hold)> = None;
            while !states.borrow_and_update().is_removed {
                let recipe = pool.spec().recipe;
                if !held.as_ref().is_some_and(|(own, _)| Arc::ptr_eq(own, &recipe)) {
                    // A store that cannot be opened fails the refill too, which says so.
                    held = recipe.snapshot.hold(&host).await.ok().map(|hold| (recipe, hold));
                }
                pool.drain().await;
                match pool.refill(&host).await {
                    Ok(true) => retry = FIRST_RETRY,
                    Ok(false) => {
                        let _ = states.changed().await;
                        sleep(REFILL_DELAY).await;
                    }
                    Err(Error::ShuttingDown) => return,
                    Err(_) => {
                        // An update clears the error, and is worth a try at once.
                        let _ =
                            timeout(retry, states.wait_for(|state| state.error.is_none())).await;
                        retry = SLOWEST_RETRY.min(2 * retry);
                    }
                }
            }
        });
    }

    /// Makes some of the VMs that are missing, and says whether any were.
    async fn refill(self: &Arc<Self>, host: &Host) -> Result<bool> {
        let (recipe, missing) = (self.spec().recipe, self.state.borrow().missing());
        // Half of the cores are left to the VMs that are in use.
        let at_once = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        let make = async |_| {
            self.add(launch::stand_by(host, &self.name, &recipe).await?).await;
            Ok(())
        };
        let made: Result<()> =
            join_all((0..missing.min(at_once)).map(make)).await.into_iter().collect();
        let error = made.as_ref().err().map(Error::to_string);
        self.state.send_if_modified(|state| {
            let is_news = Arc::ptr_eq(&state.spec.recipe, &recipe) && state.error != error;
            if is_news {
                error.iter().for_each(
                    |error| tracing::warn!(pool = %self.name, "cannot fill a pool: {error}"),
                );
                state.error = error;
            }
            is_news
        });
        made.map(|()| missing > 0)
    }
}
