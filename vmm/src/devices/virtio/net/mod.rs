//! virtio-net. Every machine has one, so that a clone can be on a network that its parent was not.
//!
//! No offload is offered, so frames have the same form whichever link is behind the device.

mod egress;
mod link;
mod tap;

use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF};

pub use self::egress::{Allow, Egress};
pub use self::link::Uplink;
use self::link::{Link, MAX_FRAME};
pub use self::tap::open_tap;
use super::mmio::TransportState;
use super::{DeviceContext, ProtocolError, Ring, VirtioDevice};
use crate::devices::DeviceConfig;
use crate::devices::events::Events;
use crate::devices::limits::NetworkLimiters;
use crate::disk::DiskShape;
use crate::error::{Context, Result};
use crate::layout::Slot;
use crate::parts::StatePart;

/// The size of `struct virtio_net_hdr`. Its last field counts the chains that a frame lies in.
const HEADER: usize = 12;

/// The network device.
pub(in crate::devices) struct Net {
    mac: [u8; 6],
    /// Where frames go. Without a link, what the guest sends is dropped.
    link: Option<Link>,
    /// A received frame for which the guest has not offered enough buffers yet.
    pending_frame: Option<Vec<u8>>,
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

impl Net {
    /// Gives the device a new MAC address and a new link, as a restore would. A driver reads the
    /// address only when it starts.
    pub fn relink(&mut self, mac: [u8; 6], uplink: Option<Uplink>) -> Result<()> {
        match uplink {
            Some(uplink) => self.set_uplink(uplink)?,
            None => self.link = None,
        }
        (self.mac, self.pending_frame) = (mac, None);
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
    fn transmit(&mut self, ring: &mut Ring) -> Result<(), ProtocolError> {
        while self.link.as_mut().is_none_or(Link::flush)
            && self.limiters.from_guest.has_tokens()
            && let Some(chain) = ring.pop()?
        {
            let packet = chain.readable.to_vec(ring.memory, HEADER + MAX_FRAME)?;
            let frame = packet.get(HEADER..).ok_or(ProtocolError)?;
            self.limiters.from_guest.charge(frame.len());
            self.link.iter_mut().for_each(|link| link.send(frame));
            ring.add_used(&[(chain.head, 0)])?;
        }
        Ok(())
    }

    /// Passes the link's frames to the guest, while it has buffers and the rate limit allows.
    fn receive(&mut self, ring: &mut Ring, may_merge: bool) -> Result<(), ProtocolError> {
        while self.limiters.to_guest.has_tokens()
            && let Some(frame) = self.pending_frame.take().or_else(|| self.link.as_mut()?.receive())
        {
            if !deliver(ring, &frame, may_merge)? {
                self.pending_frame = Some(frame);
                break;
            }
            self.limiters.to_guest.charge(frame.len());
        }
        Ok(())
    }
}

/// Writes a frame into the guest's buffers. Returns false if the frame has to wait for more
/// buffers. A frame that can never fit is dropped.
fn deliver(ring: &mut Ring, frame: &[u8], may_merge: bool) -> Result<bool, ProtocolError> {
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
    let packet = [&[0; HEADER - 2], &chains.len().to_le_bytes()[..2], frame].concat();
    let (mut rest, mut filled) = (&packet[..], Vec::new());
    for chain in chains {
        let (part, later) = rest.split_at(rest.len().min(chain.writable.len()));
        chain.writable.write(ring.memory, 0, part)?;
        filled.push((chain.head, part.len()));
        rest = later;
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
        let mut net = Self { mac, link: None, pending_frame: None, limiters, events, slot };
        if let Some(uplink) = context.links.uplink.take() {
            net.set_uplink(uplink)?;
        }
        Ok((net, state.0))
    }

    fn save(&self, transport: TransportState) -> NetState {
        NetState(transport)
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_NET_F_MAC | 1 << VIRTIO_NET_F_MRG_RXBUF
    }

    fn config(&self) -> Vec<u8> {
        self.mac.to_vec()
    }

    fn process_queues(&mut self, rings: &mut [Ring], features: u64) -> Result<(), ProtocolError> {
        self.transmit(&mut rings[1])?;
        self.receive(&mut rings[0], features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0)
    }

    fn reset(&mut self) {
        self.pending_frame = None;
    }
}
