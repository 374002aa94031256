//! What the owner does for each command and event: the transitions between a VM's states.

use std::sync::Arc;
use std::time::SystemTime;

use mvm_api::UpdateVm;
use mvm_files::Durability;
use mvm_vmm::Activity;
use mvm_wire::ExitRecord;
use tokio::task::{JoinSet, spawn_blocking};

use super::{Owner, network};
use crate::error::{Error, Result};
use crate::monitor::health;
use crate::record::Record;
use crate::vm::{CaptureLock, Machine, Notice, PauseReason, REPLACED, Readiness, STOPPED};
use crate::vm::{State, VmView, update};
use crate::vmm::{KillOnDrop, Marker, VmmProcess};

impl Owner {
    pub(super) async fn pause(&mut self) -> Result<()> {
        let vmm = self.set_vcpus_paused(true).await?;
        self.vm.dir.set_marker(Marker::MemoryPause, false);
        self.enter(State::Paused(vmm, PauseReason::Requested));
        Ok(())
    }

    /// Ends any pause, even one for lack of memory.
    pub(super) async fn resume(&mut self) -> Result<()> {
        let vmm = self.set_vcpus_paused(false).await?;
        self.vm.dir.set_marker(Marker::MemoryPause, false);
        self.enter(State::Running(vmm));
        Ok(())
    }

    /// If the pause fails, the memory guard asks again.
    pub(super) async fn pause_for_memory(&mut self, shortage: &str) {
        if !matches!(self.vm.state, State::Running(_)) {
            return;
        }
        // The marker comes first, so that a crash of the daemon leaves no VM paused without it.
        self.vm.dir.set_marker(Marker::MemoryPause, true);
        if let Ok(vmm) = self.set_vcpus_paused(true).await {
            tracing::warn!(vm = %self.vm.name, "paused a VM that was growing, since {shortage}");
            self.enter(State::Paused(vmm, PauseReason::LowMemory));
        }
    }

    pub(super) async fn end_memory_pause(&mut self) {
        if self.vm.state.pause_reason() == Some(PauseReason::LowMemory)
            && self.resume().await.is_ok()
        {
            tracing::info!(vm = %self.vm.name, "resumed a VM, since memory is available again");
        }
    }

    /// Enters `Running` or `Paused` after `Unknown` or `Capturing`, as the VMM has been found.
    pub(super) fn note_activity(&mut self, is_paused: bool) {
        let Some(vmm) = self.vm.state.vmm().cloned() else { return };
        if is_paused {
            let reason = self.vm.state.pause_reason();
            self.enter(State::Paused(
                vmm,
                reason.unwrap_or_else(|| self.vm.recorded_pause_reason()),
            ));
        } else {
            self.vm.dir.set_marker(Marker::MemoryPause, false);
            self.enter(State::Running(vmm));
        }
    }

    /// Has the VMM pause or resume its vCPUs. After a failure, the owner must ask what the VMM is doing.
    async fn set_vcpus_paused(&mut self, is_paused: bool) -> Result<VmmProcess> {
        let vmm = self.vm.vmm()?.clone();
        let result = match is_paused {
            true => vmm.call("pause", |vmm| vmm.pause()).await,
            false => vmm.call("resume", |vmm| vmm.resume()).await,
        };
        if result.is_err() {
            self.enter(State::Unknown(vmm.clone()));
        }
        result.map(|()| vmm)
    }

    pub(super) async fn update(&mut self, request: UpdateVm) -> Result<()> {
        let outbound = request.outbound.as_ref().map(|it| network::updated(&self.vm, it));
        let (instance, rules) = outbound.transpose()?.unzip();
        let (ttl, limits) = update::apply(&self.vm, request).await?;
        if let Some(rules) = rules {
            self.enforce(rules).await?;
        } else if ttl.is_none() && limits.is_none() {
            return Ok(());
        }
        self.edit_record(|record| {
            instance.into_iter().for_each(|instance| record.instance = instance);
            record.expires = ttl.map_or(record.expires, |ttl| Some(SystemTime::now() + ttl?));
            limits.into_iter().for_each(|limits| record.source.boot.limits = limits);
        })
        .await
    }

    pub(super) async fn begin_capture(&mut self, vmm: VmmProcess) -> Result<CaptureLock> {
        self.check_process(&vmm)?;
        if self.vm.readiness == Readiness::Booting {
            return Err(Error::Booting(self.vm.name.clone()));
        } else if self.vm.record.instance.never_save {
            let name = &self.vm.name;
            return Err(Error::Invalid(format!("the memory of {name} must never be saved")));
        }
        if matches!(self.vm.state, State::Unknown(_)) {
            self.note_activity(vmm.activity().await? == Activity::Paused);
        }
        let pause_reason = self.vm.state.pause_reason();
        let (lock, done) = CaptureLock::new(vmm.clone(), pause_reason.is_some());
        self.enter(State::Capturing(vmm, pause_reason));
        self.capture_done = Some(done);
        Ok(lock)
    }

