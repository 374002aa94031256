//! Tests of the network device's offloads, on each kind of link. A datagram socket stands in for a
//! tap, since it too keeps frames apart.

use std::io::Read;
use std::os::unix::net::{UnixDatagram, UnixStream};

use etherparse::{IpHeaders, Ipv4Header, PacketBuilder};
use mvm_wire::Fd;
use virtio_bindings::virtio_net::*;

use super::net::framed;
use super::*;
use crate::Uplink;
use crate::parts::Parts;

const SENDING: u32 =
    1 << VIRTIO_NET_F_CSUM | 1 << VIRTIO_NET_F_HOST_TSO4 | 1 << VIRTIO_NET_F_HOST_TSO6;
const RECEIVING: u32 = 1 << VIRTIO_NET_F_GUEST_CSUM | 1 << VIRTIO_NET_F_GUEST_TSO4;
const PUBLIC: [u8; 4] = [203, 0, 113, 10];
const NONE: u32 = VIRTIO_NET_HDR_GSO_NONE;
const TCP_V4: u32 = VIRTIO_NET_HDR_GSO_TCPV4;
const TCP_V6: u32 = VIRTIO_NET_HDR_GSO_TCPV6;

/// A virtio header that asks for a checksum, and for segments unless `kind` is `NONE`.
fn header(kind: u32, segment_len: u16, checksum_start: u16, checksum_offset: u16) -> Vec<u8> {
    let words = [0, segment_len, checksum_start, checksum_offset, 0];
    [&[1, kind.try_into().unwrap()], words.as_bytes()].concat()
}

fn tap(kind: fn(Fd) -> Uplink) -> (Uplink, UnixDatagram) {
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    (kind(Fd::new(theirs)), ours)
}

fn next_datagram(tap: &UnixDatagram) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 17];
    let len = tap.recv(&mut bytes).unwrap();
    bytes[..len].to_vec()
}

fn assert_next_frame(network: &mut UnixStream, frame: &[u8]) {
    let mut bytes = vec![0; 4 + frame.len()];
    network.read_exact(&mut bytes).unwrap();
    assert!(bytes == framed(frame));
}

fn payload() -> Vec<u8> {
    (0..251).cycle().take(2501).collect()
}

/// The segments of a payload, as etherparse builds them. Without a `target`, they are IPv6. The
/// ids and the sequence numbers wrap around.
fn segments(target: Option<[u8; 4]>, payload: &[u8], len: usize) -> Vec<Vec<u8>> {
    let build = |(index, data): (usize, &[u8])| {
        let ethernet = PacketBuilder::ethernet2([2; 6], [4; 6]);
        let identification = u16::MAX.wrapping_add(index.try_into().unwrap());
        let ip = match target {
            Some(destination) => ethernet.ip(IpHeaders::Ipv4(
                Ipv4Header { identification, source: [9; 4], destination, ..Default::default() },
                Default::default(),
            )),
            None => ethernet.ipv6([5; 16], [6; 16], 64),
        };
        let sequence = (u32::MAX - 9).wrapping_add((index * len).try_into().unwrap());
        let tcp = ip.tcp(40000, 80, sequence, 1000).ack(7);
        let tcp = if index == 0 { tcp.cwr() } else { tcp };
        let tcp = if (index + 1) * len >= payload.len() { tcp.fin().psh() } else { tcp };
        let mut frame = Vec::new();
        tcp.write(&mut frame, data).unwrap();
        frame
    };
    payload.chunks(len).enumerate().map(build).collect()
}

fn whole(target: Option<[u8; 4]>) -> Vec<u8> {
    segments(target, &payload(), 60000).remove(0)
}

fn send(driver: &mut Driver, header: &[u8], frame: &[u8]) {
    let (start, rest) = frame.split_at(frame.len().min(21));
    driver.submit(1, &[ToDevice(&[header, start].concat()), ToDevice(rest)]);
    driver.take(1);
}

