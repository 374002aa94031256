//! Frees what no name and no lease needs, while any number of hosts read, write and collect.
//!
//! Nothing is removed on one look. What a first census finds dead is put on notice, and is removed
//! only if a second, taken after that, agrees. Even then it is only moved aside, for a grace period.

mod census;
mod compact;
mod inventory;

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use self::census::Census;
pub(crate) use self::inventory::{Inventory, alarms};
use crate::error::optional;
use crate::id::PackId;
use crate::lease::{Lease, Notice};
use crate::read::for_all;
use crate::{Progress, Result, Store, key};

/// Keeps a notice, which writers read, at a few MiB.
const MAX_NOTICE: usize = 50_000;
/// The alarms are looked at before each so many removals.
const BATCH: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Collection {
    /// How long what has expired stays readable.
    pub grace: Duration,
    pub dry_run: bool,
    pub clear_alarms: bool,
}

/// What a collection did, or would do.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Collected {
    /// False if nothing was ever written there, or it is not mounted.
    pub store_exists: bool,
    pub deleted_objects: usize,
    pub deleted_bytes: u64,
    pub expired_objects: usize,
    pub expired_bytes: u64,
    /// What had expired before, and is still in its grace period.
    pub waiting_bytes: u64,
    pub compacted_packs: usize,
    /// The size of the packs that replace them.
    pub rewritten_bytes: u64,
    /// Expired objects that turned out to be needed, and are back.
    pub revived_objects: usize,
    pub leases: usize,
    /// Expired objects that were read. While there are any, nothing is removed.
    pub alarms: Vec<String>,
}

struct Removal {
    key: String,
    size: u64,
    step: Step,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Delete,
    Expire,
    DeleteExpired,
}

impl Store {
    /// Needs no key. It can be stopped at any point, and the next one goes on from there.
    pub async fn collect(&self, how: Collection, progress: &Progress) -> Result<Collected> {
        let mut report =
            Collected { store_exists: self.root().await?.is_some(), ..Collected::default() };
        if !report.store_exists {
            return Ok(report);
        }
        // A writer's lease comes before its objects, so the census sees that of each that is listed.
        let (now, inventory) = (self.now().await?, Inventory::take(self).await?);
        let (census, alarms) = (Census::take(self, now).await?, alarms(self).await?);
        report.leases = census.leases.live.len();

        let is_needed = |key: &&String| census.reached.contains(*key) || alarms.contains(key);
        let needed: BTreeSet<String> =
            inventory.expired.keys().filter(is_needed).cloned().collect();
        report.revived_objects = needed.len();
        if !how.dry_run {
            self.revive(&needed).await?;
        }
        if !how.clear_alarms && !alarms.is_empty() {
            return Ok(Collected { alarms, ..report });
        }

        let mut removals = plan(&inventory, &census, &needed, (how.grace, now), &mut report);
        let mut sparse: Vec<(PackId, u64)> = inventory.packs().collect();
        sparse.retain(|&(pack, size)| {
            census.live_bytes(pack).is_some_and(|live| live < size / 2)
                && !census.is_leased(&key::pack(pack))
        });
        if how.dry_run {
            report.rewritten_bytes = sparse.iter().filter_map(|it| census.live_bytes(it.0)).sum();
        } else if !sparse.is_empty() {
            let (emptied, written) = compact::compact(self, &census, &sparse, progress).await?;
            sparse.retain(|(pack, _)| emptied.contains(pack));
            report.rewritten_bytes = written;
        }
        report.compacted_packs = sparse.len();
        let step = first_step(how.grace);
        removals.extend(sparse.into_iter().map(|(id, size)| Removal {
            key: key::pack(id),
            size,
            step,
        }));
        if how.dry_run {
            removals.iter().for_each(|removal| report.count(removal));
            return Ok(report);
        }

        let mut litter = inventory::litter(self, &census.reached, now).await?;
        litter.extend(self.leases(key::COLLECTORS, Some(now)).await?.lapsed);
        litter.extend(
            census.leases.lapsed.iter().cloned().chain(alarms.iter().map(|it| key::alarm(it))),
        );
        drop(census);
        for_all(litter, |key| async move { self.backend().delete(&key).await }).await?;
        progress.expect(removals.iter().map(|removal| removal.size).sum());
        for removals in removals.chunks(MAX_NOTICE) {
            let notice =
                Notice::give(self, removals.iter().map(|it| it.key.clone()).collect()).await?;
            let swept = self.sweep(&notice, removals, now, &mut report, progress).await;
            notice.withdraw().await;
            swept?;
        }
        Ok(report)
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

    async fn sweep(
        &self,
        notice: &Notice,
        removals: &[Removal],
        now: SystemTime,
        report: &mut Collected,
        progress: &Progress,
    ) -> Result<()> {
        let census = Census::take(self, now).await?;
        let (spared, dead): (Vec<_>, Vec<_>) =
            removals.iter().partition(|it| census.needs(&it.key));
        progress.advance(spared.iter().map(|removal| removal.size).sum());
        // A working set's index goes before its packs, which `plan` has seen to.
        let (extras, data) = dead.split_at(dead.partition_point(|it| !key::is_map_data(&it.key)));
        for batch in extras.chunks(BATCH).chain(data.chunks(BATCH)).collect::<Vec<_>>() {
            report.alarms = alarms(self).await?;
            if !report.alarms.is_empty() {
                break;
            }
            for_all(0..batch.len(), |n| notice.carry_out(self.remove_object(batch[n]))).await?;
            batch.iter().for_each(|removal| report.count(removal));
            progress.advance(batch.iter().map(|removal| removal.size).sum());
        }
        Ok(())
    }

    async fn remove_object(&self, Removal { key, step, .. }: &Removal) -> Result<()> {
        match step {
            Step::Delete => self.backend().delete(key).await,
            Step::DeleteExpired => self.backend().delete(&key::expired(key)).await,
            // Another collector may have been first.
            Step::Expire => {
                optional(self.backend().rename(key, &key::expired(key)).await).map(drop)
            }
        }
    }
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

impl Collected {
    fn count(&mut self, removal: &Removal) {
        let (objects, bytes) = match removal.step {
            Step::Expire => (&mut self.expired_objects, &mut self.expired_bytes),
            Step::Delete | Step::DeleteExpired => {
                (&mut self.deleted_objects, &mut self.deleted_bytes)
            }
        };
        *objects += 1;
        *bytes += removal.size;
    }
}
