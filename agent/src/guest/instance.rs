//! The requests that begin and end a guest's life as one particular VM: `Identify` and `Quiesce`.
//!
//! A snapshot saves the agent in the middle of a `Quiesce` request, so every clone resumes in
//! [`Guest::quiesce`]. The agent learns that it is in a clone when the mailbox's generation
//! changes.

use std::io;
use std::time::Duration;

use mvm_wire::Channel;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::freezer::{self, FreezeGuard};
use super::mailbox::{self, Generation};
use super::server::is_closed;
use super::state::Guest;
use super::{hooks, identity, output, scrub, trust};
use crate::Context;
use crate::protocol::{GuestAction, Identity, Network, REVISION, Step};

/// How long a snapshot waits for frozen processes to finish their system calls, so that none is saved
/// inside `getrandom`. A call that takes longer is waiting for I/O, and is saved as it is.
const FREEZE_TIMEOUT: Duration = Duration::from_millis(100);

/// The current [`Instance`]. The lock is held while the identity changes, during an export, and for
/// the whole of a snapshot.
#[derive(Default)]
pub(super) struct InstanceLock {
    current: Mutex<Instance>,
    /// Notified when an `Identify` has succeeded.
    identified: Condvar,
}

/// What the agent keeps from `Identify` requests. The host repeats a request that was cut off, so
/// each step that must happen only once in a VM records the generation that it was done for.
#[derive(Default)]
pub(super) struct Instance {
    /// The generation of the VM that has its whole identity. In a new clone it is out of date.
    generation: Option<Generation>,
    /// The generation for which `boot_id` was last set.
    boot_id_generation: Option<Generation>,
    /// The generation in which `post-restore` has failed, and how.
    hook_failure: Option<(Generation, String)>,
    is_networked: bool,
    /// What the guest was last given.
    network: Option<Network>,
    hook_timeout: Duration,
    allowed: Vec<GuestAction>,
    /// In a clone, the freeze during which it was saved. It is held until the clone has its
    /// identity.
    frozen: Option<FreezeGuard>,
}

impl InstanceLock {
    /// Locks the identity. It first waits until this VM has its own, and until no snapshot is
    /// running.
    pub fn wait(&self) -> MutexGuard<'_, Instance> {
        let mut instance = self.current.lock();
        self.identified
            .wait_while(&mut instance, |it| it.generation != Some(mailbox::generation()));
        instance
    }

    /// Waits until the guest has its own identity, and returns its generation if `action` is allowed.
    pub fn generation_if_allowed(&self, action: GuestAction) -> Option<Generation> {
        let instance = self.wait();
        instance.generation.filter(|_| instance.allowed.contains(&action))
    }
}

impl Guest {
    /// Applies a new identity. In a clone, it then thaws the processes and runs `post-restore`. If
    /// the host records the output, a copy of its connection stays open for that.
    pub fn identify(&self, identity: &Identity, host: &Channel) -> io::Result<()> {
        let mut instance = self.instance.current.lock();
        output::suspend();
        let log = self.become_instance(&mut instance, identity, host).and_then(|()| {
            self.instance.identified.notify_all();
            let log = identity.records_output.then(|| host.stream().try_clone()).transpose()?;
            host.reply(&Step::Done)?;
            Ok(log)
        });
        let (log, result) = log.map_or_else(|error| (None, Err(error)), |log| (log, Ok(())));
        output::resume(log);
        result
    }

    fn become_instance(
        &self,
        instance: &mut Instance,
        identity: &Identity,
        host: &Channel,
    ) -> io::Result<()> {
        // A host without a revision knows only the steps `WhatTime` and `Done`.
        let announce = |step: Step| if identity.revision > 0 { host.reply(&step) } else { Ok(()) };
        announce(Step::Revision(REVISION))?;
        let generation = mailbox::generation();
        identity::refresh(identity, host)?;
        // A wake keeps what the guest has done to its network and its files in `/etc`.
        if !(identity.is_wake && instance.network == identity.network) {
            instance.is_networked |= identity.network.is_some();
            identity::apply_names_and_network(identity, instance.is_networked)?;
            instance.is_networked = identity.network.is_some();
            instance.network.clone_from(&identity.network);
        }
        if instance.boot_id_generation.is_none_or(|last| last != generation && !identity.is_wake) {
            identity::renew_boot_id()?;
        }
        instance.boot_id_generation = Some(generation);
        self.metadata.fill()?;
        // A guest whose bundles cannot be written must still start, and above all wake.
        if let Err(error) = trust::set(&self.workload, identity.authority.as_deref()) {
            super::report(format_args!("cannot trust the host's authority: {error}"));
        }

        // The thaw comes before the hook, which may need the application to answer.
        instance.frozen = None;
        let failure = instance.hook_failure.as_ref().filter(|it| it.0 == generation);
        // A woken VM is the only copy of itself, so it goes on when the host asks a second time.
        if let Some((_, failure)) = failure.filter(|_| !identity.is_wake) {
            return Err(io::Error::other(failure.clone()));
        }
        let is_new_clone = instance.generation.is_some_and(|parent| parent != generation);
        if is_new_clone && failure.is_none() && hooks::exists(&self.workload, "post-restore")? {
            announce(Step::HookBegins)?;
            hooks::run(&self.workload, "post-restore", self.main(), identity.hook_timeout)
                .inspect_err(|error| {
                    instance.hook_failure = Some((generation, error.to_string()))
                })?;
        }
        instance.generation = Some(generation);
        (instance.hook_timeout, instance.allowed) =
            (identity.hook_timeout, identity.allowed.clone());
        Ok(())
    }

    /// Prepares the guest for a capture, and waits while the host takes it.
    ///
    /// In the original VM, it then thaws the processes and runs `post-snapshot`. In a clone, it
    /// leaves them frozen for `identify`.
    pub fn quiesce(&self, host: &Channel) -> io::Result<()> {
        let mut instance = self.instance.wait();
        if is_closed(host.stream()) {
            return Ok(());
        }
        let timeout = instance.hook_timeout;
        let run_hook = |name| hooks::run(&self.workload, name, self.main(), timeout);
        let mut frozen = None;
        let quiesced = run_hook("pre-snapshot").and_then(|()| {
            frozen.insert(freezer::freeze()?).wait_until_frozen(FREEZE_TIMEOUT);
            output::flush_for_capture();
            self.volumes.iter().try_for_each(nix::unistd::syncfs).context("sync a volume")?;
            self.layer.discard_deleted_data().context("discard deleted files")?;
            self.metadata.wipe()?;
            scrub::drain_page_batches(&self.image_disk).context("release freed pages")
        });
        if quiesced.is_ok() {
            // The connection closes if the capture fails or the daemon dies, so the guest is thawed
            // even if no message comes.
            let _ = host.reply(&()).and_then(|()| host.receive::<()>());
            if instance.generation != Some(mailbox::generation()) {
                // This is a clone, and `identify` is next.
                instance.frozen = frozen;
                return Ok(());
            }
        }
        let filled = self.metadata.fill();
        drop(frozen);
        // `post-snapshot` runs even if `pre-snapshot` failed, which may have done half of its work.
        let resumed = filled.and_then(|()| run_hook("post-snapshot"));
        Ok(host.reply(&quiesced.and(resumed)?)?)
    }
}
