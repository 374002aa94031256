//! The methods of a VM's handle that concern more than one of its processes: they order sleeps, wakes
//! and starts, and follow the VM through them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Instant;

use mvm_wire::ExitRecord;
use parking_lot::Mutex;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, mpsc, oneshot};

use super::{Notice, REPLACED, State, Vm, VmView};
use crate::error::{Error, Result};

/// One VM's transition lock and its idle and restart counters, which all its handles share.
pub(super) struct Transitions {
    lock: Arc<RwLock<()>>,
    /// When a caller last needed the VM awake.
    last_use: Mutex<Instant>,
    /// How many operations need it awake now.
    users: AtomicU32,
    early_ends: AtomicU32,
    notices: mpsc::UnboundedSender<Notice>,
}

impl Transitions {
    pub fn new(notices: mpsc::UnboundedSender<Notice>) -> Arc<Self> {
        let (lock, users, early_ends) = Default::default();
        Arc::new(Self { lock, users, early_ends, last_use: Mutex::new(Instant::now()), notices })
    }
}

/// The result of `Vm::keep_in_use`.
pub(crate) struct UseGuard<'a>(&'a Vm);

impl Drop for UseGuard<'_> {
    fn drop(&mut self) {
        self.0.note_use();
        self.0.transitions.users.fetch_sub(1, SeqCst);
    }
}

impl Vm {
    /// Waits out a sleep that is under way, wakes the VM if it is asleep, and returns its view.
    pub async fn awake(&self) -> Result<VmView> {
        loop {
            // A boot on the VM's old files holds the lock until its ready check has passed, and a user
            // may want to see why it does not.
            let is_starting = self.view().record.is_starting;
            let no_transition =
                if is_starting { None } else { Some(self.exclude_transitions().await) };
            self.note_use();
            let view = self.view();
            drop(no_transition);
            if !view.is_asleep() {
                return Ok(view);
            }
            let (reply, woken) = oneshot::channel();
            let _ = self.transitions.notices.send(Notice::WakeWanted(self.clone(), reply));
            woken.await.unwrap_or(Err(Error::ShuttingDown))?;
        }
    }

    /// Waits until the VM in `view` has ended, and returns its last view. A sleep is no end, and a
    /// rollback is one.
    pub async fn ended_after(&self, mut view: VmView) -> VmView {
        loop {
            view.ended().await;
            if view.exit().is_some() {
                return view;
            }
            match self.after_sleep(&view).await {
                Some(next) => view = next,
                None => {
                    return VmView { state: State::Ended(ExitRecord::failure(REPLACED)), ..view };
                }
            }
        }
    }

    /// Waits until the VM in `view` has been woken, and returns its new view. Returns `None` if its
    /// process has ended for another reason than a sleep, or if it is removed or replaced.
    pub(crate) async fn woken_after(&self, view: &VmView) -> Option<VmView> {
        if view.exit().is_some() {
            return None;
        }
        self.after_sleep(view).await.filter(|next| !next.dir.is_same_as(&view.dir))
    }

    /// Waits until the VM has been woken or removed. Returns `None` after a rollback.
    async fn after_sleep(&self, view: &VmView) -> Option<VmView> {
        let is_next = |next: &VmView| {
            !next.dir.is_same_as(&view.dir) || matches!(next.state, State::Ended(_))
        };
        let next = self.views.clone().wait_for(is_next).await.ok()?.clone();
        (next.record.created == view.record.created).then_some(next)
    }

    /// Waits until the start of the process in `view` has written its last record, or has failed.
    pub(crate) async fn start_finished(&self, view: &VmView) {
        let is_finished = |now: &VmView| {
            !now.record.is_starting || !now.has_process() || !now.dir.is_same_as(&view.dir)
        };
        let _ = self.views.clone().wait_for(is_finished).await;
    }

    /// Gives the caller the right to put the VM to sleep, wake it or start it.
    pub(crate) async fn lock_for_transition(&self) -> OwnedRwLockWriteGuard<()> {
        self.transitions.lock.clone().write_owned().await
    }

    /// Keeps the VM from being put to sleep, woken or started while the result lives.
    pub(crate) async fn exclude_transitions(&self) -> OwnedRwLockReadGuard<()> {
        self.transitions.lock.clone().read_owned().await
    }

    pub(crate) fn note_use(&self) {
        *self.transitions.last_use.lock() = Instant::now();
    }

    pub(crate) fn last_use(&self) -> Instant {
        match self.transitions.users.load(SeqCst) {
            0 => *self.transitions.last_use.lock(),
            _ => Instant::now(),
        }
    }

    /// Keeps the VM from counting as idle while the result lives.
    pub(crate) fn keep_in_use(&self) -> UseGuard<'_> {
        self.transitions.users.fetch_add(1, SeqCst);
        UseGuard(self)
    }

    /// How often in a row the VM has ended soon after a start.
    pub(crate) fn early_ends(&self) -> &AtomicU32 {
        &self.transitions.early_ends
    }

    /// Whether the VM has got another process since `view`, or is being removed.
    pub(crate) fn has_changed_from(&self, view: &VmView) -> bool {
        *self.is_stopping.borrow() || !self.views.borrow().dir.is_same_as(&view.dir)
    }

    /// Waits until the VM has got another process since `view`, or has been removed.
    pub(crate) async fn changed_from(&self, view: &VmView) {
        let _ = self.views.clone().wait_for(|now| !now.dir.is_same_as(&view.dir)).await;
    }
}
