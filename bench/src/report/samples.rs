//! Raw measurements, and what each is of.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The samples of each case and measure, in the order in which those first came up.
#[derive(Default)]
pub struct Samples(pub(super) Vec<(Case, Measure, Vec<Sample>)>);

/// A system, and the conditions that it ran under.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Case {
    pub(super) system: System,
    #[serde(rename = "case")]
    pub(super) name: String,
    /// The case of mvm's that it is compared with.
    #[serde(skip)]
    pub(super) baseline: Option<String>,
    /// Set for the cases that differ only in this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) memory_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum System {
    Mvm,
    Firecracker,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Measure {
    Running,
    Reply,
    Pause,
    Total,
    Stored,
    Memory,
    PageTables,
    ChunkP99,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Unit {
    Ms,
    Bytes,
}

#[derive(Debug, Serialize)]
pub struct Sample {
    pub(super) value: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) phases: Vec<Phase>,
    /// What else is known of it. A name ends in its unit, if it has one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub details: BTreeMap<&'static str, f64>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    pub ms: f64,
}

impl Samples {
    pub fn add(&mut self, case: &Case, measure: Measure, sample: Sample) {
        match self.0.iter_mut().find(|known| (&known.0, known.1) == (case, measure)) {
            Some((_, _, samples)) => samples.push(sample),
            None => self.0.push((case.clone(), measure, vec![sample])),
        }
    }
}

impl Case {
    pub fn mvm(name: &str) -> Self {
        Self { system: System::Mvm, name: name.to_owned(), baseline: None, memory_bytes: None }
    }

    pub fn against(self, baseline: &str) -> Self {
        Self { baseline: (self.name != baseline).then(|| baseline.to_owned()), ..self }
    }

    pub fn firecracker(name: &str) -> Self {
        Self { system: System::Firecracker, ..Self::mvm(name) }
    }

    pub fn sized(memory_bytes: u64) -> Self {
        Self {
            memory_bytes: Some(memory_bytes),
            ..Self::mvm(&format!("{}MiB", memory_bytes >> 20))
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.system {
            System::Mvm => write!(f, "mvm/{}", self.name),
            System::Firecracker => write!(f, "firecracker/{}", self.name),
        }
    }
}

impl Measure {
    /// Its name, and what it means.
    pub(super) fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Running => ("running", "time until the guest runs"),
            Self::Reply => ("reply", "time until the first reply"),
            Self::Pause => ("pause", "time that the guest is paused"),
            Self::Total => ("total", "time until it is done"),
            Self::Stored => ("stored", "bytes stored"),
            Self::Memory => ("memory", "PSS of a clone, above one base"),
            Self::PageTables => ("page-tables", "page tables of a clone"),
            Self::ChunkP99 => ("chunk-p99", "99th percentile of a clone's reads of a chunk"),
        }
    }

    pub(super) fn unit(self) -> Unit {
        match self {
            Self::Running | Self::Reply | Self::Pause | Self::Total | Self::ChunkP99 => Unit::Ms,
            Self::Stored | Self::Memory | Self::PageTables => Unit::Bytes,
        }
    }
}

impl Unit {
    /// The unit that people read instead, and how many of this make one of that.
    pub(super) fn for_people(self) -> (&'static str, f64) {
        match self {
            Self::Ms => ("ms", 1.0),
            Self::Bytes => ("MiB", f64::from(1 << 20)),
        }
    }
}

impl Sample {
    pub fn new(value: f64) -> Self {
        Self { value, phases: Vec::new(), details: BTreeMap::new() }
    }

    pub fn with_phases(self, phases: Vec<Phase>) -> Self {
        Self { phases, ..self }
    }

    /// Adds a detail, if it is known.
    pub fn count(&mut self, name: &'static str, count: impl Into<Option<u64>>) {
        self.details.extend(count.into().map(|count| (name, count as f64)));
    }
}

/// To the microsecond, which keeps the JSON short.
pub fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
