//! `mvm bench restore`: times restores in cases that range from a snapshot whose pages are already
//! in memory to one in a bucket that the host has never read.

use std::process::Command;

use anyhow::Result;
use mvm_api::Prefetch;

use super::s3::Bucket;
use super::starts::{ConcurrentClients, FirecrackerBaseline, add_starts, keep_base_resident};
use super::under_firecracker::FirecrackerWithMvmHandler;
use crate::args::{Restore, RestoreCase};
use crate::child::output_of;
use crate::firecracker::{Backend, Firecracker};
use crate::mvm::{Daemon, Store};
use crate::report::{Case, Samples};
use crate::session::Session;

pub fn run(session: &Session, args: &Restore) -> Result<Samples> {
    let has = |case| args.cases.is_empty() || args.cases.contains(&case);
    // Check the user's arguments before the slow preparation.
    if has(RestoreCase::Uffd) {
        session.firecracker.as_ref().map(Firecracker::handler).transpose()?;
    }
    let delay = args.delay.unwrap_or_default();
    let open = |url| Bucket::new(url, &session.context.store_environment, delay);
    let bucket = args.s3.as_deref().map(open).transpose()?;

    let snapshot = session.prepare()?;
    let baseline = FirecrackerBaseline::prepare(session)?;
    let resident = session.daemon()?;
    let _upload = bucket.as_ref().map(|it| it.upload(session, &resident, &snapshot)).transpose()?;
    let encrypted = args.encrypted.then(|| encrypt(session, &resident, &snapshot)).transpose()?;
    let handler_store = bucket.as_ref().map_or(&session.store, |it| &it.direct);
    let with_mvm_handler = baseline
        .as_ref()
        .filter(|_| has(RestoreCase::UnderFirecracker))
        .map(|baseline| {
            FirecrackerWithMvmHandler::prepare(session, baseline, &resident, handler_store)
        })
        .transpose()?;
    keep_base_resident(session, &resident, &snapshot)?;

    let restore = |daemon: &Daemon, store: &Store, prefetch| {
        ConcurrentClients::new(session, daemon, store)?
            .time(|client| client.restore(&snapshot, prefetch))
    };
    let mut samples = Samples::default();
    session.rounds(&mut samples, |samples| {
        let local = &session.store;
        if has(RestoreCase::Resident) {
            add_starts(samples, &Case::mvm("resident"), restore(&resident, local, Prefetch::Map)?);
        }
        if has(RestoreCase::ResidentSpare) {
            let clients = ConcurrentClients::new(session, &resident, local)?;
            let starts = clients.time(|client| client.restore_without_preloading(&snapshot))?;
            add_starts(samples, &Case::mvm("resident-spare"), starts);
        }
        if has(RestoreCase::ResidentCopy) {
            let starts = restore(&resident, local, Prefetch::Copy)?;
            add_starts(samples, &Case::mvm("resident-copy"), starts);
        }
        if has(RestoreCase::Cold) {
            let starts = restore(&session.daemon()?, local, Prefetch::Map)?;
            add_starts(samples, &Case::mvm("cold"), starts);
        }
        if let Some(store) = &encrypted {
            add_starts(
                samples,
                &Case::mvm("cold-encrypted").against("cold"),
                restore(&session.daemon()?, store, Prefetch::Map)?,
            );
        }
        if let Some(bucket) = &bucket {
            let mut starts = restore(&session.daemon()?, &bucket.delayed, Prefetch::Map)?;
            // The daemon has ended, so this counts all its requests, even those after the reply.
            let requests = bucket.take_requests();
            starts.iter_mut().for_each(|start| start.reply.count("relay_requests", requests));
            add_starts(samples, &Case::mvm("s3"), starts);
        }
        if let Some(baseline) = &baseline {
            baseline.sample(Backend::File, samples)?;
            if has(RestoreCase::Uffd) {
                baseline.sample(Backend::Userfaultfd, samples)?;
            }
        }
        with_mvm_handler.iter().try_for_each(|case| case.sample(samples))
    })?;
    Ok(samples)
}

/// Copies the snapshot to a store of its own, under a new key.
fn encrypt(session: &Session, daemon: &Daemon, snapshot: &str) -> Result<Store> {
    let key = session.folder().join("key");
    let mut generate = Command::new(&session.context.program);
    output_of(generate.args(["key", "generate"]).arg(&key), &session.timeouts.wait_limit)?;
    let store =
        Store::local(&session.store_folder().join("encrypted"))?.with_key(&key.to_string_lossy());
    daemon.connect(&session.store)?.copy(snapshot, &store).map(|_| store)
}
