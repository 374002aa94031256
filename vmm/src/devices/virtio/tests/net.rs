//! Tests of the network device.

use std::io::{Read, Write};

use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::*;

pub fn framed(frame: &[u8]) -> Vec<u8> {
    [&frame.len().to_be_bytes()[4..], frame].concat()
}

#[test]
fn a_large_frame_waits_for_enough_buffers_and_arrives_whole() {
    let (uplink, mut network) = stream_uplink();
    let mut driver = Driver::start(NET, 1 << VIRTIO_NET_F_MRG_RXBUF, Vec::new(), Some(uplink));
    let frame: Vec<u8> = (0..=255).cycle().take(4000).collect();
    network.write_all(&framed(&frame)).unwrap();
    (0..2).for_each(|_| _ = driver.submit(0, &[FromDevice(1500)]));
    assert_eq!(driver.waiting(0), 0);
    driver.submit(0, &[FromDevice(1500)]);
    assert_eq!(driver.waiting(0), 3);
    let received: Vec<u8> = (0..3)
        .map(|_| driver.take(0))
        .flat_map(|(_, bytes, len)| bytes.into_iter().take(len))
        .collect();
    assert!(received[10..12] == [3, 0] && received[12..] == frame);
}

#[test]
fn frames_that_a_full_link_held_back_go_out_in_order_from_the_parent_and_from_a_clone() {
    let (uplink, mut network) = stream_uplink();
    let mut parent = Driver::start(NET, 0, Vec::new(), Some(uplink));
    let arp = |number: u8| [&[0; 12][..], &[8, 6], &[number; 9000]].concat();
    (0..100).for_each(|number| _ = parent.submit(1, &[ToDevice(&[0; 12]), ToDevice(&arp(number))]));
    let taken = u8::try_from(parent.waiting(1)).unwrap();
    assert!(taken < 100, "the link was not filled");

    let (uplink, mut other_network) = stream_uplink();
    let _clone = parent.restore(Vec::new(), Some(uplink));
    for (network, first) in [(&mut other_network, taken), (&mut network, 0)] {
        for number in first..100 {
            let mut bytes = vec![0; 4 + 9014];
            network.read_exact(&mut bytes).unwrap();
            assert!(bytes == framed(&arp(number)));
        }
    }
}

#[test]
fn a_frame_in_several_buffers_interrupts_only_if_one_of_them_is_the_awaited_one() {
    let (uplink, mut network) = stream_uplink();
    let features = 1 << VIRTIO_NET_F_MRG_RXBUF | 1 << VIRTIO_RING_F_EVENT_IDX;
    let mut driver = Driver::start(NET, features, Vec::new(), Some(uplink));
    let used_event = GuestAddress(u64::from(rings(0)[1]) + 4 + 2 * u64::from(SIZE));
    // The frames take the entries 0 to 2, 3 to 5, and so on.
    for (awaited, interrupts) in [(0u16, 1), (2, 0), (7, 1), (11, 1), (15, 0)] {
        driver.memory().write_obj(awaited, used_event).unwrap();
        (0..3).for_each(|_| _ = driver.submit(0, &[FromDevice(1500)]));
        network.write_all(&framed(&[1; 4000])).unwrap();
        (0..3).for_each(|_| _ = driver.take(0));
        let _idle = driver.devices.freeze().unwrap();
        assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), interrupts, "{awaited}");
        driver.set(VIRTIO_MMIO_INTERRUPT_ACK, 1);
    }
}

#[test]
fn only_ipv4_unicast_frames_count_as_the_events_of_clients() {
    let (uplink, mut network) = stream_uplink();
    let mut driver = Driver::start(NET, 0, Vec::new(), Some(uplink));
    for (destination, kind, events) in [(6, [8, 6], 0), (255, [8, 0], 0), (6, [8, 0], 2)] {
        let frame = [&[destination; 12][..], &kind, &[0; 50]].concat();
        network.write_all(&framed(&frame)).unwrap();
        driver.submit(0, &[FromDevice(1500)]);
        driver.take(0);
        driver.submit(1, &[ToDevice(&[0; 12]), ToDevice(&frame[..5]), ToDevice(&frame[5..])]);
        driver.take(1);
        assert_eq!(driver.devices.clients().events, events);
    }
}
