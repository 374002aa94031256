use tempfile::TempDir;

use super::*;

const SIZE: u32 = 5000;

struct Tenants(TempDir, Arc<Memory>);

impl Tenants {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap(), Arc::default())
    }

    fn get(&self, tenant: &str) -> Store {
        let path = self.0.path().join(tenant);
        if !path.exists() {
            generate_key(&path).unwrap();
        }
        handle(self.1.clone(), KeySource::File(path))
    }

    fn keyless(&self) -> Store {
        handle(self.1.clone(), KeySource::None)
    }

    fn objects(&self, folder: &str) -> Vec<Bytes> {
        self.1.keys(folder).iter().map(|key| self.1.objects.lock()[key].clone()).collect()
    }
}

/// Saves an image whose content is no secret, or else a snapshot.
async fn save_as_usual(store: &Store, called: &str, pages: &Pages) -> Published {
    let mut draft = store.draft(name(called), IfTaken::Replace).await.unwrap();
    if store.space() == Namespace::Images {
        draft.declare_public();
    }
    publish(draft, SIZE, None, pages).await.unwrap()
}

#[tokio::test]
async fn tenants_share_an_images_chunks_under_one_salt_and_never_a_snapshots() {
    let (tenants, pages) = (Tenants::new(), noise(0..3000));
    let stored = async |store: Store, called: &str| {
        let bytes = save_as_usual(&store, called, &pages).await.stored_bytes;
        assert!(is_whole(&store, called, &pages).await);
        bytes
    };
    let full = stored(tenants.get("a").images(), "a").await;
    assert!(stored(tenants.get("b").images(), "b").await < full / 1000);
    tenants.get("a").images().remove(&name("a"), false).await.unwrap();
    collect(&tenants.keyless(), 0).await;
    assert!(is_whole(&tenants.get("b").images(), "b", &pages).await);

    tenants.keyless().rotate_salt().await.unwrap();
    assert!(stored(tenants.get("c").images(), "c").await > full * 99 / 100);
    assert!(stored(tenants.get("a").images(), "a").await < full / 1000);
    for tenant in ["a", "b"] {
        assert!(stored(tenants.get(tenant), tenant).await > full * 99 / 100);
    }
    let firsts: std::collections::HashSet<_> =
        tenants.objects("packs/").iter().map(|pack| pack.slice(..32)).collect();
    assert_eq!(firsts.len(), tenants.objects("packs/").len());
}

#[tokio::test]
async fn a_child_shares_its_parents_chunks_and_nodes_until_the_salt_is_rotated() {
    let (store, pages) = (Tenants::new(), noise(0..2000));
    let (_tenants, store) = (&store, store.get("a"));
    let parent = save(&store, "parent", SIZE, None, &pages).await.unwrap().snapshot;
    assert!(
        save(&store, "child", SIZE, Some(&reader(&store, &parent)), &pages)
            .await
            .unwrap()
            .stored_bytes
            < 4096
    );
    for is_rotated in [false, true] {
        let mut draft = store.draft(name("twin"), IfTaken::Replace).await.unwrap();
        assert_eq!(draft.learn(parent.manifest.id(), None).await, !is_rotated);
        draft.discard(()).await;
        store.rotate_salt().await.unwrap();
    }
}

#[tokio::test]
async fn a_change_of_key_rewrites_manifests_alone_and_leaves_other_tenants_be() {
    let (tenants, pages) = (Tenants::new(), noise(0..100));
    let [old, new, other] = ["old", "new", "other"].map(|it| tenants.get(it));
    for (store, called) in [(&old, "s"), (&old.images(), "i"), (&other, "theirs")] {
        save(store, called, SIZE, None, &pages).await.unwrap();
    }
    let data = || {
        [tenants.objects("packs/"), tenants.objects("locations/"), tenants.objects("names/theirs")]
    };
    let (before, done) = (data(), old.change_key(&new).await.unwrap());
    assert_eq!((done.snapshots, done.images, done.others, done.failures.len()), (1, 1, 1, 0));
    assert!(
        data() == before
            && is_whole(&new, "s", &pages).await
            && is_whole(&new.images(), "i", &pages).await
    );
    assert!(matches!(old.find(&name("s")).await, Err(Error::WrongKey { .. })));
}

