//! Gives the pages that a guest does not use back to the host.
//!
//! Dropping a page's private copy uncovers the backing's old bytes. Most guests do not care what a
//! free page holds, so captures treat such a page as zeroes until it is written again. A guest that
//! zeroes what it frees does rely on the content, so its pages are dropped only where the backing
//! holds zeroes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::fcntl::{FallocateFlags, fallocate};

use super::backing::Base;
use super::boot::BootMemory;
use super::{Backing, CapturedRam, PAGE_SIZE, PageSet, Ram, RamState};
use crate::error::{Context, Result};

/// A trim stops a booting guest only if it has at least this many new pages to examine.
const MIN_TRIMMED_PAGES: u64 = 1024;
/// How many pages a trim reads at a time.
const TRIM_BATCH: u32 = 16;

impl Ram {
    /// Frees pages that the guest has given up. A page that cannot be freed stays as it is, which
    /// costs only memory.
    pub fn free(&self, pages: &PageSet) {
        self.free_in(&mut self.state.lock(), pages);
    }

    /// Like `free`, for pages that hold zeroes and must go on reading as zeroes.
    pub fn free_zeroed(&self, pages: &PageSet) {
        let state = &mut *self.state.lock();
        self.free_in(state, &(pages - &state.nonzero_in_backing));
    }

    fn free_in(&self, state: &mut RamState, pages: &PageSet) {
        let pages = pages & &(0..self.mapping.pages()).into();
        if let Some(BootMemory { file, data }) = &mut state.boot {
            punch(file, &pages);
            *data -= &pages;
            return;
        }
        let pages = &pages - &state.pinned;
        pages.runs(u32::MAX).for_each(|run| drop(self.mapping.evict(run)));
        // Nothing would notice that a page of anonymous RAM is written again.
        if !state.is_anonymous {
            state.journal.record(&pages);
            state.freed |= &pages;
        }
    }

    /// Frees the pages that a guest has only zeroed since the last trim. It does nothing once the VM
    /// has been captured. `stop` must keep the guest and its devices from writing, until its result
    /// is dropped.
    ///
    /// While the guest `is_booting`, it gets huge pages if the host allows those for shared memory, so
    /// that zeroing 2 MiB takes one fault instead of 512. Afterwards they would only waste memory.
    pub fn trim_boot_memory<T>(
        &self,
        is_booting: bool,
        stop: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        let new_pages = {
            let state = self.state.lock();
            let Some(BootMemory { file, data }) = &state.boot else { return Ok(()) };
            // It fails on a kernel without transparent huge pages, which costs only time.
            let _ = self.mapping.use_huge_pages(is_booting);
            let mut pages = data.clone();
            pages.add_data_in(file).context("examine the memory")?;
            &pages - data
        };
        if new_pages.len() < MIN_TRIMMED_PAGES {
            return Ok(());
        }
        let _stopped = stop()?;
        let state = &mut *self.state.lock();
        let Some(BootMemory { file, data }) = &mut state.boot else { return Ok(()) };
        let (mut zeroed, mut buffer) =
            (PageSet::default(), vec![0; TRIM_BATCH as usize * PAGE_SIZE]);
        for run in new_pages.runs(TRIM_BATCH) {
            let bytes = &mut buffer[..run.bytes()];
            file.read_exact_at(bytes, run.offset() as u64).context("read the memory")?;
            for (number, page) in run.numbers().zip(bytes.chunks(PAGE_SIZE)) {
                let set = if page == [0; PAGE_SIZE] { &mut zeroed } else { &mut *data };
                set.insert(number..number + 1);
            }
        }
        punch(file, &zeroed);
        *data -= &zeroed;
        Ok(())
    }
}

/// Turns `pages` of a file into holes. A failure only leaves them allocated.
fn punch(file: &File, pages: &PageSet) {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    for run in pages.runs(u32::MAX) {
        let [offset, len] = [run.offset(), run.bytes()].map(|it| (it as u64).cast_signed());
        let _ = fallocate(file, mode, offset, len);
    }
}

impl Backing {
    /// The pages that may not read as zero once their private copy is dropped, in a RAM of `pages`.
    pub(super) fn data(&self, pages: u32) -> PageSet {
        let mut data = match &self.base {
            Base::Stored(_) => &PageSet::from(0..pages) - &self.holes.iter().copied().collect(),
            Base::Frozen(base) => base.pages.clone(),
        };
        self.layers.iter().for_each(|layer| data |= &layer.pages);
        data
    }
}

impl CapturedRam<'_> {
    /// The pages that the guest has given up. They count as changed, but must not be read: a holder
    /// process may find a hole of a stored base there.
    pub fn freed(&self) -> PageSet {
        self.ram.state.lock().freed.clone()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::MachineConfig;

    fn booted() -> Ram {
        let ram = Ram::new(MachineConfig::new(32 << 20, 1).unwrap()).unwrap();
        ram.map_boot_memfd().unwrap();
        ram
    }

    fn last_byte(page: u64) -> GuestAddress {
        GuestAddress(page * 4096 + 4095)
    }

    #[test]
    fn a_trim_frees_the_zeroed_pages_and_keeps_one_that_is_written_until_the_guest_stops() {
        let ram = booted();
        (0..4000)
            .for_each(|page| ram.guest().write_obj(u8::from(page == 7), last_byte(page)).unwrap());
        ram.trim_boot_memory(false, || Ok(ram.guest().write_obj(2u8, last_byte(9)))).unwrap();
        let file = ram.state.lock().boot.as_ref().unwrap().file.metadata().unwrap();
        // A host with huge pages for shmem keeps more than the two.
        assert!(file.blocks() * 512 <= 2 << 20);
        let read = |page| ram.guest().read_obj::<u8>(last_byte(page)).unwrap();
        assert_eq!([7, 8, 9].map(read), [1, 0, 2]);
    }

    #[test]
    fn a_zeroed_page_that_is_freed_does_not_uncover_the_base() {
        let ram = booted();
        ram.guest().write_obj(1u8, last_byte(7)).unwrap();
        drop(ram.capture().unwrap());
        [7, 5000].into_iter().for_each(|page| ram.guest().write_obj(0u8, last_byte(page)).unwrap());
        ram.free_zeroed(&(0..8192).into());
        assert_eq!(ram.guest().read_obj::<u8>(last_byte(7)).unwrap(), 0);
        let freed = ram.capture().unwrap().freed();
        assert!(freed.contains(5000) && !freed.contains(7));
    }
}
