//! The two transitions in which a VM gives up its process and gets a new one, and keeps its files.

use std::sync::Arc;

use mvm_files::Durability;
use mvm_wire::ExitRecord;
use tokio::task::spawn_blocking;

use super::Owner;
use crate::disks::is_disk_file;
use crate::error::{Error, Result};
use crate::record::Record;
use crate::vm::{ASLEEP, Continuation, FallAsleep, REPLACED, State, VmView};
use crate::vmm::Marker;

impl Owner {
    /// Writing the record commits the sleep. The VM is paused before that, since a capture's freeze ends
    /// with the daemon, and the guest must not run on from what its record says that it has saved.
    pub(super) async fn fall_asleep(&mut self, sleep: FallAsleep) -> Result<()> {
        let FallAsleep { vmm, edit, metadata, listeners } = sleep;
        self.check_process(&vmm)?;
        let (dir, key) = (self.vm.dir.clone(), self.place.record_key().clone());
        let (was_running, mut record) =
            (self.vm.state.pause_reason().is_none(), Record::clone(&self.vm.record));
        edit(&mut record);
        let record = Arc::new(record);
        dir.set_marker(Marker::FallingAsleep, was_running);
        let commit = async {
            vmm.call("pause", |vmm| vmm.pause()).await?;
            let (dir, key, record) = (dir.clone(), key.clone(), record.clone());
            let write = move || {
                dir.write_metadata(&metadata, &key, Durability::Synced)?;
                dir.write_record_as(&record, &key, Durability::Synced)?;
                let location = dir.location();
                mvm_files::sync_folder(&location).map_err(Error::file("sync", &location))
            };
            spawn_blocking(write).await??;
            // Its volumes are released as soon as its process is seen to have ended.
            vmm.exit().map_or(Ok(()), |exit| Err(vmm.ended_error(exit)))
        };
        if let Err(error) = commit.await {
            let is_undone = dir.read_record(&key).is_ok_and(|(it, _)| it.sleep.is_none())
                || dir.write_record_as(&self.vm.record, &key, Durability::Synced).is_ok();
            if is_undone && was_running && vmm.call("resume", |vmm| vmm.resume()).await.is_ok() {
                dir.set_marker(Marker::FallingAsleep, false);
            }
            return Err(error);
        }
        self.process_tasks.abort_all();
        (self.vm.record, self.vm.counters) = (record, Arc::default());
        self.enter(State::Asleep(listeners.into()));
        vmm.kill(ASLEEP).await;
        self.announce();
        Ok(())
    }

    /// The new machine's folder gets links to the VM's disks, and then takes the place of the VM's folder
    /// in one rename. Its guest runs only after that, so the old folder is never out of date.
    pub(super) async fn continue_with(&mut self, next: Continuation) -> Result<VmView> {
        let Continuation { mut machine, after, readiness } = next;
        if !self.vm.dir.is_same_as(&after.dir) || self.vm.has_process() {
            return Err(machine.vmm.ended_error(ExitRecord::failure(REPLACED)));
        }
        let (old, new) = (self.vm.dir.clone(), machine.vmm.dir().clone());
        // The new record has these already, unless an update has come meanwhile.
        let times = (self.vm.record.created, self.vm.record.expires);
        if (machine.record.created, machine.record.expires) != times {
            (machine.record.created, machine.record.expires) = times;
            new.write_record(&machine.record, self.place.record_key())?;
        }
        let has_files = machine.record.source.has_disk_indexes;
        if has_files {
            let (old, new) = (old.clone(), new.clone());
            spawn_blocking(move || {
                new.link_files(&old, is_disk_file).and_then(|()| new.sync_all())
            })
            .await??;
        }
        old.exchange(&new)?;
        let (view, cleanup) = machine.into_view(self.vm.name.clone(), State::Running, readiness);
        cleanup.disarm();
        self.vm = view;
        self.capture_done = None;
        self.publish();
        if has_files {
            let synced = spawn_blocking(move || mvm_files::sync_folder(&new.location())).await?;
            synced.unwrap_or_else(
                |error| tracing::warn!(vm = %self.vm.name, "cannot sync its folder: {error}"),
            );
        }
        // If this fails, the steps that follow say why.
        let _ = self.resume().await;
        self.start_process_tasks();
        self.announce();
        spawn_blocking(move || old.remove());
        Ok(self.vm.clone())
    }
}
