//! virtio-net. Every machine has one, so that a clone can be on a network that its parent was not.
//!
//! The same offloads are offered whichever link is behind the device. `offload.rs` says how.

mod egress;
mod link;
mod offload;
mod segments;
mod tap;

use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF};
use zerocopy::IntoBytes;

pub use self::egress::{Allow, Egress};
pub use self::link::Uplink;
use self::link::{Link, MAX_FRAME};
use self::offload::{HEADER, Header, Offloads};
pub use self::tap::{open_plain_tap, open_tap};
use super::mmio::TransportState;
use super::{DeviceContext, ProtocolError, Ring, VirtioDevice};
use crate::devices::DeviceConfig;
use crate::devices::events::Events;
use crate::devices::limits::NetworkLimiters;
use crate::disk::DiskShape;
use crate::error::{Context, Result};
use crate::layout::Slot;
use crate::parts::{Parts, StatePart};

/// The network device.
pub(in crate::devices) struct Net {
    mac: [u8; 6],
    /// Where frames go. Without a link, what the guest sends is dropped.
    link: Option<Link>,
    limiters: NetworkLimiters,
    events: Arc<Events>,
    slot: Slot,
}

/// The saved state, which is only the transport's. The MAC address and the link belong to each
/// clone.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::devices) struct NetState(TransportState);

impl StatePart for NetState {
    const KIND: &str = "virtio-net";
    const VERSION: u32 = 1;
}

/// An empty part that is saved if the driver has accepted an offload. A VMM without offloads would
/// pass on frames that lack their checksums, and this part makes it refuse the snapshot.
#[derive(Serialize, Deserialize)]
struct OffloadState;

impl StatePart for OffloadState {
    const KIND: &str = "virtio-net-offloads";
    const VERSION: u32 = 1;
}

impl Net {
    /// Gives the device a new MAC address and a new link, as a restore would. A driver reads the
    /// address only when it starts.
    pub fn relink(&mut self, mac: [u8; 6], uplink: Option<Uplink>) -> Result<()> {
        match uplink {
            Some(uplink) => self.set_uplink(uplink)?,
            None => self.link = None,
        }
        self.mac = mac;
        Ok(())
    }

    /// Replaces the link. Frames that the old link had not yet passed on are lost.
    pub fn set_uplink(&mut self, uplink: Uplink) -> Result<()> {
        self.events.watch(&uplink, self.slot, 0).context("watch the network")?;
        self.link = Some(Link::new(uplink).context("attach the network")?);
        Ok(())
    }

    pub fn set_host_addresses(&mut self, addresses: Vec<Ipv4Addr>) {
        if let Some(egress) = self.link.as_mut().and_then(Link::egress) {
            egress.host_addresses = addresses;
        }
    }

    /// Passes the guest's frames to the link, while the link and the rate limit take them.
    fn transmit(&mut self, ring: &mut Ring, offloads: Offloads) -> Result<(), ProtocolError> {
        while self.link.as_mut().is_none_or(Link::flush)
            && self.limiters.from_guest.has_tokens()
            && let Some(chain) = ring.pop()?
        {
            let len = chain.readable.len().checked_sub(HEADER).filter(|&len| len <= MAX_FRAME);
            let (len, mut header) = (len.ok_or(ProtocolError)?, Header::default());
            chain.readable.read(ring.memory, 0, header.as_mut_bytes())?;
            let header = offloads.admit_sent(header);
            let (frames, bytes) = header.unwrap_or_default().wire_size(len);
            self.limiters.from_guest.charge_many(frames, bytes);
            if let (Some(link), Some(header)) = (&mut self.link, header) {
                link.send(header, &chain.readable.slices(ring.memory, HEADER, len)?);
            }
            ring.add_used(&[(chain.head, 0)])?;
        }
        Ok(())
    }

