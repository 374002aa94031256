use super::*;

const SIZE: u32 = 500;

#[tokio::test]
async fn an_image_and_a_snapshot_of_one_name_do_not_meet() {
    let (store, _) = new_store();
    let images = store.images();
    let snapshot = save(&store, "app", SIZE, None, &noise(0..5)).await.unwrap().snapshot;
    let draft = images.draft(name("app"), IfTaken::Refuse).await.unwrap();
    let image = publish(draft, SIZE, None, &noise(5..9)).await.unwrap().snapshot;
    let id = name(&image.manifest.id().to_string());

    assert_eq!(images.find(&id).await.unwrap().manifest, image.manifest);
    assert!(matches!(store.find(&id).await, Err(Error::UnknownSnapshot { .. })));
    assert_eq!(images.list().await.unwrap().headers.len(), 1);
    images.remove(&id, false).await.unwrap();
    assert!(images.list().await.unwrap().headers.is_empty());
    assert_eq!(store.find(&name("app")).await.unwrap().manifest, snapshot.manifest);
    assert_eq!(images.traffic().requests(), store.traffic().requests());
}

#[tokio::test]
async fn errors_about_images_say_image() {
    let images = new_store().0.images();
    assert_eq!(
        images.find(&name("app")).await.unwrap_err().to_string(),
        "there is no image app in /memory; see `mvm image list`"
    );
    save(&images, "app", SIZE, None, &noise(0..1)).await.unwrap();
    let taken = images.draft(name("app"), IfTaken::Refuse).await.err().unwrap().to_string();
    assert!(taken.starts_with("an image named app already exists"), "{taken}");
}

#[tokio::test]
async fn a_family_of_images_is_not_one_of_snapshots() {
    let (store, _) = new_store();
    let (images, family) = (store.images(), ContentHash::of(b"family"));
    save(&store, "app", SIZE, None, &noise(0..1)).await.unwrap();
    let manifest = save(&images, "app", SIZE, None, &noise(1..2)).await.unwrap().snapshot.manifest;
    let draft = async |store: &Store| store.draft(name("app"), IfTaken::Replace).await.unwrap();
    draft(&images).await.publish(manifest, Some(family)).await.unwrap();
    assert!(draft(&images).await.learn_latest(family).await);
    assert!(!draft(&store).await.learn_latest(family).await);
}

#[tokio::test]
async fn stats_count_an_image_as_stored_and_used_and_not_as_logical() {
    let (store, _) = new_store();
    let snapshot = save(&store, "s", SIZE, None, &noise(0..10)).await.unwrap();
    let image = save(&store.images(), "i", SIZE, None, &noise(10..99)).await.unwrap();
    for handle in [store.images(), store] {
        let stats = handle.stats().await.unwrap();
        assert_eq!((stats.snapshots, stats.images, stats.unused_bytes), (1, 1, 0));
        assert_eq!(stats.logical_bytes, 500 * 4096);
        assert_eq!(stats.stored_bytes, snapshot.stored_bytes + image.stored_bytes);
    }
}

#[tokio::test]
async fn a_snapshot_shares_an_images_pages_and_so_its_damage() {
    let (store, memory) = new_store();
    let image = save(&store.images(), "i", SIZE, None, &noise(0..100)).await.unwrap();
    let pack = memory.keys("packs/").remove(0);
    let mut draft = store.draft(name("s"), IfTaken::Refuse).await.unwrap();
    assert!(draft.learn_map(&reader(&store, &image.snapshot)).await);
    let moved = noise(0..100).into_iter().map(|(number, seed)| (number + 7, seed)).collect();
    let snapshot = publish(draft, SIZE, None, &moved).await.unwrap();
    assert!(snapshot.stored_bytes < image.stored_bytes / 20);
    assert!(read_all(&reader(&store, &snapshot.snapshot)).await.unwrap() == expected(&moved));

    memory.flip(&pack, 800);
    memory.write("images/bad", Bytes::new()).await.unwrap();
    let report = store.verify(Depth::Deep, &Progress::default()).await.unwrap();
    assert_eq!((report.snapshots, report.images), (1, 2));
    let users: Vec<_> = report.problems.into_iter().map(|p| (p.snapshots, p.images)).collect();
    assert_eq!(
        users,
        [([].into(), [name("bad")].into()), ([name("s")].into(), [name("i")].into())]
    );
}

#[tokio::test]
async fn a_map_that_is_elsewhere_or_has_lost_a_pack_is_not_learned() {
    let ((store, memory), (other, _)) = (new_store(), new_store());
    let image = save(&store.images(), "i", SIZE, None, &noise(0..9)).await.unwrap().snapshot;
    let draft = async |store: &Store| store.draft(name("s"), IfTaken::Refuse).await.unwrap();
    assert!(!draft(&other).await.learn_map(&reader(&store, &image)).await);
    memory.delete(&memory.keys("packs/")[0]).await.unwrap();
    assert!(!draft(&store).await.learn_map(&reader(&store, &image)).await);
}
