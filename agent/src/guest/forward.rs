//! Joins a connection from the host to a TCP port in the guest.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use crate::Context;
use crate::stream::MAX_DATA;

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

/// Each direction ends by itself, so a client may finish sending and still wait for its answer.
pub(super) fn splice(host: &UnixStream, port: u16) -> io::Result<()> {
    let server = &connect(port)?;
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
