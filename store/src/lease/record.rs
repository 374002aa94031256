//! The stored form of leases and deletion notices, and how other hosts read them.
//!
//! A lease is a group of objects, `ID.0`, `ID.1` and so on. Each object adds keys to the lease and
//! never changes its content, so a write that arrives late undoes nothing. Writing `ID.0` again
//! renews the whole group.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::backend::Entry;
use crate::error::Flaw;
use crate::frame::{self, to_bytes};
use crate::id::{self, LeaseId};
use crate::read::run_concurrently;
use crate::{Error, Result, Store, key};

const MAGIC: &[u8; 8] = b"mvmleas1";
const MAX_SIZE: u64 = 64 << 20;
/// The slack in comparing times. S3 gives times in whole seconds.
const CLOCK_STEP: Duration = Duration::from_secs(1);
/// In a collector's notice, this stands for every key. Such a notice is stored as an empty object,
/// which a full disk still takes.
pub(crate) const EVERYTHING: &str = "*";
/// An empty object cannot state its lifetime, so all hosts assume this one.
const EMPTY_NOTICE_LIFETIME: Duration = Duration::from_secs(60);

/// The content of one of a lease's objects.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LeaseRecord {
    /// The lease lasts this long from when the object was written, by the store's clock.
    pub lifetime_ms: u64,
    pub keys: BTreeSet<String>,
}

impl LeaseRecord {
    pub fn new(lifetime: Duration, keys: BTreeSet<String>) -> Self {
        let lifetime = if keys.contains(EVERYTHING) { EMPTY_NOTICE_LIFETIME } else { lifetime };
        Self { lifetime_ms: lifetime.as_millis().try_into().unwrap_or(u64::MAX), keys }
    }

    pub fn encode(&self) -> Bytes {
        if self.keys.contains(EVERYTHING) {
            return Bytes::new();
        }
        frame::wrap(MAGIC, &to_bytes(self))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Flaw> {
        Ok(postcard::from_bytes(frame::unwrap(MAGIC, bytes)?)?)
    }
}

/// All the leases in one folder.
#[derive(Default)]
pub(crate) struct Leases {
    pub live: HashSet<LeaseId>,
    /// The keys that the live leases list.
    pub keys: HashSet<String>,
    /// The keys of the objects of the leases that have run out.
    pub lapsed: Vec<String>,
}

impl Store {
    /// The store's time, which is the one clock that all hosts share. It is read from a new
    /// object's modification time, so it is never ahead of the store's real time.
    pub(crate) async fn now(&self) -> Result<SystemTime> {
        let file = format!("{}.0", LeaseId(id::random()));
        let key = format!("{}/{file}", key::COLLECTORS);
        self.backend().write(&key, LeaseRecord::new(self.lease_time(), [].into()).encode()).await?;
        let listed = self.backend().list(key::COLLECTORS, &file).await;
        self.backend().delete(&key).await?;
        let cause = "it does not list what has just been written".to_owned();
        let unlisted =
            Error::Unavailable { action: "list", object: self.object(key::COLLECTORS), cause };
        listed?.first().map(|entry| entry.modified).ok_or(unlisted)
    }

    /// Reads all leases in `folder`. `now` must be a store time from before this call. Without it,
    /// every lease counts as live.
    pub(crate) async fn leases(&self, folder: &str, now: Option<SystemTime>) -> Result<Leases> {
        let entries = self.backend().list(folder, "").await?;
        let mut groups: HashMap<LeaseId, Vec<_>> = HashMap::new();
        for (id, part) in run_concurrently(entries, |it| self.lease_part(folder, it, now))
            .await?
            .into_iter()
            .flatten()
        {
            groups.entry(id).or_default().push(part);
        }
        let mut leases = Leases::default();
        for (id, parts) in groups {
            if parts.iter().any(|part| part.is_fresh) {
                leases.live.insert(id);
                leases.keys.extend(parts.into_iter().flat_map(|part| part.keys));
            } else {
                leases.lapsed.extend(parts.into_iter().map(|part| part.object));
            }
        }
        Ok(leases)
    }

    /// Reads one object of a lease. Returns `None` if it has gone, or is no lease's.
    async fn lease_part(
        &self,
        folder: &str,
        entry: Entry,
        now: Option<SystemTime>,
    ) -> Result<Option<(LeaseId, LeasePart)>> {
        let Some(id) = LeaseId::of_object(&entry.file) else { return Ok(None) };
        let object = format!("{folder}/{}", entry.file);
        let age = now.and_then(|now| now.duration_since(entry.modified).ok()).unwrap_or_default();
        let advise =
            |flaw| Flaw::new(format!("{flaw}; it is passed over once it is older than lease_time"));
        let parse = |bytes: &Bytes| {
            if bytes.is_empty() && folder == key::COLLECTORS {
                return Ok(LeaseRecord::new(EMPTY_NOTICE_LIFETIME, [EVERYTHING.to_owned()].into()));
            }
            LeaseRecord::decode(bytes).map_err(advise).map_err(self.damage_in(&object))
        };
        let LeaseRecord { lifetime_ms, keys } =
            match self.read_parsed(&object, MAX_SIZE, parse).await {
                Ok(record) => record,
                Err(Error::Missing { .. }) => return Ok(None),
                // A power cut can leave a damaged object behind, since leases are not synced.
                Err(Error::Damaged { .. }) if now.is_none() || age > self.lease_time() => {
                    LeaseRecord::default()
                }
                Err(error) => return Err(error),
            };
        let is_fresh = age <= Duration::from_millis(lifetime_ms) + CLOCK_STEP;
        Ok(Some((id, LeasePart { object, keys, is_fresh })))
    }

    pub(crate) fn lease_time(&self) -> Duration {
        *self.shared_state.lease_time.lock()
    }
}

/// One object of a lease, as another host has read it.
struct LeasePart {
    object: String,
    keys: BTreeSet<String>,
    is_fresh: bool,
}
