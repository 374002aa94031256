//! Compaction: copies the live chunks out of packs that are mostly dead, and rewrites the location
//! tables that use them.
//!
//! Compaction takes a lease like any other writer. So two hosts may rewrite one table at once:
//! whichever write is last, its lease has protected all that the table refers to.

use std::collections::{HashMap, HashSet};

use super::LiveSet;
use crate::error::unless_damaged;
use crate::id::{PackId, TableId};
use crate::lease::Lease;
use crate::locations::{self, PackUse, Part};
use crate::pack::Location;
use crate::packer::Packer;
use crate::read::run_concurrently;
use crate::{Progress, Result, Store, key};

/// How many tables are held in memory, and share one addition to the lease.
const BATCH: usize = 64;

/// The new location of each chunk that was copied, by its old location.
type Moves = HashMap<Location, Location>;

/// Compacts `packs`. Returns those that no table uses any more, and the size of the new packs that
/// replace them.
pub(super) async fn compact(
    store: &Store,
    live_set: &LiveSet,
    packs: &[(PackId, u64)],
    should_stop: &(dyn Fn() -> bool + Sync),
    progress: &Progress,
) -> Result<(HashSet<PackId>, u64)> {
    let mut packer = Packer::new(store.clone(), Lease::begin(store, None).await?);
    let moves = match copy_live(store, live_set, packs, &mut packer, should_stop, progress).await {
        Ok(moves) => moves,
        Err(error) => {
            packer.delete_written().await;
            return Err(error);
        }
    };
    let mut emptied: HashSet<PackId> = moves.keys().map(|at| at.pack).collect();
    let users =
        live_set.tables.iter().filter(|(_, used)| used.iter().any(|it| emptied.contains(it)));
    for batch in users.map(|(&table, _)| table).collect::<Vec<_>>().chunks(BATCH) {
        let rewritten = rewrite(store, &packer, batch, &moves).await?;
        for table in batch {
            match rewritten.get(table) {
                Some(used) => emptied.retain(|pack| !used.0.contains_key(pack)),
                None => emptied.retain(|pack| !live_set.tables[table].contains(pack)),
            }
        }
    }
    packer.lease.release().await;
    Ok((emptied, packer.written_bytes()))
}

/// Copies the live chunks of `packs` into new packs, and makes those durable.
async fn copy_live(
    store: &Store,
    live_set: &LiveSet,
    packs: &[(PackId, u64)],
    packer: &mut Packer,
    should_stop: &(dyn Fn() -> bool + Sync),
    progress: &Progress,
) -> Result<Moves> {
    let mut moves = Moves::new();
    progress.expect(packs.iter().map(|&(_, size)| size).sum());
    for &(id, size) in packs {
        if should_stop() {
            break;
        }
        // A damaged pack stays, for `verify` to report.
        let chunks = unless_damaged(store.read_pack(id).await)?.unwrap_or_default();
        for (at, chunk) in chunks.into_iter().filter(|&(at, _)| live_set.uses(at)) {
            moves.insert(at, packer.add(&chunk).await?);
        }
        progress.advance(size);
    }
    packer.flush().await.map(|()| moves)
}

/// Rewrites `tables` with the new locations. Returns the packs that each table uses now, and leaves
/// out the tables that could not be rewritten.
async fn rewrite(
    store: &Store,
    packer: &Packer,
    tables: &[TableId],
    moves: &Moves,
) -> Result<HashMap<TableId, PackUse>> {
    let read =
        |id| async move { Ok(unless_damaged(store.read_table(id).await)?.map(|it| (id, it))) };
    let (mut changes, mut older) = (Vec::new(), PackUse::default());
    for (id, mut parts) in run_concurrently(tables.to_vec(), read).await?.into_iter().flatten() {
        let before = locations::encode(&parts);
        for at in parts.iter_mut().flat_map(Part::locations_mut) {
            *at = *moves.get(at).unwrap_or(at);
        }
        older.add(parts.iter().flat_map(Part::locations).filter(|at| !packer.has_filled(at.pack)));
        changes.push((id, before, locations::encode(&parts), PackUse::of(&parts)));
    }
    let (lease, keys) = (&packer.lease, changes.iter().map(|&(id, ..)| key::table(id)));
    lease.keep(older.keys().chain(keys).collect::<Vec<_>>()).await?;
    let check = |(pack, end)| async move {
        Ok(unless_damaged(store.check_pack(pack, end).await)?.is_none().then_some(pack))
    };
    let gone: HashSet<PackId> =
        run_concurrently(older.0, check).await?.into_iter().flatten().collect();
    changes.retain(|(.., used)| !gone.iter().any(|pack| used.0.contains_key(pack)));

    let write = |(id, before, after, used)| async move {
        let key = key::table(id);
        if unless_damaged(store.check_length(key.clone(), 1).await)?.is_none() {
            return Ok(None);
        }
        lease.confirm().await?;
        lease.commit(store.backend().write(&key, after)).await?;
        // This process may have been suspended for longer than its lease just before that write. If
        // so, the old table is put back.
        if let Err(error @ crate::Error::LeaseLost { .. }) = lease.confirm().await {
            return store.backend().write(&key, before).await.and(Err(error));
        }
        Ok(Some((id, used)))
    };
    Ok(run_concurrently(changes, write).await?.into_iter().flatten().collect())
}
