//! The benchmarks of snapshots.

mod cache;
mod density;
mod fork;
mod pool;
mod restore;
mod s3;
mod scale;
mod served;
mod snapshot;
mod starts;

use anyhow::Result;

use crate::args::Kind;
use crate::report::Samples;
use crate::session::Session;

pub fn run(kind: &Kind, session: &Session) -> Result<Samples> {
    match kind {
        Kind::Restore(args) => restore::run(session, args),
        Kind::Snapshot(_) => snapshot::run(session),
        Kind::Fork(args) => fork::run(session, args),
        Kind::Store(args) => scale::run(session, &args.counts),
        Kind::Cache(args) => cache::run(session, args),
        Kind::Pool(_) => pool::run(session),
        Kind::Density(args) => density::run(session, args.count),
    }
}
