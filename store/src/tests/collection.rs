use std::time::Duration;

use tokio::time::sleep;

use super::*;

const SIZE: u32 = 5000;
const DAY: u64 = 24 * 3600;

async fn remove(store: &Store, called: &str) {
    store.remove(&name(called), false).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn what_is_dead_expires_and_goes_after_the_grace_period() {
    let (store, memory) = new_store();
    save(&store, "s", SIZE, None, &noise(0..100)).await.unwrap();
    assert_eq!(collect(&store, 0).await.deleted_objects, 0);
    remove(&store, "s").await;
    let (before, how) =
        (memory.keys(""), Collection { grace: Duration::ZERO, dry_run: true, clear_alarms: false });
    assert_eq!(store.collect(how, &Progress::default()).await.unwrap().deleted_objects, 2);
    assert_eq!(memory.keys(""), before);

    let first = collect(&store, DAY).await;
    assert_eq!((first.expired_objects, first.deleted_objects), (2, 0));
    sleep(Duration::from_secs(DAY - 1)).await;
    assert_eq!(collect(&store, DAY).await.waiting_bytes, first.expired_bytes);
    sleep(Duration::from_secs(2)).await;
    assert_eq!(collect(&store, DAY).await.deleted_bytes, first.expired_bytes);
    assert_eq!(memory.keys(""), [key::FORMAT]);
}

#[tokio::test(start_paused = true)]
async fn a_read_of_an_expired_pack_succeeds_raises_an_alarm_and_stops_all_deletion() {
    let ((store, memory), pages) = (new_store(), noise(0..100));
    let map = reader(&store, &save(&store, "s", SIZE, None, &pages).await.unwrap().snapshot);
    save(&store, "other", SIZE, None, &noise(200..300)).await.unwrap();
    remove(&store, "s").await;
    remove(&store, "other").await;
    collect(&store, DAY).await;
    assert!(read_all(&map).await.unwrap() == expected(&pages));

    let stopped = collect(&store, 0).await;
    assert_eq!((stopped.alarms.len(), stopped.revived_objects, stopped.deleted_objects), (2, 2, 0));
    assert_eq!((memory.keys("packs/").len(), memory.keys("expired/packs/").len()), (1, 1));
    assert_eq!(collect(&store, 0).await.alarms, store.stats().await.unwrap().alarms);
    let how = Collection { grace: Duration::ZERO, dry_run: false, clear_alarms: true };
    store.collect(how, &Progress::default()).await.unwrap();
    assert_eq!(memory.keys(""), [key::FORMAT]);
}

#[tokio::test(start_paused = true)]
async fn a_mostly_dead_pack_is_compacted_under_a_reader_with_no_alarm() {
    let (store, memory) = new_store();
    let parent = save(&store, "parent", SIZE, None, &noise(0..1000)).await.unwrap();
    let zeroes = (100..1000).map(|number| (number, 0)).collect();
    let child = save(&store, "child", SIZE, Some(&reader(&store, &parent.snapshot)), &zeroes).await;
    let map = reader(&store, &child.unwrap().snapshot);
    map.leaf(LeafNo(0)).await.unwrap();
    assert_eq!(collect(&store, DAY).await.compacted_packs, 0);
    remove(&store, "parent").await;

    assert_eq!(collect(&store, DAY).await.compacted_packs, 1);
    assert!(store.stats().await.unwrap().stored_bytes < parent.stored_bytes / 8);
    assert!(read_all(&map).await.unwrap() == expected(&noise(0..100)));
    assert!(memory.keys("alarms/").is_empty() && problems(&store, Depth::Deep).await.is_empty());
    assert_eq!(collect(&store, DAY).await.compacted_packs, 0);
}

#[tokio::test]
async fn a_table_that_has_changed_under_a_reader_is_read_again() {
    let (store, memory) = new_store();
    let map = reader(&store, &save(&store, "s", SIZE, None, &noise(0..9)).await.unwrap().snapshot);
    let key = memory.keys("locations/").remove(0);
    let table = memory.read(&key, 0..1 << 20).await.unwrap();
    memory.write(&key, vec![0; table.len()].into()).await.unwrap();
    assert!(map.check_packs().await.unwrap_err().is_damage());
    memory.write(&key, table).await.unwrap();
    map.check_packs().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_collection_between_a_dedup_hit_and_the_commit_takes_nothing_of_it() {
    let ((store, memory), pages) = (new_store(), noise(0..100));
    let old = save(&store, "old", SIZE, None, &pages).await.unwrap();
    let mut draft = store.draft(name("new"), IfTaken::Refuse).await.unwrap();
    assert!(draft.learn(old.snapshot.manifest.id(), None).await);
    remove(&store, "old").await;
    sleep(Duration::from_secs(DAY)).await;
    assert_eq!(collect(&handle(memory, KeySource::None), 0).await.deleted_objects, 0);
    assert!(publish(draft, SIZE, None, &pages).await.unwrap().stored_bytes < old.stored_bytes / 50);
    collect(&store, 0).await;
    assert!(is_whole(&store, "new", &pages).await);
}

/// Leaves out a key of each listing, and can stop renewing leases or be slow.
struct Unreliable {
    memory: Arc<Memory>,
    hidden: &'static str,
    renews: Mutex<bool>,
    /// How long a manifest's write takes, and from then on each renewal.
    delays: Mutex<[u64; 2]>,
    renewal_time: Mutex<u64>,
}

#[async_trait::async_trait]
impl Backend for Unreliable {
    fn identity(&self) -> String {
        self.memory.identity()
    }

    async fn read(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        self.memory.read(key, range).await
    }

    async fn write(&self, key: &str, bytes: Bytes) -> Result<()> {
        while key::is_transient(key) && !*self.renews.lock() {
            sleep(Duration::from_secs(1)).await;
        }
        if key.starts_with("names/") {
            let [own, later] = std::mem::take(&mut *self.delays.lock());
            *self.renewal_time.lock() = later;
            sleep(Duration::from_secs(own)).await;
        }
        let seconds = if key::is_transient(key) { *self.renewal_time.lock() } else { 0 };
        sleep(Duration::from_secs(seconds)).await;
        self.memory.write(key, bytes).await
    }

    async fn create(&self, key: &str, bytes: Bytes) -> Result<bool> {
        self.memory.create(key, bytes).await
    }

    async fn list(&self, folder: &str, prefix: &str) -> Result<Vec<Entry>> {
        let mut entries = self.memory.list(folder, prefix).await?;
        entries.retain(|entry| entry.file != self.hidden);
        Ok(entries)
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.memory.rename(from, to).await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.memory.delete(key).await
    }
}

fn unreliable(memory: &Arc<Memory>) -> (Store, Arc<Unreliable>) {
    let (delays, renewal_time) = Default::default();
    let backend = Arc::new(Unreliable {
        memory: memory.clone(),
        hidden: "hidden",
        renews: Mutex::new(true),
        delays,
        renewal_time,
    });
    (handle(backend.clone(), KeySource::None), backend)
}

#[tokio::test(start_paused = true)]
async fn a_name_that_no_listing_shows_keeps_its_data() {
    let ((store, memory), pages) = (new_store(), noise(0..100));
    save(&store, "hidden", SIZE, None, &pages).await.unwrap();
    let (collector, _) = unreliable(&memory);
    assert!(collector.list().await.unwrap().headers.is_empty());
    assert_eq!(collect(&collector, 0).await.deleted_objects, 0);
    assert!(is_whole(&store, "hidden", &pages).await);
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_was_stopped_past_its_lease_commits_only_if_all_is_still_there() {
    for is_collected in [false, true] {
        let ((store, memory), pages) = (new_store(), noise(0..100));
        let (writer, backend) = unreliable(&memory);
        let mut draft = writer.draft(name("s"), IfTaken::Refuse).await.unwrap();
        let runs = expected(&pages)
            .into_iter()
            .map(|(first, data)| Ok(PageRun { first: PageNo(first), data }));
        let root =
            draft.write_map(SIZE, None, stream::iter(runs), &Progress::default()).await.unwrap();
        *backend.renews.lock() = false;
        sleep(Duration::from_secs(1000)).await;
        if is_collected {
            assert_eq!(collect(&store, 0).await.deleted_objects, 2);
        }
        *backend.renews.lock() = true;

        let maps = [("map".to_owned(), root)].into();
        let manifest = Manifest {
            created: SystemTime::now(),
            parent: None,
            labels: Labels::default(),
            maps,
            payload: Bytes::new(),
        };
        match draft.publish(manifest, None).await {
            Ok(_) => assert!(!is_collected && is_whole(&store, "s", &pages).await),
            Err(error) => {
                assert!(is_collected && matches!(error, Error::LeaseLost { .. }), "{error}")
            }
        }
        assert_eq!(store.list().await.unwrap().headers.len(), usize::from(!is_collected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_name_that_is_replaced_while_the_store_is_too_slow_for_a_lease_stays() {
    let ((store, memory), pages) = (new_store(), noise(100..200));
    save(&store, "s", SIZE, None, &noise(0..100)).await.unwrap();
    let (writer, backend) = unreliable(&memory);
    *backend.delays.lock() = [1000, 1000];
    save(&writer, "s", SIZE, None, &pages).await.unwrap();
    assert!(is_whole(&store, "s", &pages).await);
}

#[tokio::test(start_paused = true)]
async fn a_replacement_whose_data_was_collected_during_its_write_puts_the_old_one_back() {
    let ((store, memory), pages) = (new_store(), noise(0..100));
    save(&store, "s", SIZE, None, &pages).await.unwrap();
    let (writer, backend) = unreliable(&memory);
    *backend.delays.lock() = [2000, 0];
    let collector = async {
        sleep(Duration::from_secs(1)).await;
        *backend.renews.lock() = false;
        sleep(Duration::from_secs(1000)).await;
        assert!(collect(&store, 0).await.deleted_objects >= 2);
        *backend.renews.lock() = true;
    };
    let new = noise(100..200);
    let (saved, ()) = tokio::join!(save(&writer, "s", SIZE, None, &new), collector);
    assert!(matches!(saved, Err(Error::LeaseLost { .. })) && is_whole(&store, "s", &pages).await);
}

#[tokio::test(start_paused = true)]
async fn a_collector_that_was_stopped_past_its_notice_deletes_nothing_more() {
    let (store, memory) = new_store();
    save(&store, "s", SIZE, None, &noise(0..1)).await.unwrap();
    let (collector, backend) = unreliable(&memory);
    let notice = crate::lease::DeletionNotice::post(&collector, ["names/s".to_owned()].into())
        .await
        .unwrap();
    *backend.renews.lock() = false;
    sleep(Duration::from_secs(1000)).await;
    for _ in 0..2 {
        assert!(matches!(
            notice.run_removal(memory.delete("names/s")).await,
            Err(Error::LeaseLost { .. })
        ));
        *backend.renews.lock() = true;
        sleep(Duration::from_secs(1000)).await;
    }
    assert_eq!(memory.keys("names/").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_collected_while_a_manifest_or_a_table_cannot_be_read() {
    for folder in ["names/", "locations/"] {
        let (store, memory) = new_store();
        save(&store, "s", SIZE, None, &noise(0..9)).await.unwrap();
        memory.flip(&memory.keys(folder)[0], 300);
        let (before, how) = (
            memory.keys(""),
            Collection { grace: Duration::ZERO, dry_run: false, clear_alarms: false },
        );
        let error = store.collect(how, &Progress::default()).await.unwrap_err().to_string();
        assert!(error.starts_with("nothing was collected") && error.contains(folder), "{error}");
        assert_eq!(memory.keys(""), before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_waits_for_an_empty_notice_until_it_is_withdrawn_or_has_run_out() {
    for is_withdrawn in [true, false] {
        let (store, memory) = new_store();
        let old = save(&store, "old", SIZE, None, &noise(0..9)).await.unwrap().snapshot;
        let (key, began) = ("collectors/0000000000000000.0", tokio::time::Instant::now());
        memory.write(key, Bytes::new()).await.unwrap();
        let collector = async {
            sleep(Duration::from_secs(30)).await;
            assert!(memory.keys("names/new").is_empty());
            if is_withdrawn {
                memory.delete(key).await.unwrap();
            }
        };
        let tag = store.tag(old, name("new"), Labels::default(), IfTaken::Refuse);
        tokio::join!(tag, collector).0.unwrap();
        assert_eq!(began.elapsed() > Duration::from_secs(60), !is_withdrawn);
    }
}

#[tokio::test(start_paused = true)]
async fn a_collection_that_is_told_to_stop_leaves_no_notice_and_the_next_does_the_rest() {
    for steps in 0.. {
        let (store, memory) = new_store();
        let parent = save(&store, "parent", SIZE, None, &noise(0..100)).await.unwrap().snapshot;
        let zeroes = (10..100).map(|number| (number, 0)).collect();
        save(&store, "child", SIZE, Some(&reader(&store, &parent)), &zeroes).await.unwrap();
        remove(&store, "parent").await;
        let asked = std::sync::atomic::AtomicU32::new(0);
        let stop = || asked.fetch_add(1, std::sync::atomic::Ordering::Relaxed) >= steps;
        let how = Collection { grace: Duration::ZERO, dry_run: false, clear_alarms: false };
        let done = store.collect_until(how, &stop, &Progress::default()).await.unwrap();
        assert!(memory.keys("collectors/").is_empty() && memory.keys("leases/").is_empty());
        assert_eq!(collect(&store, 0).await.deleted_objects > 0, done.interrupted);
        assert!(is_whole(&store, "child", &noise(0..10)).await);
        if !done.interrupted {
            return assert!(steps > 3);
        }
    }
}

#[tokio::test]
async fn pruning_spares_both_names_where_either_may_be_an_earlier_releases_tag() {
    let (store, _) = new_store();
    let mut manifest = save(&store, "x", SIZE, None, &noise(0..1)).await.unwrap().snapshot.manifest;
    let filters = vec![("app".to_owned(), "web".to_owned())];
    manifest.labels = BTreeMap::from_iter(filters.clone()).try_into().unwrap();
    for called in ["original", "tag"] {
        let draft = store.draft(name(called), IfTaken::Refuse).await.unwrap();
        draft.publish(manifest.clone(), None).await.unwrap();
    }
    let rule = Retention { filters, keep: Some(0), older_than: None, dry_run: false };
    let pruned = store.prune(&rule).await.unwrap();
    assert_eq!((pruned.kept, pruned.spared), (2, vec![name("original"), name("tag")]));

    let original = store.find(&name("original")).await.unwrap();
    store.tag(original, name("tag"), Labels::default(), IfTaken::Replace).await.unwrap();
    let removed = store.prune(&rule).await.unwrap().removed;
    assert_eq!(Vec::from_iter(removed.iter().map(|it| it.name.as_str())), ["original"]);
}
