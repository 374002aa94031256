//! A wrapper of a back end, which makes sure that the expected store is at the location.
//!
//! A store can be unmounted, moved or emptied, or another can be mounted in its place. Every object
//! then seems to be missing, and a write would be lost once the right store is back. So writes,
//! listings and "missing" replies count only while the format file there has the expected id.

use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::task::spawn_blocking;

use super::{Backend, Entry, KnownStore};
use crate::error::optional;
use crate::format_file::FORMAT_VERSION;
use crate::id::Salt;
use crate::{Error, Namespace, Result, StoreUrl, key};

/// How long one check of a bucket's id serves for routine requests. Each check costs a round trip.
const REMOTE_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// The most that is read of a format file. It is more than `Store::format_file` accepts.
const MAX_FORMAT_SIZE: u64 = 2 << 20;
/// How often the format file is read again while its bytes differ each time.
const GARBLED_ATTEMPTS: usize = 6;

/// A back end that fails with `Error::StoreAway` unless the expected store is there.
pub(crate) struct IdentityGuard {
    inner: Arc<dyn Backend>,
    url: StoreUrl,
    known: KnownStore,
    /// The id of the expected store. Once set it never changes, so a running VM does not follow
    /// `mvm store forget` to another store.
    expected: OnceLock<Salt>,
    /// When the format file last had the expected id.
    last_seen: Mutex<Option<Instant>>,
}

/// The fields of the format file that identify a store. A store's id is its first salt, and `id` is
/// written only once the salt has been rotated.
#[derive(Deserialize)]
struct Identity {
    salt: Salt,
    id: Option<Salt>,
}

fn store_id(format: &[u8]) -> Option<Salt> {
    serde_json::from_slice(format).ok().map(|it: Identity| it.id.unwrap_or(it.salt))
}

impl IdentityGuard {
    pub fn new(inner: Arc<dyn Backend>, url: StoreUrl, known: KnownStore) -> Self {
        let guard = Self { inner, url, known, expected: OnceLock::new(), last_seen: None.into() };
        // An error is ignored here. If the record cannot be read, the first request that needs it
        // fails.
        let _ = guard.expected();
        guard
    }

    fn is_remote(&self) -> bool {
        matches!(self.url, StoreUrl::S3 { .. })
    }

    fn expected(&self) -> Result<Option<Salt>> {
        match self.expected.get() {
            Some(&id) => Ok(Some(id)),
            None => Ok(self.known.id()?.map(|id| *self.expected.get_or_init(|| id))),
        }
    }

    /// Records `id` as the store that belongs here, unless one is known already.
    async fn adopt(&self, id: Salt) -> Result<()> {
        if self.expected()?.is_none() && self.expected.set(id).is_ok() {
            let known = self.known.clone();
            // A host whose own disk is full can still read from the store.
            if let Err(error) = spawn_blocking(move || known.remember(Some(id))).await? {
                tracing::warn!("cannot record that {} is in use: {error}", self.url);
            }
        }
        Ok(())
    }

    /// Reads the format file. Fails if a store is expected here, and it is gone or another is in
    /// its place. Bytes without a store id are returned, so that `Store::format_file` can say what
    /// is wrong with them.
    async fn format(&self) -> Result<Option<Bytes>> {
        let (expected, mut earlier) = (self.expected()?, Vec::new());
        let read = async || optional(self.inner.read(key::FORMAT, 0..MAX_FORMAT_SIZE).await);
        // An id that is new to this host has to be read twice, and both reads fit in one round trip.
        let mut replies = match expected.is_none() && self.is_remote() {
            true => <[_; 2]>::from(tokio::try_join!(read(), read())?).to_vec(),
            false => Vec::new(),
        };
        let format = loop {
            let reply = match replies.pop() {
                Some(reply) => reply,
                None => read().await?,
            };
            let Some(bytes) = reply else {
                *self.last_seen.lock() = None;
                let is_known = expected.is_some() || self.known.is_recorded();
                return if is_known { Err(self.gone()) } else { Ok(None) };
            };
            // A reply can be garbled into another id, so only the same bytes twice are believed.
            let is_expected = expected.is_some() && store_id(&bytes) == expected;
            if is_expected || earlier.contains(&bytes) || earlier.len() == GARBLED_ATTEMPTS {
                break bytes;
            }
            earlier.push(bytes);
        };
        if let Some(id) = store_id(&format) {
            self.adopt(id).await?;
            let other = self.expected.get().filter(|&&own| own != id);
            *self.last_seen.lock() = other.is_none().then(Instant::now);
            if let Some(own) = other {
                return Err(self.store_away(&format!(
                    "another store is there than the one that this host has used; mount the right \
                     one, or run `mvm store forget` to go on with this one. If it is the same \
                     store, and mvm 0.1.0 has rotated its salt, add \"id\": \"{own}\" to its {}",
                    key::FORMAT
                )));
            }
        }
        Ok(Some(format))
    }

