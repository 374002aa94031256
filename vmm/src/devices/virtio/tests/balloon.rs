//! Tests of the balloon.

use super::*;
use crate::PageSet;

const PAGE_POISON: u32 = 1 << 4;
const REPORTING: u32 = 1 << 5;

fn numbers(pages: &PageSet) -> Vec<u32> {
    pages.runs(1).map(|run| run.first).collect()
}

#[test]
fn a_page_that_is_given_up_counts_as_zero_until_it_is_written_again() {
    let mut driver = Driver::start(BALLOON, REPORTING, Vec::new(), None);
    let write = |driver: &Driver, page: u64| {
        driver.memory().write_obj(7u8, GuestAddress(page * 4096)).unwrap();
    };
    let freed = |driver: &Driver| numbers(&driver.vm.ram.capture().unwrap().freed());
    (1000..1010).for_each(|page| write(&driver, page));
    let (_, mark) = driver.vm.ram.capture().unwrap().changes(None);

    driver.submit(0, &[ToDevice([1000, 1002, 5000, u32::MAX].as_bytes())]);
    driver.offer_raw(2, &[(1004 * 4096 + 1, 3 * 4096, true)]);
    driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 2);
    assert_eq!([driver.waiting(0), driver.waiting(2)], [1, 1]);
    assert_eq!(freed(&driver), [1000, 1002, 1005, 1006]);
    let changed = driver.vm.ram.capture().unwrap().changes(Some(&mark)).0;
    assert!([1000, 1002, 1005, 1006].iter().all(|&page| changed.contains(page)));

    write(&driver, 1005);
    assert_eq!(freed(&driver), [1000, 1002, 1006]);
    let first_bytes: Vec<u8> = (1000..1008).map(|page| driver.read(page * 4096, 1)[0]).collect();
    assert_eq!(first_bytes, [0, 7, 0, 7, 7, 7, 0, 7]);
}

#[test]
fn a_reported_page_keeps_its_poison_and_the_saved_state_says_that_it_must() {
    let mut driver = Driver::start(BALLOON, REPORTING | PAGE_POISON, Vec::new(), None);
    for (page, poison) in [(1000, 0), (1002, 0xaa)] {
        driver.memory().write_slice(&[poison; 4096], GuestAddress(page * 4096)).unwrap();
    }
    driver.offer_raw(2, &[(1000 * 4096, 4096, true), (1002 * 4096, 4096, true)]);
    driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 2);
    assert_eq!(numbers(&driver.vm.ram.capture().unwrap().freed()), [1000]);
    assert_eq!(driver.read(1002 * 4096, 4096), [0xaa; 4096]);

    let mut parts = crate::parts::Parts::default();
    driver.devices.freeze().unwrap().save_then(|| ()).0.push_to(&mut parts);
    assert!(parts.0.iter().any(|part| part.kind == "virtio-balloon-poison"));
    crate::devices::DevicesState::take_from(&mut parts).unwrap();
    assert!(parts.0.is_empty());
}

#[test]
fn a_new_size_is_announced_and_a_clone_keeps_it() {
    let driver = Driver::start(BALLOON, 0, Vec::new(), None);
    driver.devices.set_balloon(77).unwrap();
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_CONFIG);
    assert_eq!(driver.restore(Vec::new(), None).get(VIRTIO_MMIO_CONFIG), 77);
}
