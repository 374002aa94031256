//! Lists the objects in a store that the collector might remove.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use crate::backend::Entry;
use crate::error::optional;
use crate::id::{PackId, SetId};
use crate::read::run_concurrently;
use crate::{ContentHash, Name, Namespace, Result, Store, key};

/// A file in the staging folder that is older than this has been abandoned by its writer.
const STAGING_TIME: Duration = Duration::from_secs(3600);

/// Listed objects by their keys. An object whose name mvm would not have chosen is left out, and so
/// is never removed.
pub(crate) type Objects = BTreeMap<String, Entry>;

/// The objects that the collector considers, by kind.
pub(crate) struct Inventory {
    /// Packs and tables.
    pub data: Objects,
    /// The packs and tables that are waiting out their grace period, by the keys that they had
    /// before.
    pub expired: Objects,
    /// Working sets and id hints. Their loss costs no page, so they get no grace period.
    pub extras: Objects,
}

impl Inventory {
    pub async fn take(store: &Store) -> Result<Self> {
        let is_id = |file: &str| file.parse::<PackId>().is_ok();
        let is_hint = |file: &str| key::parse_id_hint(file).is_some();
        let (data, hints) = ([key::PACKS, key::TABLES], Namespace::ALL.map(key::ids));
        let (expired, sets) = (data.map(key::expired), [key::WORKING_SETS]);
        let (data, expired, mut extras, sets) = tokio::try_join!(
            list(store, &data, is_id),
            list(store, &expired, is_id),
            list(store, &hints, is_hint),
            list(store, &sets, |file| file.parse::<SetId>().is_ok()),
        )?;
        extras.extend(sets);
        let former = |key: String| key[key::expired("").len()..].to_owned();
        Ok(Self {
            data,
            expired: expired.into_iter().map(|(key, it)| (former(key), it)).collect(),
            extras,
        })
    }

    pub fn packs(&self) -> impl Iterator<Item = (PackId, u64)> {
        let pack = |key: &String| key::file_in(key::PACKS, key)?.parse().ok();
        self.data.iter().filter_map(move |(key, entry)| Some((pack(key)?, entry.size)))
    }
}

/// The keys of the objects that were read after they had expired. Each shows that a collector
/// removed something in use.
pub(crate) async fn alarms(store: &Store) -> Result<Vec<String>> {
    let entries = store.backend().list(key::ALARMS, "").await?;
    let keys = entries.iter().map(|entry| key::parse_alarm(&entry.file));
    Ok(keys.filter(|key| key::is_map_data(key)).collect())
}

/// The keys of abandoned staged files, and of family hints whose name is gone. Nothing can come to
/// need these, so they are deleted without a notice.
pub(super) async fn stale_keys(
    store: &Store,
    reached: &HashSet<String>,
    now: SystemTime,
) -> Result<Vec<String>> {
    let staged = list(store, &[key::STAGING], |file| file.starts_with(".tmp")).await?;
    let staged = staged.into_iter().filter(|(_, entry)| age(entry, now) > STAGING_TIME);
    let mut stale_keys: Vec<String> = staged.map(|(key, _)| key).collect();
    for space in Namespace::ALL {
        let hints =
            list(store, &[key::families(space)], |it| it.parse::<ContentHash>().is_ok()).await?;
        let check = |(key, entry): (String, Entry)| async move {
            let bytes =
                optional(store.read(&key, 0..Name::MAX_LEN as u64).await)?.unwrap_or_default();
            let name = String::from_utf8_lossy(&bytes).parse();
            let is_named = name.is_ok_and(|name| reached.contains(&key::manifest(space, &name)));
            Ok((!is_named && entry.modified <= now).then_some(key))
        };
        stale_keys.extend(run_concurrently(hints, check).await?.into_iter().flatten());
    }
    Ok(stale_keys)
}

pub(super) fn age(entry: &Entry, now: SystemTime) -> Duration {
    now.duration_since(entry.modified).unwrap_or_default()
}

async fn list(
    store: &Store,
    folders: &[impl AsRef<str>],
    is_ours: impl Fn(&str) -> bool,
) -> Result<Objects> {
    let mut objects = Objects::new();
    for folder in folders.iter().map(|it| it.as_ref().to_owned()).collect::<Vec<_>>() {
        for entry in store.backend().list(&folder, "").await? {
            if is_ours(&entry.file) {
                objects.insert(format!("{folder}/{}", entry.file), entry);
            }
        }
    }
    Ok(objects)
}
