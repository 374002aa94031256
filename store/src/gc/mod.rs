//! Garbage collection: frees what no name and no lease needs, while any number of hosts read, write
//! and collect.
//!
//! Nothing is removed after a single scan. What a first scan finds dead is listed in a deletion
//! notice, which writers read. It is removed only if a second scan, after the notice, finds it dead
//! too. Even then it is only moved under `expired/`, where it stays for a grace period.
//!
//! Removal comes before compaction and needs no free block, so it works on a full disk.

mod compact;
mod inventory;
mod live_set;
mod sweep;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use mvm_api::Collected;

pub(crate) use self::inventory::{Inventory, alarms};
pub(crate) use self::live_set::LiveSet;
use self::sweep::{Collector, Removal, Step};
use crate::error::optional;
use crate::id::{self, LeaseId, PackId};
use crate::lease::Lease;
use crate::read::run_concurrently;
use crate::{Error, Progress, Result, Store, key};

/// The options of one garbage collection.
#[derive(Clone, Copy, Debug)]
pub struct Collection {
    /// How long an expired object stays readable before it is deleted.
    pub grace: Duration,
    pub dry_run: bool,
    /// Whether to delete the alarms and go on. Otherwise an alarm stops all removals.
    pub clear_alarms: bool,
}

impl Store {
    /// Collects garbage. This needs no key. It can be cut off at any point, and the next collection
    /// goes on from there.
    pub async fn collect(&self, how: Collection, progress: &Progress) -> Result<Collected> {
        self.collect_until(how, &|| false, progress).await
    }

    /// Like `collect`, but once `should_stop` returns true, it ends after the step that is under
    /// way. Unlike a collection that is cut off, it then leaves no notice for writers to wait out.
    pub async fn collect_until(
        &self,
        how: Collection,
        should_stop: &(dyn Fn() -> bool + Sync),
        progress: &Progress,
    ) -> Result<Collected> {
        let mut report =
            Collected { store_exists: self.format_file().await?.is_some(), ..Collected::default() };
        if !report.store_exists {
            return Ok(report);
        }
        let now = match self.now().await {
            Err(error) if error.is_full() => {
                report.store_was_full = true;
                self.now_without_space().await?
            }
            other => other?,
        };
        // The listing comes first. A writer takes its lease before it writes objects, so the scan
        // sees the lease of each listed object.
        let inventory = Inventory::take(self).await?;
        let (live_set, alarms) = (LiveSet::scan(self, now).await?, alarms(self).await?);
        report.leases = live_set.leases.live.len();

        let is_needed = |key: &&String| live_set.reached.contains(*key) || alarms.contains(key);
        let needed: BTreeSet<String> =
            inventory.expired.keys().filter(is_needed).cloned().collect();
        report.revived_objects = needed.len();
        let may_remove = how.clear_alarms || alarms.is_empty();
        // Reviving objects takes a lease. If there is no room for one, it is put off until removals
        // have made some.
        let revived = if how.dry_run { Ok(()) } else { self.revive(&needed).await };
        let revives_later = match revived {
            Err(error) if error.is_full() && may_remove => true,
            other => other.map(|()| false)?,
        };
        if !may_remove {
            return Ok(Collected { alarms, ..report });
        }

        let removals = plan(&inventory, &live_set, &needed, (how.grace, now), &mut report);
        let sparse = sparse_packs(&inventory, &live_set);
        let mut collector = Collector { store: self, now, report, progress, should_stop };
        if how.dry_run {
            let live = sparse.iter().filter_map(|&(pack, _)| live_set.live_bytes(pack));
            collector.report.rewritten_bytes = live.sum();
            collector.report.compacted_packs = sparse.len();
            let all = removals.into_iter().chain(removals_of(&sparse, how.grace));
            all.for_each(|removal| collector.count(&removal));
            return Ok(collector.report);
        }

        let mut stale_keys = inventory::stale_keys(self, &live_set.reached, now).await?;
        stale_keys.extend(self.leases(key::COLLECTORS, Some(now)).await?.lapsed);
        stale_keys.extend(
            live_set.leases.lapsed.iter().cloned().chain(alarms.iter().map(|it| key::alarm(it))),
        );
        // A live set is large, and removal builds another, so keep this one only if compaction
        // needs it.
        let live_set = Some(live_set).filter(|_| !sparse.is_empty());
        run_concurrently(stale_keys, |key| async move { self.backend().delete(&key).await })
            .await?;
        collector.remove_all(&removals).await?;
        if revives_later {
            self.revive(&needed).await?;
        }
        if let Some(live_set) = live_set {
            collector.compact_all(&live_set, &sparse, how.grace).await?;
        }
        Ok(collector.report)
    }

