//! Shares the RAM with a fork's children: the base as it is, and what was written over it as
//! layers.
//!
//! Each fork adds a layer with the pages that were written since the previous fork.

use std::fs::File;
use std::os::fd::AsFd;

use mvm_wire::Fd;
use parking_lot::MutexGuard;

use super::backing::{self, Base, PackedLayer};
use super::{Backing, CapturedRam, HolderProcess, JournalMark, PageSet, Ram};
use crate::error::{Context, Error, Result};

/// Up to this many pages are copied during the pause, which is quicker than starting a holder
/// process.
const MAX_COPIED_IN_PAUSE: u64 = 4096;

/// A backing that equals the RAM at the instant of `mark`. The next fork adds its layer to it.
pub(super) struct ForkPoint {
    pub backing: Backing,
    pub mark: JournalMark,
}

/// The lock that lets one fork run at a time. Take it before the machine is frozen, so that the
/// guest does not wait for an earlier fork.
pub(crate) struct ForkGuard<'a>(MutexGuard<'a, Option<ForkPoint>>);

/// A fork whose new layer a holder process may still be writing.
pub(crate) struct PendingFork<'a> {
    guard: ForkGuard<'a>,
    next: ForkPoint,
    holder: Option<HolderProcess>,
}

impl Ram {
    /// Waits until no other fork is under way.
    pub fn lock_for_fork(&self) -> ForkGuard<'_> {
        ForkGuard(self.last_fork.lock())
    }
}

impl CapturedRam<'_> {
    /// Starts to copy the pages that were written since the last fork into a new layer.
    pub fn begin_fork<'a>(&self, mut guard: ForkGuard<'a>) -> Result<PendingFork<'a>> {
        *guard.0 = guard.0.take().or_else(|| self.ram.state.lock().first_fork_point.take());
        let last = guard.0.as_ref().ok_or_else(|| Error::BadState("it has no base".to_owned()))?;
        let (mut pages, mark) = self.changes(Some(&last.mark));
        let (mut backing, mapping, mut holder) = (last.backing.clone(), &self.ram.mapping, None);
        backing.freed = self.freed();
        pages -= &backing.freed;
        backing.layers.iter_mut().for_each(|layer| layer.pages -= &backing.freed);
        merge_small_layers(&mut backing.layers, &mut pages);
        if !pages.is_empty() {
            let mut copy = || -> std::io::Result<File> {
                let file = backing::new_file("mvm-layer")?;
                if pages.len() > MAX_COPIED_IN_PAUSE {
                    holder = Some(HolderProcess::start(mapping, &pages, file.as_fd())?);
                } else {
                    mapping.gather(&pages)?.write_to(file.as_fd())?;
                }
                Ok(file)
            };
            let file = Fd::new(copy().context("copy the written pages")?);
            backing.layers.push(PackedLayer { file, stored: pages.clone(), pages });
        }
        Ok(PendingFork { guard, next: ForkPoint { backing, mark }, holder })
    }
}

impl PendingFork<'_> {
    /// Waits for the copy, seals the files, and returns the children's backing. Also returns the
    /// previous fork's backing, whose layers take a while to free.
    ///
    /// Drop the `CapturedRam` first. It may hold a writable mapping of a frozen base, which
    /// prevents sealing.
    pub fn finish(mut self) -> Result<(Backing, Option<Backing>)> {
        self.holder
            .iter_mut()
            .try_for_each(HolderProcess::wait)
            .context("copy the written pages")?;
        let backing = self.next.backing.clone();
        let frozen = match &backing.base {
            Base::Frozen(base) => Some(&base.file),
            Base::Stored(_) => None,
        };
        let mut files = backing.layers.iter().map(|layer| &layer.file).chain(frozen);
        files.try_for_each(backing::seal).context("seal the memory")?;
        Ok((backing, self.guard.0.replace(self.next).map(|last| last.backing)))
    }
}

/// Prepares `layers` for a new layer of `pages`. It takes those pages out of the old layers, and
/// moves the layers that are too small to keep into `pages`.
///
/// Each layer that stays is over twice the size of the next. So there are few layers, and a page is
/// seldom copied again.
fn merge_small_layers(layers: &mut Vec<PackedLayer>, pages: &mut PageSet) {
    layers.iter_mut().for_each(|layer| layer.pages -= pages);
    layers.retain(|layer| !layer.pages.is_empty());
    let kept = |layers: &[PackedLayer], new: u64| {
        let sizes: Vec<u64> = layers.iter().map(|layer| layer.pages.len()).chain([new]).collect();
        sizes.is_sorted_by(|older, newer| *older > 2 * newer)
    };
    while !kept(layers, pages.len())
        && let Some(layer) = layers.pop()
    {
        *pages |= &layer.pages;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_forks_leave_few_layers_that_hold_each_page_once() {
        let (file, mut layers) = (Fd::new(tempfile::tempfile().unwrap()), Vec::new());
        let mut copied = 0;
        for fork in 0..1000 {
            let mut pages = PageSet::from(fork * 10..fork * 10 + 15);
            merge_small_layers(&mut layers, &mut pages);
            copied += pages.len();
            layers.push(PackedLayer { file: file.clone(), stored: pages.clone(), pages });
            let held: u64 = layers.iter().map(|layer| layer.pages.len()).sum();
            assert!(layers.len() <= 10 && held == u64::from(fork * 10 + 15));
        }
        assert!(copied < 10 * 15_000, "{copied}");
    }
}
