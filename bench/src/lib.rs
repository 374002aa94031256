//! `mvm bench`: measures mvm, alone or beside Firecracker, gVisor, runc and plain processes.
//!
//! This crate knows mvm only by its REST API, through `mvm-client`. It calls mvm and Firecracker
//! from the measuring thread over connections that are already open, so each is timed as its
//! callers would see it. It works in a temporary folder with its own daemons. Only `all` knows the
//! targets, and the other benchmarks report figures without judging them.

#![forbid(unsafe_code)]

mod all;
mod apps;
mod args;
mod child;
mod console;
pub mod counters;
mod devices;
mod e2b;
mod firecracker;
mod guest;
mod http;
mod linux;
mod measure;
mod memory;
mod mvm;
mod programs;
mod relay;
mod report;
mod router;
mod sandbox;
mod scratch;
mod session;
mod timing;
mod wait;

use std::fmt::{self, Display};
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context as _, Result};
use serde::Serialize;

pub use self::args::Bench;
pub use self::report::{Report, TargetReport};
use self::session::Session;

/// What the benchmarks need to know from the `mvm` command, about the user and the host.
#[derive(Clone)]
pub struct Context {
    /// The `mvm` executable.
    pub program: PathBuf,
    /// The URL of the caller's store, which is only read, and only for `--snapshot`.
    pub store: String,
    /// The caller's key for that store, or `none`.
    pub key: String,
    /// The caller's `AWS_*` variables and `HOME`.
    pub store_environment: Vec<(String, String)>,
    /// Whether this runs in the lab, whose times say little about real hardware.
    pub is_emulated: bool,
    /// The distribution's kernel, or why this host cannot boot it.
    pub kernel: Result<PathBuf, String>,
    pub lab: Lab,
    /// Why a VM cannot have an outbound network on this host, or `None` if it can.
    pub no_network: Option<String>,
    /// Set this to interrupt the run, which then cleans up and returns an error.
    pub stop: Arc<AtomicBool>,
}

/// Whether Linux guests have to run in the lab on this host, and whether they can.
#[derive(Clone, PartialEq, Eq)]
pub enum Lab {
    NotNeeded,
    Available,
    /// The host's KVM cannot boot Linux, and the lab cannot start for this reason.
    Missing(String),
}

/// What a benchmark found. It serializes as the `--json` document, and displays as tables.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Results {
    Series(Report),
    Targets(TargetReport),
}

impl Results {
    /// Says whether a part of the run failed, although the rest has results.
    pub fn has_failure(&self) -> bool {
        matches!(self, Self::Targets(report) if report.has_failure())
    }
}

impl Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Series(report) => report.fmt(f),
            Self::Targets(report) => report.fmt(f),
        }
    }
}

/// Blocks until the benchmark is done. Its processes and files are gone by then, even on failure.
pub fn run(bench: Bench, context: Context) -> Result<Results> {
    let output = match &bench {
        Bench::All(args) => args.output.as_deref(),
        Bench::Snapshots(kind) => kind.common().output.as_deref(),
        Bench::Guest(args) => args.output.as_deref(),
        Bench::Apps(args) => args.output.as_deref(),
        Bench::Devices(args) => args.output.as_deref(),
        Bench::Router(args) => args.output.as_deref(),
        Bench::E2b(args) => args.output.as_deref(),
    };
    if let Some(folder) = output {
        // Fail now, rather than after minutes of samples that would then be lost.
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    // Each instance takes a few descriptors, and there may be hundreds.
    mvm_wire::raise_descriptor_limit().context("cannot raise the descriptor limit")?;
    let report = match &bench {
        Bench::All(args) => {
            let report = all::run(args, &context)?;
            output.iter().try_for_each(|folder| report.save(folder))?;
            return Ok(Results::Targets(report));
        }
        Bench::Snapshots(kind) => {
            let session = Session::new(kind, context)?;
            session.report(kind, measure::run(kind, &session)?)
        }
        Bench::Guest(args) => sandbox::run(args, &context)?,
        Bench::Apps(args) => apps::run(args, &context)?,
        Bench::Devices(args) => devices::run(args, &context)?,
        Bench::Router(args) => router::run(args, &context)?,
        Bench::E2b(args) => e2b::run(args, &context)?,
    };
    if let Some(folder) = output {
        report.save(folder)?;
    }
    Ok(Results::Series(report))
}

/// Prints a line of progress on standard error. A failed write does not stop the benchmark.
fn print_status(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
