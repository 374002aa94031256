//! Fixes one instant of a running machine, for a snapshot or a fork.
//!
//! The machine stands still only while its state is saved, its written pages are found and its
//! disks' overlays are sealed. The pages are copied out afterwards.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mvm_wire::Fd;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::machine::{FrozenMachine, Machine};
use crate::memory::{HolderProcess, JournalMark};
use crate::{Backing, DiskChanges, Overlay, PageSet};

#[derive(Default, Serialize, Deserialize)]
pub struct CaptureRequest {
    /// The label that an earlier capture was kept under. If it was the last to be kept, this one
    /// has only what has changed since.
    pub since: Option<String>,
    /// Keeps the machine frozen until the capture is dropped.
    pub hold: bool,
    /// A new one for each writable disk.
    pub overlays: Vec<Overlay>,
}

#[derive(Serialize, Deserialize)]
pub struct Captured {
    /// An encoded [`crate::MachineState`].
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    /// Whether the changes are from `CaptureRequest::since`. If not, they are from the VM's stored
    /// bases, or from zero where it has none.
    pub is_incremental: bool,
    /// The pages of the RAM that may have changed.
    pub pages: PageSet,
    /// A stream of their bytes, in ascending order.
    pub stream: Fd,
    /// More pages that have changed: the guest has given them up, so they count as zero.
    pub freed: PageSet,
    /// One for each writable disk, in order.
    pub disks: Vec<DiskChanges>,
    pub pause: Duration,
}

/// What any number of clones can start from.
#[derive(Serialize, Deserialize)]
pub struct Forked {
    /// An encoded [`crate::MachineState`].
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
    pub memory: Backing,
    /// One for each writable disk, in order.
    pub disks: Vec<DiskChanges>,
}

#[derive(Default)]
pub(crate) struct CaptureState {
    /// One capture at a time tidies and seals the disks.
    exclusive: Mutex<()>,
    kept: Mutex<Option<(String, Arc<Marks>)>>,
}

struct Marks {
    ram: JournalMark,
    disks: Vec<JournalMark>,
}

/// A capture that is being read. Dropping it lets a held machine go on.
pub(crate) struct ActiveCapture<'a> {
    _hold: Option<FrozenMachine<'a>>,
    marks: Arc<Marks>,
    _holder: HolderProcess,
}

impl CaptureState {
    pub fn snapshot<'a>(
        &self,
        machine: &'a Machine,
        request: CaptureRequest,
    ) -> Result<(Captured, ActiveCapture<'a>)> {
        let kept =
            self.kept.lock().clone().filter(|(label, _)| request.since.as_ref() == Some(label));
        let since = kept.as_ref().map(|(_, marks)| &**marks);
        let (sink, stream) = UnixStream::pair().context("make a socket")?;

        let _exclusive = self.lock_and_compact(machine)?;
        machine.ram().prepare_capture()?;
        let (began, frozen) = (Instant::now(), machine.freeze()?);
        let (state, ram) = (frozen.save()?, machine.ram().capture()?);
        let (disks, disk_marks) = seal_disks(machine, request.overlays, since)?;
        let (mut pages, ram_mark) = ram.changes(since.map(|marks| &marks.ram));
        let freed = &pages & &ram.freed();
        pages -= &freed;
        let holder = ram.send(&pages, sink.as_fd())?;
        let hold = request.hold.then_some(frozen);
        let pause = began.elapsed();

        let (state, stream, is_incremental) = (state.encode(), Fd::new(stream), since.is_some());
        let marks = Arc::new(Marks { ram: ram_mark, disks: disk_marks });
        let captured = Captured { state, is_incremental, pages, stream, freed, disks, pause };
        Ok((captured, ActiveCapture { _hold: hold, marks, _holder: holder }))
    }

    /// Lets the next capture be relative to this one.
    pub fn keep(&self, label: String, active: &ActiveCapture) {
        *self.kept.lock() = Some((label, active.marks.clone()));
    }

    /// Calls `resumed` when the machine runs again. Also returns what is best dropped after the reply.
    pub fn fork(
        &self,
        machine: &Machine,
        overlays: Vec<Overlay>,
        resumed: impl FnOnce(),
    ) -> Result<(Forked, Option<Backing>)> {
        let fork_guard = machine.ram().lock_for_fork();
        let exclusive = self.lock_and_compact(machine)?;
        let frozen = machine.freeze()?;
        let (state, ram) = (frozen.save()?, machine.ram().capture()?);
        let (disks, _) = seal_disks(machine, overlays, None)?;
        let pending = ram.begin_fork(fork_guard)?;
        drop((frozen, ram, exclusive));
        resumed();
        let (memory, outdated) = pending.finish()?;
        Ok((Forked { state: state.encode(), memory, disks }, outdated))
    }

    fn lock_and_compact(&self, machine: &Machine) -> Result<MutexGuard<'_, ()>> {
        let exclusive = self.exclusive.lock();
        let mut disks = machine.devices.writable_disks.iter();
        disks
            .try_for_each(|disk| disk.compact())
            .context("merge a disk's layers")
            .map(|()| exclusive)
    }
}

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
