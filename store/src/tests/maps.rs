use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// Three sections, the last of them ending inside a leaf.
const SIZE: u32 = 2 * 16384 + 300;

/// Runs of pages, often across the edges of leaves and sections, often zero or repeated.
fn changes() -> impl Strategy<Value = Pages> {
    let first = prop_oneof![0..300u32, 16200..16500u32, SIZE - 400..SIZE, 0..SIZE];
    let content = prop_oneof![Just((0, 0)), (1..8u32, 0..2u32), (1..100_000u32, 1..3u32)];
    vec((first, 1..200u32, content), 0..6).prop_map(|runs| {
        let pages = runs.into_iter().flat_map(|(first, len, (seed, step))| {
            (0..len).map(move |n| (first + n, seed + n * step))
        });
        pages.filter(|&(number, _)| number < SIZE).collect()
    })
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn each_generation_reads_back_as_a_plain_array_would(
        generations in vec((changes(), 0..2usize, any::<[bool; 2]>()), 1..5),
    ) {
        block_on(async {
            let stores = [new_store().0, new_store().0];
            let (mut model, mut base, mut history) = (Pages::new(), None, Vec::<(SnapshotId, _, _, _)>::new());
            for (number, (changes, which, [learn, verify])) in generations.into_iter().enumerate() {
                let store = &stores[which];
                let mut draft = store.draft(name(&format!("g{number}")), IfTaken::Refuse).await.unwrap();
                if verify {
                    draft.verify_reused();
                }
                if learn && let Some((id, ..)) = history.first() {
                    draft.learn(*id, None).await;
                }
                let snapshot = publish(draft, SIZE, base.as_ref(), &changes).await.unwrap().snapshot;
                model.extend(changes);
                base = Some(reader(store, &snapshot));
                history.push((snapshot.manifest.id(), store, snapshot.name, model.clone()));
            }
            for (_, store, name, model) in history {
                let map = reader(store, &store.find(&name).await.unwrap());
                assert!(read_all(&map).await.unwrap() == expected(&model), "{name} differs");
                assert!(problems(store, Depth::Deep).await.is_empty());
            }
        });
    }

    #[test]
    fn an_id_depends_on_the_content_and_not_on_its_history(first in changes(), second in changes()) {
        block_on(async {
            let (store, other) = (new_store().0, new_store().0);
            let parent = save(&store, "parent", SIZE, None, &first).await.unwrap().snapshot;
            let child = save(&store, "child", SIZE, Some(&reader(&store, &parent)), &second).await;
            let merged: Pages = first.clone().into_iter().chain(second).collect();
            let direct = save(&other, "direct", SIZE, None, &merged).await.unwrap().snapshot;
            let id = child.unwrap().snapshot.manifest.id();
            assert_eq!(id, direct.manifest.id());
            assert_eq!(id == parent.manifest.id(), expected(&merged) == expected(&first));
        });
    }

    #[test]
    fn holes_are_exactly_the_leaves_without_data(pages in changes()) {
        let (store, _) = new_store();
        let snapshot = block_on(save(&store, "s", SIZE, None, &pages)).unwrap().snapshot;
        let (root, data) = (&snapshot.manifest.maps["map"], expected(&pages));
        let holes = root.holes();
        for number in (0..SIZE).step_by(LEAF_PAGES as usize).chain([SIZE - 1]) {
            let leaf = PageNo(number).leaf();
            let is_zero = data.range(leaf.page(0).0..=leaf.page(127).0).next().is_none();
            assert_eq!(holes.iter().any(|hole| hole.contains(&PageNo(number))), is_zero);
            assert_eq!(root.is_zero(leaf), is_zero);
        }
    }

    #[test]
    fn a_flipped_bit_is_named_and_never_yields_a_wrong_page(
        pages in changes(),
        object in any::<prop::sample::Index>(),
        bit in any::<prop::sample::Index>(),
    ) {
        block_on(async {
            let (store, memory) = new_store();
            save(&store, "s", SIZE, None, &pages).await.unwrap();
            let keys = ["packs/", "locations/", "names/"].map(|folder| memory.keys(folder)).concat();
            // An empty map has no use for its table.
            let key = if expected(&pages).is_empty() { "names/s" } else { object.get(&keys) };
            let len = memory.objects.lock()[key].len();
            memory.flip(key, bit.index(len * 8));

            let read = async { read_all(&reader(&store, &store.find(&name("s")).await?)).await };
            match read.await {
                Ok(read) => assert!(read == expected(&pages)),
                Err(error) => assert!(error.is_damage() && error.to_string().contains(key), "{error}"),
            }
            let [problem] = &problems(&store, Depth::Deep).await[..] else { panic!("not one problem") };
            assert_eq!(problem.object, format!("/memory/{key}"));
            assert_eq!(problem.snapshots, [name("s")].into());
        });
    }
}

#[tokio::test]
async fn zero_and_repeated_pages_take_no_space() {
    let (store, _) = new_store();
    let pages: Pages =
        (0..4096).map(|number| (number, [0, 1, 3, 0][number as usize % 4])).collect();
    let stored = save(&store, "s", SIZE, None, &pages).await.unwrap().stored_bytes;
    assert!((2 * 4096..3 * 4096).contains(&stored), "{stored}");
}

