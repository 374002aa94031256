//! Where each kind of object lies, relative to the store's root.

use crate::id::{PackId, SetId, TableId};
use crate::{ContentHash, Name, Namespace, SnapshotId};

pub(crate) const FORMAT: &str = "mvm-store.json";
pub(crate) const PACKS: &str = "packs";
pub(crate) const TABLES: &str = "locations";
pub(crate) const WORKING_SETS: &str = "working-sets";
pub(crate) const LEASES: &str = "leases";
pub(crate) const COLLECTORS: &str = "collectors";
pub(crate) const ALARMS: &str = "alarms";
/// In a directory, files are written here and then moved into place.
pub(crate) const STAGING: &str = "tmp";

pub(crate) fn names(space: Namespace) -> &'static str {
    match space {
        Namespace::Snapshots => "names",
        Namespace::Images => "images",
    }
}

pub(crate) fn ids(space: Namespace) -> &'static str {
    match space {
        Namespace::Snapshots => "ids",
        Namespace::Images => "image-ids",
    }
}

pub(crate) fn pack(id: PackId) -> String {
    format!("{PACKS}/{id}")
}

pub(crate) fn table(id: TableId) -> String {
    format!("{TABLES}/{id}")
}

pub(crate) fn working_set(id: SetId) -> String {
    format!("{WORKING_SETS}/{id}")
}

/// The rest of a key that lies in `folder`.
pub(crate) fn file_in<'a>(folder: &str, key: &'a str) -> Option<&'a str> {
    key.strip_prefix(folder)?.strip_prefix('/')
}

/// Whether it is a pack or a table, which are only asked for because something refers to them.
pub(crate) fn is_map_data(key: &str) -> bool {
    matches!(key.split_once('/'), Some((PACKS | TABLES, _)))
}

pub(crate) fn manifest(space: Namespace, name: &Name) -> String {
    format!("{}/{name}", names(space))
}

/// An empty object that says which name to try for an id. The manifest has the last word.
pub(crate) fn id_hint(space: Namespace, id: SnapshotId, name: &Name) -> String {
    format!("{}/{id}.{name}", ids(space))
}

pub(crate) fn parse_id_hint(file: &str) -> Option<(SnapshotId, Name)> {
    let (id, name) = file.split_once('.')?;
    Some((id.parse().ok()?, name.parse().ok()?))
}

pub(crate) fn families(space: Namespace) -> &'static str {
    match space {
        Namespace::Snapshots => "latest",
        Namespace::Images => "image-latest",
    }
}

/// Holds the name of the newest snapshot in a family of similar ones.
pub(crate) fn latest(space: Namespace, family: ContentHash) -> String {
    format!("{}/{family}", families(space))
}

/// Where a pack or table, or the folder of them, waits out its grace period.
pub(crate) fn expired(key: &str) -> String {
    format!("expired/{key}")
}

/// An empty object that says that an expired pack or table was read.
pub(crate) fn alarm(key: &str) -> String {
    format!("{ALARMS}/{}", key.replace('/', "."))
}

pub(crate) fn parse_alarm(file: &str) -> String {
    file.replace('.', "/")
}

/// Whether it matters only for as long as its writer's machine is up.
pub(crate) fn is_transient(key: &str) -> bool {
    matches!(key.split_once('/'), Some((LEASES | COLLECTORS, _)))
}
