//! `mvm bench`: measures mvm, by itself or beside Firecracker.
//!
//! It knows mvm only by its REST API, and drives both systems through one HTTP client, so each is
//! timed as its callers would see it. It works in a folder of its own, and judges no figure.

#![forbid(unsafe_code)]

mod args;
mod firecracker;
mod guest;
mod http;
mod measure;
mod memory;
mod mvm;
mod patience;
mod program;
mod relay;
mod report;
mod scratch;
mod session;

use std::fs;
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
    /// Once this is set, the run cleans up and fails.
    pub stop: Arc<AtomicBool>,
}

/// Blocks until the benchmark is done. Its processes and files are gone by then, even on failure.
pub fn run(bench: Bench, context: Context) -> Result<Report> {
    let output = bench.common().output.as_deref();
    if let Some(folder) = output {
        // Now, and not when minutes of samples would be lost.
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let session = Session::new(&bench, context)?;
    let report = session.report(&bench, measure::run(&bench, &session)?);
    if let Some(folder) = output {
        report.save(folder)?;
    }
    Ok(report)
}
