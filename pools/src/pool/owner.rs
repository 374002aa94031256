//! The task that owns a pool. It is the only code that changes the pool's file, spec or members.
//!
//! It carries out commands one at a time, in the order of their arrival. VMs are made and stopped by
//! tasks of its own, so a take never waits for either.

use std::future::pending;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use mvm_api::{ErrorBody, ErrorCode, Name, PoolInfo};
use mvm_runtime::{Launcher, StandbySpec, Vm};
use mvm_store::Hold;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::file::PoolFile;
use super::members::Members;
use crate::error::{Error, Result, fill_failure};
use crate::spec::PoolSpec;

/// Delay before a refill, which leaves the cores to the first reply of the VM that was taken.
const REFILL_DELAY: Duration = Duration::from_millis(25);
/// The delay after a failed refill. It doubles with each further failure.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);
/// How long the removal of a pool waits for its lease to end.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

/// What the owner can be asked to do. The methods of `Pool` describe each.
pub(super) enum Command {
    Pop(PoolSpec, Reply<Option<Vm>>),
    GiveBack(Vm),
    Edit(Box<dyn FnOnce(&PoolSpec) -> PoolSpec + Send>, Reply<(PoolSpec, PoolSpec)>),
    WaitUntilFull(Reply<()>),
    Remove(Reply<()>),
}

/// A pool as its owner last published it.
#[derive(Clone)]
pub(super) struct PoolView {
    pub spec: PoolSpec,
    pub info: PoolInfo,
}

/// What a pool is doing. `docs/design.md` draws the transitions.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Full,
    /// VMs are missing, and the next refill begins at this time.
    Waiting(Instant),
    /// A batch of VMs is being made.
    Filling,
    /// The daemon is shutting down, so no more VMs can be made.
    Closed,
}

/// The outcome of making one VM, with the spec that it was made from.
type Refilled = (Arc<StandbySpec>, mvm_runtime::Result<Vm>);

pub(super) struct Owner {
    name: Name,
    file: PoolFile,
    launcher: Arc<Launcher>,
    spec: PoolSpec,
    state: State,
    members: Members,
    /// Keeps the snapshot's data in the store, with the spec that it is for.
    hold: Option<(Arc<StandbySpec>, Hold)>,
    refills: JoinSet<Refilled>,
    /// The refills are cancelled when its value changes.
    cancel_refills: watch::Sender<()>,
    /// Why the last batch failed, if it did, and why the batch under way is failing.
    error: Option<ErrorBody>,
    batch_error: Option<ErrorBody>,
    retry_delay: Duration,
    /// The VMs that are being stopped, and are members no more.
    stops: JoinSet<()>,
    /// The callers who wait until the pool is full.
    waiters: Vec<Reply<()>>,
    views: watch::Sender<PoolView>,
}

impl Owner {
    /// `members` are the VMs that an earlier daemon made for this pool.
    pub fn new(
        name: Name,
        file: PoolFile,
        spec: PoolSpec,
        vms: Vec<Vm>,
        launcher: Arc<Launcher>,
    ) -> Self {
        let mut members = Members::default();
        vms.into_iter().for_each(|vm| members.push(vm, &spec));
        let mut owner = Self {
            views: watch::Sender::new(view(&name, &spec, &members, None)),
            name,
            file,
            launcher,
            spec,
            state: State::Waiting(Instant::now()),
            members,
            hold: None,
            refills: JoinSet::new(),
            cancel_refills: watch::Sender::new(()),
            error: None,
            batch_error: None,
            retry_delay: FIRST_RETRY,
            stops: JoinSet::new(),
            waiters: Vec::new(),
        };
        let ended = owner.members.take_ended();
        owner.stop(ended);
        owner.settle();
        owner
    }

    pub fn views(&self) -> watch::Receiver<PoolView> {
        self.views.subscribe()
    }