#[tokio::test]
async fn a_leaf_is_compressed_wherever_that_makes_it_shorter() {
    let repeated = (0..128).map(|number| (number, 1)).collect();
    for (pages, is_shorter) in [(noise(0..128), false), (noise(0..9), false), (repeated, true)] {
        let (store, memory) = new_store();
        let map = reader(&store, &save(&store, "s", SIZE, None, &pages).await.unwrap().snapshot);
        let at = map.part(0).await.unwrap().leaves[0].leaf;
        let stored = memory.read(&key::pack(at.pack), at.range()).await.unwrap();
        let plain = chunk::decompress(&stored, usize::MAX).unwrap();
        assert_eq!(stored.len(), chunk::Coding::PLAIN.pack(&plain).len());
        assert_eq!(stored.len() < plain.len(), is_shorter);
    }
}

#[tokio::test]
async fn one_page_costs_four_requests_whatever_the_maps_size() {
    for size in [SIZE, 1 << 26] {
        let (store, _) = new_store();
        let pages: Pages = noise(0..1000).into_iter().chain(noise(size - 1000..size)).collect();
        let snapshot = save(&store, "s", size, None, &pages).await.unwrap().snapshot;
        let (requests, bytes) = (store.traffic().requests(), store.traffic().bytes());

        let leaf = reader(&store, &snapshot).leaf(PageNo(500).leaf()).await.unwrap().unwrap();
        let read = leaf.read(|page| page == PageNo(500)).await.unwrap();
        assert!(read.contains(&(PageNo(500), page(1001))));
        assert_eq!(store.traffic().requests() - requests, 4);
        assert!(store.traffic().bytes() - bytes < 80 << 10);
    }
}

#[tokio::test]
async fn a_child_neither_reads_nor_stores_its_bases_data() {
    let (store, _) = new_store();
    let parent = save(&store, "parent", SIZE, None, &noise(0..5000)).await.unwrap().snapshot;
    let before = store.traffic().bytes();
    let child =
        save(&store, "child", SIZE, Some(&reader(&store, &parent)), &[(7, 99_999)].into()).await;
    assert!(child.unwrap().stored_bytes < 16 << 10);
    assert!(store.traffic().bytes() - before < 16 << 10);
}

#[tokio::test]
async fn pages_that_moved_are_found_in_a_learned_snapshot() {
    let (store, _) = new_store();
    let first = save(&store, "first", SIZE, None, &noise(0..2000)).await.unwrap();
    let moved: Pages =
        noise(0..2000).into_iter().map(|(number, seed)| (number + 20_001, seed)).collect();
    let mut draft = store.draft(name("second"), IfTaken::Refuse).await.unwrap();
    assert!(draft.learn(first.snapshot.manifest.id(), None).await);
    let second = publish(draft, SIZE, None, &moved).await.unwrap();
    assert!(second.stored_bytes * 50 < first.stored_bytes);
    assert!(read_all(&reader(&store, &second.snapshot)).await.unwrap() == expected(&moved));
}

#[tokio::test]
async fn a_new_snapshot_never_leans_on_a_missing_pack() {
    let (store, memory) = new_store();
    let pages = noise(0..100);
    let old = save(&store, "old", SIZE, None, &pages).await.unwrap().snapshot;
    let pack = memory.keys("packs/").remove(0);
    memory.objects.lock().remove(&pack);

    let mut draft = store.draft(name("whole"), IfTaken::Refuse).await.unwrap();
    assert!(!draft.learn(old.manifest.id(), None).await);
    let whole = publish(draft, SIZE, None, &pages).await.unwrap().snapshot;
    assert!(read_all(&reader(&store, &whole)).await.unwrap() == expected(&pages));

    let child =
        save(&store, "child", SIZE, Some(&reader(&store, &old)), &noise(20_000..20_001)).await;
    assert_eq!(child.unwrap_err().to_string(), format!("/memory/{pack} is missing"));
}

#[tokio::test]
async fn a_reader_follows_chunks_that_were_moved() {
    let (store, memory) = new_store();
    let pages = noise(0..300);
    let map = reader(&store, &save(&store, "s", SIZE, None, &pages).await.unwrap().snapshot);
    map.leaf(LeafNo(0)).await.unwrap();

    // Writing the same pages again gives the same chunks in a new pack, as a compaction would.
    let (old_pack, old_table) =
        (memory.keys("packs/").remove(0), memory.keys("locations/").remove(0));
    let twin = save(&store, "twin", SIZE, None, &pages).await.unwrap().snapshot;
    let new_table = memory.objects.lock()[&key::table(twin.manifest.maps["map"].table)].clone();
    memory.objects.lock().insert(old_table, new_table);
    memory.objects.lock().remove(&old_pack);
    assert!(read_all(&map).await.unwrap() == expected(&pages));
}

#[tokio::test]
async fn a_stream_that_fails_or_is_out_of_order_writes_no_map() {
    let (store, _) = new_store();
    let run = |first| Ok(PageRun { first: PageNo(first), data: page(1) });
    for (runs, cause) in [
        (vec![run(1), Err(io::Error::other("cut off"))], "cut off"),
        (vec![run(1), run(1)], "misplaced"),
        (vec![run(SIZE)], "misplaced"),
    ] {
        let mut draft = store.draft(name("s"), IfTaken::Refuse).await.unwrap();
        let written = draft.write_map(SIZE, None, stream::iter(runs), &Progress::default()).await;
        assert!(written.unwrap_err().to_string().contains(cause));
    }
}
