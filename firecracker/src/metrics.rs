//! Firecracker's metrics: a line of JSON for each flush, with what has happened since the previous
//! flush.

use std::fs::File;
use std::io::Write;
use std::mem;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use mvm_vmm::{IoCount, Usage};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::log::open_output;
use crate::resources::Resources;

const BLOCK: [&str; 4] = ["read_count", "read_bytes", "write_count", "write_bytes"];
const NET: [&str; 4] = ["rx_packets_count", "rx_bytes_count", "tx_packets_count", "tx_bytes_count"];

/// The body of `PUT /metrics`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    pub metrics_path: PathBuf,
}

/// The metrics file, and the counters between two flushes.
#[derive(Default)]
pub struct MetricsWriter {
    file: Option<File>,
    /// The VMM's counters at the previous flush.
    reported: Usage,
    /// How many API requests came since the previous flush, and how many of them failed.
    requests: (u64, u64),
}

impl MetricsWriter {
    pub fn configure(&mut self, new: Metrics) -> Result<()> {
        ensure!(self.file.is_none(), "the metrics have a path already");
        open_output(&new.metrics_path).map(|file| self.file = Some(file))
    }

    pub fn count_request(&mut self, is_ok: bool) {
        self.requests = (self.requests.0 + 1, self.requests.1 + u64::from(!is_ok));
    }

    /// Writes one line. It does nothing if no path has been configured.
    pub fn flush(&mut self, resources: &Resources, usage: Usage) -> Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let (old, (requests, failures)) =
            (mem::replace(&mut self.reported, usage), mem::take(&mut self.requests));
        let mut line = json!({
            "utc_timestamp_ms": UNIX_EPOCH.elapsed()?.as_millis(),
            "api_server": {"requests_count": requests, "requests_fails": failures},
        });
        let networks = |usage: &Usage| [&[usage.network], &usage.more_networks[..]].concat();
        let ids = resources.network_interfaces.iter().map(|it| &it.iface_id);
        add_devices(&mut line, ("net", NET), ids, &networks(&self.reported), &networks(&old));
        let ids = resources.drives.iter().map(|it| &it.drive_id);
        add_devices(&mut line, ("block", BLOCK), ids, &self.reported.disks, &old.disks);
        file.write_all(format!("{line}\n").as_bytes()).context("cannot write the metrics")
    }
}

/// Adds the growth of each device of one `kind` to `line`, and their total.
fn add_devices<'a>(
    line: &mut Value,
    (kind, names): (&str, [&str; 4]),
    ids: impl Iterator<Item = &'a String>,
    new: &[[IoCount; 2]],
    old: &[[IoCount; 2]],
) {
    let mut total = [0u64; 4];
    for (index, (id, &new)) in ids.zip(new).enumerate() {
        let own = delta(new, old.get(index).copied().unwrap_or_default());
        total = std::array::from_fn(|n| total[n].saturating_add(own[n]));
        line[format!("{kind}_{id}")] = named(names, own);
    }
    line[kind] = named(names, total);
}

/// The growth of a device's counters, in the order of `BLOCK` and `NET`.
fn delta(new: [IoCount; 2], old: [IoCount; 2]) -> [u64; 4] {
    let [new, old] = [new, old].map(|[a, b]| [a.operations, a.bytes, b.operations, b.bytes]);
    std::array::from_fn(|n| new[n].saturating_sub(old[n]))
}

fn named(names: [&str; 4], values: [u64; 4]) -> Value {
    names.into_iter().zip(values).collect()
}
