//! The snapshot benchmarks, with one module for each subcommand of `mvm bench` but `guest`.

mod burst;
mod cache;
mod density;
mod fork;
mod pool;
mod refault;
mod restore;
mod s3;
mod sleep;
mod snapshot;
mod starts;
mod store;
mod under_firecracker;

use anyhow::Result;

pub use self::starts::{FirecrackerBaseline, StartSamples, keep_base_resident};
use crate::args::SnapshotBench;
use crate::report::Samples;
use crate::session::Session;

pub fn run(kind: &SnapshotBench, session: &Session) -> Result<Samples> {
    match kind {
        SnapshotBench::Restore(args) => restore::run(session, args),
        SnapshotBench::Burst(args) => burst::run(session, args),
        SnapshotBench::Snapshot(args) => snapshot::run(session, args),
        SnapshotBench::Fork(args) => fork::run(session, args),
        SnapshotBench::Sleep(args) => sleep::run(session, args.count),
        SnapshotBench::Store(args) => store::run(session, &args.counts),
        SnapshotBench::Cache(args) => cache::run(session, args),
        SnapshotBench::Pool(_) => pool::run(session),
        SnapshotBench::Density(args) => density::run(session, args.count),
    }
}
