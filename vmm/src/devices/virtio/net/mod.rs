//! virtio-net. Every machine has one, so that a clone can be on a network that its parent was not.
//!
//! The same offloads are offered whichever link is behind the device. `offload.rs` says how.
//!
//! The guest's notifications reach the event thread through an ioeventfd. So a vCPU queues further
//! frames while the earlier ones are sent, and never waits for this device.

mod egress;
mod link;
mod offload;
mod receive;
mod segments;
mod tap;

use std::net::Ipv4Addr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF};
use vm_memory::VolatileSlice;
use zerocopy::IntoBytes;

pub use self::egress::{Allow, Egress};
pub use self::link::Uplink;
use self::link::{Link, MAX_FRAME};
use self::offload::{HEADER, Header, Offloads};
pub use self::tap::{open_plain_tap, open_tap};
use super::mmio::TransportState;
use super::{DeviceContext, ProtocolError, QUEUE_SIZE, Ring, VirtioDevice};
use crate::devices::DeviceConfig;
use crate::devices::clients::ClientCounters;
use crate::devices::events::Events;
use crate::devices::limits::NetworkLimiters;
use crate::disk::DiskShape;
use crate::error::{Context, Result};
use crate::layout::Slot;
use crate::parts::{Parts, StatePart};
use crate::vm::Vm;

/// The network device.
pub(in crate::devices) struct Net {
    mac: [u8; 6],
    /// Where frames go. Without a link, what the guest sends is dropped.
    link: Option<Link>,
    limiters: NetworkLimiters,
    clients: ClientCounters,
    events: Arc<Events>,
    slot: Slot,
    vm: Arc<Vm>,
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
        // A tap never makes the device wait for room, and would report it after each frame.
        let is_stream = matches!(uplink, Uplink::Stream { .. });
        let watch = if is_stream { Events::watch } else { Events::watch_input };
        watch(&self.events, &uplink, self.slot, 0).context("watch the network")?;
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
        let mut sent = 0;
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
                let frame = chain.readable.slices(ring.memory, HEADER, len)?;
                self.clients.note_frame(&frame_prefix(&frame));
                link.send(header, &frame);
            }
            ring.add_used(&[(chain.head, 0)])?;
            // A guest that never stops sending must not keep the event thread from its other work. So
            // the device notifies itself, and goes on in the thread's next round.
            sent += 1;
            if sent == QUEUE_SIZE {
                return self.vm.net_notifier.write(1).map(drop).or(Err(ProtocolError));
            }
        }
        Ok(())
    }

    /// Passes the link's frames to the guest, while it has buffers and the rate limit allows.
    fn receive(&mut self, ring: &mut Ring, features: u64) -> Result<(), ProtocolError> {
        let Some(link) = &mut self.link else { return Ok(()) };
        let may_merge = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
        let offloads = Offloads::for_guest(features);
        while self.limiters.to_guest.has_tokens()
            && let Some((header, len)) =
                receive::next_frame(link, ring, offloads, may_merge, &self.clients)?
        {
            let (frames, bytes) = header.wire_size(len);
            self.limiters.to_guest.charge_many(frames, bytes);
        }
        Ok(())
    }
}

/// The start of a frame in guest memory. What a short frame lacks reads as zeroes.
fn frame_prefix(frame: &[VolatileSlice]) -> [u8; ClientCounters::FRAME_PREFIX] {
    let (mut header, mut done) = ([0; _], 0);
    frame.iter().for_each(|slice| done += slice.copy_to(&mut header[done..]));
    header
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
        let (vm, clients) = (context.vm.clone(), context.clients.clone());
        events.watch_input(&vm.net_notifier, slot, 0).context("watch the network device")?;
        let mut net = Self { mac, link: None, limiters, clients, events, slot, vm };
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
