//! A snapshot in the making. Nothing of it can be seen until its name is written, last of all.

use std::io;

use bytes::Bytes;
use futures::{Stream, stream};

use crate::error::optional;
use crate::map::{self, Audit, Dedup};
use crate::packer::Packer;
use crate::{ContentHash, Error, Manifest, MapReader, MapRoot, Name, PageRun, Progress};
use crate::{Result, Snapshot, SnapshotId, Store, key};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfTaken {
    Refuse,
    Replace,
}

#[derive(Debug)]
pub struct Published {
    pub snapshot: Snapshot,
    /// What the store grew by.
    pub stored_bytes: u64,
}

/// End it with `publish` or `discard`. One that is dropped leaves garbage, and no harm.
pub struct Draft {
    store: Store,
    name: Name,
    if_taken: IfTaken,
    packer: Packer,
    dedup: Dedup,
}

impl Store {
    /// Fails at once if the store cannot be used, or the name cannot be had.
    pub async fn draft(&self, name: Name, if_taken: IfTaken) -> Result<Draft> {
        self.prepare_to_write().await?;
        let (packer, dedup) = (Packer::new(self.clone()), Dedup::new(self.space()));
        let draft = Draft { store: self.clone(), name, if_taken, packer, dedup };
        if if_taken == IfTaken::Refuse
            && optional(self.read(&key::manifest(self.space(), &draft.name), 0..1).await)?.is_some()
        {
            return Err(draft.name_taken());
        }
        Ok(draft)
    }

    /// Copies a snapshot from `source` into this store, with its working set. Its id stays the same.
    ///
    /// What the copy shares with snapshots here is read back, so replacing a damaged one repairs it.
    pub async fn copy_from(
        &self,
        source: &Store,
        snapshot: Snapshot,
        if_taken: IfTaken,
        progress: &Progress,
    ) -> Result<Published> {
        let Snapshot { name, manifest } = snapshot;
        let mut draft = self.draft(name.clone(), if_taken).await?;
        draft.verify_reused();
        for relative in [manifest.id()].into_iter().chain(manifest.parent) {
            draft.learn(relative, None).await;
        }
        let mut copy = draft.copy_maps(source, manifest.clone(), progress).await;
        if copy.is_ok() && draft.dedup.audit.as_ref().is_some_and(|audit| audit.found_damage()) {
            // That copy is sound, but may use the rest of a damaged pack. One that shares nothing
            // lets the pack be deleted, and is not named by `verify`.
            draft.discard(()).await;
            draft = self.draft(name, if_taken).await?;
            copy = draft.copy_maps(source, manifest.clone(), progress).await;
        }
        let mut published = match copy {
            Ok(manifest) => draft.publish(manifest, None).await?,
            Err(error) => return Err(draft.discard(error).await),
        };
        match self.copy_working_set(source, &manifest, progress).await {
            Ok(added) => published.stored_bytes += added,
            Err(error) => {
                tracing::warn!(
                    "the copy of {} has no working set: {error}",
                    published.snapshot.name
                );
            }
        }
        Ok(published)
    }

    async fn copy_working_set(
        &self,
        source: &Store,
        manifest: &Manifest,
        progress: &Progress,
    ) -> Result<u64> {
        let Some(set) = source.working_set(manifest.id()).await? else { return Ok(0) };
        let reader = |content: &ContentHash| {
            let root = manifest.maps.values().find(|root| root.content() == *content)?;
            Some(MapReader::new(source.clone(), root.clone()))
        };
        let Some(maps) = set.trace.maps.iter().map(reader).collect::<Option<Vec<_>>>() else {
            return Ok(0);
        };
        self.write_working_set(manifest.id(), &maps, set.trace.touches, progress).await
    }
}

impl Draft {
    /// For a caller that is about to give up its own copy of the pages. From now on, `write_map`
    /// reads back each older chunk or node that would stand in for pages that it is given, and
    /// stores those afresh if it is damaged.
    ///
    /// A base's other pages are still not read. If they lie in a chunk that was found damaged,
    /// `write_map` fails with that damage.
    pub fn verify_reused(&mut self) {
        self.dedup.audit.get_or_insert_with(|| Audit::new(self.store.clone()));
    }

    /// Lets this snapshot share pages with snapshot `id`, where that differs from `base`, a map in
    /// this store. It only saves space, so a snapshot that has lost its name or a pack is passed
    /// over, and the result is false.
    pub async fn learn(&mut self, id: SnapshotId, base: Option<&MapReader>) -> bool {
        let found = self.store.with_id(id).await;
        self.learn_from(found, base).await
    }

