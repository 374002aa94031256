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
use crate::machine::{Machine, Still};
use crate::memory::{Holder, Mark};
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
pub(crate) struct Captures {
    /// One capture at a time tidies and seals the disks.
    turn: Mutex<()>,
    kept: Mutex<Option<(String, Arc<Marks>)>>,
}

struct Marks {
    ram: Mark,
    disks: Vec<Mark>,
}

/// A capture that is being read. Dropping it lets a held machine go on.
pub(crate) struct Reading<'a> {
    _hold: Option<Still<'a>>,
    marks: Arc<Marks>,
    _holder: Holder,
}

impl Captures {
    pub fn snapshot<'a>(
        &self,
        machine: &'a Machine,
        order: CaptureRequest,
    ) -> Result<(Captured, Reading<'a>)> {
        let kept =
            self.kept.lock().clone().filter(|(label, _)| order.since.as_ref() == Some(label));
        let since = kept.as_ref().map(|(_, marks)| &**marks);
        let (sink, stream) = UnixStream::pair().context("make a socket")?;

        let _turn = self.begin(machine)?;
        machine.ram().settle_ahead()?;
        let (began, still) = (Instant::now(), machine.freeze()?);
        let (state, ram) = (still.save()?, machine.ram().settle()?);
        let (disks, disk_marks) = seal_disks(machine, order.overlays, since)?;
        let (mut pages, ram_mark) = ram.changes(since.map(|marks| &marks.ram));
        let freed = &pages & &ram.freed();
        pages -= &freed;
        let holder = ram.send(&pages, sink.as_fd())?;
        let hold = order.hold.then_some(still);
        let pause = began.elapsed();

        let (state, stream, is_incremental) = (state.encode(), Fd::new(stream), since.is_some());
        let marks = Arc::new(Marks { ram: ram_mark, disks: disk_marks });
        let captured = Captured { state, is_incremental, pages, stream, freed, disks, pause };
        Ok((captured, Reading { _hold: hold, marks, _holder: holder }))
    }

    /// Lets the next capture be relative to this one.
    pub fn keep(&self, label: String, reading: &Reading) {
        *self.kept.lock() = Some((label, reading.marks.clone()));
    }

    /// Calls `resumed` when the machine runs again. Also returns what is best dropped after the reply.
    pub fn fork(
        &self,
        machine: &Machine,
        overlays: Vec<Overlay>,
        resumed: impl FnOnce(),
    ) -> Result<(Forked, Option<Backing>)> {
        let fork_turn = machine.ram().turn_to_fork();
        let turn = self.begin(machine)?;
        let still = machine.freeze()?;
        let (state, ram) = (still.save()?, machine.ram().settle()?);
        let (disks, _) = seal_disks(machine, overlays, None)?;
        let sharing = ram.share(fork_turn)?;
        drop((still, ram, turn));
        resumed();
        let (memory, outdated) = sharing.finish()?;
        Ok((Forked { state: state.encode(), memory, disks }, outdated))
    }

    fn begin(&self, machine: &Machine) -> Result<MutexGuard<'_, ()>> {
        let turn = self.turn.lock();
        let mut disks = machine.devices.writable_disks.iter();
        disks.try_for_each(|disk| disk.tidy()).context("merge a disk's layers").map(|()| turn)
    }
}

fn seal_disks(
    machine: &Machine,
    overlays: Vec<Overlay>,
    since: Option<&Marks>,
) -> Result<(Vec<DiskChanges>, Vec<Mark>)> {
    let disks = &machine.devices.writable_disks;
    if overlays.len() != disks.len() {
        return Err(Error::Limit("a capture needs an overlay for each writable disk".to_owned()));
    }
    let sealed = disks.iter().zip(overlays).enumerate().map(|(index, (disk, overlay))| {
        disk.seal(overlay, since.map(|marks| &marks.disks[index])).context("seal a disk")
    });
    sealed.collect()
}
