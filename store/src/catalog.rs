//! Finding, opening, listing and removing the names of one namespace.

use bytes::Bytes;

use crate::crypto::Unwrapped;
use crate::error::optional;
use crate::format_file::FORMAT_VERSION;
use crate::manifest::{self, DecodeError};
use crate::read::run_concurrently;
use crate::{
    ContentHash, Error, Header, Manifest, Name, Namespace, Result, SnapshotId, Store, key,
};

/// The shortest prefix that is looked up as an id. Shorter hex words are too likely to be mistyped
/// names.
const MIN_ID_PREFIX: usize = 4;

/// An opened snapshot or image, with the name under which it was found.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub name: Name,
    pub manifest: Manifest,
}

/// The names in a store. Unreadable manifests are listed apart, so that one does not hide the
/// others.
#[derive(Debug, Default)]
pub struct Listing {
    /// The readable manifests, oldest first.
    pub headers: Vec<Header>,
    pub unreadable: Vec<(Name, Error)>,
}

impl Listing {
    pub(crate) fn count(&self) -> usize {
        self.headers.len() + self.unreadable.len()
    }
}

impl Store {
    /// Finds a snapshot by its name, or else by its id or a unique prefix of that.
    pub async fn find(&self, reference: &Name) -> Result<Snapshot> {
        Ok(self.find_with_header(reference).await?.1)
    }

    /// Like `find`, and also returns the manifest's public header.
    pub async fn find_with_header(&self, reference: &Name) -> Result<(Header, Snapshot)> {
        let mut headers = self.resolve(reference).await?;
        let snapshot = self.open_any(&headers).await?;
        headers.retain(|header| header.name == snapshot.name);
        Ok((headers.remove(0), snapshot))
    }

    /// Lists the snapshots, or the images, of this handle's namespace. This needs no key.
    pub async fn list(&self) -> Result<Listing> {
        self.format_file().await.and(self.tenant().await)?;
        let entries = self.backend().list(key::names(self.space()), "").await?;
        let names: Vec<Name> = entries.into_iter().filter_map(|e| e.file.parse().ok()).collect();
        let read = |name| async move {
            match self.header(&name).await {
                Err(error @ (Error::Damaged { .. } | Error::NewerFormat { .. })) => {
                    Ok(Err((name, error)))
                }
                other => other.map(Ok),
            }
        };
        let mut listing = Listing::default();
        for result in run_concurrently(names, read).await? {
            match result {
                Ok(header) => listing.headers.extend(header),
                Err(unreadable) => listing.unreadable.push(unreadable),
            }
        }
        listing.headers.sort_by_key(|header| (header.created, header.name.clone()));
        Ok(listing)
    }

    /// Decrypts and checks the manifest behind a header. A caller with a key opens only a manifest
    /// that was sealed with that key, and under this very name.
    pub async fn open(&self, header: &Header) -> Result<Snapshot> {
        let what = || format!("the {} {} in {}", header.space, header.name, self.config().url);
        let data_key = match (self.tenant().await?, &header.envelope) {
            (None, None) => Ok(None),
            (None, Some(_)) => return Err(Error::NeedsKey { what: what() }),
            (Some(_), None) => return Err(Error::NotEncrypted { what: what() }),
            (Some(tenant), Some(envelope)) => {
                match tenant.unwrap(envelope, &self.shared_state.data_keys).await? {
                    Unwrapped::Key(key) => Ok(Some(key)),
                    Unwrapped::Forged => Err(manifest::tampered()),
                    Unwrapped::Foreign => {
                        let (own, given) = (
                            format!("the key {}", envelope.key_name()),
                            tenant.describe(&self.config().key),
                        );
                        return Err(Error::WrongKey { what: what(), own, given });
                    }
                }
            }
        };
        let manifest =
            data_key.and_then(|key| header.open(key)).map_err(self.damage_in(&header.key()))?;
        Ok(Snapshot { name: header.name.clone(), manifest })
    }

    /// Removes a name, even one whose manifest is damaged, and returns it. Removing an encrypted
    /// snapshot needs its key, or `force`. The data stays until it is garbage-collected.
    pub async fn remove(&self, reference: &Name, force: bool) -> Result<Name> {
        let header = match self.resolve(reference).await {
            Ok(several) if several.len() > 1 => return Err(self.ambiguous(reference, &several)),
            Ok(mut only) => only.remove(0),
            Err(Error::Damaged { object, .. })
                if object == self.object(&key::manifest(self.space(), reference)) =>
            {
                self.backend().delete(&key::manifest(self.space(), reference)).await?;
                return Ok(reference.clone());
            }
            Err(error) => return Err(error),
        };
        if !force {
            self.check_ownership(&header).await?;
        }
        self.delete_name(&header).await.map(|()| header.name)
    }

    /// Deletes a manifest, and then its id hint.
    pub(crate) async fn delete_name(&self, header: &Header) -> Result<()> {
        self.backend().delete(&header.key()).await?;
        self.backend().delete(&key::id_hint(header.space, header.id, &header.name)).await
    }

    /// Fails if the caller's key does not open an encrypted snapshot. This keeps a caller from
    /// removing or replacing another tenant's snapshot by mistake.
    pub(crate) async fn check_ownership(&self, header: &Header) -> Result<()> {
        match self.open(header).await {
            Err(Error::Damaged { .. } | Error::NotEncrypted { .. }) => Ok(()),
            other => other.map(drop),
        }
    }