    /// Like `learn`, for the newest snapshot of a family.
    pub async fn learn_latest(&mut self, family: ContentHash) -> bool {
        let found = self.store.latest(family).await;
        self.learn_from(found, None).await
    }

    /// Like `learn`, for any one map in this store, be it a snapshot's or an image's.
    pub async fn learn_map(&mut self, map: &MapReader) -> bool {
        let learned = if map.store().is_same_as(&self.store) {
            self.dedup.learn(map, None).await
        } else {
            Err(Error::Invalid(format!("it is in another store, {}", map.store().config().url)))
        };
        if let Err(error) = &learned {
            let (name, map) = (&self.name, map.root().content());
            tracing::warn!("{name} will share no pages with map {map:.12}: {error}");
        }
        learned.is_ok()
    }

    async fn learn_from(
        &mut self,
        found: Result<Option<Snapshot>>,
        base: Option<&MapReader>,
    ) -> bool {
        let learned = async {
            let Some(snapshot) = found? else { return Ok(false) };
            for root in snapshot.manifest.maps.into_values() {
                self.dedup.learn(&MapReader::new(self.store.clone(), root), base).await?;
            }
            Ok::<bool, Error>(true)
        };
        let learned = learned.await;
        if let Err(error) = &learned {
            let (name, space) = (&self.name, self.store.space());
            tracing::warn!("{name} will share no pages with an earlier {space}: {error}");
        }
        learned.unwrap_or(false)
    }

    /// Writes a map of `pages` pages that equals `base`, or zeroes, but for `changes`. Those come
    /// in ascending order, and the caller adds their size to `progress`.
    ///
    /// The data of a base in this store is not read, but for what `verify_reused` asks. That of a
    /// base elsewhere is copied.
    pub async fn write_map(
        &mut self,
        pages: u32,
        base: Option<&MapReader>,
        changes: impl Stream<Item = io::Result<PageRun>> + Send,
        progress: &Progress,
    ) -> Result<MapRoot> {
        let target = (&self.store, &mut self.packer, &mut self.dedup);
        map::write(target, pages, base, changes, progress).await
    }

    /// Gives the snapshot its name, and makes it the newest of its `family`.
    pub async fn publish(
        self,
        manifest: Manifest,
        family: Option<ContentHash>,
    ) -> Result<Published> {
        let (backend, space) = (self.store.backend(), self.store.space());
        let key = key::manifest(space, &self.name);
        let hint = key::id_hint(space, manifest.id(), &self.name);
        let prepared = async {
            let bytes = manifest.encode()?;
            backend.write(&hint, Bytes::new()).await.map(|()| bytes)
        };
        let bytes = match prepared.await {
            Ok(bytes) => bytes,
            Err(error) => return Err(self.discard(error).await),
        };
        let written = match self.if_taken {
            IfTaken::Refuse => backend.create(&key, bytes.clone()).await,
            IfTaken::Replace => backend.write(&key, bytes.clone()).await.map(|()| true),
        };
        match written {
            Ok(true) => {}
            Ok(false) => {
                let error = self.name_taken();
                return Err(self.discard(error).await);
            }
            // The write may have happened, or happen yet, so the packs must stay either way.
            Err(error) => match self.store.read(&key, 0..bytes.len() as u64 + 1).await {
                Ok(found) if found == bytes => {}
                _ => return Err(error),
            },
        }
        if let Some(family) = family
            && let Err(error) =
                backend.write(&key::latest(space, family), self.name.to_string().into()).await
        {
            tracing::warn!("later {space}s will share no pages with {}: {error}", self.name);
        }
        let stored_bytes = self.packer.written_bytes() + bytes.len() as u64;
        Ok(Published { snapshot: Snapshot { name: self.name, manifest }, stored_bytes })
    }

    /// Deletes what was written, so that a disk which filled up is usable again. Returns `cause`.
    pub async fn discard<E>(self, cause: E) -> E {
        self.packer.take_back().await;
        cause
    }

    async fn copy_maps(
        &mut self,
        source: &Store,
        mut manifest: Manifest,
        progress: &Progress,
    ) -> Result<Manifest> {
        for root in manifest.maps.values_mut() {
            let base = MapReader::new(source.clone(), root.clone());
            *root = self.write_map(root.pages(), Some(&base), stream::empty(), progress).await?;
        }
        Ok(manifest)
    }

    fn name_taken(&self) -> Error {
        let (space, store) = (self.store.space(), self.store.config().url.to_string());
        Error::NameTaken { space, name: self.name.clone(), store }
    }
}
