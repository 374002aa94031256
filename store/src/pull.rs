//! Reads a snapshot ahead of its first restore, so that the caches have it.

use futures::TryStreamExt;

use crate::store::ReadMode;
use crate::{LEAF_BYTES, LeafReader, Manifest, MapReader, Progress, Result, Store};

impl Store {
    /// Reads a snapshot's working set into the caches, and returns whether it has one. When this
    /// returns, the disk cache has the chunks.
    pub async fn pull_working_set(&self, manifest: &Manifest) -> Result<bool> {
        let Some(set) = self.working_set(manifest.set_key()).await? else { return Ok(false) };
        set.read(&self.with_read_mode(ReadMode::FillCaches))
            .try_for_each(async |_| Ok(()))
            .await
            .map(|()| true)
    }

    /// Reads all of a snapshot's pages into the caches, and verifies them.
    pub async fn pull_maps(&self, manifest: &Manifest, progress: &Progress) -> Result<()> {
        let leaves = manifest.maps.values().map(|root| root.leaves().count() as u64);
        progress.expect(leaves.sum::<u64>() * LEAF_BYTES);
        for root in manifest.maps.values() {
            let map = MapReader::new(self.with_read_mode(ReadMode::FillCaches), root.clone());
            for section in 0..map.section_count() {
                let leaves = map.scan_section(section, |_, _| true).await?;
                let weight = leaves.len() as u64 * LEAF_BYTES;
                LeafReader::read_all(leaves).await?;
                progress.advance(weight);
            }
        }
        Ok(())
    }
}
