use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use mvm_store::{Collection, Depth, Rekeyed, Report, Retention};

use super::Shared;
use super::body::Body;
use super::extract::Caller;
use super::reply::{self, Long};
use crate::error::{Error, Result};
use crate::snapshots;
use crate::types::{self, CacheInfo, ChangeKey, CollectStore, PruneSnapshots, SaltRotated};
use crate::types::{SnapshotsPruned, StoreCollected, StoreStats, VerifyStore};

const GRACE: Duration = Duration::from_secs(24 * 3600);

pub(super) async fn stats(
    State(host): Shared,
    Caller { store, .. }: Caller,
) -> Result<Json<StoreStats>> {
    let stats = store.stats().await?;
    host.metrics.note_alarms(&store, stats.alarms.len());
    Ok(Json(StoreStats { store: store.config().url.clone(), stats }))
}

pub(super) async fn verify(
    headers: HeaderMap,
    caller: Caller,
    Body(request): Body<VerifyStore>,
) -> Long<Report> {
    let depth = if request.deep { Depth::Deep } else { Depth::Structure };
    reply::with_progress(&headers, async move |progress| {
        Ok(caller.store.verify(depth, &progress).await?)
    })
    .await
}

pub(super) async fn collect(
    State(host): Shared,
    headers: HeaderMap,
    caller: Caller,
    Body(CollectStore { grace_ms, dry_run, clear_alarms }): Body<CollectStore>,
) -> Long<StoreCollected> {
    reply::with_progress(&headers, async move |progress| {
        let (started, grace) = (Instant::now(), grace_ms.map_or(GRACE, Duration::from_millis));
        // A collection that is cut off leaves a notice that holds writers up until it runs out. So
        // the service waits for it, and tells it to stop when the time for a drain is over.
        let _writing = host.writes.read().await;
        let is_overdue = || host.is_draining() && host.begin_drain() <= tokio::time::Instant::now();
        host.pager.release().await;
        let how = Collection { grace, dry_run, clear_alarms };
        let collected = caller.store.collect_until(how, &is_overdue, &progress).await?;
        if collected.interrupted {
            return Err(Error::ShuttingDown);
        }
        host.metrics.note_alarms(&caller.store, collected.alarms.len());
        Ok(StoreCollected { dry_run, collected, total_ms: types::millis(started.elapsed()) })
    })
    .await
}

pub(super) async fn prune(
    caller: Caller,
    Body(request): Body<PruneSnapshots>,
) -> Result<Json<SnapshotsPruned>> {
    reply::finish(async move {
        let PruneSnapshots { filters, keep, older_than_ms, dry_run } = request;
        let older_than = older_than_ms.map(Duration::from_millis);
        let mvm_store::Pruned { removed, kept, spared } =
            caller.store.prune(&Retention { filters, keep, older_than, dry_run }).await?;
        Ok(SnapshotsPruned {
            dry_run,
            removed: removed.into_iter().map(snapshots::info).collect(),
            kept,
            spared,
        })
    })
    .await
}

pub(super) async fn rotate_salt(Caller { store, .. }: Caller) -> Result<Json<SaltRotated>> {
    Ok(Json(SaltRotated { store: store.config().url.clone(), salt: store.rotate_salt().await? }))
}

pub(super) async fn forget(
    State(host): Shared,
    Caller { store, .. }: Caller,
) -> Result<Json<types::StoreForgotten>> {
    let was_known = crate::store_users::forget(&host, &store).await?;
    Ok(Json(types::StoreForgotten { store: store.config().url.clone(), was_known }))
}

pub(super) async fn change_key(
    State(host): Shared,
    caller: Caller,
    Body(request): Body<ChangeKey>,
) -> Result<Json<Rekeyed>> {
    reply::finish(async move {
        let (new, _writing) =
            (caller.open(&host, None, Some(request.to_key)).await?, host.writes.read().await);
        Ok(caller.store.change_key(&new).await?)
    })
    .await
}

pub(super) async fn caches(State(host): Shared) -> Result<Json<CacheInfo>> {
    host.config().await?;
    Ok(Json(host.pager.caches().await?.into()))
}
