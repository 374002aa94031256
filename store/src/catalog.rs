//! Finding, listing and removing snapshots or images.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::error::optional;
use crate::manifest::{self, DecodeError};
use crate::store::{FORMAT_VERSION, PARALLEL_READS};
use crate::{
    ContentHash, Error, Manifest, MapReader, MapRoot, Name, Namespace, Result, SnapshotId, Store,
    key,
};

/// Shorter hex words are too likely to be mistyped names.
const MIN_ID_PREFIX: usize = 4;

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub name: Name,
    pub manifest: Manifest,
}

/// One damaged manifest does not hide the others.
#[derive(Debug, Default)]
pub struct Listing {
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    pub unreadable: Vec<(Name, Error)>,
}

impl Listing {
    pub(crate) fn count(&self) -> usize {
        self.snapshots.len() + self.unreadable.len()
    }

    fn maps(&self) -> Vec<MapRoot> {
        self.snapshots.iter().flat_map(|one| one.manifest.maps.values().cloned()).collect()
    }
}

#[derive(Debug, Serialize, Deserialize)]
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
}

impl Store {
    /// Finds a snapshot by its name, or else by its id or a unique prefix of that.
    pub async fn find(&self, reference: &Name) -> Result<Snapshot> {
        let (format, named) = tokio::join!(self.check_format(), self.named(reference));
        format?;
        match named? {
            Some(snapshot) => Ok(snapshot),
            None => Ok(self.by_id(reference).await?.remove(0)),
        }
    }

    pub async fn list(&self) -> Result<Listing> {
        self.check_format().await?;
        let entries = self.backend().list(key::names(self.space()), "").await?;
        let names: Vec<Name> = entries.into_iter().filter_map(|e| e.file.parse().ok()).collect();
        let reads = stream::iter(names).map(|name| async { (self.named(&name).await, name) });
        let mut reads = reads.buffer_unordered(PARALLEL_READS);
        let mut listing = Listing::default();
        while let Some((result, name)) = reads.next().await {
            match result {
                Ok(snapshot) => listing.snapshots.extend(snapshot),
                Err(error @ (Error::Damaged { .. } | Error::NewerFormat { .. })) => {
                    listing.unreadable.push((name, error));
                }
                Err(error) => return Err(error),
            }
        }
        listing.snapshots.sort_by_key(|s| (s.manifest.created, s.name.clone()));
        Ok(listing)
    }

    /// Removes a name, even one whose manifest is damaged, and returns it. The data stays, so
    /// whoever is reading the snapshot can go on.
    pub async fn remove(&self, reference: &Name) -> Result<Name> {
        self.check_format().await?;
        let (name, id) = match self.named(reference).await {
            Ok(Some(snapshot)) => (snapshot.name, Some(snapshot.manifest.id())),
            Err(Error::Damaged { .. }) => (reference.clone(), None),
            Err(error) => return Err(error),
            Ok(None) => match &self.by_id(reference).await?[..] {
                [only] => (only.name.clone(), Some(only.manifest.id())),
                several => return Err(self.ambiguous(reference, several)),
            },
        };
        self.backend().delete(&key::manifest(self.space(), &name)).await?;
        if let Some(id) = id {
            self.backend().delete(&key::id_hint(self.space(), id, &name)).await?;
            if self.space() == Namespace::Snapshots && matches!(self.with_id(id).await, Ok(None)) {
                self.backend().delete(&key::working_set(id)).await?;
            }
        }
        Ok(name)
    }

    /// The snapshot that was last published in `family`, if its name still exists.
    pub(crate) async fn latest(&self, family: ContentHash) -> Result<Option<Snapshot>> {
        let key = key::latest(self.space(), family);
        let hint = optional(self.read(&key, 0..Name::MAX_LEN as u64).await)?;
        match hint.and_then(|bytes| str::from_utf8(&bytes).ok()?.parse().ok()) {
            Some(name) => self.named(&name).await,
            None => Ok(None),
        }
    }

    /// The listings of snapshots and of images, whichever this handle is for.
    pub(crate) async fn list_both(&self) -> Result<(Listing, Listing)> {
        let (snapshots, images) = (self.within(Namespace::Snapshots), self.images());
        tokio::try_join!(snapshots.list(), images.list())
    }

