use super::*;

const SIZE: u32 = 5000;

#[tokio::test]
async fn a_failure_at_any_write_leaves_the_name_old_or_new_and_whole() {
    let (old, new) = (noise(0..10), noise(100..4500));
    for kind in [FaultKind::Crash, FaultKind::Full, FaultKind::LostReply] {
        let mut failures = 0;
        loop {
            let (store, memory) = new_store();
            save(&store, "s", SIZE, None, &old).await.unwrap();
            *memory.fault.lock() = Some(Fault { after: failures, kind });
            let saved = save(&store, "s", SIZE, None, &new).await;
            *memory.fault.lock() = None;

            let found = read_all(&reader(&store, &store.find(&name("s")).await.unwrap())).await;
            assert!(found.unwrap() == expected(if saved.is_ok() { &new } else { &old }));
            assert!(problems(&store, Depth::Deep).await.is_empty());
            if saved.is_ok() {
                break;
            }
            failures += 1;
        }
        // Three packs, the table, the id's hint and the name. A name is read back after an error.
        assert_eq!(failures, if kind == FaultKind::LostReply { 5 } else { 6 }, "{kind:?}");
    }
}

#[tokio::test]
async fn a_snapshot_that_fills_the_disk_gives_the_space_back() {
    let (store, memory) = new_store();
    *memory.fault.lock() = Some(Fault { after: 3, kind: FaultKind::Full });
    save(&store, "s", SIZE, None, &noise(0..SIZE)).await.unwrap_err();
    assert_eq!(memory.keys(""), [key::FORMAT]);
}

#[tokio::test]
async fn of_two_writers_of_one_name_the_second_is_refused_and_leaves_no_pack() {
    let (store, memory) = new_store();
    let draft = async || store.draft(name("s"), IfTaken::Refuse).await;
    let (first, second) = (draft().await.unwrap(), draft().await.unwrap());
    let first = publish(first, SIZE, None, &noise(0..10)).await.unwrap().snapshot;
    assert!(matches!(
        publish(second, SIZE, None, &noise(5..9)).await,
        Err(Error::NameTaken { .. })
    ));
    assert!(matches!(draft().await, Err(Error::NameTaken { .. })));
    assert_eq!(store.find(&name("s")).await.unwrap().manifest, first.manifest);
    assert_eq!(memory.keys("packs/").len(), 1);
}

#[tokio::test]
async fn an_id_serves_for_as_long_as_it_has_a_name() {
    let (store, _) = new_store();
    let id = save(&store, "a", SIZE, None, &noise(0..1)).await.unwrap().snapshot.manifest.id();
    let (full, prefix) = (name(&id.to_string()), name(&format!("{id:.4}").to_uppercase()));
    assert_eq!(store.find(&full).await.unwrap().name, name("a"));
    assert_eq!(store.find(&prefix).await.unwrap().name, name("a"));
    assert!(matches!(
        store.find(&name(&format!("{id:.3}"))).await,
        Err(Error::UnknownSnapshot { .. })
    ));

    save(&store, "b", SIZE, None, &noise(0..1)).await.unwrap();
    let refusal = store.remove(&full, false).await.unwrap_err().to_string();
    assert!(refusal.ends_with("give one of those names"), "{refusal}");
    save(&store, "a", SIZE, None, &noise(1..2)).await.unwrap();
    assert_eq!(store.remove(&full, false).await.unwrap(), name("b"));
    assert!(matches!(store.find(&full).await, Err(Error::UnknownSnapshot { .. })));
}

#[tokio::test]
async fn a_prefix_of_two_ids_is_refused() {
    let (store, _) = new_store();
    let mut seen = BTreeMap::new();
    let prefix = loop {
        let pages = [(0, 2 + 2 * u32::try_from(seen.len()).unwrap())].into();
        let snapshot =
            save(&store, &format!("s{}", seen.len()), 1, None, &pages).await.unwrap().snapshot;
        let prefix = format!("{:.4}", snapshot.manifest.id());
        if seen.insert(prefix.clone(), ()).is_some() {
            break prefix;
        }
    };
    assert!(matches!(store.find(&name(&prefix)).await, Err(Error::Ambiguous { .. })));
}

#[tokio::test]
async fn a_damaged_or_huge_manifest_hides_no_other_and_can_be_removed() {
    let (store, memory) = new_store();
    save(&store, "good", SIZE, None, &noise(0..1)).await.unwrap();
    memory.write("names/huge", vec![0; (4 << 20) + 1].into()).await.unwrap();
    let listing = store.list().await.unwrap();
    assert_eq!(listing.headers.len(), 1);
    assert_eq!(
        listing.unreadable[0].1.to_string(),
        "/memory/names/huge is damaged: it is larger than the limit of 4 MiB"
    );
    store.remove(&name("huge"), false).await.unwrap();
    assert!(problems(&store, Depth::Structure).await.is_empty());
}

#[tokio::test]
async fn stats_count_what_no_name_uses() {
    let (store, memory) = new_store();
    save(&store, "gone", SIZE, None, &noise(0..100)).await.unwrap();
    let unused = memory.list("packs", "").await.unwrap()[0].size;
    save(&store, "kept", SIZE, None, &noise(100..150)).await.unwrap();
    store.remove(&name("gone"), false).await.unwrap();
    let stats = store.stats().await.unwrap();
    assert_eq!((stats.snapshots, stats.packs, stats.logical_bytes), (1, 2, 5000 * 4096));
    assert_eq!(stats.unused_bytes, unused);
}
