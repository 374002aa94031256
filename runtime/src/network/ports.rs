//! A VM's published ports: how they are given to its VMM, and taken over by a replacement.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use mvm_agent::protocol::{PORT, Request};
use mvm_api::{Port, Protocol};
use mvm_wire::Fd;
use nix::sys::socket::{self, Shutdown, SockType, sockopt};
use tokio::net::TcpSocket;

use super::udp;
use crate::error::{Error, ListenError, Result};
use crate::guest::{AGENT_REVISION_2, Agent, agent_port, encode_request};
use crate::vmm::VmmProcess;

/// The same backlog as `TcpListener::bind` uses.
const BACKLOG: u32 = 128;

/// What a port takes up on the host. TCP and UDP have their numbers apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct HostAddress {
    pub socket: SocketAddr,
    pub protocol: Protocol,
}

/// Opens a listener for `port`, which for UDP is a bound socket. Either is readable while a client
/// waits. The result has the number that it got, if 0 was asked for.
pub(crate) fn listen(port: Port) -> Result<(Port, Fd)> {
    let address = host_address(port).socket;
    let bound = match port.protocol {
        Protocol::Tcp => {
            TcpListener::bind(address).and_then(|it| Ok((it.local_addr()?, Fd::new(it))))
        }
        Protocol::Udp => {
            udp::bind(address, false).and_then(|it| Ok((it.local_addr()?, Fd::new(it))))
        }
    };
    let (bound, listener) = bound.map_err(|cause| ListenError { address, cause })?;
    Ok((Port { host: bound.port(), ..port }, listener))
}

/// Fails unless an agent of this revision can serve all of `ports`.
pub(crate) fn check_agent(ports: &[Port], agent_revision: u32) -> Result<()> {
    match ports.iter().find(|port| !port.protocol.is_tcp()) {
        Some(port) if agent_revision < AGENT_REVISION_2 => Err(Error::Invalid(format!(
            "cannot publish {port}: this guest was booted by an older mvm, whose agent has no UDP \
             ports; boot the image again"
        ))),
        _ => Ok(()),
    }
}

/// Has the VMM pass each client of `listener` on to the guest.
pub(crate) async fn publish(
    vmm: &VmmProcess,
    has_agent: bool,
    port: Port,
    listener: Fd,
) -> Result<()> {
    if !has_agent {
        return vmm
            .call("publish a port of", move |vmm| vmm.forward_tcp(listener, port.guest))
            .await;
    } else if port.protocol == Protocol::Udp {
        return udp::publish(vmm, port, listener).await;
    }
    let (agent, agent_port) = (Agent::new(vmm.clone()), agent_port(port.address));
    // The guest's server may start later, so a port that leads nowhere is published all the same.
    if agent_port != PORT && !agent.is_reachable(port.address, port.guest).await? {
        tokio::spawn(warn_if_on_loopback(vmm.clone(), port));
    }
    let greeting = encode_request(&Request::Connect { port: port.guest })?;
    vmm.call("publish a port of", move |vmm| vmm.forward(listener, agent_port, greeting)).await
}

/// Explains why a port's remote clients are turned away, if its server listens on loopback alone.
async fn warn_if_on_loopback(vmm: VmmProcess, port: Port) {
    let agent = Agent::new(vmm.clone());
    let reaches = |address| agent.is_reachable(address, port.guest);
    // A server on all addresses may have started since the remote probe, so that is made again.
    if reaches(Ipv4Addr::LOCALHOST.into()).await.unwrap_or(false)
        && !reaches(port.address).await.unwrap_or(true)
    {
        let (address, guest) = (host_address(port).socket, port.guest);
        tracing::warn!(
            vm = %vmm.name,
            "clients of {address} cannot reach the guest's server on port {guest}, which listens on \
             loopback alone; have it listen on 0.0.0.0, or publish the port on 127.0.0.1"
        );
    }
}

