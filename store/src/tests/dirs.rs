use std::fs;
use std::path::Path;

use super::*;

async fn open(root: &Path) -> Store {
    let config = StoreConfig::from(StoreUrl::Dir(root.to_owned()));
    Stores::new(root.with_extension("cache")).open(&config).await.unwrap()
}

#[tokio::test]
async fn a_store_that_is_away_is_unavailable_until_it_is_back() {
    for leaves_mount_point in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let (root, away) = (folder.path().join("store"), folder.path().join("away"));
        let (store, pages) = (open(&root).await, noise(0..200));
        assert!(store.list().await.unwrap().headers.is_empty());
        let snapshot = save(&store, "s", 200, None, &pages).await.unwrap().snapshot;
        let (needs_table, needs_pack) = (reader(&store, &snapshot), reader(&store, &snapshot));
        needs_pack.leaf(LeafNo(0)).await.unwrap();
        let draft = store.draft(name("t"), IfTaken::Refuse).await.unwrap();

        fs::rename(&root, &away).unwrap();
        if leaves_mount_point {
            fs::create_dir(&root).unwrap();
        }
        for map in [&needs_table, &needs_pack] {
            assert!(matches!(read_all(map).await, Err(Error::StoreAway { .. })));
        }
        assert!(matches!(publish(draft, 200, None, &pages).await, Err(Error::StoreAway { .. })));
        assert!(matches!(store.list().await, Err(Error::StoreAway { .. })));

        fs::rename(&away, &root).unwrap();
        for map in [&needs_table, &needs_pack] {
            assert!(read_all(map).await.unwrap() == expected(&pages));
        }
        fs::remove_dir_all(root.join(key::PACKS)).unwrap();
        assert!(matches!(read_all(&needs_pack).await, Err(Error::Missing { .. })));
    }
}

#[tokio::test]
async fn no_request_is_answered_by_an_empty_mount_point_or_by_another_store() {
    for has_other_store in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let [root, away, link] = ["store", "away", "link"].map(|it| folder.path().join(it));
        // Each handle stands for a process that has just started.
        let stores = || Stores::new(away.clone()).remembering_in(folder.path().join("known"));
        let remembering = async |root: &Path| {
            stores().open(&StoreUrl::Dir(root.to_owned()).into()).await.unwrap()
        };
        let first = remembering(&root).await;
        save(&first, "s", 8, None, &noise(0..8)).await.unwrap();
        first.rotate_salt().await.unwrap();
        fs::rename(&root, &away).unwrap();
        fs::create_dir(&root).unwrap();
        if has_other_store {
            save(&open(&root).await, "other", 8, None, &noise(0..8)).await.unwrap();
        }
        std::os::unix::fs::symlink(&root, &link).unwrap();

        for store in [first, remembering(&root).await, remembering(&link).await] {
            let backend = store.backend();
            for outcome in [
                backend.read("names/s", 0..1).await.map(drop),
                backend.read("packs/p", 0..1).await.map(drop),
                backend.list("names", "").await.map(drop),
                backend.write("leases/l", Bytes::new()).await,
                backend.create("names/t", Bytes::new()).await.map(drop),
                backend.create(key::FORMAT, Bytes::new()).await.map(drop),
                backend.rename("names/other", "names/t").await,
                backend.delete("names/other").await,
            ] {
                assert!(matches!(outcome, Err(Error::StoreAway { .. })), "{outcome:?}");
            }
        }
        assert_eq!(root.join("names/other").exists(), has_other_store);

        fs::remove_dir_all(&root).unwrap();
        fs::rename(&away, &root).unwrap();
        assert!(is_whole(&remembering(&link).await, "s", &noise(0..8)).await);
    }
}