    /// Runs until the pool has been removed. Then it calls `unlist`, and only then replies, so the name
    /// is free exactly when nothing of the pool is left.
    pub async fn run(
        mut self,
        mut commands: mpsc::UnboundedReceiver<Command>,
        unlist: impl FnOnce(),
    ) {
        self.renew_hold().await;
        let removal = loop {
            let refill_time = async {
                match self.state {
                    State::Waiting(until) => sleep_until(until).await,
                    _ => pending().await,
                }
            };
            tokio::select! {
                Some(command) = commands.recv() => {
                    if let Some(reply) = self.carry_out(command).await {
                        break reply;
                    }
                }
                () = self.members.one_has_ended() => {
                    let ended = self.members.take_ended();
                    self.stop(ended);
                }
                Some(refilled) = self.refills.join_next() => self.finish_refill(refilled.ok()),
                Some(_) = self.stops.join_next() => {}
                () = refill_time => {
                    self.renew_hold().await;
                    self.begin_refill();
                }
            }
            self.settle();
        };
        self.empty(&mut commands).await;
        unlist();
        drop(removal.send(Ok(())));
    }

    /// Returns the caller's reply if the pool's file has been removed, so that the pool must end.
    async fn carry_out(&mut self, command: Command) -> Option<Reply<()>> {
        match command {
            Command::Pop(spec, reply) => {
                let vm = self.members.pop(&spec);
                // The caller may look at the pool next, and must find the VM gone.
                self.publish();
                if let Err(Ok(Some(vm))) = reply.send(Ok(vm)) {
                    self.members.push(vm, &self.spec);
                }
            }
            Command::GiveBack(vm) => self.members.push(vm, &self.spec),
            Command::Edit(edit, reply) => {
                let edited = self.edit(edit);
                self.renew_hold().await;
                drop(reply.send(edited));
            }
            Command::WaitUntilFull(reply) => self.waiters.push(reply),
            Command::Remove(reply) => match self.file.remove() {
                Ok(()) => return Some(reply),
                Err(error) => drop(reply.send(Err(error.into()))),
            },
        }
        None
    }

    /// Changes nothing unless the file can be written. Returns the old spec and the new.
    fn edit(&mut self, edit: impl FnOnce(&PoolSpec) -> PoolSpec) -> Result<(PoolSpec, PoolSpec)> {
        let new = edit(&self.spec);
        self.file.write(&new)?;
        let old = std::mem::replace(&mut self.spec, new.clone());
        self.members.compare_with(&self.spec);
        // The change may have cured a failure, so the next try does not wait.
        (self.error, self.batch_error, self.retry_delay) = (None, None, FIRST_RETRY);
        if matches!(self.state, State::Waiting(_)) {
            self.state = State::Waiting(Instant::now());
        }
        self.settle();
        Ok((old, new))
    }

    fn begin_refill(&mut self) {
        // Half of the cores are left to the VMs that are in use.
        let at_once = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        for _ in 0..self.members.missing(&self.spec).min(at_once) {
            let (launcher, name, spec) =
                (self.launcher.clone(), self.name.clone(), self.spec.standby.clone());
            let mut cancel = self.cancel_refills.subscribe();
            let cancelled = async move { drop(cancel.changed().await) }.boxed();
            self.refills.spawn(async move {
                let made = launcher.make_standby(&name, &spec, cancelled).await;
                (spec, made)
            });
        }
        self.state = if self.refills.is_empty() { State::Full } else { State::Filling };
    }

