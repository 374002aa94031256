//! virtio-net. Every machine has one, so that a clone can be on a network that its parent was not.
//!
//! The same offloads are offered whichever link is behind the device. `offload.rs` says how.
//!
//! The guest's notifications of the first device reach the event thread through an ioeventfd. So a vCPU
//! queues further frames while the earlier ones are sent, and never waits for that device.

mod link;
mod local;
mod offload;
mod receive;
mod segments;
mod tap;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF};
use vm_memory::VolatileSlice;
use zerocopy::IntoBytes;

pub use self::link::Uplink;
use self::link::{Link, MAX_FRAME, copy_of};
use self::local::{FRAME_PREFIX, Ports};
pub use self::local::{HOST_MAC, Lease, LocalServices, MetadataService};
pub(in crate::devices) use self::local::{LocalNetwork, MetadataStore};
use self::offload::{HEADER, Header, Offloads};
pub use self::tap::{open_plain_tap, open_tap};
use super::mmio::TransportState;
use super::{DeviceContext, ProtocolError, QUEUE_SIZE, Ring, VirtioDevice};
use crate::devices::clients::ClientCounters;
use crate::devices::events::Events;
use crate::devices::limits::NetworkLimiters;
use crate::devices::{DeviceConfig, Interface};
use crate::disk::DiskShape;
use crate::error::{Context, Result};
use crate::layout::Slot;
use crate::parts::{Parts, StatePart};
use crate::vectored::total_len;
use crate::vm::Vm;

/// How many network devices a machine can have.
pub const MAX_INTERFACES: usize = 8;
/// The first device has a slot of its own, and the others take the last of the disks' slots.
pub(super) const SLOTS: [u32; MAX_INTERFACES] = [Slot::NET.0, 17, 16, 15, 14, 12, 11, 10];

/// A network device.
pub(in crate::devices) struct Net {
    mac: [u8; 6],
    /// Where frames go. Without a link, what the guest sends is dropped.
    link: Option<Link>,
    pub local: Option<LocalNetwork>,
    metadata: MetadataStore,
    pub limiters: NetworkLimiters,
    clients: ClientCounters,
    events: Arc<Events>,
    slot: Slot,
    vm: Arc<Vm>,
}

/// The saved state. The MAC address and the link belong to each clone.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::devices) struct NetState {
    transport: TransportState,
    /// It is stored as a part of its own, if it is not empty.
    #[serde(skip)]
    connections: Connections,
}

/// The host's TCP connections to the guest's first device, which a clone must end.
#[derive(Default, Serialize, Deserialize)]
struct Connections(Vec<Ports>);

