//! Starts passt, which turns a guest's packets into ordinary sockets on the host.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use etherparse::{ArpEthIpv4Packet, ArpOperation, PacketBuilder};
use ipnet::Ipv4Net;
use mvm_agent::protocol::Network;
use mvm_egress::GuestNetwork;
use mvm_vmm::{HOST_MAC, Lease, Uplink};
use mvm_wire::egress::{Allow, Egress};
use mvm_wire::stream::printable;
use mvm_wire::{FailureKind, Fd};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::process::Command;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::vmm::VmDir;

/// Every VM has a network to itself, so all have the same addresses. The range is the one that
/// RFC 7335 sets aside for such links, so it hides no other host.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
const GUEST: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 0, 2), 29);
const RESOLVER: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 3);
/// Large frames save exits. One of this size still fits in four of the guest's pages.
const MTU: u16 = 15_000;
pub(crate) const GUEST_NETWORK: GuestNetwork = GuestNetwork {
    gateway: GATEWAY,
    resolver: RESOLVER,
    proxy: Ipv4Addr::new(192, 0, 0, 5),
    mac: HOST_MAC,
    mtu: MTU,
};
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a passt that has failed gets to finish its message and exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// A guest can provoke messages, so the log takes only so much from one passt.
const MAX_LOG: u64 = 1 << 20;

/// How the guest must set its interface up.
pub(super) fn guest_settings(mac: [u8; 6]) -> Network {
    let resolvers = vec![RESOLVER];
    Network { mac, mtu: MTU, address: Some(GUEST), gateway: Some(GATEWAY), resolvers }
}

/// The same addresses, for a guest that asks by DHCP.
pub(super) fn lease() -> Lease {
    Lease { address: GUEST, gateway: Some(GATEWAY), resolvers: vec![RESOLVER] }
}

/// The addresses that a guest may reach only if it is allowed to, since they are the host's own.
pub(super) fn host_addresses() -> Result<Vec<Ipv4Addr>> {
    let interfaces = nix::ifaddrs::getifaddrs().map_err(io::Error::from);
    let interfaces = interfaces.map_err(Error::system("list the host's addresses"))?;
    Ok(interfaces.filter_map(|one| Some(one.address?.as_sockaddr_in()?.ip())).collect())
}

/// The VMM's rules for a link whose far end filters.
pub(super) fn open_egress() -> Result<Egress> {
    let allowed = vec!["0.0.0.0/0".parse().map_err(Error::Invalid)?];
    Ok(Egress { gateway: GATEWAY, resolver: RESOLVER, host_addresses: Vec::new(), allowed })
}

/// Starts passt, and returns the VMM's end of the link, with the VMM's rules.
pub(super) async fn start(mac: [u8; 6], allowed: Vec<Allow>, dir: &VmDir) -> Result<Uplink> {
    let host_addresses = host_addresses()?;
    let egress = Egress { gateway: GATEWAY, resolver: RESOLVER, host_addresses, allowed };
    let socket = spawn(mac, dir).await?.into_std().map_err(Error::system("pass a socket on"))?;
    Ok(Uplink::Stream { socket: Fd::new(socket), egress })
}

/// Starts passt, and returns its link once it answers. passt ends when that is closed, so it never
/// outlives its VM.
pub(super) async fn spawn(mac: [u8; 6], dir: &VmDir) -> Result<UnixStream> {
    let program = spawn_blocking(crate::find_passt).await??;
    let log = File::from_std(dir.create_network_log()?);
    let spawn = || {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // passt's AppArmor profile lets it write no file outside /tmp and home folders, not even one
        // that it inherits. So it writes to a pipe, which never blocks it, and the daemon to the log.
        let (writer, messages) = pipe::pipe()?;
        let mut command = command(&program);
        command.stdin(OwnedFd::from(theirs)).stderr(writer.into_nonblocking_fd()?);
        io::Result::Ok((command.spawn()?, UnixStream::from_std(ours)?, messages))
    };
    let (mut child, mut socket, messages) = spawn().map_err(Error::file("start", &program))?;

    if let Ok(Ok(())) = timeout(START_TIMEOUT, probe_with_arp(&mut socket, mac)).await {
        tokio::spawn(async move { tokio::join!(copy_to_log(messages, log), child.wait()) });
        return Ok(socket);
    }
    let outcome = match timeout(EXIT_TIMEOUT, child.wait()).await {
        Ok(Ok(status)) => status.to_string(),
        _ => "it does not answer".to_owned(),
    };
    let _ = child.start_kill();
    let message = format!("passt did not start ({outcome}): {}", last_lines(messages).await);
    Err(Error::start(FailureKind::Host, message))
}

fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(["--foreground", "--quiet", "--fd", "0", "--ipv4-only", "--no-dhcp"]);
    // It copies settings from an interface, and `lo` is there even on a host without a route.
    command.args(["--interface", "lo"]);
    command.args([
        "--mac-addr",
        &HOST_MAC.map(|byte| format!("{byte:02x}")).join(":"),
        "--netmask",
        &GUEST.prefix_len().to_string(),
    ]);
    for (flag, address) in
        [("--address", GUEST.addr()), ("--gateway", GATEWAY), ("--dns-forward", RESOLVER)]
    {
        command.arg(flag).arg(address.to_string());
    }
    command.env_clear().current_dir("/").process_group(0).stdout(Stdio::null());
    command
}

async fn copy_to_log(messages: pipe::Receiver, mut log: File) -> io::Result<u64> {
    tokio::io::copy(&mut messages.take(MAX_LOG), &mut log).await
}

/// The last few lines of a passt that has failed, as one. The cause is often not in the very last.
async fn last_lines(messages: pipe::Receiver) -> String {
    let mut bytes = Vec::new();
    let _ = timeout(EXIT_TIMEOUT, messages.take(MAX_LOG).read_to_end(&mut bytes)).await;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    match &lines[lines.len().saturating_sub(3)..] {
        [] => "it left no message".to_owned(),
        last => printable(&last.join("; ")),
    }
}

/// Asks for the gateway's address as the guest will. An answer shows that passt works.
async fn probe_with_arp(socket: &mut UnixStream, mac: [u8; 6]) -> io::Result<()> {
    let request = ArpEthIpv4Packet {
        operation: ArpOperation::REQUEST,
        sender_mac: mac,
        sender_ipv4: GUEST.addr().octets(),
        target_mac: [0; 6],
        target_ipv4: GATEWAY.octets(),
    };
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2(mac, [0xff; 6]).arp(request.into());
    builder.write(&mut frame).map_err(io::Error::other)?;
    socket.write_all(&[&frame.len().to_be_bytes()[4..], &frame].concat()).await?;
    let len = socket.read_u32().await?;
    tokio::io::copy(&mut socket.take(len.into()), &mut tokio::io::sink()).await.map(drop)
}
