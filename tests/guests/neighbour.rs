//! A network with no route out, in which the test's host has one neighbour.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use nix::sched::{CloneFlags, setns, unshare};

use crate::support::*;

pub const DOWNLOAD: usize = 2 << 20;

pub struct Neighbour {
    /// The hash of what each client of port 3 has sent.
    pub uploads: Receiver<blake3::Hash>,
    /// The name in each DNS query.
    pub queries: Receiver<String>,
    namespace: File,
}

impl Neighbour {
    /// Calls `work` in the neighbour's network.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = &self.namespace;
        let inside = || {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }
}

pub fn ip(commands: &str) {
    commands.split("; ").for_each(|command| drop(run(Command::new("ip").args(command.split(' ')))));
}

/// Moves this thread, and all that it starts, to a host of its own at 203.0.113.1. Its one neighbour
/// has a public, a private and a link-local address. It resolves `private.test` to the private one, and
/// every other name to the public one.
///
/// There, port 1 says hello, port 2 sends `DOWNLOAD` bytes, and port 3 reports the hash of what it gets.
pub fn enter_network(host: &Host) -> Neighbour {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
    fs::write(host.path("resolv.conf"), "nameserver 10.9.0.2\n").unwrap();
    run(Command::new("mount").arg("--bind").arg(host.path("resolv.conf")).arg("/etc/resolv.conf"));
    let own = nix::unistd::gettid();
    let neighbour = thread::spawn(move || {
        let ((report, uploads), (note, queries)) = (mpsc::channel(), mpsc::channel());
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        ip(&format!("link add far type veth peer name near netns {own}; link set far up"));
        ip(
            "addr add 203.0.113.2/24 dev far; addr add 10.9.0.2/24 dev far; addr add 169.254.9.2/24 dev far",
        );
        serve("0.0.0.0:1", |mut socket| socket.write_all(b"hello"));
        serve("0.0.0.0:2", |mut socket| socket.write_all(&noise("download", DOWNLOAD)));
        serve("0.0.0.0:3", move |socket| {
            let hash = blake3::Hasher::new().update_reader(socket)?.finalize();
            report.send(hash).map_err(io::Error::other)
        });
        for address in ["10.9.0.2:53", "203.0.113.2:53"] {
            let (resolver, note) = (UdpSocket::bind(address).unwrap(), note.clone());
            thread::spawn(move || resolve(&resolver, &note));
        }
        Neighbour { uploads, queries, namespace: File::open("/proc/thread-self/ns/net").unwrap() }
    });
    let neighbour = neighbour.join().unwrap();
    ip("link set lo up; link set near up");
    ip(
        "addr add 203.0.113.1/24 dev near; addr add 10.9.0.1/24 dev near; addr add 169.254.9.1/24 dev near",
    );
    neighbour
}

pub fn serve(address: &str, answer: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) {
    let listener = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || answer(socket));
        }
    });
}

fn resolve(socket: &UdpSocket, queries: &Sender<String>) {
    const RECORD: &[u8] = b"\xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04";
    let mut query = [0; 512];
    while let Ok((len, client)) = socket.recv_from(&mut query) {
        let name = query[13..len].iter().take_while(|&&byte| byte != 0);
        let name = String::from_iter(name.map(|&byte| if byte < b' ' { '.' } else { byte.into() }));
        let address = if name == "private.test" { [10, 9, 0, 2] } else { [203, 0, 113, 2] };
        let wants_ipv4 = query[..len].ends_with(b"\0\x01\0\x01");
        let record = if wants_ipv4 { [RECORD, &address].concat() } else { Vec::new() };
        let counts = [0x81, 0x80, 0, 1, 0, wants_ipv4.into(), 0, 0, 0, 0];
        let _ = queries.send(name);
        socket.send_to(&[&query[..2], &counts, &query[12..len], &record].concat(), client).unwrap();
    }
}
