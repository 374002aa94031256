//! `mvm bench`: measures mvm, alone or beside Firecracker, runc and plain processes.
//!
//! This crate knows mvm only by its REST API, through `mvm-client`. It calls mvm and Firecracker
//! from the measuring thread over connections that are already open, so each is timed as its
//! callers would see it. It works in a temporary folder with its own daemons, and it reports
//! figures without judging them.

#![forbid(unsafe_code)]

mod args;
mod child;
mod console;
mod firecracker;
mod guest;
mod http;
mod measure;
mod memory;
mod mvm;
mod relay;
mod report;
mod sandbox;
mod scratch;
mod session;
mod timing;
mod wait;

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context as _, Result};

pub use self::args::Bench;
pub use self::report::Report;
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
    /// Why a VM cannot have an outbound network on this host, or `None` if it can.
    pub no_network: Option<String>,
    /// Set this to interrupt the run, which then cleans up and returns an error.
    pub stop: Arc<AtomicBool>,
}

/// Blocks until the benchmark is done. Its processes and files are gone by then, even on failure.
pub fn run(bench: Bench, context: Context) -> Result<Report> {
    let output = match &bench {
        Bench::Snapshots(kind) => kind.common().output.as_deref(),
        Bench::Guest(args) => args.output.as_deref(),
    };
    if let Some(folder) = output {
        // Fail now, rather than after minutes of samples that would then be lost.
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    // Each instance takes a few descriptors, and there may be hundreds.
    mvm_wire::raise_descriptor_limit().context("cannot raise the descriptor limit")?;
    let report = match &bench {
        Bench::Snapshots(kind) => {
            let session = Session::new(kind, context)?;
            session.report(kind, measure::run(kind, &session)?)
        }
        Bench::Guest(args) => sandbox::run(args, &context)?,
    };
    if let Some(folder) = output {
        report.save(folder)?;
    }
    Ok(report)
}

/// Prints a line of progress on standard error. A failed write does not stop the benchmark.
fn print_status(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