    /// Takes the outcome of one VM of the batch. It is `None` if that task has panicked.
    fn finish_refill(&mut self, refilled: Option<Refilled>) {
        match refilled {
            Some((_, Ok(vm))) => self.members.push(vm, &self.spec),
            // A failure with an earlier spec says nothing about this one.
            Some((spec, Err(error))) if Arc::ptr_eq(&spec, &self.spec.standby) => {
                self.batch_error = Some(fill_failure(&error));
            }
            _ => {}
        }
        if !self.refills.is_empty() {
            return;
        }
        let previous = std::mem::replace(&mut self.error, self.batch_error.take());
        self.state = match &self.error {
            None => {
                self.retry_delay = FIRST_RETRY;
                State::Waiting(Instant::now())
            }
            Some(error) if error.code == ErrorCode::ShuttingDown => State::Closed,
            Some(error) => {
                if previous.is_none_or(|previous| previous.message != error.message) {
                    tracing::warn!(pool = %self.name, "cannot fill a pool: {error}");
                }
                let delay = self.retry_delay;
                self.retry_delay = SLOWEST_RETRY.min(2 * delay);
                State::Waiting(Instant::now() + delay)
            }
        };
    }

    /// Stops the surplus VMs, moves between `Full` and `Waiting`, and answers those who wait.
    fn settle(&mut self) {
        let surplus = self.members.take_surplus(&self.spec, self.spec.size as usize);
        self.stop(surplus);
        let is_full = self.members.missing(&self.spec) == 0;
        match self.state {
            State::Full if !is_full => self.state = State::Waiting(Instant::now() + REFILL_DELAY),
            State::Waiting(_) if is_full => (self.state, self.error) = (State::Full, None),
            _ => {}
        }
        self.publish();
        // A caller who has waited for an update must not find the old VMs still there.
        if self.stops.is_empty() && (is_full || self.error.is_some()) {
            for waiter in self.waiters.drain(..) {
                let failure =
                    self.error.clone().map(|cause| Error::Fill { name: self.name.clone(), cause });
                drop(waiter.send(failure.map_or(Ok(()), Err)));
            }
        }
    }

    /// Takes a lease on the pool's snapshot, unless it has one.
    async fn renew_hold(&mut self) {
        let standby = self.spec.standby.clone();
        if !self.hold.as_ref().is_some_and(|(own, _)| Arc::ptr_eq(own, &standby)) {
            // A store that cannot be opened fails the refill too, which reports it.
            self.hold =
                self.launcher.hold(&standby.snapshot).await.ok().map(|hold| (standby, hold));
        }
    }

    /// Stops all of a removed pool's VMs, those that are being made or given back too, and ends its lease.
    async fn empty(&mut self, commands: &mut mpsc::UnboundedReceiver<Command>) {
        self.cancel_refills.send_replace(());
        let members = self.members.take_surplus(&self.spec, 0);
        self.stop(members);
        while let Some(refilled) = self.refills.join_next().await {
            self.stop(refilled.ok().and_then(|(_, made)| made.ok()));
        }
        commands.close();
        while let Some(command) = commands.recv().await {
            if let Command::GiveBack(vm) = command {
                self.stop([vm]);
            }
        }
        while self.stops.join_next().await.is_some() {}
        if let Some((_, hold)) = self.hold.take() {
            // During an outage of the store, the lease is left to run out.
            let _ = tokio::time::timeout(RELEASE_TIMEOUT, hold.release()).await;
        }
    }

    fn stop(&mut self, vms: impl IntoIterator<Item = Vm>) {
        for vm in vms {
            self.stops.spawn(async move {
                vm.stop().await;
            });
        }
    }

    fn publish(&self) {
        self.views.send_replace(view(&self.name, &self.spec, &self.members, self.error.as_ref()));
    }
}

fn view(name: &Name, spec: &PoolSpec, members: &Members, error: Option<&ErrorBody>) -> PoolView {
    let StandbySpec { snapshot, warm, .. } = &*spec.standby;
    let info = PoolInfo {
        name: name.clone(),
        snapshot: snapshot.name.clone(),
        snapshot_id: snapshot.id,
        size: spec.size,
        ready: members.len(),
        outdated: members.outdated(),
        warm: warm.clone(),
        error: error.map(|error| error.message.clone()),
    };
    PoolView { spec: spec.clone(), info }
}
