//! All in a store that a collector might remove.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use crate::backend::Entry;
use crate::error::optional;
use crate::id::{PackId, SetId};
use crate::read::for_all;
use crate::{ContentHash, Name, Namespace, Result, Store, key};

/// A staged file that is older has lost its writer.
const STAGING_TIME: Duration = Duration::from_secs(3600);

/// By key. What mvm would not have written is left out, and so is left alone.
pub(crate) type Objects = BTreeMap<String, Entry>;

pub(crate) struct Inventory {
    /// Packs and tables.
    pub data: Objects,
    /// Those that have expired, by the keys that they had.
    pub expired: Objects,
    /// Working sets and hints for ids. Their loss costs no page, so they get no grace.
    pub extras: Objects,
}

impl Inventory {
    pub async fn take(store: &Store) -> Result<Self> {
        let is_id = |file: &str| file.parse::<PackId>().is_ok();
        let is_hint = |file: &str| key::parse_id_hint(file).is_some();
        let (data, [ids, image_ids]) = ([key::PACKS, key::TABLES], Namespace::ALL.map(key::ids));
        let (expired, hints, sets) =
            (data.map(key::expired), [ids, image_ids], [key::WORKING_SETS]);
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

/// The keys that were read after they had expired.
pub(crate) async fn alarms(store: &Store) -> Result<Vec<String>> {
    let entries = store.backend().list(key::ALARMS, "").await?;
    let keys = entries.iter().map(|entry| key::parse_alarm(&entry.file));
    Ok(keys.filter(|key| key::is_map_data(key)).collect())
}

/// Staged files without a writer, and families' hints without a name. Nothing can come to need them.
pub(super) async fn litter(
    store: &Store,
    reached: &HashSet<String>,
    now: SystemTime,
) -> Result<Vec<String>> {
    let staged = list(store, &[key::STAGING], |file| file.starts_with(".tmp")).await?;
    let staged = staged.into_iter().filter(|(_, entry)| age(entry, now) > STAGING_TIME);
    let mut litter: Vec<String> = staged.map(|(key, _)| key).collect();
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
        litter.extend(for_all(hints, check).await?.into_iter().flatten());
    }
    Ok(litter)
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
