use futures::StreamExt;

use super::*;

/// Every fifth page is zero, and the order is not the map's.
async fn recorded() -> (Store, Arc<Memory>, SetKey, Pages, Vec<String>) {
    let ((store, memory), mut pages) = (new_store(), noise(0..2000));
    pages.retain(|number, _| number % 5 != 0);
    let snapshot = save(&store, "s", 2000, None, &pages).await.unwrap().snapshot;
    let touch = |n: u32| Touch {
        map: 0,
        page: PageNo(n * 7 % 2000),
        is_written: n.is_multiple_of(3),
        is_zero: false,
    };
    let (id, before, touches) =
        (snapshot.manifest.set_key(), memory.keys("packs"), (0..2100).map(touch).collect());
    store
        .write_working_set(id, &[reader(&store, &snapshot)], touches, &Progress::default())
        .await
        .unwrap();
    let own = memory.keys("packs").into_iter().filter(|key| !before.contains(key)).collect();
    (store, memory, id, pages, own)
}

/// Checks each piece that arrives, even after an error. Returns how many pages and errors there
/// were.
async fn check(store: &Store, id: SetKey, pages: &Pages) -> (usize, usize) {
    let set = store.working_set(id).await.unwrap().unwrap();
    let (pieces, errors): (Vec<_>, Vec<_>) =
        set.read(store).collect::<Vec<_>>().await.into_iter().partition(Result::is_ok);
    let mut count = 0;
    for piece in pieces.into_iter().flatten() {
        let touches = &set.trace.touches[piece.touches.clone()];
        assert!(touches.iter().all(|touch| touch.is_zero != pages.contains_key(&touch.page.0)));
        let expected: Vec<_> = touches
            .iter()
            .filter_map(|touch| pages.get(&touch.page.0).copied().map(page))
            .collect();
        assert!(piece.decode().unwrap() == expected.concat());
        count += expected.len();
    }
    (count, errors.len())
}

#[test]
fn it_has_each_page_once_in_the_order_of_its_first_touch() {
    block_on(async {
        let (store, _, id, pages, _) = recorded().await;
        let touches = store.working_set(id).await.unwrap().unwrap().trace.touches;
        assert!(
            touches
                .iter()
                .map(|touch| (touch.page.0, touch.is_written))
                .eq((0..2000).map(|n| (n * 7 % 2000, n % 3 == 0)))
        );
        let before = store.traffic().requests();
        assert_eq!(check(&store, id, &pages).await, (1600, 0));
        assert_eq!(store.traffic().requests() - before, 4);
    });
}

#[test]
fn damage_loses_the_pages_of_one_read_and_misplaces_no_other() {
    block_on(async {
        let (store, memory, id, pages, packs) = recorded().await;
        memory.flip(&packs[0], 8 << 21);
        assert_eq!(check(&store, id, &pages).await, (1600 - 512, 1));
        let [problem] = &problems(&store, Depth::Deep).await[..] else { panic!() };
        assert!(problem.object.ends_with(&packs[0]) && problem.snapshots.is_empty());
    });
}
