//! Forwards a vsock connection from the host to a TCP port in the guest.
//!
//! Many servers trust clients on loopback: Redis's protected mode and PostgreSQL's `trust` rules
//! both do. So only a client on the host's loopback may appear on the guest's loopback. The host
//! sends any other client to [`REMOTE_PORT`], and the agent connects it from an address that is not
//! the guest's.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, fs, thread};

use mvm_wire::Channel;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};

use super::network::{self, REMOTE_V4, REMOTE_V6, RemoteAddresses};
use crate::Context;
use crate::protocol::{Probe, REMOTE_PORT, Request, VERSION};
use mvm_wire::stream::MAX_DATA;

/// How many connections are still copying a server's output to the host.
static ACTIVE_SENDERS: AtomicUsize = AtomicUsize::new(0);

/// Whether any server's output is still being copied to the host. The VM's exit waits for that.
pub(super) fn is_sending() -> bool {
    ACTIVE_SENDERS.load(SeqCst) > 0
}

/// Connects to a port as a local client, over IPv4 loopback or else IPv6 loopback.
pub(super) fn connect(port: u16) -> io::Result<TcpStream> {
    let to = |address: IpAddr| TcpStream::connect((address, port));
    let stream = to(Ipv4Addr::LOCALHOST.into())
        .or_else(|first| to(Ipv6Addr::LOCALHOST.into()).map_err(|_| first));
    stream.context(format_args!("connect to port {port}"))
}

/// Connects to a port as a remote client. This reaches a server that listens on all addresses, but
/// not one that listens only on loopback.
fn connect_as_remote(port: u16) -> io::Result<TcpStream> {
    let connect_over = |RemoteAddresses { client, server }| -> nix::Result<TcpStream> {
        let family = if server.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let stream = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        // This lets the socket take an address that no interface has.
        socket::setsockopt(&stream, sockopt::IpTransparent, &true)?;
        // With these two options, source ports are chosen and reused as freely as on 127.0.0.1.
        socket::setsockopt(&stream, sockopt::IpBindAddressNoPort, &true)?;
        socket::setsockopt(&stream, sockopt::BindToDevice, &"lo".into())?;
        socket::bind(stream.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(client, 0)))?;
        socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(server, port)))?;
        Ok(stream.into())
    };
    let stream =
        connect_over(REMOTE_V4).or_else(|first| connect_over(REMOTE_V6).map_err(|_| first));
    stream.context(format_args!("connect to port {port}"))
}

/// Handles one request on [`REMOTE_PORT`].
pub(super) fn handle_remote_connection(stream: UnixStream) {
    let host = Channel::new(stream, VERSION);
    // If the host or its client has gone, there is no one to tell.
    match host.receive() {
        Ok(Request::Connect { port }) => {
            let _ = connect_as_remote(port).and_then(|server| relay(host.stream(), &server));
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

/// Serves [`REMOTE_PORT`] from a background process, in a guest whose own agent is too old to do
/// so. The process that the host started exits with 0 once the port is open.
pub(super) fn serve_remote_in_background() -> io::Result<std::convert::Infallible> {
    // The host copied this program into the guest only to run it now, so delete the file.
    let _ = env::args_os().next().map(fs::remove_file);
    let listener = super::listen(REMOTE_PORT)?;
    network::add_remote_routes()?;
    nix::unistd::daemon(false, false).context("become a daemon")?;
    super::accept_all(&listener, handle_remote_connection)
}

/// Forwards the connection of a client on the host's loopback to a port in the guest.
pub(super) fn forward_local(host: &UnixStream, port: u16) -> io::Result<()> {
    relay(host, &connect(port)?)
}

/// Copies bytes in both directions until both have ended. Each direction is shut down separately,
/// so a client can finish sending and still wait for its answer.
fn relay(host: &UnixStream, server: &TcpStream) -> io::Result<()> {
    server.set_nodelay(true)?;
    let abort = |_| {
        let _ = (host.shutdown(Shutdown::Both), server.shutdown(Shutdown::Both));
    };
    thread::scope(|scope| {
        let to_server = move || {
            copy(host, server).and_then(|()| server.shutdown(Shutdown::Write)).map_err(abort)
        };
        thread::Builder::new().spawn_scoped(scope, to_server)?;
        ACTIVE_SENDERS.fetch_add(1, SeqCst);
        copy(server, host).and_then(|()| host.shutdown(Shutdown::Write)).unwrap_or_else(abort);
        ACTIVE_SENDERS.fetch_sub(1, SeqCst);
        Ok(())
    })
}

/// Copies until the end of the input. `io::copy` would try `splice`, which vsock does not support.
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
