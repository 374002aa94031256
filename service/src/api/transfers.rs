//! Moves a snapshot to another store, or to or from a file.

use std::path::Path;
use std::time::Instant;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use mvm_store::{Published, Store};

use super::extract::{Body, Caller, Named};
use super::{Shared, reply};
use crate::error::{Error, Result};
use crate::snapshots::if_taken;
use crate::types::{self, CopySnapshot, SnapshotCopied, SnapshotExported, TransferFile};

pub(super) async fn copy(
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(CopySnapshot { to, to_key, force }): Body<CopySnapshot>,
) -> Response {
    reply::with_progress(&headers, async move |progress| {
        let (started, _writing) = (Instant::now(), host.writes.read().await);
        let (source, target) = (&caller.store, caller.open(&host, Some(to), to_key).await?);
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
    })
    .await
}

pub(super) async fn export(
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(TransferFile { file, to_key, force }): Body<TransferFile>,
) -> Response {
    reply::with_progress(&headers, async move |progress| {
        let (started, _writing) = (Instant::now(), host.writes.read().await);
        let (snapshot, to) =
            (caller.store.find(&name).await?, caller.open(&host, None, to_key).await?);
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
            total_ms: types::millis(started.elapsed()),
        })
    })
    .await
}

pub(super) async fn import(
    State(host): Shared,
    headers: HeaderMap,
    Named(name): Named,
    caller: Caller,
    Body(TransferFile { file, to_key, force }): Body<TransferFile>,
) -> Response {
    reply::with_progress(&headers, async move |progress| {
        let (started, _writing) = (Instant::now(), host.writes.read().await);
        let target = caller.open(&host, None, to_key).await?;
        let copy = target
            .import((absolute(&file)?, &caller.store), name, if_taken(force), &progress)
            .await?;
        Ok(copied(copy, &target, started))
    })
    .await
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
        (snapshot.manifest.id(), store.config().url.clone(), types::millis(started.elapsed()));
    SnapshotCopied { name: snapshot.name, id, store, total_ms, stored_bytes, warnings }
}
