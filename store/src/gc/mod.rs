//! Frees what no name and no lease needs, while any number of hosts read, write and collect.
//!
//! Nothing is removed on one look. What a first census finds dead is put on notice, and is removed
//! only if a second, taken after that, agrees. Even then it is only moved aside, for a grace period.
//!
//! Removing comes before compacting, and needs no free block, so it works on a full disk.

mod census;
mod compact;
mod inventory;
mod sweep;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use mvm_api::Collected;

pub(crate) use self::census::Census;
pub(crate) use self::inventory::{Inventory, alarms};
use self::sweep::{Collector, Removal, Step};
use crate::error::optional;
use crate::id::{self, LeaseId, PackId};
use crate::lease::Lease;
use crate::read::for_all;
use crate::{Error, Progress, Result, Store, key};

#[derive(Clone, Copy, Debug)]
pub struct Collection {
    /// How long what has expired stays readable.
    pub grace: Duration,
    pub dry_run: bool,
    pub clear_alarms: bool,
}

impl Store {
    /// Needs no key. It can be stopped at any point, and the next one goes on from there.
    pub async fn collect(&self, how: Collection, progress: &Progress) -> Result<Collected> {
        self.collect_until(how, &|| false, progress).await
    }

    /// Like `collect`, but once `is_told_to_stop` it ends after the step that is under way. Unlike
    /// a collection that is cut off, it then leaves no notice for writers to wait out.
    pub async fn collect_until(
        &self,
        how: Collection,
        is_told_to_stop: &(dyn Fn() -> bool + Sync),
        progress: &Progress,
    ) -> Result<Collected> {
        let mut report =
            Collected { store_exists: self.root().await?.is_some(), ..Collected::default() };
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
        // A writer's lease comes before its objects, so the census sees that of each that is listed.
        let inventory = Inventory::take(self).await?;
        let (census, alarms) = (Census::take(self, now).await?, alarms(self).await?);
        report.leases = census.leases.live.len();

        let is_needed = |key: &&String| census.reached.contains(*key) || alarms.contains(key);
        let needed: BTreeSet<String> =
            inventory.expired.keys().filter(is_needed).cloned().collect();
        report.revived_objects = needed.len();
        let may_remove = how.clear_alarms || alarms.is_empty();
        // Bringing back takes a lease. If there is no room for one, it waits until some is made.
        let revived = if how.dry_run { Ok(()) } else { self.revive(&needed).await };
        let revives_later = match revived {
            Err(error) if error.is_full() && may_remove => true,
            other => other.map(|()| false)?,
        };
        if !may_remove {
            return Ok(Collected { alarms, ..report });
        }

        let removals = plan(&inventory, &census, &needed, (how.grace, now), &mut report);
        let sparse = sparse_packs(&inventory, &census);
        let mut collector = Collector { store: self, now, report, progress, is_told_to_stop };
        if how.dry_run {
            let live = sparse.iter().filter_map(|&(pack, _)| census.live_bytes(pack));
            collector.report.rewritten_bytes = live.sum();
            collector.report.compacted_packs = sparse.len();
            let all = removals.into_iter().chain(removals_of(&sparse, how.grace));
            all.for_each(|removal| collector.count(&removal));
            return Ok(collector.report);
        }

        let mut litter = inventory::litter(self, &census.reached, now).await?;
        litter.extend(self.leases(key::COLLECTORS, Some(now)).await?.lapsed);
        litter.extend(
            census.leases.lapsed.iter().cloned().chain(alarms.iter().map(|it| key::alarm(it))),
        );
        // A census is large, and removing takes another.
        let census = Some(census).filter(|_| !sparse.is_empty());
        for_all(litter, |key| async move { self.backend().delete(&key).await }).await?;
        collector.remove_all(&removals).await?;
        if revives_later {
            self.revive(&needed).await?;
        }
        if let Some(census) = census {
            collector.compact_all(&census, &sparse, how.grace).await?;
        }
        Ok(collector.report)
    }

    /// Like `now`, from the time of an empty file.
    async fn now_without_space(&self) -> Result<SystemTime> {
        let file = format!(".tmp{}", LeaseId(id::random()));
        let key = format!("{}/{file}", key::STAGING);
        self.backend().write(&key, Bytes::new()).await?;
        let listed = self.backend().list(key::STAGING, &file).await;
        self.backend().delete(&key).await?;
        let missing = || Error::Missing { object: self.object(&key) };
        listed?.first().map(|entry| entry.modified).ok_or_else(missing)
    }

    async fn revive(&self, keys: &BTreeSet<String>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let lease = &Lease::begin(self, None).await?;
        lease.keep(keys.clone()).await?;
        let revive = |key: String| async move {
            let expired = key::expired(&key);
            // A table that is in both places may have been rewritten since.
            let revived = match optional(self.backend().read(&key, 0..1).await)? {
                Some(_) => self.backend().delete(&expired).await,
                None => self.backend().rename(&expired, &key).await,
            };
            optional(revived)
        };
        lease.commit(for_all(keys.clone(), revive)).await?;
        lease.release().await;
        Ok(())
    }
}

impl Collector<'_> {
    /// Compacts all of `sparse` at once if there is room, and otherwise a few packs at a time, each
    /// in the space that the last have left.
    async fn compact_all(
        &mut self,
        census: &Census,
        mut sparse: &[(PackId, u64)],
        grace: Duration,
    ) -> Result<()> {
        let mut at_once = sparse.len();
        // With a grace period the old packs stay, so compacting would only take more space.
        let is_futile = |report: &Collected| report.store_was_full && !grace.is_zero();
        while at_once > 0 && !sparse.is_empty() && !is_futile(&self.report) && !self.must_stop() {
            let (packs, rest) = sparse.split_at(at_once.min(sparse.len()));
            match compact::compact(self.store, census, packs, self.is_told_to_stop, self.progress)
                .await
            {
                Ok((emptied, written)) => {
                    let mut packs = packs.to_vec();
                    packs.retain(|(pack, _)| emptied.contains(pack));
                    self.report.compacted_packs += packs.len();
                    self.report.rewritten_bytes += written;
                    self.report.interrupted |= (self.is_told_to_stop)();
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

/// The packs of which less than half is in use, with their sizes. Those with the least come first.
fn sparse_packs(inventory: &Inventory, census: &Census) -> Vec<(PackId, u64)> {
    let mut sparse: Vec<(PackId, u64)> = inventory.packs().collect();
    sparse.retain(|&(pack, size)| {
        census.live_bytes(pack).is_some_and(|live| live < size / 2)
            && !census.is_leased(&key::pack(pack))
    });
    sparse.sort_by_cached_key(|&(pack, _)| census.live_bytes(pack));
    sparse
}

fn removals_of(packs: &[(PackId, u64)], grace: Duration) -> Vec<Removal> {
    let step = first_step(grace);
    packs.iter().map(|&(id, size)| Removal { key: key::pack(id), size, step }).collect()
}

/// What is to become of the objects that the census has no use for. The extras come first.
fn plan(
    inventory: &Inventory,
    census: &Census,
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
            // One that is in both places is about to expire anew.
            let is_waiting = step == Step::DeleteExpired
                && (inventory::age(entry, now) < grace
                    || !grace.is_zero() && inventory.data.contains_key(key));
            if is_waiting {
                report.waiting_bytes += entry.size;
            } else if !census.needs(key) {
                removals.push(Removal { key: key.clone(), size: entry.size, step });
            }
        }
    }
    removals
}

fn first_step(grace: Duration) -> Step {
    if grace.is_zero() { Step::Delete } else { Step::Expire }
}