    /// Whether the header's name still holds the very manifest that the header was read from.
    pub(crate) async fn still_has(&self, header: &Header) -> Result<bool> {
        let now = self.in_namespace(header.space).header(&header.name).await?;
        Ok(now.is_some_and(|now| now.is_same_as(header)))
    }

    /// The snapshot that was last published in `family`, if its name still exists and the caller's
    /// key opens it.
    pub(crate) async fn latest(&self, family: ContentHash) -> Result<Option<Snapshot>> {
        let key = key::latest(self.space(), family);
        let hint = optional(self.read(&key, 0..Name::MAX_LEN as u64).await)?;
        match hint.and_then(|bytes| str::from_utf8(&bytes).ok()?.parse().ok()) {
            Some(name) => self.open_own(Vec::from_iter(self.header(&name).await?)).await,
            None => Ok(None),
        }
    }

    /// Opens the snapshot with this id under any of its names that the caller's key opens.
    pub async fn with_id(&self, id: SnapshotId) -> Result<Option<Snapshot>> {
        self.open_own(self.with_id_prefix(&id.to_string()).await?).await
    }

    /// Opens the first of `headers` that the caller's key opens, if there is one.
    pub async fn open_own(&self, headers: Vec<Header>) -> Result<Option<Snapshot>> {
        match headers.is_empty() {
            true => Ok(None),
            false => self
                .open_any(&headers)
                .await
                .map(Some)
                .or_else(|it| if it.is_locked() { Ok(None) } else { Err(it) }),
        }
    }

    /// Lists every namespace, in the order of `Namespace::ALL`.
    pub(crate) async fn list_all(&self) -> Result<[Listing; 4]> {
        let (volumes, vms) = (self.volumes(), self.vms());
        let ((snapshots, images), volumes, vms) =
            tokio::try_join!(self.list_both(), volumes.list(), vms.list())?;
        Ok([snapshots, images, volumes, vms])
    }

    /// Lists both the snapshots and the images, whichever namespace this handle has.
    pub(crate) async fn list_both(&self) -> Result<(Listing, Listing)> {
        let (snapshots, images) = (self.in_namespace(Namespace::Snapshots), self.images());
        tokio::try_join!(snapshots.list(), images.list())
    }

    /// Reads the public header of a name, or returns `None` if the name does not exist.
    pub(crate) async fn header(&self, name: &Name) -> Result<Option<Header>> {
        let key = key::manifest(self.space(), name);
        if key == key::COLLECTOR_GUARD {
            return Ok(None);
        }
        let parse = |bytes: &Bytes| {
            Header::decode(self.space(), name.clone(), bytes).map_err(|error| match error {
                DecodeError::Flawed(flaw) => self.damage_in(&key)(flaw),
                DecodeError::Newer(found) => {
                    Error::NewerFormat { object: self.object(&key), found, known: FORMAT_VERSION }
                }
            })
        };
        optional(self.read_parsed(&key, manifest::MAX_SIZE, parse).await)
    }

    /// Opens the first of `headers` that the caller's key opens, or else fails as the last one
    /// does. There must be at least one header.
    async fn open_any(&self, headers: &[Header]) -> Result<Snapshot> {
        let mut opened = self.open(&headers[0]).await;
        for header in &headers[1..] {
            if opened.as_ref().is_err_and(Error::is_locked) {
                opened = self.open(header).await;
            }
        }
        opened
    }

    /// The header of the name `reference`. If there is no such name, the headers of all names of
    /// the one snapshot whose id starts with `reference`.
    async fn resolve(&self, reference: &Name) -> Result<Vec<Header>> {
        let (format, named, tenant) =
            tokio::join!(self.format_file(), self.header(reference), self.tenant());
        if let Some(header) = format.and(tenant).and(named)? {
            return Ok(vec![header]);
        }
        let prefix = reference.as_str().to_ascii_lowercase();
        let is_id = self.space().is_immutable()
            && prefix.len() >= MIN_ID_PREFIX
            && prefix.bytes().all(|b| b.is_ascii_hexdigit());
        let mut found = if is_id { self.with_id_prefix(&prefix).await? } else { Vec::new() };
        found.sort_by(|a, b| a.name.cmp(&b.name));
        match found.first() {
            Some(first) if found.iter().all(|header| header.id == first.id) => Ok(found),
            Some(_) => Err(self.ambiguous(reference, &found)),
            None => Err(Error::UnknownSnapshot {
                space: self.space(),
                reference: reference.clone(),
                store: self.config().url.to_string(),
            }),
        }
    }

    /// Finds names through the id hints, and confirms each hint against its manifest.
    async fn with_id_prefix(&self, prefix: &str) -> Result<Vec<Header>> {
        let hints = self.backend().list(key::ids(self.space()), prefix).await?;
        let hints: Vec<_> =
            hints.iter().filter_map(|hint| key::parse_id_hint(&hint.file)).collect();
        let confirm =
            |(id, name)| async move { Ok(self.header(&name).await?.filter(|it| it.id == id)) };
        Ok(run_concurrently(hints, confirm).await?.into_iter().flatten().collect())
    }

    fn ambiguous(&self, reference: &Name, matches: &[Header]) -> Error {
        let names: Vec<&str> = matches.iter().map(|header| header.name.as_str()).collect();
        let (space, reference) = (self.space(), reference.clone());
        let is_one = matches.windows(2).all(|pair| pair[0].id == pair[1].id);
        let remedy = if is_one { "one of those names" } else { "a name, or more of the id" };
        Error::Ambiguous { space, reference, names: names.join(", "), remedy }
    }
}
