//! Each refusal names its cause, and `Fixture::refuse` checks that it leaves nothing behind.

use std::fs;
use std::io::{self, Cursor, Read};

use mvm_api::ErrorCode;
use mvm_api::ImageConfig;
use tar::EntryType;

use super::support::*;
use crate::archive::{self, Spool, TarKind};
use crate::context::ImportContext;
use crate::disk::Disk;
use crate::tree::Tree;
use crate::{Error, Source};

fn layer(name: &str) -> Vec<u8> {
    tar([file(name, noise(name, 100_000))])
}

#[track_caller]
fn assert_refused(fixture: &Fixture, name: &str, words: &str) {
    assert_fails(&fixture.refuse(Source::Path(fixture.path(name))), ErrorCode::BadImage, words);
}

#[test]
fn a_wrong_digest_is_refused_wherever_it_is() {
    for compression in Compression::ALL {
        let fixture = Fixture::new();
        let mut layout = Layout::new(fixture.path("oci"));
        let image = layout.image(&[layer("a"), layer("b")], compression, config());
        let manifest = layout.read(&image);
        layout.tag("v1", image.clone());
        for (descriptor, object) in [
            (&image, "the manifest of"),
            (&manifest["config"], "the configuration of"),
            (&manifest["layers"][1], "layer 2 of"),
        ] {
            let path = layout.path_of(descriptor);
            let whole = fs::read(&path).unwrap();
            for at in [0, whole.len() / 2, whole.len() - 1] {
                let mut damaged = whole.clone();
                damaged[at] ^= 1;
                fs::write(&path, damaged).unwrap();
                let error = fixture.refuse(Source::Path(fixture.path("oci")));
                assert!(matches!(error, Error::Digest { .. }), "{error}");
                assert_fails(&error, ErrorCode::BadImage, object);
            }
            fs::write(&path, whole).unwrap();
        }
    }
}

#[test]
fn a_layer_that_is_not_the_one_in_the_configuration_is_refused() {
    let fixture = Fixture::new();
    let mut layout = Layout::new(fixture.path("oci"));
    let blob = layout.layer(&layer("a"), Compression::None);
    layout.tag("other", layout.manifest(vec![blob.clone()], &[layer("b")], config()));
    layout.tag("fewer", layout.manifest(vec![blob.clone()], &[], config()));
    layout.tag("v1", layout.manifest(vec![blob.clone()], &[layer("a")], config()));
    assert_refused(&fixture, "oci:other", "the content of layer 1");
    assert_refused(&fixture, "oci:fewer", "its manifest has 1 layers, and its configuration 0");

    fixture.skopeo_copy("oci:oci:v1 docker-archive:saved.tar");
    let mut saved = fs::read(fixture.path("saved.tar")).unwrap();
    saved[50_000] ^= 1;
    fixture.write("saved.tar", saved);
    assert_refused(&fixture, "saved.tar", "is damaged: its digest is");

    fs::remove_file(layout.path_of(&blob)).unwrap();
    assert_refused(&fixture, "oci:v1", "is missing");
}

#[test]
fn a_cut_off_layer_is_refused_even_if_its_digest_is_that_of_the_stump() {
    for compression in Compression::ALL {
        let fixture = Fixture::new();
        let mut layout = Layout::new(fixture.path("oci"));
        let (whole, tars) = (compression.apply(&layer("a")), [layer("a")]);
        let (stump, blob) = (&whole[..whole.len() / 2], layout.layer(&whole, compression));
        fs::write(layout.path_of(&blob), stump).unwrap();
        layout.tag("late", layout.manifest(vec![blob], &tars, config()));
        layout
            .tag("early", layout.manifest(vec![layout.layer(stump, compression)], &tars, config()));
        assert_refused(&fixture, "oci:late", "it is cut off");
        assert_refused(&fixture, "oci:early", "it is cut off");
    }
}

#[test]
fn a_cut_off_tar_is_refused_even_between_two_entries() {
    let (fixture, whole) = (Fixture::new(), tar([file("a", [1; 512]), file("b", [2; 512])]));
    for len in [512, 700, 1024, 1100, 2048] {
        for compression in Compression::ALL {
            fixture.write("root.tar", compression.apply(&whole[..len]));
            assert_refused(&fixture, "root.tar", "it is cut off");
        }
    }
    let gzip = Compression::Gzip.apply(&whole);
    fixture.write("root.tar", &gzip[..gzip.len() - 3]);
    assert_refused(&fixture, "root.tar", "it is cut off");
}

