//! Several hosts create, tag, remove, restore and collect at once, on a clock that is simulated.
//!
//! Each operation on the store takes a random time, and its host may crash before or after it takes
//! effect. It may also fail, be left out of a listing, or stop its host for longer than a lease.
//! A collector may find no room for its notice, and then gives an empty one.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::*;

const HOSTS: u64 = 4;
const STEPS: usize = 8;
const SIZE: u32 = 3 * LEAF_PAGES;
const LEASE_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
struct World {
    memory: Arc<Memory>,
    leases_are_off: bool,
    next_name: AtomicU32,
    /// The names that were acknowledged, and that no one has tried to remove.
    promised: Mutex<BTreeSet<Name>>,
    doomed: Mutex<BTreeSet<Name>>,
    losses: Mutex<Vec<String>>,
    /// How often crashes, compactions, removals and checked restores have happened.
    coverage: [AtomicU32; 4],
}

/// One life of one host, and its way to the store.
struct Link {
    world: Arc<World>,
    rng: Mutex<Rng>,
    /// Only an empty object can be written under `collectors/`.
    lacks_room: bool,
    is_dead: Mutex<bool>,
    died: Notify,
    stopped_until: Mutex<Instant>,
}

impl Link {
    fn roll(&self, sides: u32) -> bool {
        self.rng.lock().u32(..sides) == 0
    }

    /// A write that is already on its way is not held back when its host is stopped, as no lease
    /// could guard against one that takes longer than itself.
    async fn operate<T>(
        &self,
        can_stop: bool,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if can_stop && self.roll(600) {
            *self.stopped_until.lock() = Instant::now() + 2 * LEASE_TIME;
        }
        let until = if can_stop { *self.stopped_until.lock() } else { Instant::now() };
        sleep_until(until).await;
        self.travel().await?;
        let result = operation.await;
        self.travel().await.and(result)
    }

    async fn travel(&self) -> Result<()> {
        let longest = if self.roll(20) { 2000 } else { 20 };
        let latency = Duration::from_millis(self.rng.lock().u64(1..longest));
        sleep(latency).await;
        if self.roll(700) && !std::mem::replace(&mut *self.is_dead.lock(), true) {
            self.world.coverage[0].fetch_add(1, Relaxed);
            self.died.notify_one();
        }
        if *self.is_dead.lock() {
            std::future::pending::<()>().await;
        }
        let cause = "it was made to".to_owned();
        if self.roll(1000) {
            Err(Error::Unavailable { action: "reach", object: "it".to_owned(), cause })
        } else {
            Ok(())
        }
    }
}

#[async_trait]
impl Backend for Link {
    fn identity(&self) -> String {
        self.world.memory.identity()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.operate(true, self.world.memory.read(key, range)).await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        if self.world.leases_are_off && key.starts_with(key::LEASES) {
            return Ok(());
        }
        if key.starts_with(key::COLLECTORS) && !bytes.is_empty() && self.lacks_room {
            let cause = io::ErrorKind::StorageFull.into();
            return Err(Error::Io { action: "write", object: key.to_owned(), cause });
        }
        self.operate(key::is_transient(key), self.world.memory.write(key, bytes)).await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.operate(false, self.world.memory.create(key, bytes)).await
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        let mut entries = self.operate(true, self.world.memory.list(folder, prefix)).await?;
        entries.retain(|_| folder != key::names(Namespace::Snapshots) || !self.roll(10));
        Ok(entries)
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let bytes = self.operate(false, self.world.memory.read(from, 0..u64::MAX)).await?;
        self.write(to, bytes).await?;
        self.delete(from).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.operate(false, self.world.memory.delete(key)).await
    }
}

/// Each snapshot's payload says what its pages must be.
fn pages_of(snapshot: &Snapshot) -> Pages {
    postcard::from_bytes(&snapshot.manifest.payload).unwrap()
}

impl World {
    fn new_name(&self) -> Name {
        name(&format!("s{}", self.next_name.fetch_add(1, Relaxed)))
    }

    fn promise(&self, name: Name) {
        self.promised.lock().insert(name);
    }

