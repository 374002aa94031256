//! The routes that move a snapshot to another store, or to or from a file.

use std::path::Path;
use std::time::Instant;

use axum::extract::State;
use axum::http::HeaderMap;
use mvm_api::{CopySnapshot, SnapshotCopied, SnapshotExported, TransferFile, TransferFirecracker};
use mvm_runtime::{StoreWrites, if_taken};
use mvm_snapshotter::firecracker;
use mvm_store::{Published, Store};

use super::Use;
use super::body::Body;
use super::extract::{Caller, Named};
use super::reply::{self, ProgressReply};
use crate::error::{Error, Result};

pub(super) async fn copy(
    State(writes): Use<StoreWrites>,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(CopySnapshot { to, to_key, force }): Body<CopySnapshot>,
) -> Result<ProgressReply<SnapshotCopied>> {
    let target = caller.open(Some(to), to_key).await?;
    let reply = reply::with_progress(&headers, async move |progress| {
        let (started, _writing, source) = (Instant::now(), writes.begin().await, &caller.store);
        if source.is_same_as(&target)
            && source.config().key.is_some() == target.config().key.is_some()
        {
            return Err(Error::Invalid(format!(
                "{} is the store that is being copied from",
                target.config().url
            )));
        }
        let copy =
            target.copy_from(source, source.find(&name).await?, if_taken(force), &progress).await?;
        Ok(copied(copy, &target, started))
    });
    Ok(reply.await)
}

pub(super) async fn export(
    State(writes): Use<StoreWrites>,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(TransferFile { file, to_key, force }): Body<TransferFile>,
) -> Result<ProgressReply<SnapshotExported>> {
    let to = caller.open(None, to_key).await?;
    let reply = reply::with_progress(&headers, async move |progress| {
        let (started, _writing) = (Instant::now(), writes.begin().await);
        let snapshot = caller.store.find(&name).await?;
        let (name, id) = (snapshot.name.clone(), snapshot.manifest.id());
        let Published { stored_bytes: size_bytes, warnings, .. } = caller
            .store
            .export(snapshot, (absolute(&file)?, &to), if_taken(force), &progress)
            .await?;
        Ok(SnapshotExported {
            name,
            id,
            file,
            size_bytes,
            warnings,
            total_ms: mvm_api::millis(started.elapsed()),
        })
    });
    Ok(reply.await)
}

pub(super) async fn import(
    State(writes): Use<StoreWrites>,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(TransferFile { file, to_key, force }): Body<TransferFile>,
) -> Result<ProgressReply<SnapshotCopied>> {
    let target = caller.open(None, to_key).await?;
    let reply = reply::with_progress(&headers, async move |progress| {
        let (started, _writing) = (Instant::now(), writes.begin().await);
        let copy = target
            .import((absolute(&file)?, &caller.store), name, if_taken(force), &progress)
            .await?;
        Ok(copied(copy, &target, started))
    });
    Ok(reply.await)
}

pub(super) async fn export_firecracker(
    State(writes): Use<StoreWrites>,
    headers: HeaderMap,
    Named(name): Named,
    Caller { store, .. }: Caller,
    Body(request): Body<TransferFirecracker>,
) -> ProgressReply<SnapshotExported> {
    reply::with_progress(&headers, async move |progress| {
        let (started, _writing) = (Instant::now(), writes.begin().await);
        if request.parent.is_some() {
            return Err(Error::Invalid(
                "an export is a full snapshot, and takes no parent".to_owned(),
            ));
        }
        let (files, snapshot) = (files(&request)?, store.find(&name).await?);
        let size_bytes =
            firecracker::export(&store, &snapshot, &files, if_taken(request.force), &progress)
                .await?;
        let (id, total_ms) = (snapshot.manifest.id(), mvm_api::millis(started.elapsed()));
        let (name, file, warnings) = (snapshot.name, files.memory, Vec::new());
        Ok(SnapshotExported { name, id, file, size_bytes, total_ms, warnings })
    })
    .await
}

pub(super) async fn import_firecracker(
    State(writes): Use<StoreWrites>,
    headers: HeaderMap,
    Named(name): Named,
    Caller { store, .. }: Caller,
    Body(request): Body<TransferFirecracker>,
) -> ProgressReply<SnapshotCopied> {
    reply::with_progress(&headers, async move |progress| {
        let (started, _writing) = (Instant::now(), writes.begin().await);
        let parent = match &request.parent {
            Some(parent) => Some(store.find(parent).await?),
            None => None,
        };
        let source = (files(&request)?, parent);
        let stored =
            firecracker::import(&store, source, name, if_taken(request.force), &progress).await?;
        Ok(copied(stored, &store, started))
    })
    .await
}

fn files(request: &TransferFirecracker) -> Result<firecracker::Files> {
    let (state, memory) = (absolute(&request.state)?.into(), absolute(&request.memory)?.into());
    Ok(firecracker::Files { state, memory })
}

fn absolute(file: &Path) -> Result<&Path> {
    Some(file)
        .filter(|it| it.is_absolute())
        .ok_or_else(|| Error::Invalid("file must be an absolute path".to_owned()))
}

fn copied(
    Published { snapshot, stored_bytes, warnings }: Published,
    store: &Store,
    started: Instant,
) -> SnapshotCopied {
    let (id, store, total_ms) =
        (snapshot.manifest.id(), (&store.config().url).into(), mvm_api::millis(started.elapsed()));
    SnapshotCopied { name: snapshot.name, id, store, total_ms, stored_bytes, warnings }
}
