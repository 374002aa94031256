//! Tests that a disk can be found again from its index, at any moment.

use std::collections::HashMap;
use std::fs::File;

use super::tests::overlay;
use super::*;

const PAGES: u32 = 24;
const BOOT_ID: [u8; 36] = [b'a'; 36];
/// What each page of the base holds.
const ORIGINAL: u8 = 0xbb;

/// A disk with an index, and all the overlays that it was ever given.
struct IndexedDisk {
    disk: Disk,
    index: DiskIndex,
    overlays: HashMap<u32, Overlay>,
}

fn open(inherited: DiskChanges, overlay: Overlay, index: Option<&File>) -> Disk {
    let base = MmapRegion::new(PAGES as usize * PAGE_SIZE).unwrap();
    base.as_volatile_slice().copy_from(&vec![ORIGINAL; base.size()]);
    let index = index.map(|file| Fd::new(file.try_clone().unwrap()));
    let files = DiskFiles { pages: PAGES, base: None, inherited, overlay: Some(overlay), index };
    Disk::over(Some(base), files).unwrap()
}

impl IndexedDisk {
    fn new() -> Self {
        let index = DiskIndex::create(tempfile::tempfile().unwrap(), &BOOT_ID).unwrap();
        let first = overlay(PAGES);
        let disk = open(DiskChanges::default(), first.clone(), Some(&index.0));
        Self { disk, index, overlays: [(first.id, first)].into() }
    }

    fn new_overlay(&mut self) -> Overlay {
        let new = overlay(PAGES);
        self.overlays.entry(new.id).or_insert(new).clone()
    }

    fn indexed_changes(&self) -> DiskChanges {
        let mut entries = self.index.read(PAGES).unwrap();
        let discarded = entries.remove(&DiskIndex::DISCARDED).unwrap_or_default();
        let layer = |(id, pages)| {
            let Overlay { read_only, key, .. } = self.overlays[&id].clone();
            DiskLayer { file: read_only, key, pages, id }
        };
        DiskChanges { layers: entries.into_iter().map(layer).collect(), discarded }
    }
}

fn page(disk: &Disk, number: u32) -> [u8; PAGE_SIZE] {
    let mut bytes = [0; PAGE_SIZE];
    disk.read(u64::from(number) * PAGE, &mut bytes).unwrap();
    bytes
}

#[test]
fn each_page_is_found_as_it_was_flushed_or_written_since() {
    for seed in 0..60 {
        let (mut random, mut indexed) = (fastrand::Rng::with_seed(seed), IndexedDisk::new());
        // For each page, the bytes that it has been filled with since the last flush, and at that
        // flush. `None` stands for a discard that is not flushed, after which it may hold anything.
        let mut allowed = vec![vec![Some(ORIGINAL)]; PAGES as usize];
        for _ in 0..120 {
            let first = random.u32(..PAGES);
            let pages = first..PAGES.min(first + random.u32(1..4));
            let (offset, len) = (u64::from(first) * PAGE, pages.len() * PAGE_SIZE);
            match random.u8(..12) {
                0..5 => {
                    let byte = random.u8(1..);
                    indexed.disk.write(offset, &vec![byte; len]).unwrap();
                    pages.for_each(|page| allowed[page as usize].push(Some(byte)));
                }
                5 => {
                    indexed.disk.discard(offset, len as u64).unwrap();
                    pages.for_each(|page| allowed[page as usize].extend([None, Some(0)]));
                }
                6..9 => {
                    let next = indexed.new_overlay();
                    indexed.disk.compact().and_then(|()| indexed.disk.seal(next, None)).unwrap();
                }
                9 | 10 => {
                    indexed.disk.flush().unwrap();
                    allowed.iter_mut().for_each(|values| drop(values.drain(..values.len() - 1)));
                }
                _ => {
                    // The VM ends cleanly, and is started again.
                    indexed.disk.flush().unwrap();
                    allowed.iter_mut().for_each(|values| drop(values.drain(..values.len() - 1)));
                    let (changes, top) = (indexed.indexed_changes(), indexed.new_overlay());
                    indexed.disk = open(changes, top, Some(&indexed.index.0));
                    assert!(indexed.disk.layers().unwrap().layer_count() <= MAX_SEALED);
                }
            }
            let found = open(indexed.indexed_changes(), overlay(PAGES), None);
            for (number, values) in (0..).zip(&allowed) {
                let bytes = page(&found, number);
                let fits = |value: &Option<u8>| value.is_none_or(|byte| bytes == [byte; PAGE_SIZE]);
                assert!(values.iter().any(fits), "seed {seed}, page {number}: {values:?}");
                assert!(Some(page(&indexed.disk, number)[0]) == *values.last().unwrap());
            }
        }
    }
}

#[test]
fn an_index_that_was_never_flushed_is_trusted_only_until_the_host_restarts() {
    let (indexed, next_boot) = (IndexedDisk::new(), [b'b'; 36]);
    assert!(
        indexed.index.is_whole(&BOOT_ID).unwrap() && !indexed.index.is_whole(&next_boot).unwrap()
    );
    indexed.disk.flush().unwrap();
    assert!(indexed.index.is_whole(&next_boot).unwrap());
    assert!(!DiskIndex(tempfile::tempfile().unwrap()).is_whole(&BOOT_ID).unwrap());
}
