//! Joins a connection from the host to a TCP port in the guest.
//!
//! Servers trust a client on loopback: Redis's protected mode lets it in, as PostgreSQL's `trust`
//! rules do. So only a client on the host's loopback appears there. Any other client arrives on
//! [`REMOTE_PORT`], and appears at an address that is not the guest's own.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, fs, thread};

use mvm_wire::Channel;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};

use super::network::{self, REMOTE_V4, REMOTE_V6, RemotePath};
use crate::Context;
use crate::protocol::{Probe, REMOTE_PORT, Request, VERSION};
use mvm_wire::stream::MAX_DATA;

/// How many servers' bytes are still being passed to the host.
static SENDING: AtomicUsize = AtomicUsize::new(0);

pub(super) fn is_sending() -> bool {
    SENDING.load(SeqCst) > 0
}

/// Finds a server that listens on any address, or on either loopback address.
pub(super) fn connect(port: u16) -> io::Result<TcpStream> {
    let to = |address: IpAddr| TcpStream::connect((address, port));
    let stream = to(Ipv4Addr::LOCALHOST.into())
        .or_else(|first| to(Ipv6Addr::LOCALHOST.into()).map_err(|_| first));
    stream.context(format_args!("connect to port {port}"))
}

/// Finds a server that listens on all addresses, and none that listens on loopback alone.
fn connect_as_remote(port: u16) -> io::Result<TcpStream> {
    let over = |RemotePath { client, server }| -> nix::Result<TcpStream> {
        let family = if server.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let stream = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        // This lets the socket take an address that no interface has.
        socket::setsockopt(&stream, sockopt::IpTransparent, &true)?;
        // With these two, ports are chosen and reused as freely as on 127.0.0.1.
        socket::setsockopt(&stream, sockopt::IpBindAddressNoPort, &true)?;
        socket::setsockopt(&stream, sockopt::BindToDevice, &"lo".into())?;
        socket::bind(stream.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(client, 0)))?;
        socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(server, port)))?;
        Ok(stream.into())
    };
    let stream = over(REMOTE_V4).or_else(|first| over(REMOTE_V6).map_err(|_| first));
    stream.context(format_args!("connect to port {port}"))
}

/// Answers one request on [`REMOTE_PORT`].
pub(super) fn answer_remote(stream: UnixStream) {
    let host = Channel::new(stream, VERSION);
    // If the host or its client has gone, there is no one to tell.
    match host.receive() {
        Ok(Request::Connect { port }) => {
            let _ = connect_as_remote(port).and_then(|server| join(host.stream(), &server));
        }
        Ok(Request::Probe(Probe::Port(port))) => {
            let _ = match connect_as_remote(port) {
                Ok(_) => host.reply(&()),
                Err(error) => host.refuse_without_kind(&error),
            };
        }
        _ => drop(host.refuse_without_kind(&"this port only leads to TCP ports")),
    }
}

/// Serves [`REMOTE_PORT`] as a daemon, in a guest whose own agent is too old to. The process that
/// the host has started exits with 0 once the port is open.
pub(super) fn serve_remote_as_daemon() -> io::Result<std::convert::Infallible> {
    // The host has copied this program in for this one purpose.
    let _ = env::args_os().next().map(fs::remove_file);
    let listener = super::listen(REMOTE_PORT)?;
    network::add_remote_routes()?;
    nix::unistd::daemon(false, false).context("become a daemon")?;
    super::accept_all(&listener, answer_remote)
}

/// Joins a client on the host's loopback to a port.
pub(super) fn splice(host: &UnixStream, port: u16) -> io::Result<()> {
    join(host, &connect(port)?)
}

/// Each direction ends by itself, so a client may finish sending and still wait for its answer.
fn join(host: &UnixStream, server: &TcpStream) -> io::Result<()> {
    server.set_nodelay(true)?;
    let abort = |_| {
        let _ = (host.shutdown(Shutdown::Both), server.shutdown(Shutdown::Both));
    };
    thread::scope(|scope| {
        let inward = move || {
            copy(host, server).and_then(|()| server.shutdown(Shutdown::Write)).map_err(abort)
        };
        thread::Builder::new().spawn_scoped(scope, inward)?;
        SENDING.fetch_add(1, SeqCst);
        copy(server, host).and_then(|()| host.shutdown(Shutdown::Write)).unwrap_or_else(abort);
        SENDING.fetch_sub(1, SeqCst);
        Ok(())
    })
}

/// `io::copy` would try `splice`, which a vsock does not have.
fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; MAX_DATA];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(len) => to.write_all(&buffer[..len])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
