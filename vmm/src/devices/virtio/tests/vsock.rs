//! Tests of the vsock device.

use std::io::{Read, Write};
use std::net::{Shutdown, UdpSocket};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{setsockopt, sockopt};
use zerocopy::FromBytes;

use super::super::vsock::packet::*;
use super::*;

fn start() -> Driver {
    Driver::start(VSOCK, 0, Vec::new(), None)
}

fn connect(driver: &Driver, greeting: &[u8]) -> UnixStream {
    let (ours, theirs) = UnixStream::pair().unwrap();
    driver.devices.connect(theirs.into(), 7, greeting.to_vec()).unwrap();
    ours
}

fn receive(driver: &mut Driver) -> (Header, Vec<u8>) {
    driver.submit(0, &[FromDevice(44), FromDevice(4096)]);
    let (_, bytes, len) = driver.take(0);
    let (header, data) = Header::read_from_prefix(&bytes[..len]).unwrap();
    (header, data.to_vec())
}

/// Answers on the connection of `request`, as a guest with a buffer of 10 bytes.
fn send(driver: &mut Driver, request: &Header, operation: u16, consumed: u32, data: &[u8]) {
    let header = Header {
        source_cid: request.target_cid,
        target_cid: request.source_cid,
        source_port: request.target_port,
        target_port: request.source_port,
        len: u32::try_from(data.len()).unwrap().into(),
        operation: operation.into(),
        flags: 3.into(),
        buffer_size: 10.into(),
        consumed: consumed.into(),
        ..*request
    };
    driver.submit(1, &[ToDevice(header.as_bytes()), ToDevice(data)]);
}

#[test]
fn a_stream_keeps_to_its_credit_and_each_direction_ends_by_itself() {
    let mut driver = start();
    let mut host = connect(&driver, b"hello ");
    host.write_all(b"wide world").and(host.shutdown(Shutdown::Write)).unwrap();
    let (request, _) = receive(&mut driver);
    assert_eq!((request.operation.get(), request.target_port.get()), (REQUEST, 7));
    send(&mut driver, &request, RESPONSE, 0, b"");
    assert_eq!([receive(&mut driver).1, receive(&mut driver).1], [&b"hello "[..], b"wide"]);
    send(&mut driver, &request, CREDIT_REQUEST, 0, b"");
    assert_eq!(receive(&mut driver).0.operation, CREDIT_UPDATE);
    send(&mut driver, &request, CREDIT_UPDATE, 10, b"");
    assert_eq!(receive(&mut driver).1, b" world");
    assert_eq!(receive(&mut driver).0.operation, SHUTDOWN);

    // More than the socket holds, and then a close that must not cut it short.
    (0..4).for_each(|_| send(&mut driver, &request, DATA, 16, &[5; 64 << 10]));
    send(&mut driver, &request, RESET, 16, b"");
    let mut answer = Vec::new();
    host.read_to_end(&mut answer).unwrap();
    assert!(answer == [5; 256 << 10]);
}

#[test]
fn a_guest_that_ignores_its_credit_or_calls_the_host_is_reset() {
    let mut driver = start();
    let _unread = connect(&driver, b"");
    let (request, _) = receive(&mut driver);
    send(&mut driver, &request, RESPONSE, 0, b"");
    (0..40).for_each(|_| send(&mut driver, &request, DATA, 0, &[5; 64 << 10]));
    assert_eq!(receive(&mut driver).0.operation, RESET);

    send(&mut driver, &Header { source_port: 22.into(), ..request }, REQUEST, 0, b"");
    let (reset, _) = receive(&mut driver);
    assert_eq!((reset.operation.get(), reset.source_port.get()), (RESET, 22));
}

#[test]
fn a_clone_resets_its_parents_connections_before_it_opens_one_on_a_new_port() {
    let mut parent = start();
    let mut host = connect(&parent, b"");
    let (old, _) = receive(&mut parent);
    send(&mut parent, &old, RESPONSE, 0, b"");

    // The guest has no buffer for the reset yet, so it must survive a second snapshot.
    let mut clone = parent.restore(Vec::new(), None).restore(Vec::new(), None);
    let _new = connect(&clone, b"");
    let [(reset, _), (request, _)] = [(); 2].map(|()| receive(&mut clone));
    assert_eq!((reset.operation.get(), reset.source_port), (RESET, old.source_port));
    assert!(request.operation == REQUEST && request.source_port > old.source_port);

    host.write_all(b"still").unwrap();
    assert_eq!(receive(&mut parent).1, b"still");
}

