//! Restores, from a base that is in memory down to a bucket that the host has never read.

use std::process::Command;

use anyhow::Result;

use super::s3::Bucket;
use super::served::Served;
use super::starts::{Callers, Peer, keep};
use crate::args::Restore;
use crate::firecracker::{Backend, Firecracker};
use crate::mvm::{Service, Store};
use crate::program::output_of;
use crate::report::{Case, Samples};
use crate::session::Session;

pub fn run(session: &Session, args: &Restore) -> Result<Samples> {
    // What the user may have got wrong comes before what is slow.
    session.firecracker.as_ref().map(Firecracker::handler).transpose()?;
    let delay = args.delay.unwrap_or_default();
    let open = |url| Bucket::new(url, &session.context.store_environment, delay);
    let bucket = args.s3.as_deref().map(open).transpose()?;

    let snapshot = session.prepare()?;
    let peer = Peer::prepare(session)?;
    let resident = session.service()?;
    let _upload = bucket.as_ref().map(|it| it.upload(session, &resident, &snapshot)).transpose()?;
    let encrypted = args.encrypted.then(|| encrypt(session, &resident, &snapshot)).transpose()?;
    let served_from = bucket.as_ref().map_or(&session.store, |it| &it.direct);
    let served = peer
        .as_ref()
        .map(|peer| Served::prepare(session, peer, &resident, served_from))
        .transpose()?;
    hold_base(session, &resident, &snapshot)?;

    let restore = |service: &Service, store: &Store, prefetch| {
        Callers::new(session, service, store)?.time(|client| client.restore(&snapshot, prefetch))
    };
    let mut samples = Samples::default();
    session.rounds(&mut samples, |samples| {
        let local = &session.store;
        keep(samples, &Case::mvm("resident"), restore(&resident, local, "map")?);
        keep(samples, &Case::mvm("resident-copy"), restore(&resident, local, "copy")?);
        keep(samples, &Case::mvm("cold"), restore(&session.service()?, local, "map")?);
        if let Some(store) = &encrypted {
            keep(
                samples,
                &Case::mvm("cold-encrypted").against("cold"),
                restore(&session.service()?, store, "map")?,
            );
        }
        if let Some(bucket) = &bucket {
            let mut starts = restore(&session.service()?, &bucket.delayed, "map")?;
            // The service has ended, so this is all that it asked for, and not only by the reply.
            let requests = bucket.take_requests();
            starts.iter_mut().for_each(|start| start.reply.count("relay_requests", requests));
            keep(samples, &Case::mvm("s3"), starts);
        }
        if let Some(peer) = &peer {
            peer.sample(Backend::File, samples)?;
            peer.sample(Backend::Userfaultfd, samples)?;
        }
        served.iter().try_for_each(|served| served.sample(samples))
    })?;
    Ok(samples)
}

/// Copies the snapshot to a store of its own, under a new key.
fn encrypt(session: &Session, service: &Service, snapshot: &str) -> Result<Store> {
    let key = session.folder().join("key");
    let mut generate = Command::new(&session.context.program);
    output_of(generate.args(["key", "generate"]).arg(&key), &session.limits.patience)?;
    let store = Store::local(&session.store_folder().join("encrypted"))?
        .with_key(Some(&key.to_string_lossy()));
    service.connect(&session.store)?.copy(snapshot, &store).map(|_| store)
}

/// Leaves a paused clone behind, so that the base stays resident between samples.
fn hold_base(session: &Session, service: &Service, snapshot: &str) -> Result<()> {
    let mut client = service.connect(&session.store)?;
    let vm = client.restore(snapshot, "map")?.name;
    session.check(&client.ask(&vm, &session.request)?)?;
    client.pause(&vm)
}
