//! `mvm snapshot serve`: a page-fault handler for Firecracker, which serves the memory of an
//! imported snapshot from the store. It runs in the foreground, without the daemon.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{self, Path};
use std::pin::pin;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mvm_daemon::{Config, Home};
use mvm_snapshotter::firecracker;
use mvm_store::{IfTaken, MapReader, PAGE_SIZE, Progress};
use mvm_uffd_handler::{FirecrackerHandler, Prefetch, Served, Serving};
use mvm_wire::units::size;
use serde::Serialize;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use super::instance::fault_timeout_ms;
use super::{exit_status, termination_signal};
use crate::args::ServeSnapshot;
use crate::output::{self, Output};
use crate::store_choice::StoreChoice;

/// The totals that are printed when the handler exits.
#[derive(Default, Serialize)]
struct Summary {
    vms: u64,
    /// The number of VMs that the handler failed to serve, or had to end.
    failed: u64,
    faults: u64,
    fetched_bytes: u64,
    store_requests: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    recorded_pages: Option<usize>,
}

pub async fn serve(
    home: &Home,
    store: StoreChoice,
    out: Output,
    args: ServeSnapshot,
) -> Result<ExitCode> {
    let (config, interrupted) = (Config::load(home)?, termination_signal()?);
    let store = store.open(home, &config).await?;
    let snapshot = store.find(&args.name).await?;
    let memory = firecracker::memory(&snapshot)?.clone();
    let is_same = firecracker::is_same_place(&args.socket, &args.state_out);
    ensure!(!is_same, "the socket and the state need a path each");
    remove_stale_socket(&args.socket)?;
    mvm_runtime::require_lease_access(&store, &config.host).await?;
    let if_taken = if args.force { IfTaken::Replace } else { IfTaken::Refuse };
    firecracker::write_state(&snapshot, &path::absolute(&args.state_out)?, if_taken)?;
    let handler = Arc::new(FirecrackerHandler::new(Serving {
        store: store.clone(),
        snapshot: snapshot.manifest.id(),
        memory: memory.clone(),
        prefetch: match args {
            ServeSnapshot { record: true, .. } => Prefetch::Record,
            ServeSnapshot { no_prefetch: true, .. } => Prefetch::None,
            _ => Prefetch::Copy,
        },
        fault_timeout: fault_timeout_ms(args.fault_timeout)?
            .map(Duration::from_millis)
            .or(config.host.fault_timeout),
        memory_budget: config.host.limits.memory_budget,
        learned: home.learned_cache(),
    })?);

    let (mut summary, mut touches) = (Summary::default(), Vec::new());
    let record_outcome = |served: Result<Served, mvm_uffd_handler::Error>| {
        let failure = served.map(|served| {
            summary.faults += served.counters.faults;
            touches.extend(served.touches);
            served.failure.map(|why| format!("the VMM with pid {} was ended: {why}", served.pid))
        });
        let failure = failure.unwrap_or_else(|error| Some(error.to_string()));
        failure.iter().for_each(output::print_error);
        (summary.vms, summary.failed) =
            (summary.vms + 1, summary.failed + u64::from(failure.is_some()));
    };
    let mut result = serve_connections(&handler, &args, interrupted, record_outcome).await;
    (summary.fetched_bytes, summary.store_requests) =
        (store.traffic().bytes(), store.traffic().requests());
    if result.is_ok() && summary.failed == 0 && !touches.is_empty() {
        let pages: HashSet<_> = touches.iter().map(|touch| touch.page).collect();
        summary.recorded_pages = Some(pages.len().min(mvm_store::Trace::MAX_PAGES));
        let (key, maps) = (snapshot.manifest.set_key(), [MapReader::new(store.clone(), memory)]);
        let written = store.write_working_set(key, &maps, touches, &Progress::default()).await;
        result = written.map(drop).context("cannot store the working set");
    }
    tokio::join!(handler.release(), store.flush_cache());
    result?;
    exit_status(out.show(&summary, describe), summary.failed == 0)
}

/// Accepts Firecracker processes, and serves each on its own thread. Returns once the last VM has
/// ended, unless `--keep` was given. A signal ends all VMs and returns.
async fn serve_connections(
    handler: &Arc<FirecrackerHandler>,
    args: &ServeSnapshot,
    interrupted: impl Future,
    mut record_outcome: impl FnMut(Result<Served, mvm_uffd_handler::Error>),
) -> Result<()> {
    let listener = listen(&args.socket)
        .with_context(|| format!("cannot listen on {}", args.socket.display()))?;
    let (mut interrupted, mut vmms, mut has_served) = (pin!(interrupted), JoinSet::new(), false);
    let mut result = Ok(());
    while result.is_ok() && (args.keep || !has_served || !vmms.is_empty()) {
        tokio::select! {
            accepted = next_connection(&listener) => {
                let socket = accepted.and_then(UnixStream::into_std);
                result = socket.and_then(|socket| {
                    let handler = handler.clone();
                    socket.set_nonblocking(false)?;
                    vmms.spawn_blocking(move || handler.serve(&socket).transpose());
                    Ok(())
                });
            }
            Some(ended) = vmms.join_next() => has_served |= ended?.map(&mut record_outcome).is_some(),
            _ = &mut interrupted => break,
        }
    }
    let _ = fs::remove_file(&args.socket);
    handler.close();
    vmms.join_all().await.into_iter().flatten().for_each(record_outcome);
    result.context("cannot accept a connection")
}

/// Accepts a connection, and retries after a passing error such as a shortage of descriptors.
/// Giving up would end every VM that is being served.
async fn next_connection(listener: &UnixListener) -> std::io::Result<UnixStream> {
    loop {
        match listener.accept().await {
            Err(error) if !mvm_wire::is_listener_broken(&error) => {
                tokio::time::sleep(mvm_wire::ACCEPT_RETRY_DELAY).await;
            }
            other => return other.map(|(socket, _)| socket),
        }
    }
}

/// Removes a socket on which nothing listens any more. Fails if anything else is at that path.
fn remove_stale_socket(socket: &Path) -> Result<()> {
    let Ok(old) = socket.symlink_metadata() else { return Ok(()) };
    let is_stale = old.file_type().is_socket() && mvm_wire::connect(socket).is_err();
    ensure!(is_stale, "{} exists, and is in use or no socket; pick another path", socket.display());
    Ok(fs::remove_file(socket)?)
}

/// Binds under a temporary name and then renames the socket, so that a caller who waits for the
/// path to appear can connect at once.
fn listen(path: &Path) -> std::io::Result<UnixListener> {
    let staged = path.with_file_name(format!(".mvm-{}.sock", std::process::id()));
    let listener = mvm_wire::bind(&staged)?;
    fs::rename(staged, path).and(listener.set_nonblocking(true))?;
    UnixListener::from_std(listener)
}

fn describe(summary: &Summary) -> String {
    let Summary { vms, faults, fetched_bytes, store_requests, recorded_pages, .. } = summary;
    let recorded =
        recorded_pages.map(|pages| format!("; recorded {}", size((pages * PAGE_SIZE) as u64)));
    let (fetched, recorded) = (size(*fetched_bytes), recorded.unwrap_or_default());
    format!(
        "VMs: {vms}, faults: {faults}, fetched: {fetched} in {store_requests} requests{recorded}"
    )
}
