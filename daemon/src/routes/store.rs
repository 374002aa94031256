//! The routes for the store as a whole, and for the caches.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use mvm_api::{CacheInfo, ChangeKey, CollectStore, PruneSnapshots, Rekeyed, SaltRotated};
use mvm_api::{
    SnapshotsPruned, StoreCollected, StoreForgotten, StoreStats, StoreVerified, VerifyStore,
};
use mvm_pools::Pools;
use mvm_runtime::{CacheReport, Launcher, Pager, Registry, StoreWrites};
use mvm_store::{Collection, Depth, Retention, Stores};

use super::Use;
use super::body::Body;
use super::extract::Caller;
use super::reply::{self, ProgressReply};
use crate::config::LiveConfig;
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::shutdown::ShutdownState;
use crate::snapshots;

/// How long a collection keeps what it has found unused, unless the request says otherwise.
const GRACE: Duration = Duration::from_secs(24 * 3600);

pub(super) async fn stats(
    State(metrics): Use<Metrics>,
    Caller { store, .. }: Caller,
) -> Result<Json<StoreStats>> {
    let stats = store.stats().await?;
    metrics.note_alarms(&store, stats.alarms.len());
    Ok(Json(StoreStats { store: (&store.config().url).into(), stats }))
}

pub(super) async fn verify(
    headers: HeaderMap,
    caller: Caller,
    Body(request): Body<VerifyStore>,
) -> ProgressReply<StoreVerified> {
    let depth = if request.deep { Depth::Deep } else { Depth::Structure };
    reply::with_progress(&headers, async move |progress| {
        Ok(caller.store.verify(depth, &progress).await?)
    })
    .await
}

pub(super) async fn collect(
    State(metrics): Use<Metrics>,
    State(launcher): Use<Launcher>,
    State(writes): Use<StoreWrites>,
    State(shutdown): Use<ShutdownState>,
    headers: HeaderMap,
    caller: Caller,
    Body(CollectStore { grace_ms, dry_run, clear_alarms }): Body<CollectStore>,
) -> ProgressReply<StoreCollected> {
    reply::with_progress(&headers, async move |progress| {
        let (started, grace) = (Instant::now(), grace_ms.map_or(GRACE, Duration::from_millis));
        // A collection that is cut off leaves a notice that holds writers up until it runs out. So
        // the daemon waits for it, and tells it to stop when the time for a drain is over.
        let _writing = writes.begin().await;
        let is_overdue = || shutdown.is_overdue();
        launcher.preloaded.clear().await;
        launcher.pager.release_leases().await;
        let how = Collection { grace, dry_run, clear_alarms };
        let collected = caller.store.collect_until(how, &is_overdue, &progress).await?;
        if collected.interrupted {
            return Err(Error::shutting_down());
        }
        metrics.note_alarms(&caller.store, collected.alarms.len());
        Ok(StoreCollected { dry_run, collected, total_ms: mvm_api::millis(started.elapsed()) })
    })
    .await
}

pub(super) async fn prune(
    caller: Caller,
    Body(request): Body<PruneSnapshots>,
) -> Result<Json<SnapshotsPruned>> {
    reply::detached(async move {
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
    Ok(Json(SaltRotated { store: (&store.config().url).into(), salt: store.rotate_salt().await? }))
}

pub(super) async fn forget(
    State(stores): Use<Stores>,
    State(registry): Use<Registry>,
    State(pools): Use<Pools>,
    Caller { store, .. }: Caller,
) -> Result<Json<StoreForgotten>> {
    let was_known = crate::stores::forget(&store, &stores, &registry, &pools).await?;
    Ok(Json(StoreForgotten { store: (&store.config().url).into(), was_known }))
}

pub(super) async fn change_key(
    State(writes): Use<StoreWrites>,
    caller: Caller,
    Body(request): Body<ChangeKey>,
) -> Result<Json<Rekeyed>> {
    reply::detached(async move {
        let (new, _writing) =
            (caller.open(None, Some(request.to_key)).await?, writes.begin().await);
        Ok(caller.store.change_key(&new).await?)
    })
    .await
}

pub(super) async fn caches(
    State(config): Use<LiveConfig>,
    State(pager): Use<Pager>,
) -> Result<Json<CacheInfo>> {
    config.reload().await?;
    let CacheReport {
        memory,
        memory_bytes,
        memory_budget_bytes,
        evicted_bytes,
        cold_starts,
        chunks,
        ..
    } = pager.caches().await?;
    Ok(Json(CacheInfo {
        memory,
        memory_bytes,
        memory_budget_bytes,
        evicted_bytes,
        cold_starts,
        chunks,
    }))
}
