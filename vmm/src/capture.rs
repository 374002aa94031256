//! Captures one instant of a running machine, for a snapshot or a fork.
//!
//! The machine is frozen only while its state is saved, its written pages are found and its disks'
//! overlays are sealed. The pages are copied out afterwards, while the guest runs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvm_wire::Fd;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::machine::{FrozenMachine, Machine};
use crate::memory::{ForkCleanup, HolderProcess, JournalMark, PageStream};
use crate::{Backing, DiskChanges, Overlay, PageSet};

/// What the daemon asks for when it takes a snapshot.
#[derive(Default, Serialize, Deserialize)]
pub struct CaptureRequest {
    /// The label of an earlier capture. If that capture is the last one that was kept, this capture
    /// has only what has changed since.
    pub since: Option<String>,
    /// Keeps the machine frozen until the capture is dropped.
    pub hold: bool,
    /// A new, empty overlay for each writable disk. It takes the writes that follow the capture.
    pub overlays: Vec<Overlay>,
    /// Whether the caller reads pages from `Captured::frozen`.
    #[serde(default)]
    pub reads_frozen_base: bool,
}

/// The VMM's answer to a [`CaptureRequest`]: the machine's state, and what it has written.
#[derive(Serialize, Deserialize)]
pub struct Captured {
    /// An encoded [`crate::MachineState`].
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    /// Whether the changes are relative to `CaptureRequest::since`. If not, they are relative to
    /// the VM's stored bases, or to zeroes where it has none.
    pub is_incremental: bool,
    /// The pages of the RAM that may have changed.
    pub pages: PageSet,
    /// A booted VM's sealed memfd, and those of `pages` that the guest has not written since it was
    /// sealed. Each lies at its own offset. Reading them there needs no holder, and one copy less.
    #[serde(default)]
    pub frozen: Option<(Fd, PageSet)>,
    /// A socket that delivers the content of the other `pages`, in ascending order.
    pub stream: Fd,
    /// Changed pages that are not in `pages`. The guest has given them to the balloon, so they
    /// count as zeroes.
    pub freed: PageSet,
    /// The changes of each writable disk, in order.
    pub disks: Vec<DiskChanges>,
    /// How long the capture kept the guest from running.
    pub pause: Duration,
}

/// The VMM's answer to a fork: a state, memory and disks from which any number of children can
/// start.
#[derive(Serialize, Deserialize)]
pub struct Forked {
    /// An encoded [`crate::MachineState`].
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    pub memory: Backing,
    /// What each writable disk has over its base, in order.
    pub disks: Vec<DiskChanges>,
}

/// What the daemon asks for when it saves one disk of a running VM.
#[derive(Serialize, Deserialize)]
pub struct CheckpointRequest {
    /// The disk's position among the writable ones.
    pub disk: usize,
    /// A new, empty overlay for it.
    pub overlay: Overlay,
    /// A number by which a later request can refer to this checkpoint.
    pub id: u64,
    /// The checkpoint that the store has. If the VMM knows it, the answer has only what has changed
    /// since. Otherwise it has all that differs from the disk's base.
    pub since: Option<u64>,
}

/// What the VMM remembers between captures.
#[derive(Default)]
pub(crate) struct CaptureState {
    /// Held by the one capture that may compact and seal the disks.
    exclusive: Mutex<()>,
    /// The label and the marks of the last capture that was stored, for an incremental one to
    /// follow.
    kept: Mutex<Option<(String, Arc<Marks>)>>,
    /// The instants of the checkpoints that a request may still refer to, by disk and id.
    checkpoints: Mutex<BTreeMap<(usize, u64), JournalMark>>,
}

/// The instant of one capture, in the journals of the RAM and of each writable disk.
struct Marks {
    ram: JournalMark,
    disks: Vec<JournalMark>,
}

/// A capture whose pages the daemon is still reading. Dropping it thaws a machine that was held,
/// and waits for the holder process.
pub(crate) struct ActiveCapture<'a> {
    _hold: Option<FrozenMachine<'a>>,
    marks: Arc<Marks>,
    _holder: Option<HolderProcess>,
}

