//! The layout of a store: the key of each kind of object, which is its path relative to the store's
//! root. For encryption keys, see `crypto`.

use crate::id::{PackId, SetId, TableId};
use crate::{ContentHash, Name, Namespace, SnapshotId};

pub(crate) const FORMAT: &str = "mvm-store.json";
pub(crate) const PACKS: &str = "packs";
pub(crate) const TABLES: &str = "locations";
pub(crate) const WORKING_SETS: &str = "working-sets";
/// The folder of the writers' and readers' leases.
pub(crate) const LEASES: &str = "leases";
/// The folder of the collectors' deletion notices.
pub(crate) const COLLECTORS: &str = "collectors";
pub(crate) const ALARMS: &str = "alarms";
/// The folder of the claims on volumes.
pub(crate) const CLAIMS: &str = "volume-claims";
/// An image's manifest that no version of mvm can read. The collector of 0.1.0 does not know of
/// volumes and sleeping VMs, and would delete their pages. It stops at this object instead.
pub(crate) const COLLECTOR_GUARD: &str = "images/volumes-and-sleep-need-mvm-0.2";
/// The staging folder. A directory store writes files here, and then moves them into place.
pub(crate) const STAGING: &str = "tmp";

/// The folder of a namespace's manifests.
pub(crate) fn names(space: Namespace) -> &'static str {
    match space {
        Namespace::Snapshots => "names",
        Namespace::Images => "images",
        Namespace::Volumes => "volumes",
        Namespace::Vms => "vms",
    }
}

/// The folder of a namespace's id hints.
pub(crate) fn ids(space: Namespace) -> &'static str {
    match space {
        Namespace::Snapshots => "ids",
        Namespace::Images => "image-ids",
        Namespace::Volumes => "volume-ids",
        Namespace::Vms => "vm-ids",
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

/// Whether the key is a pack's or a table's. These are only read because something refers to them,
/// so a missing one is damage.
pub(crate) fn is_map_data(key: &str) -> bool {
    matches!(key.split_once('/'), Some((PACKS | TABLES, _)))
}

pub(crate) fn manifest(space: Namespace, name: &Name) -> String {
    format!("{}/{name}", names(space))
}

/// The key of an id hint: an empty object that says which name to try for an id. Only the manifest
/// is authoritative.
pub(crate) fn id_hint(space: Namespace, id: SnapshotId, name: &Name) -> String {
    format!("{}/{id}.{name}", ids(space))
}

pub(crate) fn parse_id_hint(file: &str) -> Option<(SnapshotId, Name)> {
    let (id, name) = file.split_once('.')?;
    Some((id.parse().ok()?, name.parse().ok()?))
}

/// The folder of a namespace's family hints.
pub(crate) fn families(space: Namespace) -> &'static str {
    match space {
        Namespace::Snapshots => "latest",
        Namespace::Images => "image-latest",
        Namespace::Volumes => "volume-latest",
        Namespace::Vms => "vm-latest",
    }
}

/// The key of a family hint, which holds the name of the newest in a family of similar snapshots.
pub(crate) fn latest(space: Namespace, family: ContentHash) -> String {
    format!("{}/{family}", families(space))
}

/// Where a pack or table, or the folder of them, waits out its grace period.
pub(crate) fn expired(key: &str) -> String {
    format!("expired/{key}")
}

/// The key of an alarm: an empty object that says that an expired pack or table was read.
pub(crate) fn alarm(key: &str) -> String {
    format!("{ALARMS}/{}", key.replace('/', "."))
}

/// The key that an alarm's file name stands for.
pub(crate) fn parse_alarm(file: &str) -> String {
    file.replace('.', "/")
}

/// Whether the object matters only while its writer's machine is up, and so need not be synced.
pub(crate) fn is_transient(key: &str) -> bool {
    matches!(key.split_once('/'), Some((LEASES | COLLECTORS, _)))
}

/// Whether a write of the object must survive a power cut. A family hint need not, since one that is
/// old or empty only makes the next snapshot share fewer pages.
pub(crate) fn needs_sync(key: &str) -> bool {
    let is_family_hint = Namespace::ALL.iter().any(|&it| file_in(families(it), key).is_some());
    !is_transient(key) && !is_family_hint
}
