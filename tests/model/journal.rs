//! The files through which the model test and its fake VMMs talk. Both programs include this module.
//!
//! The daemon gives a VMM no arguments and no environment, so the files lie beside the fake's program.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

/// The file that holds the [`FaultPlan`], as JSON.
pub const PLAN_FILE: &str = "fault-plan.json";
/// The file that holds an encoded machine state, which a fake that was booted gives to its forks.
pub const STATE_FILE: &str = "machine-state";
const JOURNAL_FILE: &str = "journal.ndjson";

/// Decides which delays and failures the fakes inject.
#[derive(Serialize, Deserialize)]
pub struct FaultPlan {
    pub seed: u64,
    /// The chance that a step fails, in thousandths.
    pub failures_per_mille: u32,
}

/// An interval on the monotonic clock, which all processes share, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span {
    pub began: u128,
    pub ended: u128,
}

/// Something that happened to a fake VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The process began.
    Spawned,
    /// The VMM was told what to run.
    Loaded,
    /// The VMM was given a new identity, as it is when it is taken from a pool.
    Relinked,
    /// The VMM refused a request, as its plan said.
    Refused,
    /// The VMM exited as its plan said, or the test killed it. It answered nothing afterwards.
    Died,
}

/// One line of the journal.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// The event happened at some moment of this span.
    pub span: Span,
    pub pid: u32,
    pub event: Event,
}

/// Reads the monotonic clock.
pub fn now() -> u128 {
    let time = ClockId::CLOCK_MONOTONIC.now().expect("Linux has a monotonic clock");
    Duration::from(time).as_nanos()
}

/// Appends an entry with one write, so that the lines of several processes do not mix.
pub fn append(folder: &Path, entry: Entry) -> io::Result<()> {
    let line = serde_json::to_string(&entry)? + "\n";
    let mut file = OpenOptions::new().append(true).create(true).open(folder.join(JOURNAL_FILE))?;
    file.write_all(line.as_bytes())
}

/// Reads all the entries that have been written whole.
pub fn read(folder: &Path) -> io::Result<Vec<Entry>> {
    let text = match fs::read_to_string(folder.join(JOURNAL_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        other => other?,
    };
    // A SIGKILL can cut a write short, and such a line does not parse.
    Ok(text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}
