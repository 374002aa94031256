//! The rows of `mvm bench all`: which figure each compares with which, and its target.

use mvm_wire::units::size;

use super::args::{AllBench, Group};
use super::steps::{S3_DELAY_MS, Step};
use crate::report::{Target, Unit};

/// The cases of `mvm bench devices`, each with its title.
const DEVICE_CASES: [(&str, &str); 8] = [
    ("block-read-4k", "Block reads of 4 KiB"),
    ("block-write-4k", "Block writes of 4 KiB"),
    ("block-read", "Block reads of 1 MiB"),
    ("block-write", "Block writes of 1 MiB"),
    ("net-send", "Network, from the guest"),
    ("net-receive", "Network, to the guest"),
    ("vsock-send", "Vsock, from the guest"),
    ("vsock-receive", "Vsock, to the guest"),
];

/// What one row shows.
pub struct RowSpec {
    pub group: Group,
    pub title: String,
    pub of: Source,
    pub over: Option<Source>,
    pub target: Option<Target>,
}

/// Where a figure is found: the median of a series, or of one of its details.
#[derive(Clone)]
pub struct Source {
    pub step: Step,
    pub series: String,
    pub detail: Option<(&'static str, Unit)>,
}

impl Step {
    fn series(self, name: &str) -> Source {
        Source { step: self, series: name.to_owned(), detail: None }
    }
}

impl Source {
    fn detail(self, name: &'static str, unit: Unit) -> Self {
        Self { detail: Some((name, unit)), ..self }
    }

    /// Starts a row that shows this figure.
    fn titled(self, title: impl Into<String>) -> RowSpec {
        RowSpec {
            group: self.step.group(),
            title: title.into(),
            of: self,
            over: None,
            target: None,
        }
    }
}

impl RowSpec {
    /// Compares the figure with another series of the same step.
    fn over(self, series: &str) -> Self {
        let over = self.of.step.series(series);
        Self { over: Some(over), ..self }
    }

    fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    fn ratio_at_most(self, limit: f64) -> Self {
        self.target(Target::RatioAtMost(limit))
    }
}

/// Returns the rows of the chosen groups, in the table's order.
pub fn chosen(args: &AllBench) -> Vec<RowSpec> {
    let all = [restores(args), snapshots(args), forks(), clones(args), apps(), devices()];
    let is_chosen = |row: &RowSpec| args.groups.is_empty() || args.groups.contains(&row.group);
    all.into_iter().flatten().filter(is_chosen).collect()
}

fn restores(args: &AllBench) -> Vec<RowSpec> {
    let local = |series, title| Step::Restore.series(series).titled(title);
    let s3 = Step::S3.series("mvm/s3/reply");
    vec![
        local("mvm/resident/running", "Restore until the vCPU runs")
            .over("firecracker/file/running")
            .ratio_at_most(0.2),
        local("mvm/resident/reply", "First reply, base resident")
            .over("firecracker/file/reply")
            .ratio_at_most(0.5),
        local("mvm/resident-spare/running", "Without a preloaded VMM, until the vCPU runs")
            .over("firecracker/file/running"),
        local("mvm/resident-spare/reply", "Without a preloaded VMM, first reply")
            .over("firecracker/file/reply"),
        local("mvm/cold/reply", "First reply, cold handler")
            .over("firecracker/file/reply")
            .ratio_at_most(1.0),
        local("mvm/cold-encrypted/reply", "First reply, encrypted store")
            .over("mvm/cold/reply")
            .ratio_at_most(1.1),
        s3.clone()
            .titled(format!("First reply from S3 at {S3_DELAY_MS} ms a request"))
            .over("mvm/cold/reply")
            .target(Target::ExcessAtMost(70.0)),
        s3.detail("relay_requests", Unit::Count)
            .titled("Requests to S3 for that restore")
            .target(Target::AtMost(25.0)),
        Step::Burst
            .series("mvm/resident/starts")
            .titled(format!("A burst of {} restores", args.workload.burst))
            .over("firecracker/file/starts")
            .target(Target::RatioAtLeast(2.0)),
    ]
}

fn snapshots(args: &AllBench) -> Vec<RowSpec> {
    let row = |series: &str, title: &str| Step::Snapshot.series(series).titled(title);
    let mut rows = Vec::new();
    for (series, title) in [
        ("mvm/first/pause", "Pause, first snapshot"),
        ("mvm/after-request/pause", "Pause after `r`"),
        ("mvm/after-rewrite/pause", "Pause after `w`"),
    ] {
        rows.push(row(series, title).over("firecracker/full/pause").ratio_at_most(0.01));
    }
    for &bytes in &args.workload.sizes {
        let series = format!("mvm/{}MiB/pause", bytes >> 20);
        let title = format!("First pause with {} of memory", size(bytes));
        rows.push(row(&series, &title).over("mvm/first/pause").ratio_at_most(3.0));
    }
    for (series, title) in [
        ("mvm/first/refault", "Lost to refaults, first snapshot"),
        ("mvm/after-request/refault", "Lost to refaults, snapshot after `r`"),
    ] {
        let over = Some(Step::OlderSnapshot.series(series));
        rows.push(RowSpec { over, ..row(series, title) }.ratio_at_most(0.5));
    }
    let fetched = Step::Fetch.series("mvm/cold/reply").detail("fetched_bytes", Unit::Bytes);
    let stored = Some(Step::Snapshot.series("mvm/first/stored"));
    rows.extend([
        row("mvm/first/total", "First snapshot until durable")
            .over("firecracker/full/total")
            .ratio_at_most(0.5),
        row("mvm/after-request/total", "Snapshot after `r` until durable")
            .over("firecracker/full/total")
            .ratio_at_most(0.05),
        row("mvm/first/stored", "Stored by the first snapshot")
            .over("firecracker/full/stored")
            .ratio_at_most(0.2),
        RowSpec { over: stored, ..fetched.titled("Fetched to answer `p`") }.ratio_at_most(0.05),
    ]);
    rows
}

/// Each fork's first reply follows its start, so that no cost hides behind the start.
fn forks() -> Vec<RowSpec> {
    let cases = [
        ("after-request", "Fork after `r`", 0.75),
        ("after-rewrite", "Fork after `w`", 2.5),
        ("first", "A booted VM's first fork", 1.0),
    ];
    let rows = cases.into_iter().flat_map(|(case, title, limit)| {
        let row = |measure, until| {
            let source = Step::Fork.series(&format!("mvm/{case}/{measure}"));
            source.titled(format!("{title}, {until}")).over(&format!("firecracker/file/{measure}"))
        };
        [row("running", "until it runs").ratio_at_most(limit), row("reply", "first reply")]
    });
    rows.collect()
}

fn clones(args: &AllBench) -> Vec<RowSpec> {
    vec![
        Step::Pool
            .series("mvm/warmed/reply")
            .titled("First reply from a warmed pool")
            .over("firecracker/file/reply")
            .ratio_at_most(0.1),
        Step::Density
            .series("mvm/clone/memory")
            .titled(format!("Memory of each of {} clones", args.workload.clones))
            .over("firecracker/file/memory")
            .target(Target::AtMost(f64::from(7 << 20))),
        Step::Sleep
            .series("mvm/wake/reply")
            .titled("First reply after a wake")
            .over("mvm/restore/reply")
            .ratio_at_most(1.2),
        Step::Sleep
            .series("mvm/asleep/daemon-memory")
            .titled(format!("The daemon with {} VMs asleep", args.workload.sleepers))
            .target(Target::AtMost(f64::from(100 << 20))),
        Step::Router
            .series("mvm/routed/total")
            .titled("A request through a router")
            .over("mvm/direct/total")
            .target(Target::ExcessAtMost(1.0)),
    ]
}

fn apps() -> Vec<RowSpec> {
    let row = |app: &str, title: &str| {
        let source = Step::Apps.series(&format!("mvm/{app}/reply"));
        source.titled(format!("{title}, first reply")).over(&format!("firecracker/{app}/reply"))
    };
    vec![
        row("python", "Python and NumPy").ratio_at_most(0.8),
        row("node", "Node"),
        row("redis", "Redis"),
    ]
}

fn devices() -> Vec<RowSpec> {
    let rows = DEVICE_CASES.into_iter().flat_map(|(case, title)| {
        let row = |measure: &str, what: &str| {
            let source = Step::Devices.series(&format!("mvm/{case}/{measure}"));
            source.titled(format!("{title}: {what}")).over(&format!("firecracker/{case}/{measure}"))
        };
        [
            row("throughput", "throughput").target(Target::RatioAtLeast(1.0)),
            row("exits", "exits a request").ratio_at_most(1.0),
            row("syscalls", "system calls a request").ratio_at_most(1.0),
        ]
    });
    rows.collect()
}