#[tokio::test]
async fn no_change_to_a_manifest_passes_even_with_its_checksum_put_right() {
    let tenants = Tenants::new();
    let store = tenants.get("a");
    save(&store, "s", SIZE, None, &noise(0..1)).await.unwrap();
    let original = tenants.objects("names/s").remove(0);
    let content = crate::frame::unwrap(crate::manifest::MAGIC, &original).unwrap();
    for at in 0..content.len() {
        let mut changed = content.to_vec();
        changed[at] ^= 1;
        tenants
            .1
            .write("names/s", crate::frame::wrap(crate::manifest::MAGIC, &changed))
            .await
            .unwrap();
        assert!(store.find(&name("s")).await.is_err(), "at {at}");
    }
    for (key, store) in [("names/s", &store), ("images/s", &store.images()), ("names/t", &store)] {
        tenants.1.write(key, original.clone()).await.unwrap();
        let found = store.find(&name(&key[key.len() - 1..])).await;
        assert_eq!(
            found.is_err_and(|it| it.to_string().contains("fails authentication")),
            key != "names/s"
        );
    }
}

async fn record(store: &Store, called: &str) -> SetKey {
    let snapshot = save(store, called, SIZE, None, &noise(0..1)).await.unwrap().snapshot;
    let touches = vec![Touch { map: 0, page: PageNo(0), is_written: false, is_zero: false }];
    let (key, maps) = (snapshot.manifest.set_key(), [reader(store, &snapshot)]);
    store.write_working_set(key, &maps, touches, &Progress::default()).await.unwrap();
    key
}

#[tokio::test]
async fn a_working_set_from_someone_who_knows_the_pages_but_not_the_key_is_refused() {
    let tenants = Tenants::new();
    let forgers = [record(&tenants.keyless(), "plain").await, record(&tenants.get("b"), "b").await];
    let (store, own) = (tenants.get("a"), record(&tenants.get("a"), "a").await);
    for mut forger in forgers {
        assert_eq!(forger.snapshot, own.snapshot);
        forger.id = own.id;
        assert!(store.working_set(forger).await.is_err());
    }
    let mut forger = forgers[1];
    forger.id = own.id;
    tenants.get("b").write_working_set(forger, &[], vec![], &Progress::default()).await.unwrap();
    assert!(store.working_set(own).await.is_err_and(|error| error.is_damage()));
}

#[tokio::test]
async fn each_copy_of_a_snapshot_has_its_own_working_set_through_tags_and_a_new_key() {
    let tenants = Tenants::new();
    let (plain, old, new) = (tenants.keyless(), tenants.get("old"), tenants.get("new"));
    let keys = [record(&plain, "plain").await, record(&old, "sealed").await];
    let sealed = old.find(&name("sealed")).await.unwrap();
    old.tag(sealed, name("tag"), Labels::default(), IfTaken::Refuse).await.unwrap();
    old.remove(&name("sealed"), false).await.unwrap();
    old.change_key(&new).await.unwrap();
    collect(&plain, 0).await;
    assert!(plain.working_set(keys[0]).await.unwrap().is_some());

    plain.remove(&name("plain"), false).await.unwrap();
    collect(&plain, 0).await;
    let marker = page(1).slice(..32);
    assert!(!tenants.objects("").iter().any(|it| it.windows(32).any(|part| part == marker)));
    let key = new.find(&name("tag")).await.unwrap().manifest.set_key();
    new.working_set(key).await.unwrap().unwrap().check(&new).await.unwrap();
}

#[tokio::test]
async fn an_image_inherits_no_damage_from_another_tenants() {
    let (tenants, pages) = (Tenants::new(), noise(0..100));
    save_as_usual(&tenants.get("a").images(), "a", &pages).await;
    tenants.1.flip(&tenants.1.keys("packs/")[0], 800);
    save_as_usual(&tenants.get("b").images(), "b", &pages).await;
    assert!(is_whole(&tenants.get("b").images(), "b", &pages).await);
}

#[tokio::test]
async fn a_plain_base_is_copied_and_never_referred_to() {
    let (tenants, pages) = (Tenants::new(), noise(0..100));
    let (plain, store) = (tenants.keyless(), tenants.get("a"));
    let base = reader(&plain, &save(&plain, "plain", SIZE, None, &pages).await.unwrap().snapshot);
    let old = tenants.1.keys("packs/");
    save(&store, "s", SIZE, Some(&base), &Pages::new()).await.unwrap();
    assert!(matches!(store.find(&name("plain")).await, Err(Error::NotEncrypted { .. })));
    old.iter().for_each(|pack| drop(tenants.1.objects.lock().remove(pack)));
    assert!(is_whole(&store, "s", &pages).await);
}