/// A VMM of 0.1.0 passes remote clients on as local ones, and cannot be told to stop. So
/// each of its listeners beyond loopback is shut down, and published anew.
pub(crate) async fn republish_remote(vmm: &VmmProcess, ports: Vec<Port>) -> Result<()> {
    let is_remote = |port: &Port| agent_port(port.address) != PORT;
    if !ports.iter().any(is_remote)
        || vmm.call("reach", |vmm| vmm.status()).await?.has_changeable_links()
    {
        return Ok(());
    }
    // The VMM lists the listeners that it began with first, and then those from an earlier call.
    let (_, listeners) = vmm.call("reach", |vmm| vmm.links()).await?;
    let republished = listeners.get(ports.len()..).unwrap_or_default();
    let mut stale = Vec::new();
    for (port, listener) in ports.into_iter().zip(&listeners).filter(|(port, _)| is_remote(port)) {
        // It fails if the listener has been shut down already.
        let _ = socket::shutdown(listener.as_fd().as_raw_fd(), Shutdown::Both);
        stale.extend(find(republished, port).is_none().then_some(port));
    }
    // Clients wait in the new listeners until the guest is ready for them.
    for (port, listener) in stale.into_iter().map(listen).collect::<Result<Vec<_>>>()? {
        publish(vmm, true, port, listener).await?;
    }
    Ok(())
}

/// The ports of a replacement: the `old` VM's, changed or added to by those that are `given`.
///
/// A given port takes the place of the old one with its address and number, or else of all with its
/// number. A given port that asks for any free number keeps the old port that differs only in its number.
pub(crate) fn merge(old: &[Port], given: &[Port]) -> Vec<Port> {
    let resolve = |port: &Port| {
        let same = old.iter().find(|own| port.host == 0 && Port { host: 0, ..**own } == *port);
        *same.unwrap_or(port)
    };
    let mut given: Vec<Port> = given.iter().map(resolve).collect();
    given.dedup_by(|a, b| a == b && a.host != 0);
    let is_exact = |port: &Port, own: &Port| host_address(*port) == host_address(*own);
    let replaces = |port: &Port, own: &Port| {
        let has_number = (port.host, port.protocol) == (own.host, own.protocol);
        is_exact(port, own) || has_number && !old.iter().any(|it| is_exact(port, it))
    };
    let kept = old.iter().filter(|own| !given.iter().any(|port| replaces(port, own)));
    kept.chain(&given).copied().collect()
}

/// Returns a listener for each of `ports` whose number is in use by `held`, the listeners of the VM that
/// is being replaced. That VM is still serving, so an ordinary `bind` to such a number would fail.
pub(crate) fn take_over(ports: &[Port], held: &[Fd]) -> Result<Vec<(Port, Fd)>> {
    let mut listeners: Vec<(Port, Fd)> = Vec::new();
    for (index, &port) in ports.iter().enumerate() {
        let address = host_address(port).socket;
        let overlaps = |other: &Port| {
            let is_any = port.address.is_unspecified() || other.address.is_unspecified();
            let is_same_family = port.address.is_ipv4() == other.address.is_ipv4();
            (other.host, other.protocol) == (port.host, port.protocol)
                && (other.address == port.address || is_any && is_same_family)
        };
        if port.host != 0 && ports[..index].iter().any(overlaps) {
            return Err(ListenError { address, cause: io::ErrorKind::AddrInUse.into() }.into());
        }
        let has_number = |fd: &&Fd| {
            listening_address(fd)
                .is_some_and(|it| (it.socket.port(), it.protocol) == (port.host, port.protocol))
        };
        let overlapping: Vec<&Fd> = held.iter().filter(has_number).collect();
        if let Some(listener) = find(held, port) {
            listeners.push((port, listener.clone()));
        } else if !overlapping.is_empty() {
            let bound = listen_beside(host_address(port), &overlapping);
            listeners.push((port, bound.map_err(|cause| ListenError { address, cause })?));
        }
    }
    Ok(listeners)
}

/// Listens on an address that overlaps those of `overlapping`, such as 0.0.0.0 beside 127.0.0.1. The kernel
/// allows that while all have `SO_REUSEPORT`, which is cleared again to keep other programs out.
fn listen_beside(address: HostAddress, overlapping: &[&Fd]) -> io::Result<Fd> {
    let HostAddress { socket: address, protocol } = address;
    let share =
        |on| overlapping.iter().try_for_each(|fd| socket::setsockopt(fd, sockopt::ReusePort, &on));
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.set_reuseport(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?.into_std()?;
        socket::setsockopt(&listener, sockopt::ReusePort, &false)?;
        Ok(Fd::new(listener))
    };
    share(true)?;
    let listener = match protocol {
        Protocol::Tcp => listen(),
        Protocol::Udp => udp::bind(address, true).map(Fd::new),
    };
    share(false)?;
    listener
}

