//! The counts and sizes that `mvm store stats` reports.

use futures::future::try_join_all;
use mvm_api::Stats;

use crate::gc::{Inventory, LiveSet, alarms};
use crate::{Listing, Namespace, Result, Store, key};

impl Store {
    /// Counts the store's objects and their sizes. This needs no key, and writes nothing.
    pub async fn stats(&self) -> Result<Stats> {
        let names = Namespace::ALL.map(|it| self.backend().list(key::names(it), ""));
        let (listings, inventory, alarms, names) = tokio::try_join!(
            self.list_all(),
            Inventory::take(self),
            alarms(self),
            try_join_all(names)
        )?;
        let maps = listings[0].headers.iter().flat_map(|header| header.maps.values());
        let logical_bytes = maps.map(|map| map.bytes()).sum();
        let [snapshots, images, volumes, vms] = listings.each_ref().map(Listing::count);
        let live_set = LiveSet::of(self, listings.map(|it| it.headers).concat()).await?;
        let objects = inventory.data.values().chain(inventory.extras.values());
        let unused = inventory.packs().filter(|&(id, _)| !live_set.needs(&key::pack(id)));
        Ok(Stats {
            snapshots,
            images,
            volumes,
            vms,
            packs: inventory.packs().count(),
            logical_bytes,
            stored_bytes: objects.chain(names.iter().flatten()).map(|entry| entry.size).sum(),
            unused_bytes: unused.map(|(_, size)| size).sum(),
            expired_bytes: inventory.expired.values().map(|entry| entry.size).sum(),
            alarms,
        })
    }
}