#[test]
fn a_large_packet_reaches_an_offloading_tap_whole_and_the_links_of_clones_in_segments() {
    let (uplink, offloading) = tap(Uplink::OffloadTap);
    let mut parent = Driver::start(NET, SENDING, Vec::new(), Some(uplink));
    let (v4, v6) = (header(TCP_V4, 1000, 34, 16), header(TCP_V6, 1000, 54, 16));
    send(&mut parent, &v4, &whole(Some(PUBLIC)));
    assert!(next_datagram(&offloading) == [v4.clone(), whole(Some(PUBLIC))].concat());
    assert_eq!(parent.devices.usage().network[1].operations, 3);

    let (uplink, plain) = tap(Uplink::Tap);
    let mut clone = parent.restore(Vec::new(), Some(uplink));
    for (header, target) in [(&v4, Some(PUBLIC)), (&v6, None)] {
        send(&mut clone, header, &whole(target));
        for expected in segments(target, &payload(), 1000) {
            assert_eq!(next_datagram(&plain), expected);
        }
    }

    let (uplink, mut network) = stream_uplink();
    let mut clone = parent.restore(Vec::new(), Some(uplink));
    send(&mut clone, &v4, &whole(Some([10, 0, 0, 1])));
    send(&mut clone, &v4, &whole(Some(PUBLIC)));
    for expected in segments(Some(PUBLIC), &payload(), 1000) {
        assert_next_frame(&mut network, &expected);
    }
    send(&mut parent.restore(Vec::new(), None), &v4, &whole(Some(PUBLIC)));
}

#[test]
fn the_device_goes_on_by_itself_after_it_has_sent_a_full_queue() {
    let [amount, period_ms, burst] = [1, 3_600_000, 1].map(|it: u64| it.try_into().unwrap());
    let operations = Some(crate::Rate { amount, period_ms, burst, bonus: 0 });
    let from_guest = crate::Limit { operations, bytes: None };
    let mut driver = Driver::start(NET, SENDING, Vec::new(), None);
    // The limit lets one frame pass, and holds the others back until the queue is full.
    driver.devices.set_limits(&crate::RateLimits { from_guest, ..Default::default() });
    (0..=SIZE).for_each(|_| _ = driver.submit(1, &[ToDevice(&[0; 72])]));
    assert_eq!(driver.waiting(1), 1);
    driver.devices.set_limits(&Default::default());
    wait_until(|| driver.waiting(1) == SIZE + 1);
    assert_eq!(driver.vm.net_notifier.read(), Ok(1));
}

#[test]
fn frames_that_follow_a_long_one_take_only_the_buffers_that_they_fill() {
    let (uplink, offloading) = tap(Uplink::OffloadTap);
    let features = RECEIVING | 1 << VIRTIO_NET_F_MRG_RXBUF;
    let mut driver = Driver::start(NET, features, Vec::new(), Some(uplink));
    // The last frames find too little room for the largest, and so are copied.
    (0..32).for_each(|_| _ = driver.submit(0, &[FromDevice(4096)]));
    for len in [20_000, 4084, 17_000, 30_000, 20_000, 20_000, 60] {
        let frame: Vec<u8> = (0..251).cycle().skip(len % 100).take(len).collect();
        offloading.send(&[&[0; 12], &frame[..]].concat()).unwrap();
        let chains = (12 + len).div_ceil(4096);
        let take = |_| {
            let (_, bytes, written) = driver.take(0);
            bytes[..written].to_vec()
        };
        let received: Vec<u8> = (0..chains).flat_map(take).collect();
        assert!(usize::from(received[10]) == chains && received[12..] == frame, "{len}");
    }
}

#[test]
fn a_limit_counts_every_segment_whatever_the_header_says_of_the_frame() {
    for (segment_len, checksum_start) in [(1000, 34), (1000, u16::MAX), (8, 34), (8, u16::MAX)] {
        let mut driver = Driver::start(NET, SENDING, Vec::new(), None);
        send(&mut driver, &header(TCP_V4, segment_len, checksum_start, 16), &whole(Some(PUBLIC)));
        let on_wire = segments(Some(PUBLIC), &payload(), segment_len.into());
        let charged = driver.devices.usage().network[1];
        assert_eq!(charged.operations, on_wire.len() as u64);
        assert!(charged.bytes >= on_wire.concat().len() as u64);
    }
}

#[test]
fn a_checksum_is_filled_in_before_the_filter_sees_the_frame() {
    let (uplink, mut network) = stream_uplink();
    let mut driver = Driver::start(NET, SENDING, Vec::new(), Some(uplink));
    // This "checksum" lands on the destination, and turns 203.0.113.10 into 10.0.113.10.
    let mut disguised = segments(Some(PUBLIC), &[0; 2], 2).remove(0);
    let sum = |bytes: &[u8]| {
        let words = bytes.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1]));
        words.sum::<u32>() % 0xffff
    };
    let filler = (0xffff + 0xf5ff - sum(&disguised[30..])) % 0xffff;
    disguised[54..].copy_from_slice(&filler.to_be_bytes()[2..]);
    send(&mut driver, &header(NONE, 0, 30, 0), &disguised);
    driver.submit(0, &[FromDevice(200)]);
    let refusal = driver.take(0).1;
    assert_eq!(refusal[12 + 14 + 20 + 8 + 16..][..4], [10, 0, 113, 10]);

    let (finished, mut partial) = (whole(Some(PUBLIC)), whole(Some(PUBLIC)));
    let tcp_len = u32::try_from(partial.len() - 34).unwrap();
    let pseudo_header = (sum(&partial[26..34]) + 6 + tcp_len) % 0xffff;
    partial[50..52].copy_from_slice(&pseudo_header.to_be_bytes()[2..]);
    send(&mut driver, &header(NONE, 0, 34, 16), &partial);
    assert_next_frame(&mut network, &finished);
}

