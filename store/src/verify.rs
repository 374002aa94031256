//! Checks a store without trusting any cache, and says which names each problem affects.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use futures::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::optional;
use crate::gc::Census;
use crate::id::PackId;
use crate::locations::{LeafLocations, PackUse};
use crate::store::Pace;
use crate::{
    ContentHash, Error, LeafReader, MapReader, Name, Namespace, Progress, Result, Store, key,
};

const PARALLEL_PACKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Manifests and location tables are sound, and the packs they use exist.
    Structure,
    /// Also every byte of every pack, and every page of each map that the caller can open, matches
    /// its hash.
    Deep,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "StoreVerified")]
pub struct Report {
    pub snapshots: usize,
    pub images: usize,
    pub packs: usize,
    pub read_bytes: u64,
    /// How many names the caller's key does not open. Only their tables and packs were checked.
    pub locked: usize,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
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
        | Error::Expired { object }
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

    /// What has gone since the check began, and is not in use any more, is no problem.
    async fn forget_collected(&mut self, store: &Store) -> Result<()> {
        let (snapshots, images) = store.list_both().await?;
        let census = Census::of(store, [snapshots.headers, images.headers].concat()).await?;
        for object in Vec::from_iter(self.0.keys().cloned()) {
            let key = object.strip_prefix(&store.object("")).unwrap_or_default();
            if key::is_map_data(key)
                && !census.needs(key)
                && optional(store.backend().read(key, 0..1).await)?.is_none()
            {
                self.0.remove(&object);
            }
        }
        Ok(())
    }
}

impl Store {
    pub async fn verify(&self, depth: Depth, progress: &Progress) -> Result<Report> {
        let store = self.at(Pace::Direct);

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
            readable.extend(listing.headers);
        }

        let (mut maps, mut locked) = (Vec::new(), 0);
        let mut used: HashMap<PackId, (u64, Users)> = HashMap::new();
        for header in readable {
            // A working set's loss costs only time, so no snapshot is named for it.
            if let Some(packs) =
                problems.note(store.working_set_packs(header.set_id()).await, &Users::new())?
            {
                problems.note(store.check_packs(&packs).await, &Users::new())?;
            }
            let (user, mut is_whole) = (Users::from([(header.space, header.name.clone())]), true);
            for map in header.maps.values() {
                let parts = problems.note(store.read_table(map.table).await, &user)?;
                is_whole &= parts.is_some();
                for (pack, end) in PackUse::of(&parts.unwrap_or_default()).0 {
                    let (reach, users) = used.entry(pack).or_default();
                    *reach = end.max(*reach);
                    users.extend(user.clone());
                }
            }
            match store.open(&header).await {
                Err(error) if error.is_locked() => locked += 1,
                opened => {
                    let roots = problems
                        .note(opened, &user)?
                        .filter(|_| is_whole)
                        .map(|it| it.manifest.maps);
                    maps.extend(
                        roots.unwrap_or_default().into_values().map(|root| (root, user.clone())),
                    );
                }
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

        if !problems.0.is_empty() {
            problems.forget_collected(&store).await?;
        }
        let read_bytes = store.traffic().bytes() - before;
        let problems = problems.0.into_values().collect();
        Ok(Report { snapshots, images, packs: sizes.len(), read_bytes, locked, problems })
    }
}

/// One that has gone since it was listed is passed over.
async fn check_whole_pack(store: &Store, id: PackId) -> (PackId, Result<()>) {
    (id, optional(store.read_pack(id).await).map(drop))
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