    /// Passes the link's frames to the guest, while it has buffers and the rate limit allows.
    fn receive(&mut self, ring: &mut Ring, features: u64) -> Result<(), ProtocolError> {
        let Some(link) = &mut self.link else { return Ok(()) };
        let may_merge = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
        while self.limiters.to_guest.has_tokens()
            && let Some((header, frame)) = link.peek(Offloads::for_guest(features))
            && deliver(ring, header, frame, may_merge)?
        {
            let (frames, bytes) = header.wire_size(frame.len());
            self.limiters.to_guest.charge_many(frames, bytes);
            link.consume();
        }
        Ok(())
    }
}

/// Writes a frame into the guest's buffers. Returns false if the frame has to wait for more
/// buffers. A frame that can never fit is dropped.
fn deliver(
    ring: &mut Ring,
    mut header: Header,
    frame: &[u8],
    may_merge: bool,
) -> Result<bool, ProtocolError> {
    // Linux's smallest buffers hold an ordinary frame each, so the largest frame needs 43.
    let most_chains = if may_merge { 64 } else { 1 };
    let (mut chains, mut room) = (Vec::new(), 0);
    while room < HEADER + frame.len() {
        let cannot_fit = chains.len() == most_chains;
        let next = if cannot_fit { None } else { ring.pop()? };
        let Some(chain) = next else {
            ring.undo_pop(chains.len());
            return Ok(cannot_fit);
        };
        room += chain.writable.len();
        chains.push(chain);
    }
    header.chains = u16::try_from(chains.len()).map_err(|_| ProtocolError)?.into();
    let (mut rest, mut filled) = ([header.as_bytes(), frame], Vec::with_capacity(chains.len()));
    for chain in chains {
        let mut written = 0;
        for source in &mut rest {
            let (part, later) = source.split_at(source.len().min(chain.writable.len() - written));
            chain.writable.write(ring.memory, written, part)?;
            (*source, written) = (later, written + part.len());
        }
        filled.push((chain.head, written));
    }
    ring.add_used(&filled).map(|()| true)
}

impl VirtioDevice for Net {
    const ID: u32 = VIRTIO_ID_NET;
    /// The first queue leads to the guest, and the second from it.
    const QUEUES: usize = 2;
    const IS_REQUIRED: bool = true;

    type State = NetState;

    fn power_on(_: &DeviceConfig, _: &[DiskShape]) -> Vec<NetState> {
        vec![NetState::default()]
    }

    fn is_hidden(config: &DeviceConfig) -> bool {
        config.hides_net
    }

    fn restore(
        state: NetState,
        slot: Slot,
        context: &mut DeviceContext,
    ) -> Result<(Self, TransportState)> {
        let (limiters, events) = (context.network_limiters.clone(), context.events.clone());
        let mac = context.links.mac;
        let mut net = Self { mac, link: None, limiters, events, slot };
        if let Some(uplink) = context.links.uplink.take() {
            net.set_uplink(uplink)?;
        }
        Ok((net, state.0))
    }

    fn save(&self, transport: TransportState) -> NetState {
        NetState(transport)
    }

    fn push_parts(state: &NetState, parts: &mut Parts) {
        parts.push(state);
        if state.0.features() & offload::FEATURES != 0 {
            parts.push(&OffloadState);
        }
    }

    fn take_parts(parts: &mut Parts) -> Result<Vec<NetState>> {
        // The offload part only repeats feature bits that the transport's state has too.
        parts.take_all::<OffloadState>()?;
        parts.take_all()
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_NET_F_MAC | 1 << VIRTIO_NET_F_MRG_RXBUF | offload::FEATURES
    }

    fn config(&self) -> Vec<u8> {
        self.mac.to_vec()
    }

    fn process_queues(&mut self, rings: &mut [Ring], features: u64) -> Result<(), ProtocolError> {
        self.transmit(&mut rings[1], Offloads::from_guest(features))?;
        self.receive(&mut rings[0], features)
    }

    fn reset(&mut self) {
        self.link.iter_mut().for_each(Link::consume);
    }
}
