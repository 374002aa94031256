//! Tests of the block device.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use mvm_wire::Fd;
use nix::sys::memfd::{MFdFlags, memfd_create};
use virtio_bindings::virtio_blk::*;

use super::*;
use crate::DiskFiles;
use crate::disk::Disk;
use crate::disk::tests::{disk, overlay};
use crate::memory::LazyMapper;

const PAGES: u32 = 256;
const BYTES: u64 = 1 << 20;

pub fn empty_disk() -> Disk {
    disk(PAGES, None, Some(overlay(PAGES)))
}

fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind), sector].as_bytes().to_vec()
}

fn status(driver: &mut Driver, kind: u32, sector: u64, data: &[u8]) -> u32 {
    driver.submit(0, &[ToDevice(&header(kind, sector)), ToDevice(data), FromDevice(1)]);
    driver.take(0).1[0].into()
}

#[test]
fn each_request_gets_its_status_however_its_descriptors_are_cut() {
    let mut driver = Driver::start(DISK, 0, vec![empty_disk()], None);
    let write = [header(VIRTIO_BLK_T_OUT, 7), vec![9; 5120]].concat();
    driver.submit(
        0,
        &[ToDevice(&write[..3]), ToDevice(&write[3..100]), ToDevice(&write[100..]), FromDevice(1)],
    );
    assert_eq!(driver.take(0).1, [0]);
    assert_eq!(status(&mut driver, VIRTIO_BLK_T_DISCARD, 0, [8u64, 8].as_bytes()), VIRTIO_BLK_S_OK);
    assert_eq!(status(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[]), VIRTIO_BLK_S_OK);
    driver.submit(0, &[ToDevice(&header(VIRTIO_BLK_T_IN, 6)), FromDevice(1), FromDevice(6144)]);
    let (_, bytes, written) = driver.take(0);
    assert!(
        written == 6145
            && bytes == [&[0; 512][..], &[9; 512], &[0; 4096], &[9; 512], &[0; 513]].concat()
    );

    for (sector, len) in [(BYTES / 512 - 1, 1024), (u64::MAX, 512), (0, 511)] {
        assert_eq!(
            status(&mut driver, VIRTIO_BLK_T_OUT, sector, &vec![1; len]),
            VIRTIO_BLK_S_IOERR
        );
    }
    assert_eq!(status(&mut driver, 99, 0, &[]), VIRTIO_BLK_S_UNSUPP);

    let read_only = disk(PAGES, Some(vm_memory::MmapRegion::new(1 << 20).unwrap()), None);
    let mut driver = Driver::start(DISK, 0, vec![read_only], None);
    assert_eq!(status(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 512]), VIRTIO_BLK_S_IOERR);
}

#[test]
fn a_flush_that_the_host_cannot_honour_fails() {
    let unsyncable = File::options().write(true).open("/dev/null").unwrap();
    let unsyncable = crate::Overlay { writable: Fd::new(unsyncable), ..overlay(PAGES) };
    let base = vm_memory::MmapRegion::new(1 << 20).ok();
    let mut driver = Driver::start(DISK, 0, vec![disk(PAGES, base, Some(unsyncable))], None);
    assert_eq!(status(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[]), VIRTIO_BLK_S_IOERR);
}

/// A driver whose disk has a base that no handler serves. Each read of the base blocks until the
/// mapper is dropped.
fn with_stalled_disk() -> (Driver, LazyMapper) {
    let base = File::from(memfd_create("base", MFdFlags::MFD_CLOEXEC).unwrap());
    base.write_all_at(&vec![7; 1 << 20], 0).unwrap();
    let (files, mut mapper) = (
        DiskFiles {
            pages: PAGES,
            base: Some(Fd::new(base)),
            inherited: Default::default(),
            overlay: Some(crate::Overlay { key: None, ..overlay(PAGES) }),
            index: None,
        },
        LazyMapper::prepared(),
    );
    (Driver::start(DISK, 0, vec![Disk::open(files, &mut mapper).unwrap()], None), mapper)
}

#[test]
fn a_read_from_before_a_reset_leaves_its_buffers_alone() {
    let (mut driver, mapper) = with_stalled_disk();
    let (request, buffer) = (2 << 20, 3 << 20);
    driver.memory().write_slice(&header(VIRTIO_BLK_T_IN, 8), GuestAddress(request)).unwrap();
    driver.offer_raw(0, &[(request, 16, false), (buffer, 4097, true)]);
    // This one is taken after it.
    assert_eq!(status(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 4096]), VIRTIO_BLK_S_OK);
    driver.initialise(0);
    driver.memory().write_slice(&[9; 4097], GuestAddress(buffer)).unwrap();
    drop(mapper);
    let _drained = driver.devices.freeze().unwrap();
    assert!(driver.read(buffer, 4097) == [9; 4097] && driver.waiting(0) == 0);
}

#[test]
fn a_slow_read_holds_up_no_other_request_and_a_capture_waits_for_a_deep_queue_of_them() {
    let (mut driver, mapper) = with_stalled_disk();
    let read = |driver: &mut Driver, page: u64| {
        driver.submit(0, &[ToDevice(&header(VIRTIO_BLK_T_IN, 8 * page)), FromDevice(4097)])
    };
    read(&mut driver, 1);
    assert_eq!(status(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 4096]), VIRTIO_BLK_S_OK);
    (2..=100).for_each(|page| _ = read(&mut driver, page));

    let (sender, answered_at_freeze) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            let _frozen = driver.devices.freeze().unwrap();
            sender.send(driver.waiting(0))
        });
        assert!(answered_at_freeze.recv_timeout(Duration::from_millis(200)).is_err());
        drop(mapper);
    });
    assert_eq!(answered_at_freeze.recv(), Ok(100));
    assert!((0..100).all(|_| driver.take(0).1 == [&[7; 4096][..], &[0]].concat()));
}