#[test]
fn a_stream_that_fails_after_its_last_entry_is_refused() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("the sender gave up"))
        }
    }
    let fixture = Fixture::new();
    let failed =
        fixture.import_stream(Cursor::new(layer("a")).chain(Broken), ImageConfig::default(), None);
    assert_fails(&failed.unwrap_err(), ErrorCode::BadImage, "the sender gave up");
    assert!(fixture.objects().is_empty());
}

#[test]
fn another_architecture_is_refused() {
    let fixture = Fixture::new();
    let (mut layout, mut arm) = (Layout::new(fixture.path("oci")), config());
    arm["architecture"] = "arm64".into();
    let image = layout.image(&[layer("a")], Compression::Gzip, arm);
    let listed = ["linux/arm64/v8", "windows/amd64"].map(|name| for_platform(image.clone(), name));
    layout.tag("index", layout.index(&listed));
    layout.tag("mislabelled", layout.index(&[for_platform(image.clone(), "linux/amd64")]));
    layout.tag("plain", image);
    fixture.skopeo_copy("oci:oci:plain docker-archive:saved.tar");
    for source in ["oci:plain", "oci:mislabelled", "saved.tar"] {
        assert_refused(&fixture, source, "is for linux/arm64, and mvm runs only linux/amd64");
    }
    assert_refused(&fixture, "oci:index", "is for linux/arm64/v8, windows/amd64,");
}