    pub(super) async fn set_readiness(&mut self, readiness: Readiness) -> Result<()> {
        self.vm.readiness = readiness;
        if readiness == Readiness::Ready && self.vm.record.is_starting {
            return self.edit_record(|record| record.is_starting = false).await;
        }
        self.publish();
        Ok(())
    }

    /// One rename swaps the two machines' folders, so this daemon and the next always find exactly one
    /// of them under the VM's name. A new machine without a time to live keeps the VM's.
    pub(super) async fn replace(&mut self, mut machine: Machine) -> Result<()> {
        // Whoever is starting this VM stops it if that fails, and would stop the new machine with it.
        if self.vm.readiness != Readiness::Ready {
            return Err(Error::Booting(self.vm.name.clone()));
        }
        if machine.record.expires.is_none() && self.vm.record.expires.is_some() {
            machine.record.expires = self.vm.record.expires;
            machine.vmm.dir().write_record(&machine.record, self.place.record_key())?;
        }
        self.vm.dir.exchange(machine.vmm.dir())?;
        let (new, cleanup) =
            machine.into_view(self.vm.name.clone(), State::Running, Readiness::Ready);
        cleanup.disarm();
        let old = std::mem::replace(&mut self.vm, new);
        self.capture_done = None;
        self.publish();
        self.start_process_tasks();
        self.announce();
        if let Some(vmm) = old.state.vmm() {
            vmm.kill(REPLACED).await;
        }
        old.dir.remove();
        self.place.notify(|vm| Notice::Retired(vm, old.record));
        Ok(())
    }

    pub(super) fn release(&mut self) -> Result<Machine> {
        let vmm = self.vm.vmm()?.clone();
        // The flag makes a later `stop` say that it has stopped nothing.
        if vmm.exit().is_some() || self.is_stopping.send_replace(true) {
            return Err(self.vm.ended_error());
        }
        let (record, counters) = (Record::clone(&self.vm.record), self.vm.counters.clone());
        Ok(Machine { cleanup: KillOnDrop::new(&vmm), vmm, record, counters })
    }

    /// Ends the VM. Its folder first leaves its name, so a daemon that starts after a crash here finds an
    /// unnamed VM, and finishes the removal. This daemon frees the name last, when the owner is dropped,
    /// so whoever finds the name free also finds the VM's ports and memory free.
    pub(super) async fn remove(&mut self) {
        self.process_tasks.abort_all();
        self.place.move_to_unnamed(&self.vm.dir);
        if let Some(vmm) = self.vm.state.vmm().cloned() {
            self.enter(State::Ended(vmm.kill(STOPPED).await));
        } else if self.vm.is_asleep() {
            self.enter(State::Ended(ExitRecord::failure(STOPPED)));
        }
        self.vm.dir.remove();
        self.place.notify(|vm| Notice::Retired(vm, self.vm.record.clone()));
    }

    /// Fails unless `vmm` is the VM's process, since a caller's work may be older than a rollback.
    pub(super) fn check_process(&self, vmm: &VmmProcess) -> Result<()> {
        if self.vm.state.vmm() == Some(vmm) {
            return Ok(());
        }
        Err(vmm.ended_error(vmm.exit().unwrap_or_else(|| ExitRecord::failure(REPLACED))))
    }

    pub(super) async fn edit_record(&mut self, edit: impl FnOnce(&mut Record)) -> Result<()> {
        // A power cut must not cost a VM its files.
        let Record { is_starting, started, ref source, .. } = *self.vm.record;
        let is_first_start = is_starting && started.is_none();
        let keeps_files =
            if is_first_start { source.syncs_at_first_start() } else { source.has_disk_indexes };
        let must_last = self.place.is_named() && (self.vm.is_asleep() || keeps_files);
        edit(Arc::make_mut(&mut self.vm.record));
        let (VmView { dir, record, .. }, key) = (self.vm.clone(), self.place.record_key().clone());
        let written = match must_last {
            true => {
                let write = move || {
                    dir.write_record_as(&record, &key, Durability::Synced)?;
                    if is_first_start { dir.sync_all() } else { Ok(()) }
                };
                spawn_blocking(write).await?
            }
            false => dir.write_record(&record, &key),
        };
        self.publish();
        written
    }

    pub(super) fn enter(&mut self, state: State) {
        self.vm.state = state;
        self.capture_done = None;
        self.publish();
    }

    pub(super) fn publish(&self) {
        let old = self.views.send_replace(self.vm.clone());
        self.place.events().inspect(|events| events.note_change(&old, &self.vm));
    }

    pub(super) fn start_process_tasks(&mut self) {
        self.process_tasks = JoinSet::new();
        if let Some((vmm, events)) = self.vm.state.vmm().zip(self.place.events())
            && self.vm.has_agent()
        {
            let watch = health::watch(vmm.clone(), self.views.subscribe(), events.clone());
            self.process_tasks.spawn(watch);
        }
        self.start_outbound();
    }
}