    /// Like `now`, but reads the time of an empty file, which a full disk still takes.
    async fn now_without_space(&self) -> Result<SystemTime> {
        let file = format!(".tmp{}", LeaseId(id::random()));
        let key = format!("{}/{file}", key::STAGING);
        self.backend().write(&key, Bytes::new()).await?;
        let listed = self.backend().list(key::STAGING, &file).await;
        self.backend().delete(&key).await?;
        let missing = || Error::Missing { object: self.object(&key) };
        listed?.first().map(|entry| entry.modified).ok_or_else(missing)
    }

    /// Moves expired objects that are needed back to their keys.
    async fn revive(&self, keys: &BTreeSet<String>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let lease = &Lease::begin(self, None).await?;
        lease.keep(keys.clone()).await?;
        let revive = |key: String| async move {
            let expired = key::expired(&key);
            // If the object is in both places, keep the live one: a table may have been rewritten
            // since it expired.
            let revived = match optional(self.backend().read(&key, 0..1).await)? {
                Some(_) => self.backend().delete(&expired).await,
                None => self.backend().rename(&expired, &key).await,
            };
            optional(revived)
        };
        lease.commit(run_concurrently(keys.clone(), revive)).await?;
        lease.release().await;
        Ok(())
    }
}

impl Collector<'_> {
    /// Compacts all of the `sparse` packs at once if there is room. Otherwise it takes a few packs
    /// at a time, each batch in the space that the earlier ones have freed.
    async fn compact_all(
        &mut self,
        live_set: &LiveSet,
        mut sparse: &[(PackId, u64)],
        grace: Duration,
    ) -> Result<()> {
        let mut at_once = sparse.len();
        // With a grace period the old packs stay, so compacting would only take more space.
        let is_futile = |report: &Collected| report.store_was_full && !grace.is_zero();
        while at_once > 0 && !sparse.is_empty() && !is_futile(&self.report) && !self.must_stop() {
            let (packs, rest) = sparse.split_at(at_once.min(sparse.len()));
            match compact::compact(self.store, live_set, packs, self.should_stop, self.progress)
                .await
            {
                Ok((emptied, written)) => {
                    let mut packs = packs.to_vec();
                    packs.retain(|(pack, _)| emptied.contains(pack));
                    self.report.compacted_packs += packs.len();
                    self.report.rewritten_bytes += written;
                    self.report.interrupted |= (self.should_stop)();
                    self.remove_all(&removals_of(&packs, grace)).await?;
                    sparse = rest;
                }
                Err(error) if error.is_full() => {
                    self.report.store_was_full = true;
                    at_once = packs.len() / 2;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// The packs of which less than half is in use, with their sizes. Those with the fewest live bytes
/// come first.
fn sparse_packs(inventory: &Inventory, live_set: &LiveSet) -> Vec<(PackId, u64)> {
    let mut sparse: Vec<(PackId, u64)> = inventory.packs().collect();
    sparse.retain(|&(pack, size)| {
        live_set.live_bytes(pack).is_some_and(|live| live < size / 2)
            && !live_set.is_leased(&key::pack(pack))
    });
    sparse.sort_by_cached_key(|&(pack, _)| live_set.live_bytes(pack));
    sparse
}

fn removals_of(packs: &[(PackId, u64)], grace: Duration) -> Vec<Removal> {
    let step = first_step(grace);
    packs.iter().map(|&(id, size)| Removal { key: key::pack(id), size, step }).collect()
}

/// Decides what to do with each object that is not live. Working sets and id hints come first in
/// the result.
fn plan(
    inventory: &Inventory,
    live_set: &LiveSet,
    revived: &BTreeSet<String>,
    (grace, now): (Duration, SystemTime),
    report: &mut Collected,
) -> Vec<Removal> {
    let mut removals = Vec::new();
    for (objects, step) in [
        (&inventory.extras, Step::Delete),
        (&inventory.data, first_step(grace)),
        (&inventory.expired, Step::DeleteExpired),
    ] {
        for (key, entry) in objects.iter().filter(|(key, _)| !revived.contains(*key)) {
            // An object that is both live and expired is about to expire anew, so its grace period
            // restarts.
            let is_waiting = step == Step::DeleteExpired
                && (inventory::age(entry, now) < grace
                    || !grace.is_zero() && inventory.data.contains_key(key));
            if is_waiting {
                report.waiting_bytes += entry.size;
            } else if !live_set.needs(key) {
                removals.push(Removal { key: key.clone(), size: entry.size, step });
            }
        }
    }
    removals
}

/// What happens first to a dead pack or table.
fn first_step(grace: Duration) -> Step {
    if grace.is_zero() { Step::Delete } else { Step::Expire }
}
