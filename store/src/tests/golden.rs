//! Stores that were written once and are kept as they are, so that no change to the format passes
//! unnoticed. `fixtures/stores/README.md` says what they hold.

use std::path::{Path, PathBuf};

use futures::TryStreamExt;

use super::*;

const SIZE: u32 = 20_000;

/// Both codecs, a repeated page, two leaves and two sections.
fn parent() -> Pages {
    [(0, 1), (1, 2), (2, 2), (127, 4), (128, 6), (19_999, 3)].into()
}

fn changes() -> Pages {
    [(1, 0), (129, 8)].into()
}

const TOUCHED: [u32; 3] = [19_999, 5, 1];

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/stores/1")
}

async fn open(root: &Path, kind: &str) -> Store {
    let key = if kind == "plain" { KeySource::None } else { KeySource::File(folder().join("key")) };
    let config = StoreConfig::new(StoreUrl::Dir(root.join(kind)), AwsEnv::default(), key);
    Stores::new("/nonexistent".into()).open(&config).await.unwrap()
}

async fn write(store: &Store) {
    let snapshot = save(store, "parent", SIZE, None, &parent()).await.unwrap().snapshot;
    let (map, labels) =
        (reader(store, &snapshot), BTreeMap::from([("app".to_owned(), "gold".to_owned())]));
    let child = save(store, "child", SIZE, Some(&map), &changes()).await.unwrap().snapshot;
    store.tag(child, name("child"), labels.try_into().unwrap(), IfTaken::Replace).await.unwrap();
    save(&store.images(), "image", 200, None, &changes()).await.unwrap();
    let touches = TOUCHED.map(|page| Touch {
        map: 0,
        page: PageNo(page),
        is_written: page == 1,
        is_zero: false,
    });
    store
        .write_working_set(
            snapshot.manifest.set_key(),
            &[map],
            touches.into(),
            &Progress::default(),
        )
        .await
        .unwrap();
}

async fn check(store: &Store) -> Vec<String> {
    let child: Pages = parent().into_iter().chain(changes()).collect();
    assert!(is_whole(store, "parent", &parent()).await && is_whole(store, "child", &child).await);
    assert!(
        is_whole(&store.images(), "image", &changes()).await
            && problems(store, Depth::Deep).await.is_empty()
    );
    assert_eq!(store.find(&name("child")).await.unwrap().manifest.labels.get("app"), Some("gold"));

    let manifest = store.find(&name("parent")).await.unwrap().manifest;
    assert_eq!(manifest.payload, "payload");
    let set = store.working_set(manifest.set_key()).await.unwrap().unwrap();
    let touches = set.trace.touches.iter().map(|it| (it.page.0, it.is_written, it.is_zero));
    assert!(touches.eq(TOUCHED.map(|page| (page, page == 1, page == 5))));
    let pieces: Vec<WorkingSetChunk> = set.read(store).try_collect().await.unwrap();
    assert!(pieces[0].decode().unwrap() == [page(3), page(2)].concat());
    store.list().await.unwrap().headers.iter().map(|it| format!("{} {}", it.name, it.id)).collect()
}

#[tokio::test]
async fn the_stores_of_format_1_read_byte_for_byte_and_one_written_now_has_their_ids() {
    let now = tempfile::tempdir().unwrap();
    // This is how the stores of a new format are made.
    let now = std::env::var_os("MVM_KEEP_STORES").map_or(now.path().to_owned(), PathBuf::from);
    for kind in ["plain", "encrypted"] {
        write(&open(&now, kind).await).await;
    }
    for kind in ["plain", "encrypted"] {
        let ids = check(&open(&folder(), kind).await).await;
        assert_eq!(check(&open(&now, kind).await).await, ids);
        assert_eq!(ids.join("\n") + "\n", std::fs::read_to_string(folder().join("ids")).unwrap());
    }
}
