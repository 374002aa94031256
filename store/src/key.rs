//! Where each kind of object lies, relative to the store's root.

use crate::id::{PackId, TableId};
use crate::{ContentHash, Name, SnapshotId};

pub(crate) const FORMAT: &str = "mvm-store.json";
pub(crate) const PACKS: &str = "packs";
pub(crate) const TABLES: &str = "locations";
pub(crate) const NAMES: &str = "names";
pub(crate) const IDS: &str = "ids";

pub(crate) fn pack(id: PackId) -> String {
    format!("{PACKS}/{id}")
}

pub(crate) fn table(id: TableId) -> String {
    format!("{TABLES}/{id}")
}

pub(crate) fn manifest(name: &Name) -> String {
    format!("{NAMES}/{name}")
}

/// An empty object that says which name to try for an id. The manifest has the last word.
pub(crate) fn id_hint(id: SnapshotId, name: &Name) -> String {
    format!("{IDS}/{id}.{name}")
}

pub(crate) fn parse_id_hint(file: &str) -> Option<(SnapshotId, Name)> {
    let (id, name) = file.split_once('.')?;
    Some((id.parse().ok()?, name.parse().ok()?))
}

/// Holds the name of the newest snapshot in a family of similar ones.
pub(crate) fn latest(family: ContentHash) -> String {
    format!("latest/{family}")
}
