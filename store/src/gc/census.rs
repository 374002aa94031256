//! Finds what is in use, without any key.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};

use crate::error::{optional, unless_damaged};
use crate::id::{LeaseId, PackId, SetId, TableId};
use crate::lease::Leases;
use crate::locations::{PackUse, Part};
use crate::pack::{self, Location};
use crate::read::for_all;
use crate::store::{IfExpired, PARALLEL_READS};
use crate::{Error, Header, Name, Namespace, Result, Store, key};

#[derive(Default)]
pub(crate) struct Census {
    pub leases: Leases,
    /// The keys of the manifests, hints, working sets, tables and packs that can be reached.
    pub reached: HashSet<String>,
    pub tables: HashMap<TableId, Vec<PackId>>,
    /// The offset and length of each chunk that a table refers to.
    pub chunks: HashMap<PackId, HashSet<(u32, u32)>>,
}

impl Census {
    /// The order matters. A writer ends its lease after it has written its name or its table, so
    /// whichever of the two this is too early or too late for, it sees the other.
    pub async fn take(store: &Store, now: SystemTime) -> Result<Self> {
        let take = async {
            let mut census =
                Self { leases: store.leases(key::LEASES, Some(now)).await?, ..Self::default() };
            let (snapshots, images) = (store.within(Namespace::Snapshots), store.images());
            let (snapshots, images) = tokio::try_join!(headers(&snapshots), headers(&images))?;
            census
                .follow(&store.on_expiry(IfExpired::Read), [snapshots, images].concat(), true)
                .await?;
            Ok(census)
        };
        take.await.map_err(|error: Error| match error.is_damage() {
            true => Error::Uncollectable(Box::new(error)),
            false => error,
        })
    }

    /// What these names reach, as far as that can be read.
    pub async fn of(store: &Store, headers: Vec<Header>) -> Result<Self> {
        let mut census = Self::default();
        census.follow(store, headers, false).await.map(|()| census)
    }

    pub fn needs(&self, key: &str) -> bool {
        let hinted = |space| {
            let (_, name) = key::parse_id_hint(key::file_in(key::ids(space), key)?)?;
            Some(key::manifest(space, &name))
        };
        let name = Namespace::ALL.into_iter().find_map(hinted);
        self.reached.contains(key) || self.is_leased(name.as_deref().unwrap_or(key))
    }

    pub fn is_leased(&self, key: &str) -> bool {
        let writer = LeaseId::of_object(key).filter(|_| key::is_map_data(key));
        self.leases.keys.contains(key) || writer.is_some_and(|id| self.leases.live.contains(&id))
    }

    /// The size of a pack with only those of its chunks that tables refer to, if there are any.
    pub fn live_bytes(&self, pack: PackId) -> Option<u64> {
        let sizes =
            self.chunks.get(&pack)?.iter().map(|&(_, len)| u64::from(len) + pack::ENTRY_LEN as u64);
        Some(sizes.sum::<u64>() + pack::TRAILER_LEN as u64)
    }

    pub fn uses(&self, at: Location) -> bool {
        self.chunks.get(&at.pack).is_some_and(|chunks| chunks.contains(&(at.offset, at.len)))
    }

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
        let packs =
            for_all(sets, |id| async move { unless_damaged(store.working_set_packs(id).await) });
        self.reached.extend(packs.await?.iter().flatten().flat_map(PackUse::keys));
        Ok(())
    }
}

/// A listing may leave a name out, so those that the hints know of are tried too.
async fn headers(store: &Store) -> Result<Vec<Header>> {
    let list = |folder| store.backend().list(folder, "");
    let (listed, hints) =
        tokio::try_join!(list(key::names(store.space())), list(key::ids(store.space())))?;
    let hinted = hints.iter().filter_map(|hint| Some(key::parse_id_hint(&hint.file)?.1));
    let names: BTreeSet<Name> =
        listed.iter().filter_map(|it| it.file.parse().ok()).chain(hinted).collect();
    let headers = for_all(names, |name| async move { store.header(&name).await }).await?;
    Ok(headers.into_iter().flatten().collect())
}

/// One that has gone along with its name, or that only a lease lists, has no parts.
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
