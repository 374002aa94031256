//! A snapshot or image that is being written. Nothing of it is visible until its name is written,
//! which happens last.

use std::sync::Arc;
use std::{io, mem};

use bytes::Bytes;
use futures::{Stream, stream};
use tokio::task::spawn_blocking;

use crate::chunk::Coding;
use crate::crypto::{Envelope, Secret};
use crate::error::{optional, unless_damaged};
use crate::format_file::FORMAT_VERSION;
use crate::id::{self, Salt};
use crate::lease::Lease;
use crate::map::{self, Base, Dedup, PageSource, ReuseVerifier, Target};
use crate::packer::Packer;
use crate::{ContentHash, Error, Header, Manifest, MapReader, MapRoot, Name, PageRun, Progress};
use crate::{PAGE_SIZE, PageNo, Result, Snapshot, SnapshotId, Store, frame, key, manifest};

/// The name of the map from [`Draft::write_nonce`] in a manifest.
pub const NONCE_MAP: &str = "nonce";

/// What to do if a name or a file exists already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfTaken {
    Refuse,
    Replace,
}

/// A snapshot that has just been written.
#[derive(Debug)]
pub struct Published {
    pub snapshot: Snapshot,
    /// How many bytes the store grew by.
    pub stored_bytes: u64,
    /// Messages about what a copy had to leave out.
    pub warnings: Vec<String>,
}

/// A snapshot or image that is being written, under a lease. Write its maps, and end it with
/// `publish` or `discard`. A draft that is just dropped leaves garbage for the collector, and does
/// no harm.
pub struct Draft {
    pub(crate) store: Store,
    pub(crate) name: Name,
    if_taken: IfTaken,
    /// The manifest that the name held when the draft began.
    replaced: Option<Header>,
    packer: Packer,
    pub(crate) dedup: Dedup,
    coding: Coding,
    salt: Salt,
    data_key: Option<(Secret, Envelope)>,
    /// Whether the chunks' keys are derived from the store's salt, which anyone can read.
    is_public: bool,
}

impl Store {
    /// Begins a draft. It fails at once if the store or the key cannot be used, or the name is
    /// taken.
    pub async fn draft(&self, name: Name, if_taken: IfTaken) -> Result<Draft> {
        let replaced = match (if_taken, self.header(&name).await) {
            (_, Ok(None)) | (IfTaken::Replace, Err(Error::Damaged { .. })) => None,
            (IfTaken::Replace, Ok(Some(old))) => {
                self.check_ownership(&old).await.map(|()| Some(old))?
            }
            (IfTaken::Refuse, Ok(Some(_)) | Err(Error::Damaged { .. })) => {
                return Err(self.name_taken(&name));
            }
            (_, Err(error)) => return Err(error),
        };
        self.draft_over(replaced, name, if_taken).await
    }

    /// Begins a draft that replaces a name which only the caller writes: that of its VM, or of a
    /// volume that it has claimed.
    pub async fn draft_own(&self, name: Name) -> Result<Draft> {
        let replaced = unless_damaged(self.header(&name).await)?.flatten();
        self.draft_over(replaced, name, IfTaken::Replace).await
    }

    /// Like `draft`, for a caller that has already checked what the name holds.
    pub(crate) async fn draft_over(
        &self,
        replaced: Option<Header>,
        name: Name,
        if_taken: IfTaken,
    ) -> Result<Draft> {
        let data_key = match self.tenant().await? {
            Some(tenant) => Some(tenant.new_data_key().await?),
            None => None,
        };
        let salt = self.format_file_for_write().await?.salt;
        // Whoever knows a chunk's salt can test a guess at its content, so this one is never
        // stored.
        let chunk_salt = data_key.as_ref().map(|_| Secret::random());
        let key = key::manifest(self.space(), &name);
        if key == key::COLLECTOR_GUARD {
            return Err(Error::Invalid(format!("the name {name} is reserved")));
        } else if !self.space().is_immutable() {
            self.stop_old_collectors().await?;
        }
        let lease = Lease::begin(self, Some(key)).await?;
        Ok(Draft {
            store: self.clone(),
            name,
            if_taken,
            replaced,
            packer: Packer::new(self.clone(), lease).priming(),
            dedup: Dedup::new(self.space()),
            coding: Coding { compress: self.config().compress, salt: chunk_salt },
            salt,
            data_key,
            is_public: false,
        })
    }

    /// Writes [`key::COLLECTOR_GUARD`], unless it is there.
    async fn stop_old_collectors(&self) -> Result<()> {
        if optional(self.backend().read(key::COLLECTOR_GUARD, 0..1).await)?.is_some() {
            return Ok(());
        }
        let newer = frame::wrap(manifest::MAGIC, &(FORMAT_VERSION + 1).to_le_bytes());
        self.backend().write(key::COLLECTOR_GUARD, newer).await
    }

    fn name_taken(&self, name: &Name) -> Error {
        Error::NameTaken {
            space: self.space(),
            name: name.clone(),
            store: self.config().url.to_string(),
        }
    }
}

