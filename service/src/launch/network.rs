//! What a VM's network device is plugged into: passt, or an operator's tap.

use std::fs;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use etherparse::{ArpEthIpv4Packet, ArpOperation, PacketBuilder};
use ipnet::Ipv4Net;
use mvm_agent::protocol::Network;
use mvm_vmm::{Egress, Uplink, open_tap};
use mvm_wire::Fd;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::Command;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::error::{Error, Result};
use crate::types::{Instance, Net};

/// Every VM has a network to itself, so all have the same addresses. The range is the one that is
/// set aside for such links, and so hides no other host.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
const GUEST: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 0, 2), 29);
const RESOLVER: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 3);
const GATEWAY_MAC: &str = "02:00:00:00:00:01";
/// Large frames save exits. One of this size still fits in four of the guest's pages.
const MTU: u16 = 15_000;
const START_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn check(instance: &Instance) -> Result<()> {
    let Instance { net, allow, tap, ip, gateway, dns, .. } = instance;
    let problem = if tap.is_some() && (net.is_some() || !allow.is_empty()) {
        "--tap takes the place of --net and --allow"
    } else if *net == Some(Net::None) && !allow.is_empty() {
        "--allow needs outbound access, which --net none turns off"
    } else if tap.is_none() && (ip.is_some() || !dns.is_empty()) {
        "--ip and --dns go with --tap"
    } else if gateway.is_some_and(|gateway| ip.is_none_or(|ip| !ip.contains(&gateway))) {
        "--gateway must lie in the network that --ip gives"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(problem.to_owned()))
}

/// Gives the VMM's end of the link, and the guest's settings for it. `held_tap` is the tap, if
/// another VM has opened it.
pub(super) async fn connect(
    instance: &Instance,
    mac: [u8; 6],
    log: &Path,
    held_tap: Option<Fd>,
) -> Result<Option<(Uplink, Network)>> {
    if let Some(name) = &instance.tap {
        let opened = open_tap(name, held_tap)
            .map_err(|cause| Error::Invalid(format!("cannot use the tap {name:?}: {cause}")));
        let ((tap, mtu), resolvers) = (opened?, instance.dns.clone());
        let network =
            Network { mac, mtu, address: instance.ip, gateway: instance.gateway, resolvers };
        return Ok(Some((Uplink::Tap(tap), network)));
    }
    if instance.net != Some(Net::Out) && instance.allow.is_empty() {
        return Ok(None);
    }
    let interfaces = nix::ifaddrs::getifaddrs().map_err(io::Error::from);
    let interfaces = interfaces.map_err(Error::system("list the host's addresses"))?;
    let host_addresses =
        interfaces.filter_map(|one| Some(one.address?.as_sockaddr_in()?.ip())).collect();
    let egress = Egress {
        gateway: GATEWAY,
        resolver: RESOLVER,
        host_addresses,
        allowed: instance.allow.clone(),
    };
    let socket = Fd::new(start_passt(mac, log).await?);
    let network = Network {
        mac,
        mtu: MTU,
        address: Some(GUEST),
        gateway: Some(GATEWAY),
        resolvers: vec![RESOLVER],
    };
    Ok(Some((Uplink::Stream { socket, egress }, network)))
}

/// passt ends when the socket closes, so it lives exactly as long as the VMM.
async fn start_passt(mac: [u8; 6], log: &Path) -> Result<OwnedFd> {
    let program = spawn_blocking(crate::find_passt).await??;
    let mut command = Command::new(&program);
    // It copies settings from an interface, and `lo` is there even on a host without a route.
    command.args(["--foreground", "--fd", "0", "--ipv4-only", "--interface", "lo", "--no-dhcp"]);
    command.args(["--mac-addr", GATEWAY_MAC, "--netmask", &GUEST.prefix_len().to_string()]);
    for (flag, address) in
        [("--address", GUEST.addr()), ("--gateway", GATEWAY), ("--dns-forward", RESOLVER)]
    {
        command.arg(flag).arg(address.to_string());
    }
    command.arg("--log-file").arg(log).env_clear().current_dir("/").process_group(0);
    let mut start = move || {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        ours.set_nonblocking(true)?;
        UnixStream::from_std(ours)
    };
    let mut socket = start().map_err(Error::file("start", &program))?;
    match timeout(START_TIMEOUT, greet(&mut socket, mac)).await {
        Ok(Ok(())) => socket.into_std().map(Into::into).map_err(Error::system("pass a socket on")),
        _ => {
            let log = fs::read_to_string(log).unwrap_or_default();
            let words = log.trim().lines().last().unwrap_or("it left no message");
            Err(Error::Launch(format!("passt did not start: {words}")))
        }
    }
}

/// Asks for the gateway's address as the guest will. An answer shows that passt works.
async fn greet(socket: &mut UnixStream, mac: [u8; 6]) -> io::Result<()> {
    let question = ArpEthIpv4Packet {
        operation: ArpOperation::REQUEST,
        sender_mac: mac,
        sender_ipv4: GUEST.addr().octets(),
        target_mac: [0; 6],
        target_ipv4: GATEWAY.octets(),
    };
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2(mac, [0xff; 6]).arp(question.into());
    builder.write(&mut frame).map_err(io::Error::other)?;
    socket.write_all(&[&frame.len().to_be_bytes()[4..], &frame].concat()).await?;
    let len = socket.read_u32().await?;
    tokio::io::copy(&mut socket.take(len.into()), &mut tokio::io::sink()).await.map(drop)
}
