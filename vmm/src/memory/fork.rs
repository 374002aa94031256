//! Shares the RAM with a fork's children: the base as it is, and what was written over it as
//! layers.
//!
//! Each fork adds a layer with the pages that were written since the previous fork.

use std::io;
use std::os::fd::AsFd;

use mvm_wire::Fd;

use super::layer::PackedLayer;
use super::layer_copy::{self, CopyState};
use super::mapping::Mapping;
use super::{
    Backing, CapturedRam, HolderProcess, JournalMark, MAX_COPIED_IN_PAUSE, PageSet, backing,
};
use crate::error::{Context, Error, Result};

/// A backing that equals the RAM at the instant of `mark`. The next fork adds its layer to it.
pub(super) struct ForkPoint {
    pub backing: Backing,
    pub mark: JournalMark,
}

/// What is left to do after a fork. Dropping it frees the previous fork's layers and waits for the
/// holder process, both of which take a while.
pub(crate) struct ForkCleanup {
    _outdated: Option<ForkPoint>,
    _holder: Option<HolderProcess>,
}

impl CapturedRam<'_> {
    /// Puts the pages that were written since the last fork into a new layer, and returns the
    /// children's backing. A holder process may still be copying that layer.
    pub fn fork(&self) -> Result<(Backing, ForkCleanup)> {
        let state = &mut *self.ram.state.lock();
        let last = state.fork_point.as_ref();
        let last = last.ok_or_else(|| Error::BadState("it has no base".to_owned()))?;
        let (mut backing, mut pages) =
            (last.backing.clone(), state.journal.since(Some(&last.mark)));
        backing.freed = state.freed.clone();
        pages -= &backing.freed;
        backing.layers.iter_mut().for_each(|layer| layer.pages -= &backing.freed);
        review_copies(&mut backing.layers, &mut pages).context("examine a layer")?;
        merge_small_layers(&mut backing.layers, &mut pages);

        let mut holder = None;
        if pages.len() > MAX_COPIED_IN_PAUSE {
            let started = layer_copy::start(&self.ram.mapping, pages);
            let (layer, process) = started.context("hold the written pages")?;
            holder = Some(process);
            backing.layers.push(layer);
        } else if !pages.is_empty() {
            let layer = copy_now(&self.ram.mapping, pages).context("copy the written pages")?;
            backing.layers.push(layer);
        }
        let next = ForkPoint { backing: backing.clone(), mark: state.journal.mark() };
        Ok((backing, ForkCleanup { _outdated: state.fork_point.replace(next), _holder: holder }))
    }
}

fn copy_now(mapping: &Mapping, pages: PageSet) -> io::Result<PackedLayer> {
    let file = backing::new_file("mvm-layer")?;
    mapping.gather(&pages)?.write_to(file.as_fd())?;
    backing::seal(&file)?;
    Ok(PackedLayer { file: Fd::new(file), stored: pages.clone(), pages, progress: None })
}

/// Notes which of the earlier layers are complete. The pages of a layer whose holder was killed
/// move to `pages`, since this VM still has them.
fn review_copies(layers: &mut [PackedLayer], pages: &mut PageSet) -> io::Result<()> {
    for layer in layers {
        match layer.progress.as_ref().map(|progress| progress.state()).transpose()? {
            Some(CopyState::Complete) => layer.progress = None,
            Some(CopyState::Abandoned) => *pages |= &layer.pages,
            Some(CopyState::UnderWay) | None => {}
        }
    }
    Ok(())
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
            layers.push(PackedLayer {
                file: file.clone(),
                stored: pages.clone(),
                pages,
                progress: None,
            });
            let held: u64 = layers.iter().map(|layer| layer.pages.len()).sum();
            assert!(layers.len() <= 10 && held == u64::from(fork * 10 + 15));
        }
        assert!(copied < 10 * 15_000, "{copied}");
    }
}
