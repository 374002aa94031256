use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::gc::{Census, Inventory, alarms};
use crate::{Namespace, Result, Store, key};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Stats {
    pub snapshots: usize,
    pub images: usize,
    pub packs: usize,
    /// The sizes of all the snapshots' maps, as if each were a plain file.
    pub logical_bytes: u64,
    /// Packs, location tables, working sets and manifests.
    pub stored_bytes: u64,
    /// Packs that no snapshot or image uses.
    pub unused_bytes: u64,
    /// What is waiting out its grace period. It is not part of `stored_bytes`.
    pub expired_bytes: u64,
    /// Expired objects that were read.
    pub alarms: Vec<String>,
}

impl Store {
    /// Needs no key, and writes nothing.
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
        let census = Census::of(self, [snapshots.headers, images.headers].concat()).await?;
        let objects = inventory.data.values().chain(inventory.extras.values());
        let unused = inventory.packs().filter(|&(id, _)| !census.needs(&key::pack(id)));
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
