//! Checks a store without trusting any cache, and says which names each problem affects.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::error::optional;
use crate::id::PackId;
use crate::locations::{LeafLocations, PackUse};
use crate::{
    ContentHash, Error, LeafReader, MapReader, Name, Namespace, Progress, Result, Store, key, pack,
};

const PARALLEL_PACKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Manifests and location tables are sound, and the packs they use exist.
    Structure,
    /// Also every byte of every pack, and every page of every map, matches its hash.
    Deep,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub snapshots: usize,
    pub images: usize,
    pub packs: usize,
    pub read_bytes: u64,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    /// The path or URL of the damaged or missing object.
    pub object: String,
    pub message: String,
    /// The snapshots that use it.
    pub snapshots: BTreeSet<Name>,
    /// The images that use it.
    pub images: BTreeSet<Name>,
}

type Users = BTreeSet<(Namespace, Name)>;

#[derive(Default)]
struct Problems(BTreeMap<String, Problem>);

impl Problems {
    /// Records damage. Any other error means that the check could not be made, and ends it.
    fn note<T>(&mut self, result: Result<T>, users: &Users) -> Result<Option<T>> {
        let error = match result {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error,
        };
        let (Error::Missing { object }
        | Error::Damaged { object, .. }
        | Error::NewerFormat { object, .. }) = &error
        else {
            return Err(error);
        };
        let problem = self.0.entry(object.clone()).or_insert_with(|| Problem {
            object: object.clone(),
            message: error.to_string(),
            snapshots: BTreeSet::new(),
            images: BTreeSet::new(),
        });
        for (space, name) in users.iter().cloned() {
            match space {
                Namespace::Snapshots => problem.snapshots.insert(name),
                Namespace::Images => problem.images.insert(name),
            };
        }
        Ok(None)
    }
}

impl Store {
    pub async fn verify(&self, depth: Depth, progress: &Progress) -> Result<Report> {
        let store = self.uncached();
        let before = store.traffic().bytes();
        let listings = store.list_both().await?;
        let (snapshots, images) = (listings.0.count(), listings.1.count());
        let (mut problems, mut readable) = (Problems::default(), Vec::new());
        for (space, listing) in
            [(Namespace::Snapshots, listings.0), (Namespace::Images, listings.1)]
        {
            for (name, error) in listing.unreadable {
                problems.note::<()>(Err(error), &[(space, name)].into())?;
            }
            readable.extend(listing.snapshots.into_iter().map(|snapshot| (space, snapshot)));
        }

        let mut maps = Vec::new();
        let mut used: HashMap<PackId, (u64, Users)> = HashMap::new();
        for (space, snapshot) in readable {
            // A working set's loss costs only time, so no snapshot is named for it.
            let set = store.working_set(snapshot.manifest.id()).await;
            for set in problems.note(set, &Users::new())?.into_iter().flatten() {
                problems.note(store.check_packs(set.pack_use()).await, &Users::new())?;
            }
            let user = Users::from([(space, snapshot.name)]);
            for root in snapshot.manifest.maps.into_values() {
                let packs = MapReader::new(store.clone(), root.clone()).pack_use().await;
                let Some(PackUse(packs)) = problems.note(packs, &user)? else { continue };
                for (pack, end) in packs {
                    let (reach, users) = used.entry(pack).or_default();
                    *reach = end.max(*reach);
                    users.extend(user.clone());
                }
                maps.push((root, user.clone()));
            }
        }

        let listed = store.backend().list(key::PACKS, "").await?.into_iter();
        let sizes: HashMap<PackId, u64> =
            listed.filter_map(|entry| Some((entry.file.parse().ok()?, entry.size))).collect();
        for (&pack, (reach, users)) in &used {
            // A listing can lag, so only a read convicts.
            if sizes.get(&pack).is_none_or(|size| size < reach) {
                problems.note(store.check_pack(pack, *reach).await, users)?;
            }
        }

        if depth == Depth::Deep {
            // Packs are read twice: whole, and then through the maps.
            let in_use = sizes.iter().filter(|(pack, _)| used.contains_key(pack));
            progress.expect(sizes.values().chain(in_use.map(|(_, size)| size)).sum());
            let checks: Vec<_> = sizes.keys().map(|&id| check_whole_pack(&store, id)).collect();
            let mut checks = stream::iter(checks).buffer_unordered(PARALLEL_PACKS);
            while let Some((pack, result)) = checks.next().await {
                let users = used.remove(&pack).unwrap_or_default().1;
                problems.note(result, &users)?;
                progress.advance(sizes[&pack]);
            }
            let mut sound = HashSet::new();
            for (root, user) in maps {
                let map = MapReader::new(store.clone(), root);
                problems.note(check_pages(&map, &mut sound, progress).await, &user)?;
            }
        }

        let read_bytes = store.traffic().bytes() - before;
        let problems = problems.0.into_values().collect();
        Ok(Report { snapshots, images, packs: sizes.len(), read_bytes, problems })
    }
}

async fn check_whole_pack(store: &Store, id: PackId) -> (PackId, Result<()>) {
    let check = async {
        let key = key::pack(id);
        // A writer that failed may have taken a pack back since it was listed.
        let Some(bytes) = optional(store.read_whole(&key, pack::MAX_SIZE).await)? else {
            return Ok(());
        };
        spawn_blocking(move || pack::parse(&bytes).map(drop)).await?.map_err(store.blame(&key))
    };
    (id, check.await)
}

/// Reads all that a restore could. `sound` spares it the leaves that another map has shown good.
async fn check_pages(
    map: &MapReader,
    sound: &mut HashSet<(ContentHash, LeafLocations)>,
    progress: &Progress,
) -> Result<()> {
    for section in 0..map.section_count() {
        let before = map.store().traffic().bytes();
        let part = map.part(section).await?;
        let (mut locations, mut checked) = (part.leaves.iter(), Vec::new());
        let is_new = |_, content| {
            let leaf = locations.next().map(|at| (content, at.clone()));
            leaf.filter(|leaf| !sound.contains(leaf)).map(|leaf| checked.push(leaf)).is_some()
        };
        LeafReader::read_all(map.scan_section(section, is_new).await?).await?;
        sound.extend(checked);
        progress.advance(map.store().traffic().bytes() - before);
    }
    Ok(())
}