impl StatePart for Connections {
    const KIND: &str = "virtio-net-connections";
    const VERSION: u32 = 1;
}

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
    pub fn relink(
        &mut self,
        mac: [u8; 6],
        uplink: Option<Uplink>,
        local: LocalServices,
    ) -> Result<()> {
        self.start_local(local, self.open_connections())?;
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

    fn start_local(&mut self, services: LocalServices, stale: Connections) -> Result<()> {
        let local = LocalNetwork::new(
            services,
            &self.metadata,
            stale.0,
            (&self.events, self.slot),
            &self.clients,
        );
        self.local = local.context("start the guest's local network")?;
        Ok(())
    }

    fn open_connections(&self) -> Connections {
        Connections(self.local.as_ref().map(LocalNetwork::open_connections).unwrap_or_default())
    }

    /// Passes a frame in guest memory to the local services or to the link.
    fn send(&mut self, header: Header, frame: &[VolatileSlice]) {
        let mut prefix = frame_prefix(frame);
        if let Some(local) = &mut self.local
            && local.takes(&prefix, self.link.is_some())
        {
            return header.finish(&mut copy_of(frame), |frame| _ = local.receive(frame));
        }
        let Some(link) = &mut self.link else { return };
        self.clients.note_frame(&prefix);
        if self.local.is_none() {
            return link.send(header, frame);
        }
        // The link gets the bytes that were checked, since the guest could change its own.
        let mut skipped = FRAME_PREFIX.min(total_len(frame));
        let mut checked = vec![VolatileSlice::from(&mut prefix[..skipped])];
        for slice in frame {
            let count = slice.len().min(skipped);
            checked.extend(slice.offset(count));
            skipped -= count;
        }
        link.send(header, &checked);
    }

    /// Passes the guest's frames on, while the link and the rate limit take them.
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
            if let Some(header) = header {
                self.send(header, &chain.readable.slices(ring.memory, HEADER, len)?);
            }
            ring.add_used(&[(chain.head, 0)])?;
            // A guest that never stops sending must not keep the event thread from its other work. So
            // the device notifies itself, and goes on in the thread's next round.
            sent += 1;
            if sent == QUEUE_SIZE && self.slot == Slot::NET {
                return self.vm.net_notifier.write(1).map(drop).or(Err(ProtocolError));
            } else if sent == QUEUE_SIZE {
                self.events.wake_after(Duration::from_nanos(1));
                break;
            }
        }
        Ok(())
    }

    /// Passes the local services' frames and the link's to the guest, while it has buffers and the rate
    /// limit allows.
    fn receive(&mut self, ring: &mut Ring, features: u64) -> Result<(), ProtocolError> {
        let may_merge = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
        if let Some(local) = &mut self.local {
            local.advance();
            while let Some(frame) = local.peek()
                && self.limiters.to_guest.has_tokens()
                && receive::deliver(ring, Header::default(), frame, may_merge)?
            {
                self.limiters.to_guest.charge(frame.len());
                local.consume();
            }
        }
        let Some(link) = &mut self.link else { return Ok(()) };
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
fn frame_prefix(frame: &[VolatileSlice]) -> [u8; FRAME_PREFIX] {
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

    fn power_on(config: &DeviceConfig, _: &[DiskShape]) -> Vec<NetState> {
        (0..=config.more_interfaces).map(|_| NetState::default()).collect()
    }

    fn is_hidden(config: &DeviceConfig) -> bool {
        config.hides_net
    }

    fn restore(
        state: NetState,
        slot: Slot,
        context: &mut DeviceContext,
    ) -> Result<(Self, TransportState)> {
        let DeviceContext { vm, events, links, metadata, network_limiters, clients, .. } = context;
        let (Interface { mac, uplink, local, .. }, limiters) = if slot == Slot::NET {
            events.watch_input(&vm.net_notifier, slot, 0).context("watch the network device")?;
            let (mac, uplink, local) = (links.mac, links.uplink.take(), links.local.clone());
            (Interface { mac, uplink, local, ..Interface::default() }, network_limiters.clone())
        } else {
            let next = links.more_interfaces.drain(..1.min(links.more_interfaces.len())).next();
            let interface = next.unwrap_or_default();
            let limiters = NetworkLimiters::new(interface.limits, events);
            (interface, limiters)
        };
        let (vm, events, metadata, clients) =
            (vm.clone(), events.clone(), metadata.clone(), clients.clone());
        let mut net =
            Self { mac, link: None, local: None, metadata, limiters, clients, events, slot, vm };
        net.start_local(local, state.connections)?;
        uplink.into_iter().try_for_each(|uplink| net.set_uplink(uplink))?;
        Ok((net, state.transport))
    }

    fn save(&self, transport: TransportState) -> NetState {
        NetState { transport, connections: self.open_connections() }
    }

    fn push_parts(state: &NetState, parts: &mut Parts) {
        parts.push(state);
        if state.transport.features() & offload::FEATURES != 0 {
            parts.push(&OffloadState);
        }
        if !state.connections.0.is_empty() {
            parts.push(&state.connections);
        }
    }

    fn take_parts(parts: &mut Parts) -> Result<Vec<NetState>> {
        // The offload part only repeats feature bits that the transport's state has too.
        parts.take_all::<OffloadState>()?;
        let mut states: Vec<NetState> = parts.take_all()?;
        if let Some((first, connections)) = states.first_mut().zip(parts.take_all()?.pop()) {
            first.connections = connections;
        }
        Ok(states)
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

    fn on_ready(&mut self, token: u32) {
        self.local.iter_mut().for_each(|local| local.on_event(Some(token)));
    }

    /// A connection's timeout must also run while the guest has no driver.
    fn on_timer(&mut self, _: usize) {
        if let Some(local) = &mut self.local {
            local.on_event(None);
            local.advance();
        }
    }

    fn reset(&mut self) {
        self.link.iter_mut().for_each(Link::consume);
    }
}
