//! `mvm bench`: measures mvm, by itself or beside Firecracker, runc and plain processes.
//!
//! It knows mvm only by its REST API, and drives both systems through one HTTP client, so each is
//! timed as its callers would see it. It works in a folder of its own, and judges no figure.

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

/// What the calling command knows.
pub struct Context {
    /// The `mvm` executable.
    pub program: PathBuf,
    /// The URL of the caller's store, which is only read, and only for `--snapshot`.
    pub store: String,
    /// The caller's key for that store, or `none`.
    pub key: String,
    /// The caller's `AWS_*` variables and `HOME`.
    pub store_environment: Vec<(String, String)>,
    pub is_emulated: bool,
    /// The distribution's kernel, or why this host cannot boot it.
    pub kernel: Result<PathBuf, String>,
    /// Why a VM cannot have an outbound network here, if so.
    pub no_network: Option<String>,
    /// Once this is set, the run cleans up and fails.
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

/// Tells the user how it is going. Nobody listening is no reason to stop.
fn print_status(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