/// Those of a VMM's `listeners` that belong to `ports`.
pub(crate) fn still_listening(ports: &[Port], listeners: &[Fd]) -> Vec<Fd> {
    ports.iter().filter_map(|&port| find(listeners, port).cloned()).collect()
}

/// Those of `ports` that have none of `listeners`.
pub(crate) fn missing(ports: &[Port], listeners: &[Fd]) -> Vec<Port> {
    ports.iter().copied().filter(|&port| find(listeners, port).is_none()).collect()
}

fn find(listeners: &[Fd], port: Port) -> Option<&Fd> {
    listeners.iter().find(|listener| listening_address(listener) == Some(host_address(port)))
}

/// The address of a listener, or `None` for a socket that no longer listens.
fn listening_address(listener: &Fd) -> Option<HostAddress> {
    if socket::getsockopt(listener, sockopt::SockType) == Ok(SockType::Datagram) {
        let socket = listener.clone().into_owned::<UdpSocket>().ok()?.local_addr().ok()?;
        return Some(HostAddress { socket, protocol: Protocol::Udp });
    }
    socket::getsockopt(listener, sockopt::AcceptConn).ok().filter(|&is_listening| is_listening)?;
    let socket = listener.clone().into_owned::<TcpListener>().ok()?.local_addr().ok()?;
    Some(HostAddress { socket, protocol: Protocol::Tcp })
}

pub(crate) fn host_address(port: Port) -> HostAddress {
    HostAddress { socket: SocketAddr::new(port.address, port.host), protocol: port.protocol }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(text: &str) -> Vec<Port> {
        text.split_whitespace().map(|port| port.parse().unwrap()).collect()
    }

    #[test]
    fn a_replacement_keeps_each_port_that_is_not_given_anew() {
        for (old, given, merged) in [
            ("80:80 22:22", "", "80:80 22:22"),
            ("80:80 22:22", "90:80", "80:80 22:22 90:80"),
            ("80:80 22:22", "80:81", "22:22 80:81"),
            ("80:80 22:22", "0.0.0.0:80:80", "22:22 0.0.0.0:80:80"),
            ("0.0.0.0:80:80 [::1]:80:80", "80:80", "80:80"),
            ("80:80 127.0.0.2:80:81", "80:82", "127.0.0.2:80:81 80:82"),
            ("53:53 53:53/udp", "0.0.0.0:53:54/udp", "53:53 0.0.0.0:53:54/udp"),
            ("40000:80", "0:80 0:81", "40000:80 0:81"),
        ] {
            assert_eq!(merge(&ports(old), &ports(given)), ports(merged), "{old} with {given}");
        }
    }

    #[test]
    fn a_replacement_takes_over_a_udp_socket_only_for_udp() {
        let (port, held) = listen("0:53/udp".parse().unwrap()).unwrap();
        assert!(listen(port).is_err());
        let (number, held) = (port.host, [held]);
        let take = |text: String| take_over(&ports(&text), &held).map(|taken| taken.len());
        assert_eq!(take(format!("{number}:53 {number}:53/udp")).unwrap(), 1);
        assert_eq!(take(format!("0.0.0.0:{number}:53/udp")).unwrap(), 1);
        assert!(take(format!("{number}:53/udp {number}:54/udp")).is_err());
    }

    #[test]
    fn an_older_agent_is_refused_only_for_udp_ports() {
        assert!(check_agent(&ports("80:80"), 1).is_ok());
        assert!(check_agent(&ports("53:53/udp"), 2).is_ok());
        let error = check_agent(&ports("80:80 53:53/udp"), 1).unwrap_err().to_string();
        assert!(error.starts_with("cannot publish 127.0.0.1:53->53/udp"), "{error}");
    }

    #[tokio::test]
    async fn two_ports_of_a_replacement_cannot_share_a_listener() {
        let held = TcpListener::bind("127.0.0.1:0").unwrap();
        let (number, held) = (held.local_addr().unwrap().port(), [Fd::new(held)]);
        let take = |text: String| take_over(&ports(&text), &held).map(|taken| taken.len());
        assert_eq!(take(format!("{number}:80 127.0.0.2:{number}:81 0:82")).unwrap(), 2);
        assert!(take(format!("{number}:80 {number}:81")).is_err());
        assert!(take(format!("{number}:80 0.0.0.0:{number}:81")).is_err());
    }
}
