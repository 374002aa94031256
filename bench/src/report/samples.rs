//! Raw samples, and the case and measure that each belongs to.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use mvm_api::Phase;
use serde::{Deserialize, Serialize};

/// All samples of a run, and the cases that had to be skipped.
#[derive(Default)]
pub struct Samples {
    /// The samples of each case and measure, in the order in which each pair first appeared.
    pub(super) taken: Vec<(Case, Measure, Vec<Sample>)>,
    pub(super) skipped: Vec<Skipped>,
}

/// A case that was asked for, but cannot run on this host.
#[derive(Debug, Serialize, Deserialize)]
pub struct Skipped {
    /// `SYSTEM/CASE`, where `*` stands for all.
    pub name: String,
    pub reason: String,
}

/// A system, and the conditions that it ran under.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Case {
    pub(super) system: System,
    #[serde(rename = "case")]
    pub(super) name: String,
    /// The name of another mvm case that this case is compared with.
    #[serde(skip)]
    pub(super) baseline: Option<String>,
    /// The name that this case shares with the only cases that it is compared and plotted with.
    #[serde(skip)]
    pub(super) group: Option<String>,
    /// The guest's memory size, for the cases that differ only in that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) memory_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum System {
    #[value(skip)]
    Mvm,
    #[value(skip)]
    Firecracker,
    // The places of `mvm bench guest`.
    Booted,
    Restored,
    Unikernel,
    UnikernelRestored,
    Gvisor,
    Runc,
    Process,
}

/// The quantity that a sample measures. `name_and_description` explains each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Measure {
    Running,
    Reply,
    Starts,
    Pause,
    Total,
    Stored,
    Refault,
    Memory,
    PageTables,
    DaemonMemory,
    ChunkP99,
    Time,
    Throughput,
    Rate,
    Flops,
    Cpu,
    Pss,
    Exits,
    Syscalls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Ms,
    Bytes,
    Ns,
    BytesPerSecond,
    PerSecond,
    StartsPerSecond,
    Flops,
    Percent,
    Count,
    PerRequest,
}

/// One measurement, in the unit of its measure.
#[derive(Debug, Serialize)]
pub struct Sample {
    pub(super) value: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) phases: Vec<Phase>,
    /// Other figures about this sample. A key ends in its unit, if it has one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub details: BTreeMap<&'static str, f64>,
}

impl Samples {
    pub fn add(&mut self, case: &Case, measure: Measure, sample: Sample) {
        match self.taken.iter_mut().find(|known| (&known.0, known.1) == (case, measure)) {
            Some((_, _, samples)) => samples.push(sample),
            None => self.taken.push((case.clone(), measure, vec![sample])),
        }
    }

    /// Returns the value of `needed`. If that is an error, records case `name` as skipped, with the
    /// error as the reason.
    pub fn or_skip<T>(&mut self, name: &str, needed: Result<T>) -> Option<T> {
        let record_skip = |error: anyhow::Error| {
            if !self.skipped.iter().any(|known| known.name == name) {
                crate::print_status(format_args!("Leaving a part out: {error:#}"));
                self.skipped.push(Skipped { name: name.to_owned(), reason: format!("{error:#}") });
            }
        };
        needed.map_err(record_skip).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.taken.is_empty()
    }
}

impl Case {
    pub fn mvm(name: &str) -> Self {
        Self {
            system: System::Mvm,
            name: name.to_owned(),
            baseline: None,
            group: None,
            memory_bytes: None,
        }
    }

    pub fn of(system: System, name: &str) -> Self {
        Self { system, ..Self::mvm(name) }
    }

    /// Makes the report give this case's ratio to the mvm case `baseline`.
    pub fn against(self, baseline: &str) -> Self {
        Self { baseline: (self.name != baseline).then(|| baseline.to_owned()), ..self }
    }

    /// Makes the report compare and plot this case only with the other cases of `group`.
    pub fn in_group(self, group: &str) -> Self {
        Self { group: Some(group.to_owned()), ..self }
    }

    pub fn firecracker(name: &str) -> Self {
        Self::of(System::Firecracker, name)
    }