    async fn remove(&self, store: &Store, name: &Name) -> Result<()> {
        self.doomed.lock().insert(name.clone());
        store.remove(name, false).await.map(drop)
    }

    /// With `learns`, it gives all pages and finds the old ones by their hashes.
    async fn create(
        &self,
        store: &Store,
        rng: &mut Rng,
        old: Option<&Snapshot>,
        learns: bool,
    ) -> Result<()> {
        let (first, mut changes) = (rng.u32(..6), Pages::new());
        changes.extend(
            (first..first + rng.u32(1..12))
                .map(|n| (n * 20, rng.u32(1..1 << 20) * 2 - u32::from(n % 2 == 0))),
        );
        let pages: Pages =
            old.map(pages_of).unwrap_or_default().into_iter().chain(changes.clone()).collect();
        let (mut base, mut draft) = (
            old.map(|old| reader(store, old)),
            store.draft(self.new_name(), IfTaken::Refuse).await?,
        );
        if let Some(old) = base.take_if(|_| learns) {
            draft.learn_map(&old).await;
            changes = pages.clone();
        }
        let runs = expected(&changes)
            .into_iter()
            .map(|(first, data)| Ok(PageRun { first: PageNo(first), data }));
        let root = match draft
            .write_map(SIZE, base.as_ref(), stream::iter(runs), &Progress::default())
            .await
        {
            Ok(root) => root,
            Err(error) => return Err(draft.discard(error).await),
        };
        let (maps, payload) =
            ([("map".to_owned(), root)].into(), crate::frame::to_bytes(&pages).into());
        let manifest = Manifest {
            created: SystemTime::now(),
            parent: None,
            labels: Labels::default(),
            maps,
            payload,
        };
        self.promise(draft.publish(manifest, None).await?.snapshot.name);
        Ok(())
    }

    /// A VM whose lease has stood since its snapshot had a name must get every page, and be saved.
    async fn run_vm(&self, store: &Store, rng: &mut Rng, snapshot: Snapshot) -> Result<()> {
        let (hold, map) = (store.hold(snapshot.manifest.maps.values()), reader(store, &snapshot));
        map.leaf(map.root().leaves().next().unwrap()).await?;
        sleep(Duration::from_secs(1)).await;
        if !hold.is_valid() {
            return Ok(());
        }
        store.find(&snapshot.name).await?;
        self.remove(store, &snapshot.name).await?;
        sleep(Duration::from_secs(rng.u64(..20))).await;
        let read = read_all(&map).await.map(|read| assert!(read == expected(&pages_of(&snapshot))));
        let result = match read {
            Ok(()) => self.create(store, rng, Some(&snapshot), false).await,
            failed => failed,
        };
        if hold.is_valid() {
            self.coverage[3].fetch_add(1, Relaxed);
            self.losses.lock().extend(
                result.err().filter(Error::is_damage).map(|it| format!("a VM found that {it}")),
            );
        }
        hold.release().await;
        Ok(())
    }

    async fn step(&self, store: &Store, rng: &mut Rng) -> Result<()> {
        let known = rng.choice(Vec::from_iter(&*self.promised.lock() - &*self.doomed.lock()));
        let old = match &known {
            Some(name) => Some(store.find(name).await?),
            None => None,
        };
        match (rng.u32(..10), old) {
            (0..=2, Some(_)) => {
                let grace = Duration::from_secs(rng.choice([0, 0, 5, 600]).unwrap());
                let done = store
                    .collect(
                        Collection { grace, dry_run: false, clear_alarms: true },
                        &Progress::default(),
                    )
                    .await?;
                self.coverage[1].fetch_add(done.compacted_packs.try_into().unwrap(), Relaxed);
                self.coverage[2].fetch_add(done.deleted_objects.try_into().unwrap(), Relaxed);
                Ok(())
            }
            (3, Some(old)) => self.remove(store, &old.name).await,
            (4, Some(old)) => {
                let tagged =
                    store.tag(old, self.new_name(), Labels::default(), IfTaken::Refuse).await;
                tagged.map(|it| self.promise(it.name))
            }
            (5 | 6, Some(old)) => self.run_vm(store, rng, old).await,
            (choice, old) => self.create(store, rng, old.as_ref(), choice == 7).await,
        }
    }