impl Draft {
    /// Declares that the content is no secret. Call this before the first map is written.
    ///
    /// If the draft is encrypted, its chunks' keys are then derived from the store's public salt.
    /// So tenants who store the same bytes share them, and any reader of the store can confirm a
    /// guess at them.
    pub fn declare_public(&mut self) {
        if let Some(salt) = &mut self.coding.salt {
            *salt = Secret::derive("mvm 1 image salt", &self.salt.0);
            self.is_public = true;
        }
    }

    /// Whether publishing the draft takes the name from an earlier snapshot.
    pub fn replaces_a_name(&self) -> bool {
        self.replaced.is_some()
    }

    /// From now on, `write_map` reads back each older chunk or node that it would reuse for the
    /// pages that it is given. If one is damaged, those pages are stored afresh.
    ///
    /// A base's other pages are read only by `can_build_on`. If they lie in a chunk that was found
    /// damaged, `write_map` fails with that damage.
    pub fn verify_reused(&mut self) {
        self.verifier();
    }

    /// Turns on the verification of reused chunks, and returns the verifier.
    pub(crate) fn verifier(&mut self) -> Arc<ReuseVerifier> {
        self.dedup.verifier.get_or_insert_with(|| ReuseVerifier::new(self.store.clone())).clone()
    }

    pub(crate) fn has_found_damage(&self) -> bool {
        self.dedup.verifier.as_ref().is_some_and(|verifier| verifier.found_damage())
    }

    /// Whether this draft can refer to a map's chunks, which takes the same store and the same kind
    /// of encryption. Otherwise it has to copy them.
    pub fn can_share(&self, map: &MapReader) -> bool {
        map.store().is_same_as(&self.store) && map.root().is_encrypted() == self.data_key.is_some()
    }

    /// Adds a shareable map to the draft's lease, and checks that its packs exist. Call this for
    /// any root that goes into the manifest and that `write_map` did not return.
    pub async fn adopt(&mut self, map: &MapReader) -> Result<()> {
        let (lease, table) = (&self.packer.lease, key::table(map.root().table));
        if self.dedup.adopted.contains(&map.root().table) {
            return Ok(());
        }
        let mut used = map.pack_use().await?;
        loop {
            lease.keep(used.keys().chain([table.clone()]).collect::<Vec<_>>()).await?;
            let checks = tokio::try_join!(
                self.store.check_packs(&used),
                self.store.check_length(table.clone(), 1)
            );
            let Err(error) = checks else { break };
            // A collector may have moved its chunks since the table was read.
            map.reload();
            let now = if error.is_damage() { unless_damaged(map.pack_use().await)? } else { None };
            used = now.filter(|now| *now != used).ok_or(error)?;
        }
        self.dedup.adopted.insert(map.root().table);
        Ok(())
    }