    /// Returns the mvm case for a guest with this much memory.
    pub fn sized(memory_bytes: u64) -> Self {
        Self {
            memory_bytes: Some(memory_bytes),
            ..Self::mvm(&format!("{}MiB", memory_bytes >> 20))
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.system, self.name)
    }
}

impl System {
    pub(super) const PLACES: [Self; 7] = [
        Self::Booted,
        Self::Restored,
        Self::Unikernel,
        Self::UnikernelRestored,
        Self::Gvisor,
        Self::Runc,
        Self::Process,
    ];

    pub fn is_vm(self) -> bool {
        !matches!(self, Self::Gvisor | Self::Runc | Self::Process)
    }

    pub fn is_clone(self) -> bool {
        matches!(self, Self::Restored | Self::UnikernelRestored)
    }
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Measure {
    /// Returns the measure's name in a series, and its description for a plot's title.
    pub(super) fn name_and_description(self) -> (&'static str, &'static str) {
        match self {
            Self::Running => ("running", "time until the guest runs"),
            Self::Reply => ("reply", "time until the first reply"),
            Self::Starts => ("starts", "starts a second, until all have replied"),
            Self::Pause => ("pause", "time that the guest is paused"),
            Self::Total => ("total", "time until it is done"),
            Self::Stored => ("stored", "bytes stored"),
            Self::Refault => ("refault", "time that the next request loses"),
            Self::Memory => ("memory", "PSS of a clone, above one base"),
            Self::PageTables => ("page-tables", "page tables of a clone"),
            Self::DaemonMemory => ("daemon-memory", "PSS of the daemon"),
            Self::ChunkP99 => ("chunk-p99", "99th percentile of a clone's reads of a chunk"),
            Self::Time => ("time", "time of one operation"),
            Self::Throughput => ("throughput", "throughput"),
            Self::Rate => ("rate", "requests a second"),
            Self::Flops => ("flops", "floating-point operations a second"),
            Self::Cpu => ("cpu", "share of a core"),
            Self::Pss => ("pss", "PSS of an instance"),
            Self::Exits => ("exits", "KVM exits for each request"),
            Self::Syscalls => ("syscalls", "the VMM's system calls for each request"),
        }
    }

    pub(super) fn unit(self) -> Unit {
        match self {
            Self::Running
            | Self::Reply
            | Self::Pause
            | Self::Total
            | Self::Refault
            | Self::ChunkP99 => Unit::Ms,
            Self::Starts => Unit::StartsPerSecond,
            Self::Stored | Self::Memory | Self::PageTables | Self::DaemonMemory | Self::Pss => {
                Unit::Bytes
            }
            Self::Time => Unit::Ns,
            Self::Throughput => Unit::BytesPerSecond,
            Self::Rate => Unit::PerSecond,
            Self::Flops => Unit::Flops,
            Self::Cpu => Unit::Percent,
            Self::Exits | Self::Syscalls => Unit::PerRequest,
        }
    }
}

impl Unit {
    /// Returns the unit that tables and plots show, and how many of this unit make one of that.
    pub(super) fn display_unit(self) -> (&'static str, f64) {
        match self {
            Self::Ms => ("ms", 1.0),
            Self::Bytes => ("MiB", f64::from(1 << 20)),
            Self::Ns => ("µs", 1e3),
            Self::BytesPerSecond => ("MiB/s", f64::from(1 << 20)),
            Self::PerSecond => ("req/s", 1.0),
            Self::StartsPerSecond => ("starts/s", 1.0),
            Self::Flops => ("MFLOPS", 1e6),
            Self::Percent => ("%", 1.0),
            Self::Count => ("", 1.0),
            Self::PerRequest => ("a request", 1.0),
        }
    }
}

impl Sample {
    pub fn new(value: f64) -> Self {
        Self { value, phases: Vec::new(), details: BTreeMap::new() }
    }

    pub fn value(&self) -> f64 {
        self.value
    }

    pub fn with_phases(self, phases: Vec<Phase>) -> Self {
        Self { phases, ..self }
    }

    /// Adds a counter to the details, unless it is `None`.
    pub fn count(&mut self, name: &'static str, count: impl Into<Option<u64>>) {
        self.details.extend(count.into().map(|count| (name, count as f64)));
    }
}
