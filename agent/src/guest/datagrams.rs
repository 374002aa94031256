//! Relays [datagrams](mvm_wire::datagram) between a vsock connection and a UDP port in the guest.
//!
//! Each flow gets a socket of its own, so a server sees each of the host's clients at another port,
//! and its replies find their way back.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::unix::net::UnixStream;

use mvm_wire::datagram::{self, MAX_LEN};
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::SockType;

use super::route::{Client, Route};

/// How many flows have a socket. Beyond this, the one that was used least recently loses its own.
const MAX_FLOWS: usize = 1024;
/// The epoll token of the host's connection. That of a flow's socket is the flow's number.
const HOST: u64 = u64::MAX;

/// One client's way to the server.
struct Flow {
    /// It is not connected, since a server that listens on all addresses answers from the address
    /// that its routes choose, which need not be `server`.
    socket: UdpSocket,
    server: SocketAddr,
    /// The relay's count of events when this flow last had one.
    last_used: u64,
}

/// Relays datagrams in both directions until the host's connection ends. A datagram that cannot be
/// delivered is dropped, as a network would drop it.
pub(super) fn relay(mut host: &UnixStream, port: u16, client: Client) -> io::Result<()> {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    epoll.add(host, EpollEvent::new(EpollFlags::EPOLLIN, HOST))?;
    let (mut flows, mut buffer) = (HashMap::<u32, Flow>::new(), vec![0; MAX_LEN]);
    for now in 0.. {
        let mut event = [EpollEvent::empty()];
        match epoll.wait(&mut event, PollTimeout::NONE) {
            Err(Errno::EINTR) => continue,
            other => other?,
        };
        if let Ok(number) = u32::try_from(event[0].data()) {
            if let Some(flow) = flows.get_mut(&number)
                && let Ok((len, sender)) = flow.socket.recv_from(&mut buffer)
                && sender.port() == port
            {
                flow.last_used = now;
                host.write_all(&datagram::encode(number, &buffer[..len]).unwrap_or_default())?;
            }
            continue;
        }
        let (number, bytes) = datagram::read(host)?;
        if !flows.contains_key(&number)
            && let Some(flow) = Flow::open(port, client)
        {
            if flows.len() == MAX_FLOWS {
                let oldest = flows.iter().min_by_key(|(_, flow)| flow.last_used).map(|it| *it.0);
                oldest.and_then(|oldest| flows.remove(&oldest));
            }
            epoll.add(&flow.socket, EpollEvent::new(EpollFlags::EPOLLIN, number.into()))?;
            flows.insert(number, flow);
        }
        if let Some(flow) = flows.get_mut(&number) {
            flow.last_used = now;
            let _ = flow.socket.send_to(&bytes, flow.server);
        }
    }
    Ok(())
}

impl Flow {
    /// Opens a socket on the first route that leads to a server on `port`, if any does. UDP has no
    /// handshake that could fail, so this looks for the server in the kernel's tables.
    fn open(port: u16, client: Client) -> Option<Self> {
        let tables = ["/proc/net/udp", "/proc/net/udp6"]
            .map(|it| fs::read_to_string(it).unwrap_or_default());
        let sockets = tables.iter().flat_map(|table| table.lines()).filter_map(local_address);
        let bound =
            Vec::from_iter(sockets.filter(|it| it.port() == port).map(|it| it.ip().to_canonical()));
        let reaches = |route: &Route, bound: IpAddr| {
            bound == route.server
                || bound.is_unspecified() && bound.is_ipv4() == route.server.is_ipv4()
        };
        let route = client.routes().find(|route| bound.iter().any(|&it| reaches(route, it)))?;
        let socket = UdpSocket::from(route.open(SockType::Datagram).ok()?);
        socket.set_nonblocking(true).ok()?;
        Some(Self { socket, server: SocketAddr::new(route.server, port), last_used: 0 })
    }
}

/// The local address in a line of `/proc/net/udp` or `udp6`, which prints it as 32-bit words.
fn local_address(line: &str) -> Option<SocketAddr> {
    let (address, port) = line.split_whitespace().nth(1)?.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let address: IpAddr = match address.len() {
        8 => word(0)?.into(),
        _ => <[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].as_flattened())
            .ok()?
            .into(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn each_flow_has_its_own_port_and_gets_its_own_replies() {
        // The second is the address of the guest's host name.
        for address in ["127.0.0.1:0", "127.0.1.1:0"] {
            let (server, (mut host, agent)) =
                (UdpSocket::bind(address).unwrap(), UnixStream::pair().unwrap());
            let port = server.local_addr().unwrap().port();
            let relay = thread::spawn(move || relay(&agent, port, Client::Local));
            let clients = [7, 8, 7].map(|flow| {
                host.write_all(&datagram::encode(flow, b"ping").unwrap()).unwrap();
                let (len, client) = server.recv_from(&mut [0; 9]).unwrap();
                server.send_to(b"", client).unwrap();
                assert_eq!((len, datagram::read(&host).unwrap()), (4, (flow, Vec::new())));
                client
            });
            assert!(clients[0] == clients[2] && clients[0] != clients[1]);
            drop(host);
            assert_eq!(relay.join().unwrap().unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
        }
    }

    #[test]
    fn the_kernels_form_of_an_address_is_read() {
        let read =
            |address| local_address(&format!(" 12: {address} 0:0 07")).map(|it| it.to_string());
        assert_eq!(read("0101007F:0035").unwrap(), "127.0.1.1:53");
        assert_eq!(read("00000000000000000000000001000000:1F90").unwrap(), "[::1]:8080");
        assert_eq!(read("local_address"), None);
    }
}
