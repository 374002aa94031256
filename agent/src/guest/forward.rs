//! Forwards a vsock connection from the host to a TCP port in the guest, and serves the vsock port
//! for [remote clients](super::route).

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, fs, thread};

use mvm_wire::Channel;
use mvm_wire::stream::MAX_DATA;
use nix::errno::Errno;
use nix::sys::socket::{self, SockType, SockaddrStorage};

use super::route::Client;
use super::{datagrams, network};
use crate::Context;
use crate::protocol::{Probe, REMOTE_PORT, Request, VERSION};

/// How many connections are still copying a server's output to the host.
static ACTIVE_SENDERS: AtomicUsize = AtomicUsize::new(0);

/// Whether any server's output is still being copied to the host. The VM's exit waits for that.
pub(super) fn is_sending() -> bool {
    ACTIVE_SENDERS.load(SeqCst) > 0
}

/// Connects to a port, by the first route on which a server answers.
fn connect(port: u16, client: Client) -> io::Result<TcpStream> {
    let mut first_error = None;
    for route in client.routes() {
        let server = SockaddrStorage::from(SocketAddr::new(route.server, port));
        let stream = route.open(SockType::Stream);
        match stream.and_then(|it| socket::connect(it.as_raw_fd(), &server).map(|()| it)) {
            Ok(stream) => return Ok(stream.into()),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or(Errno::ENETUNREACH)).context(format_args!("connect to port {port}"))
}

/// Handles a request that leads to a port in the guest, and refuses any other.
pub(super) fn handle(request: &Request, host: &Channel, client: Client) -> io::Result<()> {
    // After `Connect` or `Datagrams`, the connection carries the client's data, so a failure is not sent
    // as a refusal.
    match *request {
        Request::Connect { port } => {
            drop(connect(port, client).and_then(|server| relay(host.stream(), &server)))
        }
        Request::Datagrams { port } => drop(datagrams::relay(host.stream(), port, client)),
        Request::Probe(Probe::Port(port)) => host.reply(&connect(port, client).map(drop)?)?,
        _ => return Err(io::Error::other("this port only leads to the guest's own ports")),
    }
    Ok(())
}

/// Handles one request on [`REMOTE_PORT`].
pub(super) fn handle_remote_connection(stream: UnixStream) {
    let host = Channel::new(stream, VERSION);
    let request = host.receive().map_err(io::Error::from);
    let handled = request.and_then(|request| handle(&request, &host, Client::Remote));
    // If the host has gone, there is no one to tell.
    let _ = handled.or_else(|error| host.refuse_without_kind(&error));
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
