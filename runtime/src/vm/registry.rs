//! The list of this host's VMs, and the folder that each has.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::join_all;
use mvm_api::{EventAction, Name};
use mvm_crypto::RecordKey;
use mvm_egress::Authority;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{Notice, Notices, Vm};
use crate::disks::DiskFolders;
use crate::error::{Error, Result};
use crate::monitor::Events;
use crate::record::VmSource;
use crate::vmm::{VmDir, random_name};

/// How many random digits a generated VM name has, and an unnamed VM's folder. The folder has enough
/// never to repeat, since a machine that is moving to another VM keeps it without a reservation.
const NAME_DIGITS: usize = 6;
const FOLDER_DIGITS: usize = 16;

/// The folders that hold the VMs' own folders and their disks. They must be on one file system.
pub struct VmFolders {
    /// For the VMs that users see. Each one's folder has its name.
    pub named: PathBuf,
    /// For standby VMs, spare VMMs, and the VMs that are being recorded, are about to replace another,
    /// or are being removed.
    pub unnamed: PathBuf,
    /// For the claims on volumes.
    pub volumes: PathBuf,
}

/// Where a VM's folder is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Named(Name),
    Unnamed(Name),
}

/// Maps names to VMs. It holds only their handles: each VM's state is with its owner task.
pub struct Registry {
    folders: VmFolders,
    record_key: Arc<RecordKey>,
    authority: Arc<Authority>,
    entries: Mutex<Entries>,
    events: Arc<Events>,
    notices: mpsc::UnboundedSender<Notice>,
}

#[derive(Default)]
struct Entries {
    /// The value is `None` while the place is reserved for a VM that is being started.
    places: BTreeMap<Place, Option<Vm>>,
    /// The VMs whose records could not be read. All that they may have is left alone.
    unreadable: BTreeSet<Name>,
    is_closed: bool,
}

/// The exclusive right to a place. A start takes it first, and hands it to the VM's owner task.
/// Dropping it frees the place, and takes its VM off the list.
pub(crate) struct Reservation {
    registry: Arc<Registry>,
    place: Place,
}

impl Registry {
    pub fn new(
        folders: VmFolders,
        record_key: Arc<RecordKey>,
        authority: Authority,
    ) -> (Self, Notices) {
        let ((notices, receiver), (entries, events)) =
            (mpsc::unbounded_channel(), Default::default());
        (
            Self { folders, record_key, authority: authority.into(), entries, events, notices },
            Notices(receiver),
        )
    }

    pub fn events(&self) -> &Arc<Events> {
        &self.events
    }

    pub fn get(&self, name: &Name) -> Result<Vm> {
        let vm = self.entries.lock().places.get(&Place::Named(name.clone())).cloned().flatten();
        vm.ok_or_else(|| Error::UnknownVm(name.clone()))
    }

    /// The VMs that users see, sorted by name.
    pub fn named(&self) -> Vec<Vm> {
        self.select(|place| matches!(place, Place::Named(_)))
    }

    pub fn unnamed(&self) -> Vec<Vm> {
        self.select(|place| matches!(place, Place::Unnamed(_)))
    }

    pub fn all(&self) -> Vec<Vm> {
        self.select(|_| true)
    }

    /// Makes every later start fail with `Error::ShuttingDown`.
    pub fn close(&self) {
        self.entries.lock().is_closed = true;
    }

    pub async fn stop_all(&self) {
        join_all(self.all().iter().map(Vm::stop)).await;
    }

    pub(crate) fn folders(&self) -> &VmFolders {
        &self.folders
    }

    pub(crate) fn record_key(&self) -> &Arc<RecordKey> {
        &self.record_key
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.entries.lock().is_closed
    }

    pub(crate) fn is_unreadable(&self, name: &Name) -> bool {
        self.entries.lock().unreadable.contains(name)
    }

    /// The files of the disks of a VM whose folder is `dir`.
    pub(crate) fn disks(&self, dir: &Arc<VmDir>, source: &VmSource) -> Result<DiskFolders> {
        DiskFolders::new(dir, source, &self.folders.volumes, &self.record_key)
    }

