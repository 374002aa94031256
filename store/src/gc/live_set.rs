//! The mark phase of garbage collection: finds the objects that names and leases need. It works
//! without any tenant's key.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::SystemTime;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::{optional, unless_damaged};
use crate::id::{LeaseId, PackId, SetId, TableId};
use crate::lease::Leases;
use crate::locations::{PackUse, Part};
use crate::pack::{self, Location};
use crate::read::run_concurrently;
use crate::store::{IfExpired, PARALLEL_READS};
use crate::{Error, Header, Name, Namespace, Result, Store, key};

/// The objects that were in use during one scan of the store.
#[derive(Default)]
pub(crate) struct LiveSet {
    pub leases: Leases,
    /// The keys of the manifests, hints, working sets, tables and packs that a name or a leased
    /// table leads to.
    pub reached: HashSet<String>,
    /// The packs that each of those tables refers to.
    pub tables: HashMap<TableId, Vec<PackId>>,
    /// The offset and length of each chunk that a table refers to.
    pub chunks: HashMap<PackId, HashSet<(u32, u32)>>,
}

impl LiveSet {
    /// Scans the leases, then the names, then the tables.
    ///
    /// The order matters. A writer ends its lease only after it has written its name or its table.
    /// So a scan that comes too late for the lease sees the name, and one that comes too early for
    /// the name has seen the lease.
    pub async fn scan(store: &Store, now: SystemTime) -> Result<Self> {
        let scan = async {
            let mut live_set =
                Self { leases: store.leases(key::LEASES, Some(now)).await?, ..Self::default() };
            let spaces = Namespace::ALL.map(|space| store.in_namespace(space));
            let names = try_join_all(spaces.iter().map(headers)).await?.concat();
            live_set.follow(&store.on_expiry(IfExpired::Read), names, true).await?;
            Ok(live_set)
        };
        scan.await.map_err(|error: Error| match error.is_damage() {
            true => Error::Uncollectable(Box::new(error)),
            false => error,
        })
    }

    /// Finds the objects that `headers` lead to. Unlike `scan`, it reads no leases and skips what
    /// is damaged.
    pub async fn of(store: &Store, headers: Vec<Header>) -> Result<Self> {
        let mut live_set = Self::default();
        live_set.follow(store, headers, false).await.map(|()| live_set)
    }

    /// Whether a name or a lease needs the object. An id hint is needed while its name is leased.
    pub fn needs(&self, key: &str) -> bool {
        let hinted = |space| {
            let (_, name) = key::parse_id_hint(key::file_in(key::ids(space), key)?)?;
            Some(key::manifest(space, &name))
        };
        let name = Namespace::ALL.into_iter().find_map(hinted);
        self.reached.contains(key) || self.is_leased(name.as_deref().unwrap_or(key))
    }

    /// Whether a live lease lists the object, or the object was written under a live lease.
    pub fn is_leased(&self, key: &str) -> bool {
        let writer = LeaseId::of_object(key).filter(|_| key::is_map_data(key));
        self.leases.keys.contains(key) || writer.is_some_and(|id| self.leases.live.contains(&id))
    }

    /// The size that a pack would have with only its live chunks, or `None` if no table refers to
    /// it.
    pub fn live_bytes(&self, pack: PackId) -> Option<u64> {
        let sizes =
            self.chunks.get(&pack)?.iter().map(|&(_, len)| u64::from(len) + pack::ENTRY_LEN as u64);
        Some(sizes.sum::<u64>() + pack::TRAILER_LEN as u64)
    }

    /// Whether a table refers to the chunk at this location.
    pub fn uses(&self, at: Location) -> bool {
        self.chunks.get(&at.pack).is_some_and(|chunks| chunks.contains(&(at.offset, at.len)))
    }

    /// Adds the objects that `headers` and the leased tables lead to. With `is_strict`, a damaged
    /// table is an error.
    async fn follow(&mut self, store: &Store, headers: Vec<Header>, is_strict: bool) -> Result<()> {
        let leased = |key: &String| key::file_in(key::TABLES, key)?.parse().ok();
        let mut tables: HashMap<TableId, Option<&Header>> =
            self.leases.keys.iter().filter_map(leased).map(|table| (table, None)).collect();
        let mut sets: HashSet<SetId> = HashSet::new();
        for header in &headers {
            self.reached
                .extend([header.key(), key::id_hint(header.space, header.id, &header.name)]);
            tables.extend(header.maps.values().map(|map| (map.table, Some(header))));
            sets.extend(Some(header.set_id()).filter(|_| header.space == Namespace::Snapshots));
        }

        let reads: Vec<_> =
            tables.into_iter().map(|(id, user)| table(store, id, user, is_strict)).collect();
        let mut reads = stream::iter(reads).buffer_unordered(PARALLEL_READS);
        while let Some((id, parts)) = reads.try_next().await? {
            for at in parts.iter().flat_map(Part::locations) {
                self.chunks.entry(at.pack).or_default().insert((at.offset, at.len));
            }
            let used = PackUse::of(&parts);
            self.reached.extend(used.keys().chain([key::table(id)]));
            self.tables.insert(id, used.0.into_keys().collect());
        }

        self.reached.extend(sets.iter().copied().map(key::working_set));
        let packs = run_concurrently(sets, |id| async move {
            unless_damaged(store.working_set_packs(id).await)
        });
        self.reached.extend(packs.await?.iter().flatten().flat_map(PackUse::keys));
        Ok(())
    }
}

/// Reads the header of every name. A listing may leave a name out, so the names in the id hints are
/// tried too.
async fn headers(store: &Store) -> Result<Vec<Header>> {
    let list = |folder| store.backend().list(folder, "");
    let (listed, hints) =
        tokio::try_join!(list(key::names(store.space())), list(key::ids(store.space())))?;
    let hinted = hints.iter().filter_map(|hint| Some(key::parse_id_hint(&hint.file)?.1));
    let names: BTreeSet<Name> =
        listed.iter().filter_map(|it| it.file.parse().ok()).chain(hinted).collect();
    let headers = run_concurrently(names, |name| async move { store.header(&name).await }).await?;
    Ok(headers.into_iter().flatten().collect())
}

/// Reads a table that the name `user`, or else a lease, refers to. A missing table counts as empty
/// if its name has gone too, or if only a lease lists it.
async fn table(
    store: &Store,
    id: TableId,
    user: Option<&Header>,
    is_strict: bool,
) -> Result<(TableId, Vec<Part>)> {
    let read = store.read_table(id).await;
    let parts = match (&read, user) {
        _ if !is_strict => unless_damaged(read)?,
        (Err(Error::Missing { .. }), Some(user)) if store.still_has(user).await? => Some(read?),
        _ => optional(read)?,
    };
    Ok((id, parts.unwrap_or_default()))
}