    pub async fn stats(&self) -> Result<Stats> {
        let (snapshots, images) = self.list_both().await?;
        let list = |folder| self.backend().list(folder, "");
        let (packs, tables, sets, names, image_names) = tokio::try_join!(
            list(key::PACKS),
            list(key::TABLES),
            list(key::WORKING_SETS),
            list(key::names(Namespace::Snapshots)),
            list(key::names(Namespace::Images)),
        )?;
        let mut uses = Vec::new();
        for map in [snapshots.maps(), images.maps()].concat() {
            uses.push(MapReader::new(self.clone(), map).pack_use().await);
        }
        for snapshot in &snapshots.snapshots {
            let set = self.working_set(snapshot.manifest.id()).await;
            uses.extend(set.transpose().map(|set| Ok(set?.pack_use())));
        }
        let mut used = BTreeSet::new();
        for packs in uses {
            match packs {
                Ok(packs) => used.extend(packs.0.into_keys().map(|id| id.to_string())),
                Err(error) if error.is_damage() => {}
                Err(error) => return Err(error),
            }
        }
        let objects = [&packs, &tables, &sets, &names, &image_names].into_iter().flatten();
        Ok(Stats {
            snapshots: snapshots.count(),
            images: images.count(),
            packs: packs.len(),
            logical_bytes: snapshots.maps().iter().map(MapRoot::bytes).sum(),
            stored_bytes: objects.map(|entry| entry.size).sum(),
            unused_bytes: packs.iter().filter(|p| !used.contains(&p.file)).map(|p| p.size).sum(),
        })
    }

    async fn named(&self, name: &Name) -> Result<Option<Snapshot>> {
        let key = key::manifest(self.space(), name);
        let Some(bytes) = optional(self.read_whole(&key, manifest::MAX_SIZE).await)? else {
            return Ok(None);
        };
        match Manifest::decode(&bytes) {
            Ok(manifest) => Ok(Some(Snapshot { name: name.clone(), manifest })),
            Err(DecodeError::Flawed(flaw)) => Err(self.blame(&key)(flaw)),
            Err(DecodeError::Newer(found)) => {
                Err(Error::NewerFormat { object: self.object(&key), found, known: FORMAT_VERSION })
            }
        }
    }

    /// One of the names of a snapshot, if any is left.
    pub async fn with_id(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        Ok(self.with_id_prefix(&id.to_string()).await?.pop())
    }

    async fn with_id_prefix(&self, prefix: &str) -> Result<Vec<Snapshot>> {
        let mut found = Vec::new();
        for hint in self.backend().list(key::ids(self.space()), prefix).await? {
            if let Some((id, name)) = key::parse_id_hint(&hint.file) {
                found.extend(self.named(&name).await?.filter(|s| s.manifest.id() == id));
            }
        }
        Ok(found)
    }

    /// The one or more names of the one snapshot whose id starts with `reference`.
    async fn by_id(&self, reference: &Name) -> Result<Vec<Snapshot>> {
        let prefix = reference.as_str().to_ascii_lowercase();
        let is_id = prefix.len() >= MIN_ID_PREFIX && prefix.bytes().all(|b| b.is_ascii_hexdigit());
        let mut found = if is_id { self.with_id_prefix(&prefix).await? } else { Vec::new() };
        found.sort_by(|a, b| a.name.cmp(&b.name));
        match found.first().map(|snapshot| snapshot.manifest.id()) {
            Some(id) if found.iter().all(|snapshot| snapshot.manifest.id() == id) => Ok(found),
            Some(_) => Err(self.ambiguous(reference, &found)),
            None => Err(Error::UnknownSnapshot {
                space: self.space(),
                reference: reference.clone(),
                store: self.config().url.to_string(),
            }),
        }
    }

    fn ambiguous(&self, reference: &Name, matches: &[Snapshot]) -> Error {
        let names: Vec<&str> = matches.iter().map(|snapshot| snapshot.name.as_str()).collect();
        let (space, reference) = (self.space(), reference.clone());
        Error::Ambiguous { space, reference, names: names.join(", ") }
    }
}
