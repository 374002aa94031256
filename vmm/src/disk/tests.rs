//! Tests of a layered disk, mostly against a plain array.

use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const PAGES: u32 = 24;
const SIZE: usize = PAGES as usize * PAGE_SIZE;

/// A new, empty overlay. Every other one is encrypted.
pub fn overlay(pages: u32) -> Overlay {
    thread_local!(static IS_ENCRYPTED: AtomicBool = const { AtomicBool::new(false) });
    let key = IS_ENCRYPTED
        .with(|it| it.fetch_not(Ordering::Relaxed))
        .then(|| OverlayKey::random().unwrap());
    static NEXT_ID: AtomicU32 = AtomicU32::new(2);
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(u64::from(pages) * PAGE).unwrap();
    Overlay {
        read_only: Fd::new(File::open(&file).unwrap()),
        writable: Fd::new(file.into_file()),
        key,
        id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
    }
}

pub fn disk(pages: u32, base: Option<MmapRegion>, overlay: Option<Overlay>) -> Disk {
    let files =
        DiskFiles { index: None, pages, base: None, inherited: DiskChanges::default(), overlay };
    Disk::over(base, files).unwrap()
}

fn fork_of(content: &[u8], inherited: DiskChanges) -> Disk {
    let base = MmapRegion::new(SIZE).unwrap();
    base.as_volatile_slice().copy_from(content);
    let files = DiskFiles {
        index: None,
        pages: PAGES,
        base: None,
        inherited,
        overlay: Some(overlay(PAGES)),
    };
    Disk::over(Some(base), files).unwrap()
}

fn over(content: &[u8]) -> Disk {
    fork_of(content, DiskChanges::default())
}

fn content(disk: &Disk) -> Vec<u8> {
    let mut bytes = vec![0xee; SIZE];
    disk.read(0, &mut bytes).unwrap();
    bytes
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn it_reads_as_a_plain_array_would_and_so_does_each_capture_ever_after(
        steps in vec((0..SIZE / 512, 0..20usize, any::<Option<u8>>(), any::<bool>()), 0..60),
    ) {
        let original: Vec<u8> = (1..=251).cycle().take(SIZE).collect();
        let (disk, mut model) = (over(&original), original.clone());
        let (mut captures, mut mark, mut at_mark) = (Vec::new(), None, original.clone());
        for (sector, count, fill, is_captured) in steps {
            let (start, end) = (sector * 512, SIZE.min((sector + count) * 512));
            if let Some(byte) = fill {
                model[start..end].fill(byte);
                disk.write(start as u64, &model[start..end]).unwrap();
            } else {
                let whole = start.next_multiple_of(PAGE_SIZE)..end / PAGE_SIZE * PAGE_SIZE;
                model.get_mut(whole).unwrap_or_default().fill(0);
                disk.discard(start as u64, (end - start) as u64).unwrap();
            }
            if is_captured {
                disk.compact().unwrap();
                let (all, _) = disk.seal(overlay(PAGES), None).unwrap();
                let (recent, next) = disk.seal(overlay(PAGES), mark.as_ref()).unwrap();
                assert!(all.layers.len() <= 8);
                captures.push((fork_of(&original, all), fork_of(&at_mark, recent), model.clone()));
                (mark, at_mark) = (Some(next), model.clone());
            }
            let mut seen = vec![0xee; SIZE - start];
            disk.read(start as u64, &mut seen).unwrap();
            assert!(seen == model[start..]);
        }
        for (full, incremental, expected) in captures {
            assert!(content(&full) == expected && content(&incremental) == expected);
        }
    }
}

#[test]
fn a_later_capture_has_only_the_later_writes() {
    let disk = over(&[1; SIZE]);
    disk.write(0, &[2; 8 * PAGE_SIZE]).unwrap();
    let (_, mark) = disk.seal(overlay(PAGES), None).unwrap();
    disk.write(PAGE, &[3; 512]).unwrap();
    let (changes, _) = disk.seal(overlay(PAGES), Some(&mark)).unwrap();
    let pages: Vec<_> = changes.layers.into_iter().map(|layer| layer.pages).collect();
    assert_eq!(pages, [(1..2).into()]);
}

