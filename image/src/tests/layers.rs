//! How layers combine. The tree that `umoci` unpacks is the expected one.

use super::support::*;

/// Imports layers, and checks the disk against `umoci`, as `fsck.erofs` unpacks it and as it lies.
#[track_caller]
fn flatten(layers: Vec<Vec<Entry>>) -> Listing {
    let fixture = Fixture::new();
    let layers: Vec<_> = layers.into_iter().map(tar).collect();
    let image = fixture.import(fixture.layout("oci", &layers, Compression::Gzip));
    let (listing, expected) = (fixture.list(&image), fixture.umoci("oci"));
    assert_same(&fixture.extract(&image), &expected, |_, _| ());
    // umoci dates the folders that it changes by the clock, and hosts differ in their link counts.
    assert_same(&listing, &expected, |listing, node| {
        let first_name = listing.iter().find(|(_, other)| other.inode == node.inode).unwrap().0;
        (!node.is_folder()).then(|| (first_name.clone(), node.links, node.mtime))
    });
    listing
}

#[test]
fn a_whiteout_removes_a_file_or_a_whole_folder() {
    let listing = flatten(vec![
        vec![file("a", "1"), file("b", "2"), folder("d"), file("d/x", "3"), symlink("l", "b")],
        vec![file(".wh.a", ""), file(".wh.d", ""), file(".wh.l", ""), file(".wh.never", "")],
        vec![folder("d"), file("d/y", "4")],
    ]);
    assert_eq!(names(&listing), ["b", "d", "d/y"]);
}

#[test]
fn a_whiteout_spares_what_its_own_layer_adds() {
    let listing = flatten(vec![
        vec![file("early", "old"), file("late", "old"), folder("d"), file("d/old", "old")],
        vec![
            file(".wh.early", ""),
            file("early", "new"),
            file("late", "new"),
            file(".wh.late", ""),
            file("d/new", "new"),
            file(".wh.d", ""),
        ],
    ]);
    assert_eq!(names(&listing), ["d", "d/new", "early", "late"]);
    assert_eq!(listing["late"].content, b"new");
}

#[test]
fn an_opaque_marker_hides_only_lower_layers_however_late_it_comes() {
    for position in 0..=3 {
        let lower = vec![file("d/old", "1"), file("d/sub/old", "2"), file("d/gone/x", "3")];
        let mut upper = vec![file("d/new", "4"), folder("d/sub"), file("d/sub/new", "5")];
        upper.insert(position, file("d/.wh..wh..opq", ""));
        let listing = flatten(vec![lower, vec![file("beside", "6")], upper]);
        assert_eq!(names(&listing), ["beside", "d", "d/new", "d/sub", "d/sub/new"]);
    }
}

#[test]
fn a_hard_link_keeps_its_content_when_its_target_is_replaced_or_removed() {
    let listing = flatten(vec![
        vec![file("a", "old"), hard_link("b", "a"), file("x", "kept"), hard_link("d/y", "./x")],
        vec![file("a", "new"), hard_link("c", "b"), hard_link("e", "a"), file(".wh.x", "")],
    ]);
    let contents = ["a", "b", "c", "d/y", "e"].map(|name| &listing[name].content[..]);
    assert_eq!(contents, ["new", "old", "old", "kept", "new"].map(str::as_bytes));
    assert_eq!(listing["b"].inode, listing["c"].inode);
    assert_eq!((listing["b"].links, listing["d/y"].links), (2, 1));
}

#[test]
fn missing_parents_are_made_and_existing_ones_keep_their_attributes() {
    let listing = flatten(vec![
        vec![folder("tmp").mode(0o1777).owner(7, 8), file("a/b/c", "1"), file("late/x", "2")],
        vec![file("tmp/made/x", "3"), folder("late").mode(0o750)],
    ]);
    let attributes = |name: &str| (listing[name].mode, listing[name].owner);
    assert_eq!(attributes("a/b"), (0o40755, (0, 0)));
    assert_eq!(attributes("tmp"), (0o41777, (7, 8)));
    assert_eq!(attributes("late"), (0o40750, (0, 0)));
    assert_eq!((listing[""].links, listing["a"].links, listing["a/b"].links), (5, 3, 2));
}