    /// Fails unless the expected store is there. Returns false if there is no store, and none has
    /// ever been found here.
    async fn check(&self) -> Result<bool> {
        match self.format().await? {
            Some(format) if store_id(&format).is_none() => Err(self.unidentified(&format)),
            format => Ok(format.is_some()),
        }
    }

    /// Like `check`, but for a bucket a recent check is enough.
    async fn check_cached(&self) -> Result<bool> {
        let is_recent =
            self.last_seen.lock().is_some_and(|at| at.elapsed() < REMOTE_CHECK_INTERVAL);
        if self.is_remote() && is_recent { Ok(true) } else { self.check().await }
    }

    /// Runs a write or a delete of `key`, but only in the expected store.
    async fn change<T>(&self, key: &str, change: impl Future<Output = Result<T>>) -> Result<T> {
        // Writing a name tells the user that the snapshot is safe, so that always gets a fresh
        // check.
        let is_name = Namespace::ALL.iter().any(|&it| key::file_in(key::names(it), key).is_some());
        let is_there = if is_name { self.check().await? } else { self.check_cached().await? };
        if !is_there {
            return Err(self.gone());
        }
        let outcome = change.await;
        // A directory may have been unmounted since the first look.
        if !self.is_remote() {
            self.check().await?;
        }
        outcome
    }

    /// The error for a format file that has no store id.
    fn unidentified(&self, format: &[u8]) -> Error {
        let json: serde_json::Value = serde_json::from_slice(format).unwrap_or_default();
        match json["format"].as_u64().and_then(|found| u32::try_from(found).ok()) {
            Some(found) if found > FORMAT_VERSION => {
                let object = format!("the store {}", self.url);
                Error::NewerFormat { object, found, known: FORMAT_VERSION }
            }
            _ => self.store_away(&format!("its {} is damaged", key::FORMAT)),
        }
    }

    fn gone(&self) -> Error {
        let question = if self.is_remote() {
            "is this the right server?"
        } else {
            "is it unmounted or moved?"
        };
        self.store_away(&format!(
            "its {} is gone; {question} If it was deleted on purpose, run `mvm store forget`",
            key::FORMAT
        ))
    }

    fn store_away(&self, cause: &str) -> Error {
        Error::StoreAway { store: self.url.to_string(), cause: cause.to_owned() }
    }
}

#[async_trait]
impl Backend for IdentityGuard {
    fn identity(&self) -> String {
        self.inner.identity()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        if key == key::FORMAT {
            let missing = || Error::Missing { object: format!("{}/{key}", self.url) };
            let bytes = self.format().await?.ok_or_else(missing)?;
            let clip = |at| usize::try_from(at).map_or(bytes.len(), |at| at.min(bytes.len()));
            return Ok(bytes.slice(clip(range.start)..clip(range.end)));
        }
        let first = self.inner.read(key, range.clone()).await;
        if !matches!(first, Err(Error::Missing { .. })) {
            return first;
        }
        // A missing pack or table ends a VM, so it needs a fresh check. Names and hints are often
        // absent, and a recent check will do for them.
        if self.is_remote() && !key::is_map_data(key) {
            return self.check_cached().await.and(first);
        }
        // The store may have come back since the read, and may go again.
        self.check().await?;
        match self.inner.read(key, range).await {
            Err(missing @ Error::Missing { .. }) => self.check().await.and(Err(missing)),
            other => other,
        }
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.change(key, self.inner.write(key, bytes)).await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        if key != key::FORMAT {
            return self.change(key, self.inner.create(key, bytes)).await;
        }
        if self.format().await?.is_some() {
            return Ok(false);
        }
        self.inner.probe().await?;
        let is_created = self.inner.create(key, bytes.clone()).await?;
        if let Some(id) = store_id(&bytes).filter(|_| is_created) {
            self.adopt(id).await?;
        }
        Ok(is_created)
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        // A falsely empty listing is dangerous: a collector deletes whatever no listed name or
        // lease needs.
        self.check_cached().await?;
        let entries = self.inner.list(folder, prefix).await?;
        self.check_cached().await.map(|_| entries)
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.change(to, self.inner.rename(from, to)).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.change(key, self.inner.delete(key)).await
    }

    fn keeps_deleted_objects(&self) -> bool {
        self.inner.keeps_deleted_objects()
    }
}