    async fn host(self: Arc<Self>, mut rng: Rng) {
        for _ in 0..STEPS {
            let (stopped_until, (is_dead, died)) = (Mutex::new(Instant::now()), Default::default());
            let link = Arc::new(Link {
                world: self.clone(),
                rng: Mutex::new(rng.fork()),
                lacks_room: rng.u32(..4) == 0,
                is_dead,
                died,
                stopped_until,
            });
            let store = handle(link.clone(), KeySource::None);
            *store.shared_state.lease_time.lock() = LEASE_TIME;
            let mut own = rng.fork();
            // Any step may fail: the store does, and others remove what it was to start from.
            tokio::select! {
                biased;
                () = link.died.notified() => {}
                _ = Box::pin(self.step(&store, &mut own)) => {}
            }
        }
    }

    /// Returns what was lost, or left.
    async fn run(self: Arc<Self>, seed: u64) -> Vec<String> {
        futures::future::join_all(
            (0..HOSTS).map(|host| self.clone().host(Rng::with_seed(seed * HOSTS + host))),
        )
        .await;
        // By then leases have run out, and files that were being staged count as abandoned.
        sleep(70 * LEASE_TIME).await;
        let (store, mut losses) =
            (handle(self.memory.clone(), KeySource::None), self.losses.lock().clone());
        let how = Collection { grace: Duration::ZERO, dry_run: false, clear_alarms: true };
        losses
            .extend(store.collect(how, &Progress::default()).await.err().map(|it| it.to_string()));

        // A name that was never acknowledged may be there or not, and must be whole too.
        let mut names = &*self.promised.lock() - &*self.doomed.lock();
        names.extend(store.list().await.unwrap().headers.into_iter().map(|header| header.name));
        for name in names {
            let check = async {
                let snapshot = store.find(&name).await?;
                assert!(
                    read_all(&reader(&store, &snapshot)).await? == expected(&pages_of(&snapshot))
                );
                store.remove(&name, false).await
            };
            losses.extend(check.await.err().map(|error| format!("{name} is lost: {error}")));
        }
        if losses.is_empty() {
            store.collect(how, &Progress::default()).await.unwrap();
            losses.extend(
                self.memory
                    .keys("")
                    .into_iter()
                    .filter(|key| key != key::FORMAT)
                    .map(|key| format!("{key} is left")),
            );
        }
        losses
    }
}

fn simulate(seed: u64, leases_are_off: bool) -> (Vec<String>, [u32; 4]) {
    let world = Arc::new(World { leases_are_off, ..World::default() });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    (
        runtime.block_on(world.clone().run(seed)),
        world.coverage.each_ref().map(|count| count.load(Relaxed)),
    )
}

/// Runs `count` schedules, in which each kind of event in `World::coverage` must happen at least
/// `min_events` times. `MVM_FIRST_SEED` explores others.
fn check_schedules(count: u64, min_events: u32) {
    let (first, mut totals) =
        (std::env::var("MVM_FIRST_SEED").map_or(0, |it| it.parse().unwrap()), [0; 4]);
    for seed in first..first + count {
        let (losses, coverage) = simulate(seed, false);
        assert_eq!(losses, [""; 0], "with seed {seed}");
        totals.iter_mut().zip(coverage).for_each(|(total, count)| *total += count);
    }
    println!("crashes, compacted packs, deleted objects and checked VMs: {totals:?}");
    assert!(totals.iter().all(|&total| total >= min_events), "{totals:?}");
}

#[test]
fn no_schedule_loses_a_named_snapshot_or_a_running_vm_or_leaves_garbage() {
    check_schedules(150, 8);
}

#[test]
fn without_leases_both_snapshots_and_vms_are_lost() {
    let losses: Vec<String> = (0..100).flat_map(|seed| simulate(seed, true).0).collect();
    println!("{} losses in 100 schedules", losses.len());
    assert!(
        losses.iter().any(|it| it.contains(" is lost"))
            && losses.iter().any(|it| it.starts_with("a VM"))
    );
}

mod long {
    #[test]
    fn none_of_a_thousand_schedules_loses_anything_or_leaves_garbage() {
        super::check_schedules(1000, 100);
    }
}