    pub(crate) fn reserve(self: &Arc<Self>, place: Place) -> Result<Reservation> {
        let mut entries = self.entries.lock();
        if entries.places.contains_key(&place) {
            let (Place::Named(name) | Place::Unnamed(name)) = place;
            return Err(Error::VmExists(name));
        }
        entries.places.insert(place.clone(), None);
        Ok(Reservation { registry: self.clone(), place })
    }

    /// Reserves a name that is `stem` with a random ending.
    pub(crate) fn reserve_generated(self: &Arc<Self>, stem: &str) -> Result<Reservation> {
        loop {
            if let Ok(reservation) = self.reserve(Place::Named(random_name(stem, NAME_DIGITS)?)) {
                return Ok(reservation);
            }
        }
    }

    /// Reserves a place that users do not see. `purpose` begins the folder's name, for an operator.
    pub(crate) fn reserve_unnamed(self: &Arc<Self>, purpose: &str) -> Result<Reservation> {
        self.reserve(Place::Unnamed(random_name(purpose, FOLDER_DIGITS)?))
    }

    fn select(&self, is_wanted: impl Fn(&Place) -> bool) -> Vec<Vm> {
        let entries = self.entries.lock();
        let wanted = entries.places.iter().filter(|(place, _)| is_wanted(place));
        wanted.filter_map(|(_, vm)| vm.clone()).collect()
    }
}

impl Reservation {
    /// The VM's name, or for an unnamed place that of its folder.
    pub fn name(&self) -> &Name {
        let (Place::Named(name) | Place::Unnamed(name)) = &self.place;
        name
    }

    pub fn is_named(&self) -> bool {
        matches!(self.place, Place::Named(_))
    }

    /// Where the VM's folder belongs.
    pub fn path(&self) -> PathBuf {
        let VmFolders { named, unnamed, .. } = &self.registry.folders;
        if self.is_named() { named } else { unnamed }.join(self.name().as_str())
    }

    pub fn record_key(&self) -> &Arc<RecordKey> {
        &self.registry.record_key
    }

    pub(super) fn authority(&self) -> &Arc<Authority> {
        &self.registry.authority
    }

    /// Where the VM's events go. An unnamed VM has none.
    pub fn events(&self) -> Option<&Arc<Events>> {
        self.is_named().then_some(&self.registry.events)
    }

    /// Keeps the name taken for as long as this daemon runs, for a VM whose record cannot be read.
    pub fn leave_alone(self) {
        self.registry.entries.lock().unreadable.insert(self.name().clone());
        std::mem::forget(self);
    }

    pub(super) fn notices(&self) -> mpsc::UnboundedSender<Notice> {
        self.registry.notices.clone()
    }

    /// Sends a notice about the VM at this place, if users see that VM.
    pub(super) fn notify(&self, notice: impl FnOnce(Vm) -> Notice) {
        if self.is_named()
            && let Ok(vm) = self.registry.get(self.name())
        {
            // The receiver is gone only when the daemon exits.
            let _ = self.registry.notices.send(notice(vm));
        }
    }

    /// Lists `vm` at this place.
    pub(super) fn publish(&self, vm: &Vm) -> Result<()> {
        let mut entries = self.registry.entries.lock();
        if entries.is_closed {
            return Err(Error::ShuttingDown);
        }
        entries.places.insert(self.place.clone(), Some(vm.clone()));
        self.events().inspect(|events| events.note_listed(&vm.view()));
        Ok(())
    }

    /// Moves a named VM's folder among the unnamed ones, just before it is removed. The VM stays listed.
    /// If that fails, as it can on a full disk, the folder is removed where it is.
    pub(super) fn move_to_unnamed(&self, dir: &VmDir) {
        if self.is_named()
            && let Ok(name) = random_name("stopping", FOLDER_DIGITS)
        {
            let _ = dir.move_to(self.registry.folders.unnamed.join(name.as_str()));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // The lock keeps the next VM of this name from having its first event before this one.
        let mut entries = self.registry.entries.lock();
        if let Some((vm, events)) = entries.places.remove(&self.place).flatten().zip(self.events())
        {
            events.emit_vm(EventAction::Destroy, &vm.view(), &[]);
        }
    }
}