#[test]
fn an_entry_replaces_one_of_another_kind() {
    let listing = flatten(vec![
        vec![file("f", "1"), file("d/x", "2"), file("real/x", "3"), symlink("l", "real")],
        vec![folder("f"), file("f/y", "4"), file("d", "5"), folder("l"), file("l/z", "6")],
    ]);
    assert_eq!(names(&listing), ["d", "f", "f/y", "l", "l/z", "real", "real/x"]);
}

#[test]
fn symbolic_links_on_the_way_are_followed_inside_the_root() {
    let listing = flatten(vec![
        vec![
            file("usr/lib/old", "1"),
            symlink("lib", "usr/lib"),
            symlink("usr/absolute", "/usr/lib"),
            symlink("usr/up", "../../../usr"),
        ],
        vec![
            file("lib/a", "2"),
            file("usr/absolute/b", "3"),
            file("usr/up/lib/c", "4"),
            hard_link("lib/d", "usr/absolute/a"),
            file("lib/.wh.old", ""),
        ],
    ]);
    let inside: Vec<_> = listing.keys().filter_map(|path| path.strip_prefix("usr/lib/")).collect();
    assert_eq!(inside, ["a", "b", "c", "d"]);
}

#[test]
fn long_names_and_large_folders_are_kept() {
    let (longest, deep) = ("n".repeat(255), vec!["d".repeat(99); 20].join("/"));
    let mut entries = vec![
        file(&longest, "1"),
        file(format!("{deep}/f"), "2"),
        symlink("link", &format!("{deep}/f")),
        // Too long to lie beside its inode.
        symlink("longest-link", &"x/".repeat(2040)),
        hard_link("hard", &format!("{deep}/f")),
        file(b"not \xff UTF-8\n", "3"),
        file("!before the dots", "4"),
        file("-between", "5"),
    ];
    let name = |n: usize| format!("many/{n}{}", "-".repeat(n % 40));
    entries.extend((0..2000).map(|n| file(name(n), n.to_string())));
    let listing = flatten(vec![entries]);
    assert_eq!(listing.keys().filter(|path| path.starts_with("many/")).count(), 2000);
    assert_eq!(listing[&longest].content, b"1");
}

#[test]
fn folders_and_files_of_sizes_around_each_boundary_are_kept() {
    let mut entries = Vec::new();
    // A listing of about one block: inline, a block to the byte, or a little more.
    for last in 1..=130 {
        entries.extend((0..15).map(|n| file(format!("d{last}/{n:0250}"), "")));
        entries.push(file(format!("d{last}/{}", "z".repeat(last + 40)), ""));
    }
    for size in [1, 4096, 256 << 10, 512 << 10].into_iter().flat_map(|n| n - 1..=n + 1) {
        entries.push(file(format!("f{size}"), noise(&size.to_string(), size)));
    }
    entries.push(file("zeroes", vec![0; MIB + 5]));
    assert_eq!(flatten(vec![entries])["f4097"].content.len(), 4097);
}

#[test]
fn random_layers_give_the_tree_that_umoci_does() {
    for seed in 0..40 {
        let mut rng = SeededRng::new(&seed.to_string());
        let mut layers = vec![vec![file("anchor", "")]];
        layers.extend((0..4).map(|_| random_layer(&mut rng)));
        println!("seed {seed}");
        assert!(flatten(layers).contains_key("anchor"));
    }
}

/// Folders and other files have names of their own, so that no entry lies below a file.
fn random_layer(rng: &mut SeededRng) -> Vec<Entry> {
    let (mut entries, mut linkable) = (Vec::new(), "anchor".to_owned());
    for _ in 0..12 {
        let [first, second] = [(); 2].map(|()| ["a", "b"][rng.below(2)]);
        let parent = [format!("{first}/"), format!("{first}/{second}/")][rng.below(2)].clone();
        let name = ["x", "y", "z"][rng.below(3)];
        let path = format!("{parent}{name}");
        // Builders list the folders above each entry.
        entries.extend([folder(first), folder(&parent).mode([0o755, 0o700][rng.below(2)])]);
        entries.push(match rng.below(9) {
            0 => file(format!("{parent}.wh..wh..opq"), ""),
            1 => file(format!("{parent}.wh.{name}"), ""),
            2 => file(format!("{first}/.wh.{second}"), ""),
            3 if path != linkable => hard_link(&path, &linkable),
            4 if path != linkable => symlink(&path, "nowhere"),
            _ => {
                linkable.clone_from(&path);
                file(&path, noise(&rng.below(99).to_string(), rng.below(9000)))
            }
        });
    }
    entries
}
