//! Samples the guest's use of its CPUs, memory and disk.

use std::collections::VecDeque;
use std::fs;
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use parking_lot::Mutex;
use serde::Serialize;

use crate::entry;

const INTERVAL: Duration = Duration::from_secs(5);
/// An hour's samples.
const MAX_SAMPLES: usize = 720;

static SAMPLES: Mutex<VecDeque<Sample>> = Mutex::new(VecDeque::new());

/// E2B's `SandboxMetric`.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sample {
    timestamp: String,
    timestamp_unix: u64,
    cpu_count: usize,
    cpu_used_pct: f64,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
    /// The idle time and all time of the CPUs since the boot.
    #[serde(skip)]
    ticks: (u64, u64),
}

pub(crate) async fn keep_sampling() {
    loop {
        tokio::time::sleep(INTERVAL).await;
        add_sample();
    }
}

/// The history, whose last sample is from this second. A new clone has no other of its own yet.
pub(crate) async fn history() -> Json<VecDeque<Sample>> {
    add_sample();
    Json(SAMPLES.lock().clone())
}

fn add_sample() -> Option<()> {
    let (mut samples, now) = (SAMPLES.lock(), UNIX_EPOCH.elapsed().ok()?.as_secs());
    if samples.back().is_some_and(|last| last.timestamp_unix == now) {
        return None;
    }
    let (stat, memory) =
        (fs::read_to_string("/proc/stat").ok()?, fs::read_to_string("/proc/meminfo").ok()?);
    let bytes = |name: &str| {
        let line = memory.lines().find_map(|line| line.strip_prefix(name))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    };
    // The fourth and fifth of the first eight columns are the idle time.
    let times: Vec<u64> =
        stat.split_whitespace().skip(1).take(8).filter_map(|it| it.parse().ok()).collect();
    let ticks = (times.get(3..5)?.iter().sum::<u64>(), times.iter().sum::<u64>());
    let before = samples.back().map_or((0, 0), |last| last.ticks);
    let (idle, all) = (ticks.0.saturating_sub(before.0), ticks.1.saturating_sub(before.1));
    let disk = nix::sys::statvfs::statvfs("/").ok()?;
    let sample = Sample {
        timestamp: entry::timestamp(now.try_into().ok()?, 0),
        timestamp_unix: now,
        cpu_count: stat.lines().filter(|line| line.starts_with("cpu")).count().saturating_sub(1),
        cpu_used_pct: 100.0 * all.saturating_sub(idle) as f64 / all.max(1) as f64,
        mem_used: bytes("MemTotal:")?.saturating_sub(bytes("MemAvailable:")?),
        mem_total: bytes("MemTotal:")?,
        mem_cache: bytes("Cached:")?,
        disk_used: disk.blocks().saturating_sub(disk.blocks_free()) * disk.fragment_size(),
        disk_total: disk.blocks() * disk.fragment_size(),
        ticks,
    };
    if samples.len() == MAX_SAMPLES {
        samples.pop_front();
    }
    samples.push_back(sample);
    Some(())
}
