//! Copies a snapshot to another store, or under another key.

use futures::stream;

use crate::{
    ContentHash, Draft, Header, IfTaken, Manifest, MapReader, Progress, Published, Result,
};
use crate::{Error, SetKey, Snapshot, Store};

/// How many of the target store's snapshots, and how many of its images, a copy deduplicates
/// against.
const MAX_RELATIVES: usize = 4;

impl Store {
    /// Copies a snapshot from `source` into this store, with its working set. Its id stays the
    /// same.
    ///
    /// Pages that related snapshots in this store already have are not sent. They are read back
    /// instead, so replacing a damaged copy repairs it.
    pub async fn copy_from(
        &self,
        source: &Store,
        snapshot: Snapshot,
        if_taken: IfTaken,
        progress: &Progress,
    ) -> Result<Published> {
        let hold = source.hold(snapshot.manifest.maps.values());
        let copy = Box::pin(self.copy_held(source, snapshot, if_taken, progress)).await;
        hold.release().await;
        copy
    }

    /// Does the work of `copy_from`, while a lease protects the source.
    async fn copy_held(
        &self,
        source: &Store,
        Snapshot { name, manifest }: Snapshot,
        if_taken: IfTaken,
        progress: &Progress,
    ) -> Result<Published> {
        let mut draft = match self.draft(name.clone(), if_taken).await {
            Err(Error::NeedsKey { what }) => return Err(Error::PlainCopy { what }),
            other => other?,
        };
        draft.verify_reused();
        // Relatives only save space, so a failure to find them does not fail the copy.
        for relative in self.relatives(&manifest).await.unwrap_or_default() {
            let found = self.open_own(vec![relative]).await;
            draft.learn_from(found, None).await;
        }
        let mut copy = copy_maps(&mut draft, source, manifest.clone(), progress).await;
        if copy.is_ok() && draft.has_found_damage() {
            // That copy is sound, but may use the rest of a damaged pack. Copy again and share
            // nothing, so that the pack can be collected and `verify` does not name the copy.
            draft.discard(()).await;
            draft = self.draft(name, if_taken).await?;
            copy = copy_maps(&mut draft, source, manifest.clone(), progress).await;
        }
        let mut published = match copy {
            Ok(manifest) => draft.publish(manifest, None).await?,
            Err(error) => return Err(draft.discard(error).await),
        };
        let Snapshot { name, manifest: copy } = &published.snapshot;
        match self.copy_working_set(source, &manifest, copy.set_key(), progress).await {
            Ok(added) => published.stored_bytes += added,
            Err(error) => {
                published.warnings.push(format!("the copy of {name} has no working set: {error}"))
            }
        }
        Ok(published)
    }

    /// The snapshots and images in this store that most likely share pages with `manifest`. Among
    /// those with a map of the same size, the closest in ancestry come first, and then the newest.
    async fn relatives(&self, manifest: &Manifest) -> Result<Vec<Header>> {
        let (id, parent, (snapshots, images)) =
            (manifest.id(), manifest.parent, self.list_both().await?);
        let distance = |other: &Header| match other {
            _ if other.id == id => 0,
            _ if Some(other.id) == parent || other.parent == Some(id) => 1,
            _ if other.parent.is_some() && other.parent == parent => 2,
            _ => 3,
        };
        let is_alike = |other: &Header| {
            other.envelope.is_some() == self.config().key.is_some()
                && other
                    .maps
                    .values()
                    .any(|it| manifest.maps.values().any(|own| own.pages() == it.pages))
        };
        let nearest = |headers: Vec<Header>| {
            let mut headers: Vec<Header> = headers.into_iter().rev().filter(is_alike).collect();
            headers.sort_by_key(distance);
            headers.dedup_by_key(|header| header.id);
            headers.into_iter().take(MAX_RELATIVES)
        };
        Ok(nearest(snapshots.headers).chain(nearest(images.headers)).collect())
    }

    /// Copies the working set, unless a sound equal one is here already. Returns the bytes that
    /// were written.
    async fn copy_working_set(
        &self,
        source: &Store,
        original: &Manifest,
        key: SetKey,
        progress: &Progress,
    ) -> Result<u64> {
        let Some(set) = source.working_set(original.set_key()).await? else { return Ok(0) };
        if let Ok(Some(own)) = self.working_set(key).await
            && own.trace == set.trace
            && own.check(self).await.is_ok()
        {
            return Ok(0);
        }
        let reader = |content: &ContentHash| {
            let root = original.maps.values().find(|root| root.content() == *content)?;
            Some(MapReader::new(source.clone(), root.clone()))
        };
        let Some(maps) = set.trace.maps.iter().map(reader).collect::<Option<Vec<_>>>() else {
            return Ok(0);
        };
        self.write_working_set(key, &maps, set.trace.touches, progress).await
    }
}

async fn copy_maps(
    draft: &mut Draft,
    source: &Store,
    mut manifest: Manifest,
    progress: &Progress,
) -> Result<Manifest> {
    for root in manifest.maps.values_mut() {
        let base = MapReader::new(source.clone(), root.clone());
        *root = draft.write_map(root.pages(), Some(&base), stream::empty(), progress).await?;
    }
    Ok(manifest)
}
