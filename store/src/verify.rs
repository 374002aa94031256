//! Checks a store without trusting any cache, and reports which names each problem affects.
//!
//! It checks one name at a time. Apart from the listings, its memory does not grow with the store.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;

use futures::{StreamExt, stream};
use mvm_api::{Problem, StoreVerified};

use crate::error::optional;
use crate::id::PackId;
use crate::locations::{LeafLocations, PackUse};
use crate::store::{PARALLEL_READS, ReadMode};
use crate::{ContentHash, Error, Header, LeafReader, MapReader, MapRoot, Name, Namespace};
use crate::{Progress, Result, Store, key};

const PARALLEL_PACKS: usize = 4;
/// How many leaves one generation of `PageChecker` remembers: 112 GiB of pages, in 4 MiB.
const MAX_REMEMBERED: usize = 7 << 15;

/// How much of a store `verify` checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Manifests and location tables are sound, and the packs they use exist.
    Structure,
    /// Also every byte of every pack, and every page of each map that the caller can open, matches
    /// its hash.
    Deep,
}

/// A message for each damaged or missing object, by its path or URL.
#[derive(Default)]
struct Damage(BTreeMap<String, String>);

impl Damage {
    /// Records damage. Any other error means that the check could not be made, and ends it.
    fn note<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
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
        self.0.entry(object.clone()).or_insert_with(|| error.to_string());
        Ok(None)
    }
}

/// What the check of one name has found.
#[derive(Default)]
struct Findings {
    is_locked: bool,
    damage: Damage,
    /// Damage to the working set. Its loss costs only time, so the report names no snapshot for it.
    working_set_damage: Damage,
}

/// The state of one run of `verify`.
struct Verifier<'a> {
    store: Store,
    /// The size of each pack that was listed.
    sizes: HashMap<PackId, u64>,
    /// The damage that was found by reading whole packs.
    damaged_packs: Damage,
    /// Reads the maps' pages. Only a deep check has one.
    pages: Option<PageChecker>,
    problems: BTreeMap<String, Problem>,
    progress: &'a Progress,
}

impl Store {
    /// Checks the store. Damage is listed in the result, and an error means that the check could
    /// not be made.
    pub async fn verify(&self, depth: Depth, progress: &Progress) -> Result<StoreVerified> {
        let (store, before) = (self.with_read_mode(ReadMode::Uncached), self.traffic().bytes());
        store.format_file().await.and(store.tenant().await)?;
        let listed = store.backend().list(key::PACKS, "").await?.into_iter();
        let mut verifier = Verifier {
            sizes: listed.filter_map(|it| Some((it.file.parse().ok()?, it.size))).collect(),
            damaged_packs: Damage::default(),
            pages: (depth == Depth::Deep).then(|| PageChecker::new(&store)),
            problems: BTreeMap::new(),
            store,
            progress,
        };
        if depth == Depth::Deep {
            verifier.read_packs().await?;
        }
        let (snapshots, locked_snapshots) = verifier.check_names(Namespace::Snapshots).await?;
        let (images, locked_images) = verifier.check_names(Namespace::Images).await?;
        let (volumes, locked_volumes) = verifier.check_names(Namespace::Volumes).await?;
        let (vms, locked_vms) = verifier.check_names(Namespace::Vms).await?;
        Ok(StoreVerified {
            snapshots,
            images,
            volumes,
            vms,
            packs: verifier.sizes.len(),
            read_bytes: self.traffic().bytes() - before,
            locked: locked_snapshots + locked_images + locked_volumes + locked_vms,
            problems: verifier.problems.into_values().collect(),
        })
    }

    /// Reads every page of one map past all caches, and fails at the first damage.
    pub async fn verify_map(&self, root: &MapRoot) -> Result<()> {
        PageChecker::new(self).check(root.clone(), &Progress::default()).await
    }
}

