//! The devices under a mock driver. Linux drives them in the end-to-end tests.

mod balloon;
mod block;
mod net;
mod offloads;
mod vsock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use super::mock::driver::Part::{FromDevice, ToDevice};
use super::mock::driver::*;
use super::mock::fuzz::{Harness, Step};
use crate::layout;

/// Whether an interrupt has been raised on a line of the first 8259.
fn is_raised(driver: &Driver, irq: u32) -> bool {
    const REQUEST_REGISTER: usize = 9;
    let mut chip = kvm_bindings::kvm_irqchip::default();
    driver.vm.fd.get_irqchip(&mut chip).unwrap();
    chip.as_bytes()[REQUEST_REGISTER] >> irq & 1 == 1
}

#[test]
fn a_clone_serves_what_was_pending_and_raises_what_was_unacknowledged() {
    let mut parent = Driver::start(RNG, 0, Vec::new(), None);
    assert!(!is_raised(&parent.restore(Vec::new(), None), RNG.irq()));
    parent.submit(0, &[FromDevice(16)]);
    parent.take(0);
    assert!(is_raised(&parent.restore(Vec::new(), None), RNG.irq()));

    parent.set(VIRTIO_MMIO_INTERRUPT_ACK, 1);
    parent.offer(0, &[FromDevice(16)]);
    let [first, second] = [(); 2].map(|()| parent.restore(Vec::new(), None).take(0));
    assert!(first.2 == 16 && first.1 != [0; 16]);
    // The parent's own thread may have been quick enough to serve it for both.
    assert!(first != second || parent.waiting(0) == 1);
}

#[test]
fn an_interrupt_is_read_and_acknowledged_while_its_device_is_locked() {
    let mut driver = Driver::start(RNG, 0, Vec::new(), None);
    driver.submit(0, &[FromDevice(16)]);
    driver.take(0);
    let _locked = driver.devices.freeze().unwrap();
    driver.set(VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_CONFIG);
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_VRING);
    driver.set(VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 0);
}

#[test]
fn every_machine_has_a_generation_of_its_own() {
    let parent = Driver::start(RNG, 0, Vec::new(), None);
    let generation = |driver: &Driver| {
        let mut id = [0; 16];
        driver.devices.mmio.read(layout::GENERATION.into(), &mut id);
        id
    };
    assert_eq!(generation(&parent), generation(&parent));
    assert_ne!(generation(&parent), generation(&parent.restore(Vec::new(), None)));
}

#[test]
fn a_malformed_chain_stops_its_device_until_a_reset() {
    let mut driver = Driver::start(RNG, 0, Vec::new(), None);
    let [table, available, _] = rings(0).map(u64::from);
    let cases: [&dyn Fn(&mut Driver); 5] = [
        &|driver| _ = driver.offer_raw(0, &[(MEMORY - 8, 16, true)]),
        &|driver| _ = driver.offer_raw(0, &[(u64::MAX - 4, 16, true)]),
        // A loop, a head past the table, and more chains than the ring holds.
        &|driver| {
            driver.offer(0, &[FromDevice(1), FromDevice(1)]);
            driver.memory().write_obj(0u16, GuestAddress(table + 14)).unwrap();
        },
        &|driver| driver.memory().write_obj([1, SIZE], GuestAddress(available + 2)).unwrap(),
        &|driver| driver.memory().write_obj(SIZE + 1, GuestAddress(available + 2)).unwrap(),
    ];
    for (index, spoil) in cases.into_iter().enumerate() {
        spoil(&mut driver);
        driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
        assert_ne!(driver.get(VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET, 0, "{index}");
        assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_CONFIG);
        driver.initialise(0);
        driver.submit(0, &[FromDevice(8)]);
        assert_eq!(driver.take(0).2, 8);
        driver.initialise(0);
    }
}

fn random_step() -> impl Strategy<Value = Step> {
    let address =
        prop_oneof![4 => 1 << 20..2u64 << 20, 1 => MEMORY - 64..MEMORY + 64, 1 => any::<u64>()];
    let len = prop_oneof![4 => 0..100u32, 2 => 0..200_000u32, 1 => any::<u32>()];
    let byte = prop_oneof![3 => 0..12u8, 1 => any::<u8>()];
    let value = prop_oneof![0..20u32, any::<u32>()];
    prop_oneof![
        3 => (0..3u8, vec((address, len, any::<bool>()), 1..4)).prop_map(|(queue, chain)| Step::Chain(queue, chain)),
        3 => (0..3u8, vec(byte, 0..80), 0..2000u16).prop_map(|(queue, bytes, room)| Step::Request(queue, bytes, room)),
        3 => (0..0x48u8, value).prop_map(|(register, value)| Step::Register(register, value)),
        3 => (0x1000..0xd000u16, any::<u64>()).prop_map(|(address, value)| Step::Scribble(address, value)),
        1 => vec(any::<u8>(), 230..300).prop_map(Step::Dhcp),
        1 => prop_oneof![Just(Step::Connect), Just(Step::Negotiate), Just(Step::FromHost(vec![1; 99]))],
    ]
}

#[test]
fn no_device_panics_or_hangs_whatever_its_driver_does() {
    let config = Config {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    for slot in [RNG, VSOCK, NET, DISK, BALLOON] {
        let harness = parking_lot::Mutex::new(Harness::new(slot));
        proptest!(config.clone(), |(steps in vec(random_step(), 1..12))| harness.lock().play(steps));
    }
}
