//! Guests without an agent, reached over their network device. The guest is `fixtures/kernels/server`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use serde_json::Value;

use crate::support::*;

/// Boots the guest as `vm`. `id` is the first word of each of its answers.
fn boot(host: &Host, id: usize, flags: &str) -> Value {
    let guest = format!("--kernel '{}' --cmdline server.id={id} --memory 16", server_guest());
    host.json(&format!("run -d --name vm {guest} --ready-port 8080 --ready-timeout 240 {flags}"))
}

/// Makes the snapshot `s` of a guest that has answered nothing.
pub fn snapshot_server(host: &Host, id: usize) {
    boot(host, id, "");
    host.ok("snapshot create vm s --stop");
}

fn published(vm: &Value) -> SocketAddr {
    ([127, 0, 0, 1], vm["ports"][0].number("host").try_into().unwrap()).into()
}

fn get(address: SocketAddr) -> String {
    Connection::open(address).get("/").body
}

#[test]
fn it_serves_when_booted_as_a_clone_after_a_sleep_and_from_a_pool() {
    needs_kvm!();
    let host = Host::new();
    let address = published(&boot(&host, 7, "-p 0:8080"));
    let mut open = Connection::open(address);
    assert_eq!(open.get("/").body, "7 1 0");
    host.ok("snapshot create vm s");
    assert_eq!(open.get("/").body, "7 2 0");

    for line in ["snapshot restore s --name clone --net out", "fork vm --name child"] {
        let address = published(&host.json(&format!("{line} -p 0:8080")));
        assert_eq!(get(address), if line.starts_with("fork") { "7 3 0" } else { "7 2 0" });
    }
    drop(open);
    host.ok("sleep vm");
    assert_eq!(get(address), "7 3 0");

    host.ok("snapshot record s --http 8080/");
    host.ok("pool create p --snapshot s --size 1 --http 8080/ --wait");
    assert_eq!(get(published(&host.json("pool take p -p 0:8080"))), "7 3 0");
    let service = host.ok("service create web --snapshot s --port 8080 --listen 0");
    assert_eq!(get(service.trim().parse().unwrap()), "7 2 0");
}

#[test]
fn many_connections_carry_every_byte_in_both_directions() {
    needs_kvm!();
    let host = Host::new();
    let address = published(&boot(&host, 1, "-p 0:8080"));
    let len = lab_or(200_000, 2_000_000);
    let exchange = |number: usize| {
        let (body, mut connection) = (noise(&number.to_string(), len), Connection::open(address));
        let sum: u64 = body.iter().map(|&byte| u64::from(byte)).sum();
        connection.begin("POST /", &[&format!("Content-Length: {len}")]).send(body);
        assert!(connection.reply().body.ends_with(&format!(" {sum}")));
        // The end of the client's stream does not cut the response short.
        connection.begin(&format!("GET /zeros/{len}"), &[]);
        connection.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        assert!(connection.reply().body == "\0".repeat(len));
        assert_eq!(connection.line().unwrap(), "");
    };
    thread::scope(|scope| (0..8).for_each(|number| drop(scope.spawn(move || exchange(number)))));
    // That is more than the guest has room for, unless each is closed there.
    (0..300).for_each(|count| assert_eq!(get(address), format!("1 {} 0", 17 + count)));
}

#[test]
fn a_clone_is_told_that_its_parents_connections_have_ended() {
    needs_kvm!();
    let host = Host::new();
    let address = published(&boot(&host, 1, "-p 0:8080"));
    // The guest has room for 256.
    let open = |address| {
        // The resets go ahead of this request.
        get(address);
        let mut connections = Vec::from_iter((0..200).map(|_| Connection::open(address)));
        connections.iter_mut().for_each(|it| assert_eq!(it.get("/").status, 200));
        connections
    };
    let _parents = open(address);
    host.ok("snapshot create vm s");
    open(published(&host.json("snapshot restore s -p 0:8080")));
}

#[test]
fn a_port_that_cannot_work_is_refused() {
    needs_kvm!();
    let host = Host::new();
    let address = published(&boot(&host, 1, "-p 0:81"));
    let mut client = TcpStream::connect(address).unwrap();
    let _ = client.write_all(b"GET / HTTP/1.1\r\n\r\n");
    assert!(!client.read(&mut [0]).is_ok_and(|len| len > 0));
    for (flags, cause) in [
        ("--ready-port 81 --ready-timeout 0.5", "nothing listened on port 81"),
        ("-p 0:53/udp", "a UDP port needs a VM that runs an image"),
        ("--tap absent0 -p 0:80", "need --ip and --gateway"),
    ] {
        let line = format!("run -d --kernel '{}' --memory 16 {flags}", server_guest());
        assert_has(&host.fails(&line), cause);
    }
    assert_eq!(host.names("ps"), ["vm"]);
}

mod long {
    use super::*;

    #[test]
    fn a_client_that_has_ended_its_stream_may_take_long_to_read_the_rest() {
        needs_kvm!();
        let host = Host::new();
        let address = published(&boot(&host, 1, "-p 0:8080"));
        // For one of these lengths, the host's sockets are full when the guest ends its stream.
        let lengths = (0..lab_or(4, 100)).map(|step| 50_000 + step * 50_000);
        let clients = Vec::from_iter(lengths.map(|len| {
            let mut client = Connection::open(address);
            client.begin(&format!("GET /zeros/{len}"), &[]);
            client.0.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
            (client, len)
        }));
        // That is longer than TIME-WAIT in the VMM.
        thread::sleep(std::time::Duration::from_secs(15));
        clients.into_iter().for_each(|(mut it, len)| assert_eq!(it.reply().body.len(), len));
    }
}