impl CaptureState {
    /// Captures the machine for a snapshot. Keep the second result until the pages have been read.
    pub fn snapshot<'a>(
        &self,
        machine: &'a Machine,
        request: CaptureRequest,
    ) -> Result<(Captured, ActiveCapture<'a>)> {
        let kept =
            self.kept.lock().clone().filter(|(label, _)| request.since.as_ref() == Some(label));
        let since = kept.as_ref().map(|(_, marks)| &**marks);

        let _exclusive = self.lock_and_compact(machine)?;
        machine.ram().prepare_capture()?;
        machine.ram().freeze_boot_memory()?;
        let in_frozen_base = |pages: &PageSet| {
            let (file, unchanged) =
                machine.ram().frozen_base().filter(|_| request.reads_frozen_base)?;
            Some((file, pages & &unchanged))
        };
        let streamed = |pages: &PageSet, frozen: &Option<(Fd, PageSet)>| match frozen {
            Some((_, in_file)) => pages - in_file,
            None => pages.clone(),
        };
        let known = machine.ram().known_changes(since.map(|marks| &marks.ram));
        let (mut sender, stream) =
            PageStream::open(streamed(&known, &in_frozen_base(&known)).len())?;
        let (began, paused) = (Instant::now(), machine.freeze()?);
        let (state, mut ram) = (paused.save()?, machine.ram().capture()?);
        ram.finish();
        let (disks, disk_marks) = seal_disks(machine, request.overlays, since)?;
        let (mut pages, ram_mark) = ram.changes(since.map(|marks| &marks.ram));
        let freed = &pages & &ram.freed();
        pages -= &freed;
        let frozen = in_frozen_base(&pages);
        sender.hold(&ram, &streamed(&pages, &frozen)).context("hold the memory")?;
        let hold = request.hold.then_some(paused);
        let pause = began.elapsed();

        let holder = sender.send()?;
        let (state, stream, is_incremental) = (state.encode(), Fd::new(stream), since.is_some());
        let marks = Arc::new(Marks { ram: ram_mark, disks: disk_marks });
        let captured =
            Captured { state, is_incremental, pages, frozen, stream, freed, disks, pause };
        Ok((captured, ActiveCapture { _hold: hold, marks, _holder: holder }))
    }

    /// Remembers a capture under `label`, so that the next one can be relative to it.
    pub fn keep(&self, label: String, active: &ActiveCapture) {
        *self.kept.lock() = Some((label, active.marks.clone()));
    }

    /// Captures the machine for a fork. It calls `share` as soon as the children can start, which
    /// is shortly before the machine runs again.
    pub fn fork(
        &self,
        machine: &Machine,
        overlays: Vec<Overlay>,
        share: impl FnOnce(Forked),
    ) -> Result<ForkCleanup> {
        let exclusive = self.lock_and_compact(machine)?;
        let frozen = machine.freeze()?;
        let (state, mut ram) = (frozen.save()?, machine.ram().capture()?);
        let (disks, _) = seal_disks(machine, overlays, None)?;
        let (memory, cleanup) = ram.fork()?;
        share(Forked { state: state.encode(), memory, disks });
        ram.finish();
        drop((frozen, exclusive));
        Ok(cleanup)
    }

    /// Fixes one instant of one disk, as a power cut would leave it if all writes had reached the disk.
    /// If nothing has changed, the guest is not stopped, and no checkpoint is made.
    pub fn checkpoint(&self, machine: &Machine, request: CheckpointRequest) -> Result<DiskChanges> {
        let CheckpointRequest { disk: number, overlay, id, since } = request;
        let disk = machine.devices.writable_disks.get(number);
        let disk = disk.ok_or_else(|| Error::Limit("the VM has no such disk".to_owned()))?;
        let (_exclusive, mut marks) = (self.exclusive.lock(), self.checkpoints.lock());
        marks.retain(|&(of, id), _| of != number || Some(id) == since);
        let since = since.and_then(|id| marks.get(&(number, id)));
        if !disk.has_changed_since(since) {
            return Ok(DiskChanges::default());
        }
        disk.compact_in_tiers().context("merge a disk's layers")?;
        let _frozen = machine.freeze()?;
        let (changes, mark) = disk.seal(overlay, since).context("seal a disk")?;
        marks.insert((number, id), mark);
        Ok(changes)
    }

    /// Does the part of a snapshot's work that needs no pause.
    pub fn prepare(&self, machine: &Machine) -> Result<()> {
        let _exclusive = self.lock_and_compact(machine)?;
        machine.ram().prepare_capture()
    }

    /// Waits until a fork has all its memory, excludes other captures, and merges the disks'
    /// surplus layers while the guest still runs.
    fn lock_and_compact(&self, machine: &Machine) -> Result<MutexGuard<'_, ()>> {
        machine.ram().wait_until_filled()?;
        let exclusive = self.exclusive.lock();
        let mut disks = machine.devices.writable_disks.iter();
        disks
            .try_for_each(|disk| disk.compact())
            .context("merge a disk's layers")
            .map(|()| exclusive)
    }
}

/// Seals each writable disk's top overlay, and returns its changes and a mark for this instant.
fn seal_disks(
    machine: &Machine,
    overlays: Vec<Overlay>,
    since: Option<&Marks>,
) -> Result<(Vec<DiskChanges>, Vec<JournalMark>)> {
    let disks = &machine.devices.writable_disks;
    if overlays.len() != disks.len() {
        return Err(Error::Limit("a capture needs an overlay for each writable disk".to_owned()));
    }
    let sealed = disks.iter().zip(overlays).enumerate().map(|(index, (disk, overlay))| {
        disk.seal(overlay, since.map(|marks| &marks.disks[index])).context("seal a disk")
    });
    sealed.collect()
}