    /// Indexes the pages of snapshot `id` for deduplication, except those that it has in common
    /// with `base`, a map in this store. Returns whether any map was indexed.
    ///
    /// Deduplication only saves space, so a snapshot that has lost its name or a pack is skipped.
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
        let learned = self.learn_one(map, None).await;
        if let Err(error) = &learned {
            let (name, map) = (&self.name, map.root().content());
            tracing::warn!("{name} will share no pages with map {map:.12}: {error}");
        }
        learned.unwrap_or(false)
    }

    async fn learn_one(&mut self, map: &MapReader, base: Option<&MapReader>) -> Result<bool> {
        if !self.can_share(map) || map.root().salt != self.salt || self.has_found_damage() {
            return Ok(false);
        }
        self.adopt(map).await?;
        self.dedup.learn(map, base).await.map(|()| true)
    }

    pub(crate) async fn learn_from(
        &mut self,
        found: Result<Option<Snapshot>>,
        base: Option<&MapReader>,
    ) -> bool {
        let learned = async {
            let Some(snapshot) = found? else { return Ok(false) };
            let mut learned = false;
            for root in snapshot.manifest.maps.into_values() {
                learned |= self.learn_one(&MapReader::new(self.store.clone(), root), base).await?;
            }
            Ok::<bool, Error>(learned)
        };
        let learned = learned.await;
        if let Err(error) = &learned {
            let (name, space) = (&self.name, self.store.space());
            tracing::warn!("{name} will share no pages with an earlier {space}: {error}");
        }
        learned.unwrap_or(false)
    }

    /// Writes a map of `pages` pages: the content of `base`, or zeroes, with `changes` applied. The
    /// changes must come in ascending order, and the caller adds their size to the total of
    /// `progress`.
    ///
    /// A base that `can_share` accepts is referred to, and its data is read only as far as
    /// `verify_reused` asks. Any other base is copied.
    pub async fn write_map(
        &mut self,
        pages: u32,
        base: Option<&MapReader>,
        changes: impl Stream<Item = io::Result<PageRun>> + Send,
        progress: &Progress,
    ) -> Result<MapRoot> {
        let base = match base {
            None => Base::Zero,
            Some(map) if self.can_share(map) => {
                self.adopt(map).await?;
                Base::Local(map.clone())
            }
            Some(map) => Base::Foreign(PageSource::new(map.clone(), None)),
        };
        if self.is_public {
            let learned = self
                .dedup
                .learn_encrypted_chunks(&self.store, &self.packer.lease, self.salt, pages)
                .await;
            learned.unwrap_or_else(|error| {
                tracing::warn!("{} will share no chunks with others' images: {error}", self.name)
            });
            // Another tenant's packs cannot be trusted.
            self.verify_reused();
        }
        self.write_over(pages, base, changes, progress).await
    }

    pub(crate) async fn write_over(
        &mut self,
        pages: u32,
        base: Base,
        changes: impl Stream<Item = io::Result<PageRun>> + Send,
        progress: &Progress,
    ) -> Result<MapRoot> {
        let Self { store, packer, dedup, coding, salt, .. } = self;
        let target = Target { store, packer, dedup, coding: *coding, salt: *salt };
        map::write(target, pages, base, changes, progress).await
    }

    /// Writes a map of one random page, to go into the manifest as [`NONCE_MAP`]. A snapshot's id
    /// is a public hash of all its maps, so without a nonce the id would confirm a guess at the
    /// whole content. The nonce map's content hash also serves as a secret that only those who open
    /// the manifest learn.
    pub async fn write_nonce(&mut self) -> Result<MapRoot> {
        let mut page = id::random::<32>().to_vec();
        page.resize(PAGE_SIZE, 0);
        let run = stream::iter([Ok(PageRun { first: PageNo(0), data: page.into() })]);
        self.write_over(1, Base::Zero, run, &Progress::default()).await
    }

    /// Writes the manifest under the draft's name, which makes the snapshot visible, and ends the
    /// lease. The snapshot becomes the newest of `family`, a group of similar snapshots that
    /// `learn_latest` looks up.
    pub async fn publish(
        mut self,
        manifest: Manifest,
        family: Option<ContentHash>,
    ) -> Result<Published> {
        let (backend, space) = (self.store.backend(), self.store.space());
        // Freeing a large index takes milliseconds, which can pass while the writes are synced.
        let dedup = mem::replace(&mut self.dedup, Dedup::new(space));
        spawn_blocking(move || drop(dedup));
        let key = key::manifest(space, &self.name);
        let hint = key::id_hint(space, manifest.id(), &self.name);
        let lease = self.packer.lease.clone();
        let prepared = async {
            let bytes = manifest.encode(&key, self.coding, self.data_key.as_ref())?;
            backend.write(&hint, Bytes::new()).await?;
            lease.confirm().await.map(|()| bytes)
        };
        let bytes = match prepared.await {
            Ok(bytes) => bytes,
            Err(error) => return Err(self.discard(error).await),
        };
        let is_ours = async || {
            self.store.read(&key, 0..bytes.len() as u64 + 1).await.is_ok_and(|it| it == bytes)
        };
        let write = async {
            let written = match self.if_taken {
                IfTaken::Refuse => backend.create(&key, bytes.clone()).await,
                IfTaken::Replace => backend.write(&key, bytes.clone()).await.map(|()| true),
            };
            // The write may have happened, or happen yet, so the packs must stay either way.
            if written.is_err() && is_ours().await { Ok(true) } else { written }
        };
        if !lease.commit(write).await? {
            let error = self.store.name_taken(&self.name);
            return Err(self.discard(error).await);
        }
        // This process may have been suspended for longer than its lease just before that write. If
        // data was collected meanwhile, the name is put back as it was.
        if let Err(error @ Error::LeaseLost { .. }) = lease.confirm().await
            && self.has_lost_data(&manifest).await
            && is_ours().await
        {
            let undo = match &self.replaced {
                Some(old) => backend.write(&key, old.encode()),
                None => backend.delete(&key),
            };
            return undo.await.and(Err(error));
        }
        if let Some(family) = family
            && let Err(error) =
                backend.write(&key::latest(space, family), self.name.to_string().into()).await
        {
            tracing::warn!("later {space}s will share no pages with {}: {error}", self.name);
        }
        lease.release().await;
        let stored_bytes = self.packer.written_bytes() + bytes.len() as u64;
        Ok(Published {
            snapshot: Snapshot { name: self.name, manifest },
            stored_bytes,
            warnings: Vec::new(),
        })
    }

    /// Whether a pack that the manifest needs is gone. This reads the location tables anew, since a
    /// pack in the lease may be gone only because its chunks were moved.
    async fn has_lost_data(&self, manifest: &Manifest) -> bool {
        for root in manifest.maps.values() {
            let map = MapReader::new(self.store.clone(), root.clone());
            if map.check_packs().await.is_err_and(|error| error.is_damage()) {
                return true;
            }
        }
        false
    }

    /// Deletes what was written, so that a disk which filled up is usable again. Returns `cause`.
    pub async fn discard<E>(self, cause: E) -> E {
        self.packer.delete_written().await;
        cause
    }
}