#[test]
fn a_frame_that_asks_for_what_was_not_negotiated_or_does_not_fit_is_dropped() {
    let (frame, marker) = (whole(Some(PUBLIC)), [7; 60]);
    let (uplink, offloading) = tap(Uplink::OffloadTap);
    let features = SENDING & !(1 << VIRTIO_NET_F_HOST_TSO6);
    let mut driver = Driver::start(NET, features, Vec::new(), Some(uplink));
    for (kind, segment_len) in [(TCP_V6, 1000), (VIRTIO_NET_HDR_GSO_UDP, 1000), (TCP_V4, 0)] {
        send(&mut driver, &header(kind, segment_len, 34, 16), &frame);
    }
    // A driver without offloads gets none, whatever is in its header.
    driver.initialise(0);
    send(&mut driver, &header(TCP_V4, 1000, 34, 16), &marker);
    assert_eq!(next_datagram(&offloading), [&[0; 12][..], &marker].concat());

    let (uplink, plain) = tap(Uplink::Tap);
    let mut driver = Driver::start(NET, SENDING, Vec::new(), Some(uplink));
    for len in 0..=54 {
        send(&mut driver, &header(TCP_V4, 1000, 34, 16), &frame[..len]);
        send(&mut driver, &header(NONE, 0, 37, 16), &frame[..len]);
    }
    send(&mut driver, &[0; 12], &marker);
    assert_eq!(next_datagram(&plain), marker);
}

#[test]
fn only_a_guest_that_has_accepted_offloads_is_given_an_unfinished_frame() {
    let (frame, marker) = (whole(Some(PUBLIC)), [7; 60]);
    let unfinished = [header(TCP_V4, 1000, 34, 16), frame].concat();
    let verified = [&[2][..], &[0; 11], &marker].concat();
    let received = |features: u32, count: usize| {
        let (uplink, offloading) = tap(Uplink::OffloadTap);
        let mut driver = Driver::start(NET, features, Vec::new(), Some(uplink));
        offloading.send(&unfinished).and(offloading.send(&verified)).unwrap();
        let receive = |_| {
            driver.submit(0, &[FromDevice(5), FromDevice(4000)]);
            let (_, mut bytes, len) = driver.take(0);
            assert_eq!(std::mem::take(&mut bytes[10]), 1);
            bytes[..len].to_vec()
        };
        (0..count).map(receive).collect::<Vec<_>>()
    };
    assert!(received(RECEIVING, 2) == [unfinished.clone(), verified.clone()]);
    assert_eq!(received(0, 1), [[&[0; 12][..], &marker].concat()]);
}

#[test]
fn only_a_state_with_offloads_has_a_part_that_older_builds_refuse() {
    let has_part = |features| {
        let (driver, mut parts) =
            (Driver::start(NET, features, Vec::new(), None), Parts::default());
        driver.devices.freeze().unwrap().save_then(|| ()).0.push_to(&mut parts);
        parts.0.iter().any(|part| part.kind == "virtio-net-offloads")
    };
    assert_eq!(
        [1 << VIRTIO_NET_F_MRG_RXBUF, SENDING, RECEIVING].map(has_part),
        [false, true, true]
    );
}

#[test]
fn no_header_or_frame_makes_the_device_panic() {
    let config =
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let (uplink, network) = stream_uplink();
    drop(network);
    let driver = parking_lot::Mutex::new(Driver::start(NET, SENDING, Vec::new(), Some(uplink)));
    let changes = vec((0..90usize, any::<u8>()), 0..6);
    proptest!(config, |(is_v4 in any::<bool>(), len in 12..300usize, changes in changes)| {
        let header = header(if is_v4 { TCP_V4 } else { TCP_V6 }, 9, 34, 16);
        let mut packet = [header, whole(is_v4.then_some(PUBLIC))].concat();
        changes.into_iter().for_each(|(at, byte)| packet[at] = byte);
        send(&mut driver.lock(), &packet[..12], &packet[12..len]);
    });
}
