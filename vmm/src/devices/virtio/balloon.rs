//! virtio-balloon: the guest gives pages back to the host, when the host asks for that or by
//! reporting its free pages.
//!
//! The guest may use any of those pages again without telling the device, so deflating takes no
//! work here.
//!
//! A guest that clears what it frees, as Linux does with `init_on_free=1`, reports pages only if it
//! is offered `F_PAGE_POISON`. It does not clear them again when it allocates them, so the device
//! frees such a page only if it will read the same afterwards: as zeroes.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::{Bytes, GuestAddress};

use super::balloon_stats::StatsQueue;
use super::mmio::TransportState;
use super::{DeviceContext, ProtocolError, Ring, VirtioDevice};
use crate::devices::DeviceConfig;
use crate::devices::events::Events;
use crate::disk::DiskShape;
use crate::error::Result;
use crate::layout::{self, Slot};
use crate::memory::{PAGE_SIZE, PageSet};
use crate::parts::{Parts, StatePart};
use crate::vm::Vm;

const F_STATS: u64 = 1 << 1;
const F_DEFLATE_ON_OOM: u64 = 1 << 2;
const F_PAGE_POISON: u64 = 1 << 4;
const F_REPORTING: u64 = 1 << 5;
/// The most bytes of page numbers in one request. Linux sends 256 numbers at a time.
const MAX_LIST_BYTES: usize = 64 << 10;
const PAGE: u64 = PAGE_SIZE as u64;

/// The balloon's target size, and the features that it offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BalloonSettings {
    /// How many pages the guest is asked to put in the balloon.
    pub pages: u32,
    /// Whether the guest may take pages back rather than kill a process.
    pub deflate_on_oom: bool,
    /// Whether the guest reports its free pages without being asked.
    pub free_page_reporting: bool,
}

pub(in crate::devices) struct Balloon {
    pub settings: BalloonSettings,
    pub stats: Option<StatsQueue>,
    events: Arc<Events>,
    vm: Arc<Vm>,
}

#[derive(Serialize, Deserialize)]
pub(in crate::devices) struct BalloonState {
    settings: BalloonSettings,
    transport: TransportState,
    /// It is stored as a part of its own.
    #[serde(skip)]
    stats: Option<StatsQueue>,
}

impl StatePart for BalloonState {
    const KIND: &str = "virtio-balloon";
    const VERSION: u32 = 1;
}

/// An empty part that is saved if the driver has accepted `F_PAGE_POISON`. A VMM that does not know
/// that feature would corrupt such a guest's memory, and this part makes it refuse the snapshot.
#[derive(Serialize, Deserialize)]
struct PoisonState;

impl StatePart for PoisonState {
    const KIND: &str = "virtio-balloon-poison";
    const VERSION: u32 = 1;
}

/// The whole pages of RAM in ranges of addresses, each given as a start and a length.
fn page_set_of(ranges: impl Iterator<Item = (u64, u64)>) -> PageSet {
    ranges.filter_map(|(start, len)| layout::pages_in(start, len)).fold(
        PageSet::default(),
        |mut pages, range| {
            pages.insert(range);
            pages
        },
    )
}

impl VirtioDevice for Balloon {
    const ID: u32 = VIRTIO_ID_BALLOON;
    /// The queues are for inflating, for deflating, and for reports of free pages. With statistics,
    /// their queue comes third.
    const QUEUES: usize = 3;

    type State = BalloonState;

    fn power_on(config: &DeviceConfig, _: &[DiskShape]) -> Vec<BalloonState> {
        let stats =
            || Some(config.balloon_stats_interval).filter(|&it| it > 0).map(StatsQueue::new);
        let state = |settings| BalloonState {
            settings,
            transport: TransportState::default(),
            stats: stats(),
        };
        config.balloon.into_iter().map(state).collect()
    }

    fn restore(
        state: BalloonState,
        _: Slot,
        context: &mut DeviceContext,
    ) -> Result<(Self, TransportState)> {
        let BalloonState { settings, transport, stats } = state;
        Ok((
            Self { settings, stats, events: context.events.clone(), vm: context.vm.clone() },
            transport,
        ))
    }

    fn save(&self, transport: TransportState) -> BalloonState {
        BalloonState { settings: self.settings, transport, stats: self.stats.clone() }
    }

    fn push_parts(state: &BalloonState, parts: &mut Parts) {
        parts.push(state);
        state.stats.iter().for_each(|stats| parts.push(stats));
        if state.transport.features() & F_PAGE_POISON != 0 {
            parts.push(&PoisonState);
        }
    }

    fn take_parts(parts: &mut Parts) -> Result<Vec<BalloonState>> {
        // The poison part only repeats a feature bit that the transport's state has too.
        parts.take_all::<PoisonState>()?;
        let mut stats = parts.take_all()?;
        let with_stats = |state| BalloonState { stats: stats.pop(), ..state };
        Ok(parts.take_all()?.into_iter().map(with_stats).collect())
    }

    fn queue_count(&self) -> usize {
        Self::QUEUES + usize::from(self.stats.is_some())
    }

    fn features(&self) -> u64 {
        let BalloonSettings { deflate_on_oom, free_page_reporting, .. } = self.settings;
        let offer = |is_on: bool, feature: u64| if is_on { feature } else { 0 };
        offer(deflate_on_oom, F_DEFLATE_ON_OOM)
            | offer(self.stats.is_some(), F_STATS)
            | offer(free_page_reporting, F_REPORTING | F_PAGE_POISON)
    }

    fn config(&self) -> Vec<u8> {
        self.settings.pages.to_le_bytes().to_vec()
    }

    fn set_config(&mut self, offset: u32, value: u32) {
        const ACTUAL_PAGES: u32 = 4;
        if let (Some(queue), ACTUAL_PAGES) = (&mut self.stats, offset) {
            queue.stats.actual_pages = value;
        }
    }

    fn process_queues(&mut self, rings: &mut [Ring], features: u64) -> Result<(), ProtocolError> {
        let [inflate, deflate, rest @ ..] = rings else { return Err(ProtocolError) };
        let mut rest = rest.iter_mut();
        if let Some(stats) = self.stats.as_mut().filter(|_| features & F_STATS != 0) {
            stats.process(rest.next().ok_or(ProtocolError)?, &self.events)?;
        }
        let reports = rest.next().ok_or(ProtocolError)?;
        while let Some(chain) = inflate.pop()? {
            let list = chain.readable.to_vec(inflate.memory, MAX_LIST_BYTES)?;
            let numbers = list.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes));
            self.vm.ram.free(&page_set_of(numbers.map(|number| (u64::from(number) * PAGE, PAGE))));
            inflate.add_used(&[(chain.head, 0)])?;
        }
        while let Some(chain) = deflate.pop()? {
            deflate.add_used(&[(chain.head, 0)])?;
        }
        while features & F_REPORTING != 0
            && let Some(chain) = reports.pop()?
        {
            let ranges = chain.writable.ranges();
            if features & F_PAGE_POISON == 0 {
                self.vm.ram.free(&page_set_of(ranges));
            } else {
                // The poison value fills each page, so one word shows it. Only pages whose poison
                // is zero can be freed. `free_zeroed` also keeps the pages at which freeing would
                // uncover a snapshot's older bytes.
                let is_zero = |&(start, _): &(u64, u64)| {
                    matches!(reports.memory.read_obj::<u32>(GuestAddress(start)), Ok(0))
                };
                self.vm.ram.free_zeroed(&page_set_of(ranges.filter(is_zero)));
            }
            reports.add_used(&[(chain.head, 0)])?;
        }
        Ok(())
    }
}