#[test]
fn with_hybrid_vsock_the_guest_connects_to_one_port_twice_and_the_host_is_told_its_port() {
    let (hybrid_vsock, connect_requests) = crate::HybridVsock::new(9).unwrap();
    let mut driver = Driver::start_with(
        VSOCK,
        0,
        Vec::new(),
        crate::Links { hybrid_vsock: Some(hybrid_vsock), ..Default::default() },
    );
    let mut host = connect(&driver, b"");
    let (request, _) = receive(&mut driver);
    send(&mut driver, &request, RESPONSE, 0, b"");
    let mut line = [0; 8];
    host.read_exact(&mut line).unwrap();
    assert_eq!((&line, request.target_cid.get()), (b"OK 1024\n", 9));

    let mut open = Vec::new();
    for (guest_port, is_taken) in [(70, true), (71, true), (72, false)] {
        let ports = Header { source_port: 52.into(), target_port: guest_port.into(), ..request };
        send(&mut driver, &ports, REQUEST, 0, b"");
        let (connect_request, (ours, theirs)) = (
            crate::ConnectRequest::receive(&connect_requests).unwrap(),
            UnixStream::pair().unwrap(),
        );
        driver.devices.complete_connect(connect_request, is_taken.then(|| theirs.into()));
        let expected = (52, if is_taken { RESPONSE } else { RESET });
        assert_eq!((connect_request.host_port, receive(&mut driver).0.operation.get()), expected);
        open.extend(is_taken.then_some((ports, ours)));
    }
    for (ports, mut ours) in open {
        send(&mut driver, &ports, DATA, 0, b"ping");
        ours.read_exact(&mut line[..4]).and(ours.write_all(b"pong")).unwrap();
        let (header, data) = receive(&mut driver);
        assert_eq!(
            (&line[..4], &data[..], header.target_port),
            (&b"ping"[..], &b"pong"[..], ports.target_port)
        );
    }
}

#[test]
fn a_long_stream_is_cut_to_the_guests_buffers_and_ends_after_its_last_byte() {
    let mut driver = start();
    let mut host = connect(&driver, b"");
    let (request, _) = receive(&mut driver);
    let response = Header {
        source_cid: request.target_cid,
        target_cid: request.source_cid,
        source_port: request.target_port,
        target_port: request.source_port,
        operation: RESPONSE.into(),
        ..request
    };
    driver.submit(1, &[ToDevice(response.as_bytes())]);
    let sent: Vec<u8> = (0..251).cycle().take(100_000).collect();
    host.write_all(&sent).and(host.shutdown(Shutdown::Write)).unwrap();

    let mut received = Vec::new();
    while received.len() < sent.len() {
        let (header, data) = receive(&mut driver);
        assert_eq!((header.operation.get(), header.len.get() as usize), (DATA, data.len()));
        received.extend(data);
    }
    assert!(received == sent);
    assert_eq!(receive(&mut driver).0.operation, SHUTDOWN);
}

#[test]
fn a_socket_that_fills_up_again_and_again_gets_every_byte_in_order() {
    let mut driver = start();
    let (mut host, theirs) = UnixStream::pair().unwrap();
    setsockopt(&theirs, sockopt::SndBuf, &4096).unwrap();
    driver.devices.connect(theirs.into(), 7, Vec::new()).unwrap();
    let (request, _) = receive(&mut driver);
    send(&mut driver, &request, RESPONSE, 0, b"");
    let sent: Vec<u8> = (0..251).cycle().take(150_000).collect();
    for _ in 0..3 {
        sent.chunks(50_000).for_each(|data| send(&mut driver, &request, DATA, 0, data));
        let mut received = vec![0; sent.len()];
        host.read_exact(&mut received).unwrap();
        assert!(received == sent);
    }
}

#[test]
fn only_a_users_connection_counts_as_a_client_and_the_count_is_read_while_frozen() {
    let mut driver = start();
    let _internal = connect(&driver, b"");
    receive(&mut driver);
    assert_eq!(driver.devices.clients(), crate::Clients::default());

    let (_ours, theirs) = UnixStream::pair().unwrap();
    driver.devices.connect_client(theirs.into(), 7, Vec::new()).unwrap();
    let (request, _) = receive(&mut driver);
    let frozen = driver.devices.freeze().unwrap();
    assert_eq!(driver.devices.clients(), crate::Clients { open: 1, events: 1 });
    drop(frozen);
    send(&mut driver, &request, RESET, 0, b"");
    receive(&mut driver);
    assert_eq!(driver.devices.clients(), crate::Clients { open: 0, events: 2 });
}

#[test]
fn a_guest_answers_only_a_udp_client_that_wrote_and_from_the_address_that_it_wrote_to() {
    let mut driver = start();
    let [published, client] = ["0.0.0.0:0", "127.0.0.1:0"].map(|it| UdpSocket::bind(it).unwrap());
    setsockopt(&published, sockopt::Ipv4PacketInfo, &true).unwrap();
    // A connected socket takes answers from this address alone.
    client.connect(("127.0.0.2", published.local_addr().unwrap().port())).unwrap();
    client.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    driver.devices.forward_datagrams(mvm_wire::Fd::new(published), 7, Vec::new()).unwrap();
    client.send(b"ping").unwrap();
    let (request, _) = receive(&mut driver);
    send(&mut driver, &request, RESPONSE, 0, b"");
    assert_eq!(receive(&mut driver).1, b"\x01\0\0\0\x04\0ping");

    send(&mut driver, &request, DATA, 10, b"\x02\0\0\0\x04\0lost\x01\0\0\0\x04\0pong");
    let mut answer = [0; 16];
    let len = client.recv(&mut answer).unwrap();
    assert_eq!(&answer[..len], b"pong");
    let (clients, [to_guest, _]) = (driver.devices.clients(), driver.devices.usage().network);
    assert!(clients.open == 0 && clients.events > 0 && to_guest.bytes == 4);
}
