//! The balloon's statistics queue, on which the guest reports how it uses its memory.
//!
//! The driver keeps one buffer with its latest figures in the queue. Giving that buffer back asks it
//! for new ones.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{ProtocolError, Ring};
use crate::devices::events::Events;
use crate::parts::StatePart;

/// An entry is a 16-bit tag and a 64-bit value.
const ENTRY_LEN: usize = 10;
const MAX_ENTRIES: usize = 256;

/// What the guest has last reported.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BalloonStats {
    /// How many pages the guest has put in the balloon.
    pub actual_pages: u32,
    /// The figures, each with its `VIRTIO_BALLOON_S_*` tag.
    pub figures: Vec<(u16, u64)>,
}

/// The queue's state. A balloon without statistics has no such part.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::devices) struct StatsQueue {
    pub interval_seconds: u32,
    pub stats: BalloonStats,
    /// When the guest is next asked. Without a time, it is asked at once.
    #[serde(skip)]
    due: Option<Instant>,
}

impl StatePart for StatsQueue {
    const KIND: &str = "virtio-balloon-stats";
    const VERSION: u32 = 1;
}

impl StatsQueue {
    pub fn new(interval_seconds: u32) -> Self {
        Self { interval_seconds, stats: BalloonStats::default(), due: None }
    }

    pub fn set_interval(&mut self, seconds: u32) {
        (self.interval_seconds, self.due) = (seconds, None);
    }

    /// Reads the guest's buffer, and leaves it in the queue until the next report is due.
    pub(super) fn process(
        &mut self,
        ring: &mut Ring,
        events: &Events,
    ) -> Result<(), ProtocolError> {
        while let Some(chain) = ring.pop()? {
            let bytes = chain.readable.to_vec(ring.memory, MAX_ENTRIES * ENTRY_LEN)?;
            let entry = |&[a, b, ref value @ ..]: &[u8; ENTRY_LEN]| {
                (u16::from_le_bytes([a, b]), u64::from_le_bytes(*value))
            };
            self.stats.figures = bytes.as_chunks().0.iter().map(entry).collect();
            let now = Instant::now();
            if let Some(due) = self.due.filter(|&due| due > now) {
                ring.undo_pop(1);
                events.wake_after(due - now);
                break;
            }
            self.due = Some(now + Duration::from_secs(self.interval_seconds.max(1).into()));
            ring.add_used(&[(chain.head, 0)])?;
        }
        Ok(())
    }
}
