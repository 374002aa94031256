use super::*;

const SIZE: u32 = 20_000;

async fn careful_draft(store: &Store) -> Draft {
    let mut draft = store.draft(name("new"), IfTaken::Replace).await.unwrap();
    draft.verify_reused();
    draft
}

/// A data chunk, a leaf and the section of the snapshot's first section.
async fn targets(map: &MapReader) -> [crate::pack::Location; 3] {
    let part = map.part(0).await.unwrap();
    [part.leaves[1].chunks[2], part.leaves[1].leaf, part.section]
}

fn damage(memory: &Memory, at: crate::pack::Location) {
    memory.flip(&key::pack(at.pack), (at.offset as usize + 9) * 8);
}

#[tokio::test]
async fn supplied_pages_are_stored_afresh_if_what_was_learned_or_inherited_is_damaged() {
    for (target, inherit) in (0..3).flat_map(|target| [(target, false), (target, true)]) {
        let (store, memory) = new_store();
        let pages = noise(0..400);
        let old = save(&store, "old", SIZE, None, &pages).await.unwrap();
        let map = reader(&store, &old.snapshot);
        let mut draft = careful_draft(&store).await;
        // The nodes are loaded while they are still sound, as a running VM's are.
        if inherit {
            read_all(&map).await.unwrap();
        } else {
            assert!(draft.learn_map(&map).await);
        }
        damage(&memory, targets(&map).await[target]);

        let new = publish(draft, SIZE, inherit.then_some(&map), &pages).await.unwrap();
        assert!(read_all(&reader(&store, &new.snapshot)).await.unwrap() == expected(&pages));
        assert!(new.stored_bytes < old.stored_bytes / 10);
    }
}

#[tokio::test]
async fn a_good_copy_in_the_disk_cache_hides_no_damage() {
    let (store, memory) = new_store();
    let (folder, pages) = (tempfile::tempdir().unwrap(), noise(0..400));
    let cached = cached(memory.clone(), folder.path());
    let cache = &cached.shared_state.caches.disk;
    let map = reader(&cached, &save(&store, "old", SIZE, None, &pages).await.unwrap().snapshot);
    read_all(&map).await.unwrap();
    let leaf = map.leaf(LeafNo(1)).await.unwrap().unwrap();
    let (.., chunk) = leaf.pages().nth(32).unwrap();
    while cache.get(vec![chunk]).await.is_empty() {}
    damage(&memory, targets(&map).await[0]);

    let new = publish(careful_draft(&cached).await, SIZE, Some(&map), &pages).await.unwrap();
    assert!(read_all(&reader(&store, &new.snapshot)).await.unwrap() == expected(&pages));
}

#[tokio::test]
async fn reused_chunks_are_read_once_in_few_requests() {
    let (store, _) = new_store();
    let old = save(&store, "old", SIZE, None, &noise(0..1024)).await.unwrap();
    let mut draft = careful_draft(&store).await;
    assert!(draft.learn_map(&reader(&store, &old.snapshot)).await);
    let thrice: Pages = (0..3072).map(|number| (number, 2 * (number % 1024) + 1)).collect();
    let (requests, bytes) = (store.traffic().requests(), store.traffic().bytes());
    publish(draft, SIZE, None, &thrice).await.unwrap();
    // One for each of eight leaves' data, one for their nodes, and one for the pack's length.
    assert_eq!(store.traffic().requests() - requests, 10);
    assert!((4 << 20..old.stored_bytes).contains(&(store.traffic().bytes() - bytes)));
}

#[tokio::test]
async fn a_bases_other_pages_are_not_read_and_known_damage_to_them_fails_the_map() {
    let (store, memory) = new_store();
    let old = save(&store, "old", SIZE, None, &noise(0..1024)).await.unwrap();
    let map = reader(&store, &old.snapshot);
    let chunk = targets(&map).await[0];
    damage(&memory, chunk);
    let before = store.traffic().bytes();
    publish(careful_draft(&store).await, SIZE, Some(&map), &noise(130..131)).await.unwrap();
    assert!(store.traffic().bytes() - before < 96 << 10);

    let failed = publish(careful_draft(&store).await, SIZE, Some(&map), &noise(160..161)).await;
    let error = failed.unwrap_err();
    assert!(error.is_damage() && error.to_string().contains(&key::pack(chunk.pack)), "{error}");
}

#[tokio::test]
async fn copying_over_a_damaged_snapshot_repairs_it() {
    for target in 0..3 {
        let ((source, _), (store, memory)) = (new_store(), new_store());
        let pages = noise(0..400);
        let snapshot = save(&source, "s", SIZE, None, &pages).await.unwrap().snapshot;
        let copy = async || {
            let (source, store, snapshot) = (source.clone(), store.clone(), snapshot.clone());
            let task = tokio::spawn(async move {
                store.copy_from(&source, snapshot, IfTaken::Replace, &Progress::default()).await
            });
            task.await.unwrap().unwrap()
        };
        let (first, second) = (copy().await, copy().await);
        assert!(second.stored_bytes < first.stored_bytes / 100);
        damage(&memory, targets(&reader(&store, &second.snapshot)).await[target]);

        let repaired = copy().await.snapshot;
        assert!(read_all(&reader(&store, &repaired)).await.unwrap() == expected(&pages));
        assert!(problems(&store, Depth::Deep).await.iter().all(|it| it.snapshots.is_empty()));
    }
}

