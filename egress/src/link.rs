//! Sorts a guest's frames: to the DNS server, to the proxy, to passt, or back as refused.

use std::future::poll_fn;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use etherparse::{ArpEthIpv4Packet, ArpOperation, Ethernet2Header, NetSlice, PacketBuilder};
use etherparse::{SlicedPacket, TransportSlice};
use futures::{SinkExt, StreamExt};
use mvm_api::Net;
use mvm_wire::egress::Verdict;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use crate::dns::{self, Outcome};
use crate::filter::Shared;
use crate::tcp::TcpServer;
use crate::{Reason, proxy};

const MAX_FRAME: usize = 65535 + 18;
/// How many frames may wait for the guest.
const QUEUE_LENGTH: usize = 32;
/// passt is started at most this often, so that one which keeps failing does not keep the host busy.
const PASST_RETRY_DELAY: Duration = Duration::from_secs(1);
const DNS_PORT: u16 = 53;
const HOP_LIMIT: u8 = 64;

/// Where one of the guest's frames goes.
enum Route {
    /// The frame is answered with this one.
    Reply(Vec<u8>),
    Proxy,
    Passt,
    Nowhere,
}

pub(crate) async fn run<F: Future<Output = Option<UnixStream>>>(
    shared: &Arc<Shared>,
    guest: UnixStream,
    start_passt: impl Fn() -> F,
) -> io::Result<()> {
    let (reader, writer) = guest.into_split();
    let (to_guest, mut queue) = mpsc::channel::<Bytes>(QUEUE_LENGTH);
    let write = async {
        let frames = futures::stream::poll_fn(|context| queue.poll_recv(context));
        frames.map(Ok).forward(FramedWrite::new(writer, codec())).await
    };
    let read = async {
        let (mut frames, mut passt) = (FramedRead::new(reader, codec()), Passt::default());
        let mut server = TcpServer::new(shared.network);
        loop {
            let replies = tokio::select! {
                segments = poll_fn(|context| server.poll_frames(context)) => segments,
                frame = frames.next() => {
                    let Some(frame) = frame.transpose()? else { return Ok(()) };
                    match route(shared, &frame) {
                        Route::Reply(reply) => vec![reply],
                        Route::Proxy => {
                            server.receive(&frame, |stream, port| proxy::serve(shared.clone(), stream, port));
                            continue;
                        }
                        Route::Passt => {
                            passt.send(frame.freeze(), &start_passt, &to_guest).await;
                            continue;
                        }
                        Route::Nowhere => continue,
                    }
                }
            };
            for reply in replies {
                to_guest.send(reply.into()).await.map_err(io::Error::other)?;
            }
        }
    };
    tokio::select! {
        result = write => result,
        result = read => result,
    }
}

fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME).new_codec()
}

fn route(shared: &Shared, frame: &[u8]) -> Route {
    let Ok(packet) = SlicedPacket::from_ethernet(frame) else { return Route::Nowhere };
    let (network, policy) = (shared.network, shared.policy.borrow());
    let mut destination = None;
    let verdict = policy.egress.classify_by(frame, |address, port| {
        destination = Some(address);
        let is_permitted = address == network.proxy
            || (address, port) == (network.resolver, Some(DNS_PORT))
            || policy.rules.permit_address(&policy.egress, address, port);
        match port.filter(|_| !is_permitted) {
            Some(port) => shared.refusals.note(Reason::Address, SocketAddrV4::new(address, port)),
            None if !is_permitted => shared.refusals.note(Reason::Address, address),
            None => {}
        }
        is_permitted
    });
    let has_open_dns = policy.rules.net() == Net::Out;
    drop(policy);
    match (verdict, destination) {
        (Verdict::Drop, _) => Route::Nowhere,
        (Verdict::Refuse(answer), _) => Route::Reply(answer),
        (Verdict::Pass, None) => answer_arp(shared, &packet).map_or(Route::Nowhere, Route::Reply),
        (Verdict::Pass, Some(address)) if address == network.proxy => Route::Proxy,
        (Verdict::Pass, Some(address)) if address == network.resolver => {
            let other = if has_open_dns { Route::Passt } else { Route::Nowhere };
            answer_dns(shared, frame, &packet).unwrap_or(other)
        }
        (Verdict::Pass, Some(_)) => Route::Passt,
    }
}

fn answer_arp(shared: &Shared, packet: &SlicedPacket) -> Option<Vec<u8>> {
    let (network, Some(NetSlice::Arp(arp))) = (shared.network, &packet.net) else { return None };
    let request = arp.to_packet().try_eth_ipv4().ok()?;
    let is_own = [network.gateway, network.resolver, network.proxy]
        .contains(&Ipv4Addr::from(request.target_ipv4));
    if request.operation != ArpOperation::REQUEST || !is_own {
        return None;
    }
    let reply = ArpEthIpv4Packet {
        operation: ArpOperation::REPLY,
        sender_mac: network.mac,
        sender_ipv4: request.target_ipv4,
        target_mac: request.sender_mac,
        target_ipv4: request.sender_ipv4,
    };
    let (builder, mut frame) =
        (PacketBuilder::ethernet2(network.mac, request.sender_mac), Vec::new());
    builder.arp(reply.into()).write(&mut frame).ok().map(|()| frame)
}

/// Returns `None` for a packet that is not UDP.
fn answer_dns(shared: &Shared, frame: &[u8], packet: &SlicedPacket) -> Option<Route> {
    let (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Udp(udp))) =
        (&packet.net, &packet.transport)
    else {
        return None;
    };
    let answer = match dns::handle(shared, udp.payload()) {
        Outcome::Answer(answer) => answer,
        Outcome::Forward => return Some(Route::Passt),
        Outcome::Drop => return Some(Route::Nowhere),
    };
    let (guest_mac, mut reply) = (Ethernet2Header::from_slice(frame).ok()?.0.source, Vec::new());
    PacketBuilder::ethernet2(shared.network.mac, guest_mac)
        .ipv4(ip.header().destination(), ip.header().source(), HOP_LIMIT)
        .udp(DNS_PORT, udp.source_port())
        .write(&mut reply, &answer)
        .ok()?;
    Some(Route::Reply(reply))
}

/// The link to passt. A guest that reaches only domains never needs one.
#[derive(Default)]
struct Passt {
    writer: Option<FramedWrite<OwnedWriteHalf, LengthDelimitedCodec>>,
    /// The task that passes its frames on to the guest.
    reader: JoinSet<()>,
    last_start: Option<Instant>,
}

impl Passt {
    /// The frame is lost if passt cannot be started, or ends just now.
    async fn send<F: Future<Output = Option<UnixStream>>>(
        &mut self,
        frame: Bytes,
        start: impl Fn() -> F,
        to_guest: &mpsc::Sender<Bytes>,
    ) {
        if self.reader.try_join_next().is_some() {
            self.writer = None;
        }
        if self.writer.is_none()
            && self.last_start.is_none_or(|it| it.elapsed() > PASST_RETRY_DELAY)
        {
            if let Some((reader, writer)) = start().await.map(UnixStream::into_split) {
                let (mut frames, to_guest) = (FramedRead::new(reader, codec()), to_guest.clone());
                self.reader.spawn(async move {
                    while let Some(Ok(frame)) = frames.next().await
                        && to_guest.send(frame.freeze()).await.is_ok()
                    {}
                });
                self.writer = Some(FramedWrite::new(writer, codec()));
            }
            self.last_start = Some(Instant::now());
        }
        if let Some(writer) = &mut self.writer {
            let _ = writer.send(frame).await;
        }
    }
}
