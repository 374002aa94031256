//! The bodies of `/balloon`, and of its statistics.

use mvm_vmm::{BalloonStats, PAGE_SIZE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Firecracker's name for each of virtio's tags, in their order.
const FIGURES: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];
const PAGES_PER_MIB: u64 = (1 << 20) / PAGE_SIZE as u64;

/// The body of `PUT /balloon`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Balloon {
    pub amount_mib: u32,
    pub(super) deflate_on_oom: bool,
    #[serde(default)]
    pub stats_polling_interval_s: u32,
    #[serde(default)]
    pub(super) free_page_hinting: bool,
    #[serde(default)]
    pub(super) free_page_reporting: bool,
}

impl Balloon {
    /// The answer to `GET /balloon/statistics`.
    pub fn statistics(&self, BalloonStats { actual_pages, figures }: BalloonStats) -> Value {
        let mut answer = json!({
            "target_mib": self.amount_mib,
            "target_pages": u64::from(self.amount_mib) * PAGES_PER_MIB,
            "actual_mib": u64::from(actual_pages) / PAGES_PER_MIB,
            "actual_pages": actual_pages,
        });
        for (tag, value) in figures {
            FIGURES.get(usize::from(tag)).into_iter().for_each(|&name| answer[name] = value.into());
        }
        answer
    }
}
