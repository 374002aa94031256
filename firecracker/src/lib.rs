//! Firecracker's REST API and command line, over one confined `mvm-vmm`.
//!
//! It needs no daemon and opens no store. It refuses each feature that it does not support by name,
//! and `docs/reference/firecracker.md` lists those.

#![forbid(unsafe_code)]

mod config_file;
mod console;
mod http;
mod instance;
mod log;
mod machine;
mod metrics;
mod mmds;
mod resources;
mod routes;
mod snapshot;
mod uffd;
mod vsock;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use mvm_wire::ExitRecord;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, interval_at};

use self::instance::Instance;
use self::log::{Level, Logger};
use self::machine::VmmProgram;
use self::metrics::Metrics;
use self::mmds::Document;

/// The release of Firecracker whose API this crate serves, with mvm's own version.
pub const RELEASE: &str = concat!("v1.14.0+mvm.", env!("CARGO_PKG_VERSION"));
const VERSION: &str = RELEASE.split_at(1).1;
/// How long a shutdown waits for a request that is under way.
const LAST_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// The most bytes of a body, the metadata or a file of JSON.
const MAX_DOCUMENT: u64 = 16 << 20;
const METRICS_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Options {
    /// The socket to serve the API on
    #[arg(long, value_name = "PATH", default_value = "/run/firecracker.socket")]
    api_sock: PathBuf,
    /// Boot the VM that this JSON file describes
    #[arg(long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Serve no API
    #[arg(long, requires = "config_file")]
    no_api: bool,
    /// The instance's id, for the API and the log
    #[arg(long, default_value = "anonymous-instance")]
    id: String,
    /// Give the VMM no system call filter; the rest of its sandbox stays
    #[arg(long)]
    no_seccomp: bool,
    /// A file or a FIFO for the log
    #[arg(long, value_name = "FILE")]
    log_path: Option<PathBuf>,
    /// The least that is logged [default: info]
    #[arg(long)]
    level: Option<Level>,
    /// Put the level in each line of the log
    #[arg(long)]
    show_level: bool,
    /// Put the source file and line there
    #[arg(long)]
    show_log_origin: bool,
    /// A file or a FIFO for the metrics
    #[arg(long, value_name = "FILE")]
    metrics_path: Option<PathBuf>,
    /// A JSON file with the metadata service's first content
    #[arg(long, value_name = "FILE")]
    metadata: Option<PathBuf>,
    /// The most bytes in a request's body
    #[arg(long, value_name = "BYTES", default_value_t = 51_200, value_parser = size_limit())]
    http_api_max_payload_size: usize,
    /// The most bytes of metadata [default: that of a body]
    #[arg(long, value_name = "BYTES", value_parser = size_limit())]
    mmds_size_limit: Option<usize>,
}

/// The metadata must fit in one message to the VMM.
fn size_limit() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_DOCUMENT)
}

/// What the VM's threads report to `serve`.
enum Event {
    Started,
    Ended(ExitRecord),
}

/// A guard that ends the VM when it is dropped.
struct ShutdownGuard(Arc<Mutex<Instance>>);

impl Drop for ShutdownGuard {
    fn drop(&mut self) {
        // A snapshot in progress is finished first. If it takes too long, the VMM ends with this
        // process anyway.
        self.0
            .try_lock_for(LAST_REQUEST_TIMEOUT)
            .into_iter()
            .for_each(|mut instance| instance.end());
    }
}

/// Serves the API until the guest has ended. `vmm` is the path of `mvm-vmm`. `on_start` is called
/// when the VM has started, from which point standard input and output are the guest's console.
pub async fn serve(options: Options, vmm: PathBuf, mut on_start: impl FnMut()) -> Result<()> {
    let (sender, mut events) = mpsc::unbounded_channel();
    let max_body = options.http_api_max_payload_size;
    let mut metadata = Document::new(options.mmds_size_limit.unwrap_or(max_body));
    if let Some(path) = &options.metadata {
        let read = config_file::read_json(path, MAX_DOCUMENT).and_then(|it| metadata.replaced(it));
        metadata = read.with_context(|| path.display().to_string())?;
    }
    let program = VmmProgram { path: vmm, has_seccomp: !options.no_seccomp };
    let mut instance = Instance::new(options.id, program, metadata, sender);
    instance.log.configure(Logger {
        log_path: options.log_path,
        level: options.level,
        show_level: Some(options.show_level),
        show_log_origin: Some(options.show_log_origin),
    })?;
    if let Some(metrics_path) = options.metrics_path {
        instance.metrics.configure(Metrics { metrics_path })?;
    }
    let ShutdownGuard(instance) = &ShutdownGuard(Arc::new(Mutex::new(instance)));
    let api = (!options.no_api).then(|| http::Api::bind(options.api_sock)).transpose()?;
    if let Some(path) = &options.config_file {
        config_file::boot(&mut instance.lock(), path)?;
    }
    api.iter().try_for_each(|api| api.serve(instance.clone(), max_body))?;

    let mut ticks = interval_at(Instant::now() + METRICS_INTERVAL, METRICS_INTERVAL);
    let exit = loop {
        tokio::select! {
            Some(event) = events.recv() => match event {
                Event::Started => on_start(),
                Event::Ended(exit) => break exit,
            },
            _ = ticks.tick() => {
                let instance = instance.clone();
                spawn_blocking(move || drop(instance.lock().flush_metrics()));
            }
        }
    };
    let level = if exit.outcome.is_ok() { Level::Info } else { Level::Error };
    instance.lock().log.write(level, format_args!("the VM has ended: {}", exit.reason));
    if exit.outcome.is_err() {
        bail!("the VM failed: {}", exit.reason);
    }
    Ok(())
}
