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
            assert!(matches!(read_all(map).await, Err(Error::Unavailable { .. })));
        }
        assert!(matches!(publish(draft, 200, None, &pages).await, Err(Error::Unavailable { .. })));
        assert!(store.list().await.unwrap().headers.is_empty());

        fs::rename(&away, &root).unwrap();
        for map in [&needs_table, &needs_pack] {
            assert!(read_all(map).await.unwrap() == expected(&pages));
        }
        fs::remove_dir_all(root.join(key::PACKS)).unwrap();
        assert!(matches!(read_all(&needs_pack).await, Err(Error::Missing { .. })));
    }
}