impl Verifier<'_> {
    /// Reads and checks every listed pack. A pack that has gone since it was listed is skipped.
    async fn read_packs(&mut self) -> Result<()> {
        // Packs are read twice: whole, and then through the maps.
        self.progress.expect(2 * self.sizes.values().sum::<u64>());
        let store = self.store.clone();
        let read = move |(id, size): (PackId, u64)| {
            let store = store.clone();
            async move { (size, optional(store.read_pack(id).await).map(drop)) }
        };
        let mut reads = stream::iter(self.sizes.clone()).map(read).buffer_unordered(PARALLEL_PACKS);
        while let Some((size, result)) = reads.next().await {
            self.damaged_packs.note(result)?;
            self.progress.advance(size);
        }
        self.report(Damage(self.damaged_packs.0.clone()), None);
        Ok(())
    }

    /// Returns how many names there are, and how many of them the caller's key does not open.
    async fn check_names(&mut self, space: Namespace) -> Result<(usize, usize)> {
        let store = self.store.in_namespace(space);
        let listed = store.backend().list(key::names(space), "").await?.into_iter();
        let names: Vec<Name> = listed.filter_map(|entry| entry.file.parse().ok()).collect();
        let reader = store.clone();
        let read = move |name: Name| {
            let store = reader.clone();
            async move { (store.header(&name).await, name) }
        };
        let mut headers = stream::iter(names).map(read).buffered(PARALLEL_READS);
        let (mut count, mut locked) = (0, 0);
        while let Some((header, name)) = headers.next().await {
            let mut found = self.check_name(header).await?;
            // Check again before reporting damage: the name may have been removed or compacted
            // meanwhile, and its packs collected.
            let has_damage = |it: &Findings| it.damage.0.len() + it.working_set_damage.0.len() > 0;
            if found.as_ref().is_some_and(has_damage) {
                found = self.check_name(store.header(&name).await).await?;
            }
            let Some(found) = found else { continue };
            (count, locked) = (count + 1, locked + usize::from(found.is_locked));
            self.report(found.working_set_damage, None);
            self.report(found.damage, Some((space, &name)));
        }
        Ok((count, locked))
    }

    /// Checks one name, or returns `None` if it has been removed.
    async fn check_name(&mut self, header: Result<Option<Header>>) -> Result<Option<Findings>> {
        let (mut found, store) = (Findings::default(), &self.store);
        let header = match found.damage.note(header)? {
            Some(Some(header)) => header,
            Some(None) => return Ok(None),
            None => return Ok(Some(found)),
        };
        let set_packs = store.working_set_packs(header.set_id()).await;
        if let Some(packs) = found.working_set_damage.note(set_packs)? {
            found.working_set_damage.note(store.check_packs(&packs).await)?;
        }
        let mut has_tables = true;
        for map in header.maps.values() {
            let parts = found.damage.note(store.read_table(map.table).await)?;
            has_tables &= parts.is_some();
            self.check_packs(PackUse::of(&parts.unwrap_or_default()), &mut found.damage).await?;
        }
        let snapshot = match store.open(&header).await {
            Err(error) if error.is_locked() => {
                return Ok(Some(Findings { is_locked: true, ..found }));
            }
            opened => found.damage.note(opened)?.filter(|_| has_tables),
        };
        if let Some((snapshot, pages)) = snapshot.zip(self.pages.as_mut()) {
            for root in snapshot.manifest.maps.into_values() {
                found.damage.note(pages.check(root, self.progress).await)?;
            }
        }
        Ok(Some(found))
    }

    async fn check_packs(&self, used: PackUse, damage: &mut Damage) -> Result<()> {
        for (pack, end) in used.0 {
            // A listing can lag, so only a read proves that a pack is missing or short.
            if self.sizes.get(&pack).is_none_or(|&size| size < end) {
                damage.note(self.store.check_pack(pack, end).await)?;
            }
            let object = self.store.object(&key::pack(pack));
            if let Some(message) = self.damaged_packs.0.get(&object) {
                damage.0.entry(object).or_insert_with(|| message.clone());
            }
        }
        Ok(())
    }

    /// Adds `damage` to the problems, each as affecting the name `user`.
    fn report(&mut self, damage: Damage, user: Option<(Namespace, &Name)>) {
        for (object, message) in damage.0 {
            let problem = self.problems.entry(object.clone()).or_insert_with(|| Problem {
                object,
                message: message.clone(),
                snapshots: BTreeSet::new(),
                images: BTreeSet::new(),
                volumes: BTreeSet::new(),
                vms: BTreeSet::new(),
            });
            let Some((space, name)) = user else { continue };
            // Prefer this message: the error that a reader of the map meets says more than the
            // pack's own index does.
            problem.message = message;
            match space {
                Namespace::Snapshots => problem.snapshots.insert(name.clone()),
                Namespace::Images => problem.images.insert(name.clone()),
                Namespace::Volumes => problem.volumes.insert(name.clone()),
                Namespace::Vms => problem.vms.insert(name.clone()),
            };
        }
    }
}

/// Reads every page that a restore of some maps could read, bypassing all caches. Maps have most
/// leaves in common, so it remembers the latest leaves that it found sound. A leaf that it has
/// forgotten is read again.
pub(crate) struct PageChecker {
    store: Store,
    /// The fingerprints of sound leaves. When `recent` is full, it replaces `older`.
    recent: HashSet<u128>,
    older: HashSet<u128>,
}

impl PageChecker {
    pub fn new(store: &Store) -> Self {
        Self {
            store: store.with_read_mode(ReadMode::Uncached),
            recent: HashSet::new(),
            older: HashSet::new(),
        }
    }

    pub async fn check(&mut self, root: MapRoot, progress: &Progress) -> Result<()> {
        let whole = MapReader::new(self.store.clone(), root);
        for section in 0..whole.section_count() {
            // A reader keeps the nodes that it has loaded, so each section gets a new one.
            let (map, before) =
                (whole.with_same_table(self.store.clone()), self.store.traffic().bytes());
            let part = map.part(section).await?;
            let (mut locations, mut seen) = (part.leaves.iter(), Vec::new());
            let is_new = |_, content| {
                let leaf = locations.next().map(|at| fingerprint(content, at));
                seen.extend(leaf);
                leaf.is_some_and(|it| !self.recent.contains(&it) && !self.older.contains(&it))
            };
            LeafReader::read_all(map.scan_section(section, is_new).await?).await?;
            seen.into_iter().for_each(|leaf| self.remember(leaf));
            progress.advance(self.store.traffic().bytes() - before);
        }
        Ok(())
    }

    fn remember(&mut self, leaf: u128) {
        if self.recent.len() == MAX_REMEMBERED {
            self.older = mem::take(&mut self.recent);
        }
        self.recent.insert(leaf);
    }
}

/// A hash that is equal for two leaves only if they have the same pages, stored at the same
/// locations.
fn fingerprint(content: ContentHash, at: &LeafLocations) -> u128 {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&content.0);
    for location in at.chunks.iter().chain([&at.leaf]) {
        hasher.update(&location.pack.0);
        hasher.update(&location.offset.to_le_bytes()).update(&location.len.to_le_bytes());
    }
    let mut bytes = [0; 16];
    hasher.finalize_xof().fill(&mut bytes);
    u128::from_le_bytes(bytes)
}