#[test]
fn writes_to_the_sectors_of_one_page_at_once_all_stay() {
    for _ in 0..200 {
        let (disk, gate) = (over(&[0xff; SIZE]), std::sync::Barrier::new(4));
        std::thread::scope(|scope| {
            for sector in 0..4u8 {
                let (disk, gate) = (&disk, &gate);
                scope.spawn(move || {
                    gate.wait();
                    disk.write(u64::from(sector) * 512, &[sector; 512]).unwrap();
                });
            }
        });
        let mut page = [0; PAGE_SIZE];
        disk.read(0, &mut page).unwrap();
        let firsts: Vec<u8> = page.into_iter().step_by(512).collect();
        assert_eq!(firsts, [0, 1, 2, 3, 0xff, 0xff, 0xff, 0xff]);
    }
}

#[test]
fn nothing_past_the_end_is_touched() {
    let disk = over(&[1; SIZE]);
    for offset in [SIZE as u64 - 511, u64::MAX - 100] {
        assert!(disk.read(offset, &mut [0; 512]).is_err());
        assert!(disk.write(offset, &[0; 512]).is_err() && disk.discard(offset, 512).is_err());
    }
    assert!(disk.seal(overlay(PAGES), None).unwrap().0.layers.is_empty());
}

#[test]
fn an_encrypted_overlay_shows_neither_its_first_content_nor_equal_sectors() {
    use std::os::unix::fs::FileExt;
    let overlay = Overlay { key: OverlayKey::random().ok(), ..overlay(PAGES) };
    let file: File = overlay.writable.clone().into_owned().unwrap();
    file.write_all_at(&[7; PAGE_SIZE], 0).unwrap();
    let disk = disk(PAGES, None, Some(overlay));
    disk.write(PAGE, &[7; PAGE_SIZE]).unwrap();
    assert_eq!(content(&disk)[..=2 * PAGE_SIZE], [&[7; 2 * PAGE_SIZE][..], &[0]].concat());
    let mut raw = [0; 2 * PAGE_SIZE];
    file.read_exact_at(&mut raw, 0).unwrap();
    assert_eq!(raw.chunks(16).collect::<std::collections::HashSet<_>>().len(), raw.len() / 16);
}

#[test]
fn discarding_what_is_zero_already_changes_nothing() {
    let disk = disk(PAGES, None, Some(overlay(PAGES)));
    disk.write(PAGE, &[1; PAGE_SIZE]).unwrap();
    disk.discard(0, SIZE as u64).unwrap();
    let (changes, mark) = disk.seal(overlay(PAGES), None).unwrap();
    assert_eq!(changes.discarded, (1..2).into());
    disk.discard(0, SIZE as u64).unwrap();
    assert!(!disk.has_changed_since(Some(&mark)) && disk.has_changed_since(None));
}

#[test]
fn a_growing_disk_that_is_compacted_in_tiers_copies_each_page_a_few_times() {
    const SEALS: u32 = 200;
    let (disk, mut copied) = (disk(SEALS, None, Some(overlay(SEALS))), 0);
    for page in 0..SEALS {
        disk.write(u64::from(page) * PAGE, &[1; PAGE_SIZE]).unwrap();
        disk.compact_in_tiers().unwrap();
        let (all, _) = disk.seal(overlay(SEALS), None).unwrap();
        assert!(all.layers.len() <= MAX_SEALED);
        copied += all.layers.last().unwrap().pages.len() - 1;
    }
    // If only the smallest layer were merged, this would grow with the square of the seals.
    assert!(copied < 4 * u64::from(SEALS), "{copied}");
}
