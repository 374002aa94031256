//! The sweep phase of garbage collection: posts a deletion notice for the dead objects, scans
//! again, and removes those that are still dead.

use std::collections::BTreeSet;
use std::time::SystemTime;

use mvm_api::Collected;

use super::{LiveSet, alarms};
use crate::error::optional;
use crate::lease::{DeletionNotice, EVERYTHING};
use crate::read::run_concurrently;
use crate::{Progress, Result, Store, key};

/// The most keys in one notice. Writers read notices, so this keeps each at a few MiB.
const MAX_NOTICE: usize = 50_000;
/// How many objects are removed between two checks for alarms.
const BATCH: usize = 256;

/// One object to remove.
pub(super) struct Removal {
    pub key: String,
    pub size: u64,
    pub step: Step,
}

/// How an object is removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Delete,
    /// Move it under `expired/`, which starts its grace period.
    Expire,
    /// Delete it from `expired/`.
    DeleteExpired,
}

/// The state of one collection while it changes the store.
pub(super) struct Collector<'a> {
    pub store: &'a Store,
    /// The store's time when the collection began.
    pub now: SystemTime,
    pub report: Collected,
    pub progress: &'a Progress,
    pub should_stop: &'a (dyn Fn() -> bool + Sync),
}

impl Collector<'_> {
    /// Whether nothing more may be removed. Call this only while there is more to do, since it
    /// marks the report as interrupted.
    pub fn must_stop(&mut self) -> bool {
        self.report.interrupted |= (self.should_stop)();
        self.report.interrupted || !self.report.alarms.is_empty()
    }

    /// Removes the objects that a second scan still finds dead. Working sets and id hints must come
    /// first in `removals`.
    pub async fn remove_all(&mut self, removals: &[Removal]) -> Result<()> {
        self.progress.expect(removals.iter().map(|removal| removal.size).sum());
        for removals in removals.chunks(MAX_NOTICE) {
            if self.must_stop() {
                break;
            }
            let notice = self.post_notice(removals).await?;
            let swept = self.sweep(&notice, removals).await;
            notice.withdraw().await;
            swept?;
        }
        Ok(())
    }

    /// Posts a notice for `removals`. A disk with no free block still takes an empty file, which is
    /// a notice for every object.
    async fn post_notice(&mut self, removals: &[Removal]) -> Result<DeletionNotice> {
        let keys: BTreeSet<String> = removals.iter().map(|it| it.key.clone()).collect();
        match DeletionNotice::post(self.store, keys).await {
            Err(error) if error.is_full() => {
                self.report.store_was_full = true;
                DeletionNotice::post(self.store, [EVERYTHING.to_owned()].into()).await
            }
            other => other,
        }
    }

    async fn sweep(&mut self, notice: &DeletionNotice, removals: &[Removal]) -> Result<()> {
        let (store, live_set) = (self.store, LiveSet::scan(self.store, self.now).await?);
        let (spared, dead): (Vec<_>, Vec<_>) =
            removals.iter().partition(|it| live_set.needs(&it.key));
        self.progress.advance(spared.iter().map(|removal| removal.size).sum());
        // A working set's index is removed before its packs. `plan` has put them in that order.
        let (extras, data) = dead.split_at(dead.partition_point(|it| !key::is_map_data(&it.key)));
        for batch in extras.chunks(BATCH).chain(data.chunks(BATCH)).collect::<Vec<_>>() {
            self.report.alarms = alarms(store).await?;
            if self.must_stop() {
                break;
            }
            run_concurrently(0..batch.len(), |n| notice.run_removal(remove(store, batch[n])))
                .await?;
            batch.iter().for_each(|removal| self.count(removal));
            self.progress.advance(batch.iter().map(|removal| removal.size).sum());
        }
        Ok(())
    }

    /// Adds a removal to the report.
    pub fn count(&mut self, &Removal { size, step, .. }: &Removal) {
        let (report, is_versioned) =
            (&mut self.report, self.store.backend().keeps_deleted_objects());
        if step == Step::Expire {
            report.expired_objects += 1;
            report.expired_bytes += size;
        } else {
            report.deleted_objects += 1;
            report.deleted_bytes += if is_versioned { 0 } else { size };
        }
        // A move in a bucket is a copy and a delete, so it leaves an old version too.
        report.noncurrent_bytes += if is_versioned { size } else { 0 };
    }
}

async fn remove(store: &Store, Removal { key, step, .. }: &Removal) -> Result<()> {
    match step {
        Step::Delete => store.backend().delete(key).await,
        Step::DeleteExpired => store.backend().delete(&key::expired(key)).await,
        // The object may be missing, if another collector was first.
        Step::Expire => optional(store.backend().rename(key, &key::expired(key)).await).map(drop),
    }
}
