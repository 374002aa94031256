//! The counts and sizes that `mvm store stats` reports.

use mvm_api::Stats;

use crate::gc::{Inventory, LiveSet, alarms};
use crate::{Namespace, Result, Store, key};

impl Store {
    /// Counts the store's objects and their sizes. This needs no key, and writes nothing.
    pub async fn stats(&self) -> Result<Stats> {
        let [names, image_names] = Namespace::ALL.map(|it| self.backend().list(key::names(it), ""));
        let ((snapshots, images), inventory, alarms, names, image_names) = tokio::try_join!(
            self.list_both(),
            Inventory::take(self),
            alarms(self),
            names,
            image_names
        )?;
        let maps = snapshots.headers.iter().flat_map(|header| header.maps.values());
        let (logical_bytes, counts) =
            (maps.map(|map| map.bytes()).sum(), (snapshots.count(), images.count()));
        let live_set = LiveSet::of(self, [snapshots.headers, images.headers].concat()).await?;
        let objects = inventory.data.values().chain(inventory.extras.values());
        let unused = inventory.packs().filter(|&(id, _)| !live_set.needs(&key::pack(id)));
        Ok(Stats {
            snapshots: counts.0,
            images: counts.1,
            packs: inventory.packs().count(),
            logical_bytes,
            stored_bytes: objects.chain(&names).chain(&image_names).map(|entry| entry.size).sum(),
            unused_bytes: unused.map(|(_, size)| size).sum(),
            expired_bytes: inventory.expired.values().map(|entry| entry.size).sum(),
            alarms,
        })
    }
}
