//! Removes what a census has found dead, under a notice and after a second census.

use std::collections::BTreeSet;
use std::time::SystemTime;

use mvm_api::Collected;

use super::{Census, alarms};
use crate::error::optional;
use crate::lease::{EVERYTHING, Notice};
use crate::read::for_all;
use crate::{Progress, Result, Store, key};

/// Keeps a notice, which writers read, at a few MiB.
const MAX_NOTICE: usize = 50_000;
/// The alarms are looked at before each so many removals.
const BATCH: usize = 256;

pub(super) struct Removal {
    pub key: String,
    pub size: u64,
    pub step: Step,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Delete,
    Expire,
    DeleteExpired,
}

/// The state of one collection while it changes the store.
pub(super) struct Collector<'a> {
    pub store: &'a Store,
    /// The store's time when the collection began.
    pub now: SystemTime,
    pub report: Collected,
    pub progress: &'a Progress,
    pub is_told_to_stop: &'a (dyn Fn() -> bool + Sync),
}

impl Collector<'_> {
    /// Whether nothing more may be removed. Ask it only while there is more to do.
    pub fn must_stop(&mut self) -> bool {
        self.report.interrupted |= (self.is_told_to_stop)();
        self.report.interrupted || !self.report.alarms.is_empty()
    }

    /// The objects that have no grace period must come first.
    pub async fn remove_all(&mut self, removals: &[Removal]) -> Result<()> {
        self.progress.expect(removals.iter().map(|removal| removal.size).sum());
        for removals in removals.chunks(MAX_NOTICE) {
            if self.must_stop() {
                break;
            }
            let notice = self.give_notice(removals).await?;
            let swept = self.sweep(&notice, removals).await;
            notice.withdraw().await;
            swept?;
        }
        Ok(())
    }

    /// A disk with no free block still takes an empty file, which is a notice for everything.
    async fn give_notice(&mut self, removals: &[Removal]) -> Result<Notice> {
        let keys: BTreeSet<String> = removals.iter().map(|it| it.key.clone()).collect();
        match Notice::give(self.store, keys).await {
            Err(error) if error.is_full() => {
                self.report.store_was_full = true;
                Notice::give(self.store, [EVERYTHING.to_owned()].into()).await
            }
            other => other,
        }
    }

    async fn sweep(&mut self, notice: &Notice, removals: &[Removal]) -> Result<()> {
        let (store, census) = (self.store, Census::take(self.store, self.now).await?);
        let (spared, dead): (Vec<_>, Vec<_>) =
            removals.iter().partition(|it| census.needs(&it.key));
        self.progress.advance(spared.iter().map(|removal| removal.size).sum());
        // A working set's index goes before its packs, which `plan` has seen to.
        let (extras, data) = dead.split_at(dead.partition_point(|it| !key::is_map_data(&it.key)));
        for batch in extras.chunks(BATCH).chain(data.chunks(BATCH)).collect::<Vec<_>>() {
            self.report.alarms = alarms(store).await?;
            if self.must_stop() {
                break;
            }
            for_all(0..batch.len(), |n| notice.carry_out(remove(store, batch[n]))).await?;
            batch.iter().for_each(|removal| self.count(removal));
            self.progress.advance(batch.iter().map(|removal| removal.size).sum());
        }
        Ok(())
    }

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
        // Another collector may have been first.
        Step::Expire => optional(store.backend().rename(key, &key::expired(key)).await).map(drop),
    }
}