#[test]
fn a_path_that_leaves_the_root_is_refused() {
    let fixture = Fixture::new();
    for entry in [
        file("../outside", "1"),
        file("a/../../outside", "1"),
        file("/../outside", "1"),
        file("../.wh.outside", ""),
        hard_link("link", "../outside"),
    ] {
        fixture.layout("oci", &[layer("a"), tar([entry.clone()])], Compression::Gzip);
        assert_refused(&fixture, "oci", "the path leaves the root");
        fixture.write("root.tar", tar([entry]));
        assert_refused(&fixture, "root.tar", "the path leaves the root");
    }
    fixture.write("saved/manifest.json", r#"[{"Config": "../root.tar", "Layers": []}]"#);
    assert_refused(&fixture, "saved", "the path leaves the root");
}

#[test]
fn an_entry_that_no_file_system_can_hold_is_refused_by_name() {
    let fixture = Fixture::new();
    let sparse = |size: &str, map: &str| {
        file("x", "12").pax("GNU.sparse.size", size).pax("GNU.sparse.map", map)
    };
    for (entry, words) in [
        (hard_link("x", "absent"), r#"at "x", it is a hard link to "absent", which does not"#),
        (hard_link("x", "d"), "which is a folder"),
        (file("d/f/x", ""), "its parent is not a folder"),
        (file("loop/x", ""), "too many symbolic links"),
        (file("n".repeat(256), ""), "longer than 255 bytes"),
        (file("n/".repeat(2048) + "n", ""), "longer than 4095 bytes"),
        (file(".", "1"), "the root must be a folder"),
        (file("d/.wh...", ""), "the whiteout names no file"),
        (symlink("x\x1b[2J", ""), "the link's target is empty"),
        (special("x", EntryType::Char, (4096, 0)), "no device number 4096:0"),
        (special("x", EntryType::new(b'Q'), (0, 0)), "the type 'Q' is unknown"),
        (file("x", "").pax("uid", "4294967296"), "the uid is malformed or out of range"),
        (file("x", "").xattr("user.x", vec![0; 1 << 16]), "attributes are too large"),
        (file("x", "").pax("comment", vec![0; MIB]), "an extended header is over 1 MiB"),
        (sparse("9", "8,2"), "the sparse map is malformed"),
        (sparse("999999999999", "0,2"), "larger than the limit of 256 GiB"),
    ] {
        let layer = tar([file("d/f", ""), symlink("loop", "loop"), entry]);
        fixture.layout("oci", &[layer], Compression::None);
        assert_refused(&fixture, "oci", words);
    }
}

#[test]
fn what_is_no_source_at_all_is_refused() {
    let fixture = Fixture::new();
    fixture.shell("mkdir folder; mkfifo fifo; touch empty; echo 'FROM scratch' >text");
    fixture.write("root.tar.xz", b"\xfd7zXZ\0");
    fixture.write("root.tar", layer("a"));
    for (name, words) in [
        ("absent", "No such file"),
        ("folder", "it holds no files"),
        ("fifo", "it is not a regular file"),
        ("empty", "it is empty"),
        ("text", "it is not a tar file"),
        ("root.tar.xz", "it is compressed with xz"),
        ("root.tar:v1", "has no tags"),
    ] {
        assert_refused(&fixture, name, words);
    }
    assert_fails(
        &fixture.refuse(Source::Disk(fixture.path("empty"))),
        ErrorCode::BadImage,
        "it is empty",
    );
    assert_fails(
        &fixture.refuse(Source::Path("root.tar".into())),
        ErrorCode::BadImage,
        "not absolute",
    );
}

#[test]
fn a_failed_import_leaves_the_names_earlier_image() {
    let fixture = Fixture::new();
    let image = fixture.import(fixture.layout("oci", &[layer("a")], Compression::Gzip));
    fixture.layout("oci", &[layer("b"), tar([file("../c", "")])], Compression::Gzip);
    assert_refused(&fixture, "oci", "layer 2 of");
    let found = fixture.runtime.block_on(fixture.store.images().find(&image.name)).unwrap();
    assert_eq!(found.manifest.id(), image.id);
}

#[test]
fn packs_are_taken_back_if_the_source_fails_while_it_is_stored() {
    let fixture = Fixture::new();
    fixture.write("root/a", noise("a", 40 * MIB));
    let late = fixture.write("root/z", noise("z", MIB));
    let (context, _cancel_on_drop) =
        ImportContext::start(&fixture.path("scratch"), Default::default());
    let opened = Source::Path(fixture.path("root")).open(&Default::default(), &context).unwrap();
    fs::write(late, "shorter").unwrap();
    let target = crate::Target {
        store: &fixture.store,
        name: "app".parse().unwrap(),
        if_taken: mvm_store::IfTaken::Refuse,
        scratch: &fixture.path("scratch"),
        progress: context.progress.clone(),
    };
    let failed = fixture.runtime.block_on(crate::import::store(
        opened,
        "root",
        false,
        vec![],
        &context,
        target,
    ));
    assert_fails(&failed.unwrap_err(), ErrorCode::BadImage, "root/z: it changed during the import");
    assert!(fixture.path("store/packs").exists());
    assert!(fixture.objects().is_empty());
}

#[test]
fn garbled_headers_give_an_error_or_a_disk_and_never_a_panic() {
    let fixture = Fixture::new();
    let (context, _cancel_on_drop) =
        ImportContext::start(&fixture.path("scratch"), Default::default());
    let whole = tar([
        folder("d").xattr("user.a", "b").pax("mtime", "-1.5").pax("size", "0"),
        file("d/s", "12").pax("GNU.sparse.size", "99").pax("GNU.sparse.map", "1,1,50,1"),
        symlink("l", "d"),
        hard_link("l/h", "d/s"),
        special("c", EntryType::Char, (1, 3)),
    ]);
    let telling = b"\x00\x80\xff079-./\n,=SxLK125";
    let (mut rng, mut refused) = (SeededRng::new("garble"), 0);
    for _ in 0..5000 {
        let mut bytes = whole.clone();
        let block = &mut bytes[rng.below(whole.len() / 512 - 2) * 512..][..512];
        let is_header = block[257..].starts_with(b"ustar");
        for _ in 0..3 {
            block[rng.below(if is_header { 345 } else { 70 })] = telling[rng.below(telling.len())];
        }
        if is_header {
            let mut header = tar::Header::from_byte_slice(block).clone();
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
        let (mut tree, mut spool) = (Tree::new(), Spool::new(&context).unwrap());
        let unpacked = archive::unpack(&bytes[..], TarKind::Layer, &mut tree, &mut spool);
        refused += usize::from(unpacked.and_then(|()| Disk::erofs(tree)).is_err());
    }
    assert!((500..4500).contains(&refused), "{refused}");
}

#[test]
fn a_taken_name_is_refused_before_a_tar_is_asked_for() {
    let fixture = Fixture::new();
    let name = fixture.import(fixture.write("root.tar", tar([file("a", "")]))).name;
    let (scratch, if_taken) = (fixture.path("scratch"), mvm_store::IfTaken::Refuse);
    let progress = std::sync::Arc::default();
    let target =
        crate::Target { store: &fixture.store, name, if_taken, scratch: &scratch, progress };
    let error =
        fixture.runtime.block_on(crate::TarImport::begin(Vec::new(), None, target)).err().unwrap();
    assert_fails(&error, ErrorCode::NameTaken, "already exists");
}