#[test]
fn a_limit_holds_requests_back_in_a_clone_too_until_it_is_lifted() {
    let [amount, period_ms, burst] = [1, 3_600_000, 2].map(|it: u64| it.try_into().unwrap());
    let operations = Some(crate::Rate { amount, period_ms, burst, bonus: 0 });
    let disks = vec![crate::Limit { operations, bytes: None }];
    let mut parent = Driver::start(DISK, 0, vec![empty_disk()], None);
    parent.devices.set_limits(&crate::RateLimits { disks, ..Default::default() });
    (0..5).for_each(|_| {
        _ = parent.submit(0, &[ToDevice(&header(VIRTIO_BLK_T_IN, 0)), FromDevice(513)])
    });
    let settles_at = |driver: &Driver, answered| {
        wait_until(|| driver.waiting(0) >= answered);
        let _drained = driver.devices.freeze().unwrap();
        assert_eq!(driver.waiting(0), answered);
    };
    settles_at(&parent, 2);
    let clone = parent.restore(vec![empty_disk()], None);
    settles_at(&clone, 4);
    clone.devices.set_limits(&Default::default());
    settles_at(&clone, 5);
}

#[test]
fn direct_and_copied_transfers_agree_and_a_capture_sees_the_direct_writes() {
    let plain = || crate::Overlay { key: None, ..overlay(PAGES) };
    let mut driver = Driver::start(DISK, 0, vec![disk(PAGES, None, Some(plain()))], None);
    let mut model = vec![0; 1 << 20];
    // A page, a transfer that is too large to run inline, and a part of a page.
    for (offset, len, seed) in [(8192, 4096, 1), (65536, 512 << 10, 2), (8704, 512, 3)] {
        let data: Vec<u8> = (seed..=255).cycle().take(len).collect();
        let (request, (start, rest)) =
            (header(VIRTIO_BLK_T_OUT, offset as u64 / 512), data.split_at(77));
        driver.submit(0, &[ToDevice(&request), ToDevice(start), ToDevice(rest), FromDevice(1)]);
        assert_eq!(driver.take(0).1, [0]);
        model[offset..][..len].copy_from_slice(&data);
    }
    for is_sealed in [false, true] {
        if is_sealed {
            let (changes, _) = driver.devices.writable_disks[0].seal(plain(), None).unwrap();
            assert_eq!(changes.layers[0].pages.len(), 1 + 128);
        }
        // The last range has written and unwritten pages.
        for (offset, len) in [(8192u32, 4096), (8704, 1024), (65536, 512 << 10), (4096, 128 << 10)]
        {
            let request = header(VIRTIO_BLK_T_IN, u64::from(offset) / 512);
            driver.submit(0, &[ToDevice(&request), FromDevice(100), FromDevice(len - 99)]);
            let (_, bytes, written) = driver.take(0);
            let expected = [&model[offset as usize..][..len as usize], &[0]].concat();
            assert!(written == expected.len() && bytes == expected, "{offset}");
        }
    }
}

#[test]
fn a_small_write_is_answered_before_its_notification_returns_unless_it_needs_the_base() {
    let (mut driver, mapper) = with_stalled_disk();
    driver
        .submit(0, &[ToDevice(&header(VIRTIO_BLK_T_OUT, 0)), ToDevice(&[1; 4096]), FromDevice(1)]);
    assert_eq!(driver.waiting(0), 1);
    driver.take(0);

    let (mut other, other_mapper) = with_stalled_disk();
    other.submit(0, &[ToDevice(&header(VIRTIO_BLK_T_OUT, 8)), ToDevice(&[1; 512]), FromDevice(1)]);
    assert_eq!(other.waiting(0), 0);
    drop((mapper, other_mapper));
    assert_eq!(other.take(0).1, [0]);
}

#[test]
fn a_small_write_from_memory_that_is_not_loaded_holds_up_neither_its_vcpu_nor_the_next_write() {
    let plain = crate::Overlay { key: None, ..overlay(PAGES) };
    let mut driver = Driver::start(DISK, 0, vec![disk(PAGES, None, Some(plain))], None);
    // The upper half of the RAM gets a base that no handler serves until the mapper is dropped.
    let (base, half) = (crate::memory::new_file("base").unwrap(), MEMORY / 2);
    base.set_len(MEMORY).and(base.write_all_at(&[7; 4096], half)).unwrap();
    let (lower, mut mapper) = (0..u32::try_from(half / 4096).unwrap(), LazyMapper::prepared());
    let backing = crate::Backing::stored(Fd::new(base), vec![lower.into()]);
    driver.vm.ram.restore(backing, &mut mapper, None, |error| panic!("{error}")).unwrap();

    let (request, status_byte) = (2 << 20, 3 << 20);
    driver.memory().write_slice(&header(VIRTIO_BLK_T_OUT, 8), GuestAddress(request)).unwrap();
    driver.offer_raw(0, &[(request, 16, false), (half, 4096, false), (status_byte, 1, true)]);
    assert_eq!(status(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 4096]), VIRTIO_BLK_S_OK);
    assert_eq!(driver.waiting(0), 0);
    drop(mapper);
    driver.take(0);
    driver.submit(0, &[ToDevice(&header(VIRTIO_BLK_T_IN, 0)), FromDevice(8193)]);
    assert!(driver.take(0).1 == [&[1; 4096][..], &[7; 4096], &[0]].concat());
}