#[tokio::test]
async fn a_hosts_copy_repairs_a_damaged_base_only_where_it_matches_the_hashes() {
    use std::os::unix::fs::FileExt;
    for (target, is_right) in (0..3).flat_map(|target| [(target, true), (target, false)]) {
        let ((store, memory), pages) = (new_store(), noise(0..400));
        let old = save(&store, "old", SIZE, None, &pages).await.unwrap().snapshot;
        damage(&memory, targets(&reader(&store, &old)).await[target]);
        let file = tempfile::tempfile().unwrap();
        for (number, bytes) in expected(&pages) {
            let bytes = if number == 161 && !is_right { page(7) } else { bytes };
            file.write_all_at(&bytes, PageNo(number).byte_offset()).unwrap();
        }
        let copy = Arc::new(HostCopy::new(file, std::iter::once(0..400)));

        let (mut draft, progress) = (careful_draft(&store).await, Progress::default());
        let base = reader(&store, &old);
        let scope = Scope::Held { base: base.clone(), copy: copy.clone() };
        assert!(!draft.can_build_on(&base, scope, &progress).await.unwrap());
        match draft.write_map_afresh((&base, Some(copy)), stream::empty(), &progress).await {
            Ok(root) => {
                let read = read_all(&MapReader::new(store.clone(), root)).await.unwrap();
                assert!(is_right && read == expected(&pages));
            }
            Err(error) => assert!(!is_right && error.is_damage(), "{error}"),
        }
    }
}

#[tokio::test]
async fn the_pages_that_a_vm_holds_are_those_it_has_loaded_and_those_it_has_written() {
    let (store, memory) = new_store();
    let base = save(&store, "base", SIZE, None, &noise(0..400)).await.unwrap().snapshot;
    let base = reader(&store, &base);
    let latest = save(&store, "latest", SIZE, Some(&base), &[(130, 9999)].into()).await.unwrap();
    let latest = reader(&store, &latest.snapshot);
    let is_sound = async |loaded: Range<u32>| {
        let copy = HostCopy::new(tempfile::tempfile().unwrap(), std::iter::once(loaded));
        let (mut draft, scope) =
            (careful_draft(&store).await, Scope::Held { base: base.clone(), copy: copy.into() });
        draft.can_build_on(&latest, scope, &Progress::default()).await.unwrap()
    };
    // That chunk has the pages 160 to 175.
    damage(&memory, targets(&base).await[0]);
    assert!(is_sound(0..160).await && !is_sound(160..161).await);
    damage(&memory, latest.part(0).await.unwrap().leaves[1].chunks[1]);
    assert!(!is_sound(0..0).await);
}

#[tokio::test]
async fn a_read_back_finds_a_flipped_bit_whether_or_not_the_chunks_checksum_is_remembered() {
    let (writer, memory) = new_store();
    let old = save(&writer, "old", SIZE, None, &noise(0..400)).await.unwrap().snapshot;
    let is_sound = async |store: &Store| {
        let (map, progress) = (reader(store, &old), Progress::default());
        careful_draft(store).await.can_build_on(&map, Scope::Whole, &progress).await.unwrap()
    };
    let new_host = || handle(memory.clone(), KeySource::None);
    let checker = new_host();
    assert!(is_sound(&checker).await);
    let at = targets(&reader(&writer, &old)).await[0];
    for byte in [0, at.len / 2, at.len - 1] {
        let flip = || memory.flip(&key::pack(at.pack), (at.offset + byte) as usize * 8);
        flip();
        for store in [&writer, &checker, &new_host()] {
            assert!(!is_sound(store).await);
        }
        flip();
        assert!(is_sound(&writer).await);
    }
}

#[tokio::test]
async fn a_bases_leaves_are_read_in_batches_and_not_again_after_a_read_back() {
    let (store, _) = new_store();
    let one_in_each_leaf = |index: u32| -> Pages {
        (0..128).map(|leaf| leaf * LEAF_PAGES + index).map(|page| (page, 2 * page + 1)).collect()
    };
    let old = save(&store, "old", SIZE, None, &one_in_each_leaf(0)).await.unwrap().snapshot;
    // The last request is for the pack's length. The others are for the section and its leaves.
    for (is_read_back, expected) in [(false, 1 + 4 + 1), (true, 1)] {
        let (mut draft, map) = (careful_draft(&store).await, reader(&store, &old));
        draft.adopt(&map).await.unwrap();
        if is_read_back {
            assert!(draft.can_build_on(&map, Scope::Whole, &Progress::default()).await.unwrap());
        }
        let before = store.traffic().requests();
        publish(draft, SIZE, Some(&map), &one_in_each_leaf(1)).await.unwrap();
        assert_eq!(store.traffic().requests() - before, expected);
        let pages = one_in_each_leaf(0).into_iter().chain(one_in_each_leaf(1)).collect();
        assert!(is_whole(&store, "new", &pages).await);
    }
}
