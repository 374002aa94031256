//! Each kind of source, and how an image is picked from it.

use std::fs::{self, File};
use std::io::Cursor;
use std::os::unix::fs::FileExt;

use mvm_api::ErrorCode;
use mvm_api::ImageConfig;
use mvm_store::{Depth, IfTaken, Progress};
use serde_json::{Value, json};

use super::support::*;
use crate::Source;

fn layers() -> [Vec<u8>; 3] {
    let base = tar([file("bin/app", noise("app", 300_000)), file("etc/old", "1")]);
    // An archive holds a repeated layer once.
    [base.clone(), base, tar([file("etc/.wh.old", ""), file("etc/new", "2")])]
}

fn marked(layout: &Layout, mark: &str) -> Value {
    layout.image(&[tar([file(mark, "")])], Compression::Gzip, config())
}

#[test]
fn every_form_of_an_image_gives_one_id_in_any_store() {
    let fixture = Fixture::new();
    for compression in Compression::ALL {
        fixture.layout(&format!("{compression:?}"), &layers(), compression);
    }
    fixture.skopeo_copy("oci:Gzip:v1 oci-archive:oci.tar:v1");
    fixture.skopeo_copy("oci:Gzip:v1 docker-archive:saved.tar:app:v1");
    fixture.skopeo_copy("--dest-compress-format zstd oci:None:v1 oci:recompressed:v1");
    fixture.shell("gzip -k saved.tar; mkdir saved; tar -xf saved.tar -C saved; ln -s Gzip link");

    let image = fixture.import("Gzip");
    assert_eq!(names(&fixture.list(&image)), ["bin", "bin/app", "etc", "etc/new"]);
    let layouts = ["None", "Zstd", "recompressed", "Gzip:v1", "./Gzip/", "link"];
    let archives = ["oci.tar", "oci.tar:v1", "saved.tar", "saved.tar.gz", "saved.tar:app:v1"];
    for source in layouts.into_iter().chain(archives).chain(["saved"]) {
        assert_eq!(Fixture::new().import(fixture.path(source)).id, image.id, "{source}");
    }
}

#[test]
fn the_id_depends_on_the_files_and_not_on_their_order_spelling_or_layers() {
    let fixture = Fixture::new();
    let large = noise("large", MIB);
    let one = tar([folder("d"), file("d/a", &large), hard_link("z", "d/a"), file("m", "1")]);
    let other = tar([file("/m", "1"), file("./z", &large), hard_link("d//a", "z"), folder("d/")]);
    let layered = [tar([file("m", "0"), file("x", "")]), tar([file(".wh.x", "")]), one.clone()];

    let id = fixture.import(fixture.write("one.tar", &one)).id;
    for compression in Compression::ALL {
        let path = fixture.write(&format!("{compression:?}"), compression.apply(&other));
        assert_eq!(fixture.import(path).id, id);
    }
    assert_eq!(fixture.import(fixture.layout("oci", &layered, Compression::None)).id, id);
    let streamed = fixture.import_stream(Cursor::new(one), ImageConfig::default(), None).unwrap();
    assert_eq!(streamed.image.id, id);
    let changed = tar([folder("d"), file("d/a", &large), file("z", &large), file("m", "1")]);
    assert_ne!(fixture.import(fixture.write("changed.tar", changed)).id, id);
}

#[test]
fn the_run_configuration_is_kept_and_counts_towards_the_id() {
    let fixture = Fixture::new();
    let (mut layout, mut with_run) = (Layout::new(fixture.path("oci")), config());
    with_run["config"] = json!({
        "Entrypoint": ["python3", "-u"], "Cmd": ["app.py"], "Env": ["A=b=c", "EMPTY="],
        "WorkingDir": "/srv", "User": "app:70000", "Labels": null,
        "StopSignal": "SIGQUIT", "Volumes": {"/b": {}, "/a": null}, "Shell": ["bash", "-c"],
        "Healthcheck": {"Test": ["CMD-SHELL", "exit 0"], "Interval": 1_500_000_000, "Retries": 0},
    });
    layout.tag("run", layout.image(&layers(), Compression::None, with_run.clone()));
    with_run["config"] = json!({"Entrypoint": null, "Cmd": null, "WorkingDir": "", "User": "",
        "StopSignal": "", "Volumes": null, "Healthcheck": {"Test": ["NONE"]}});
    layout.tag("bare", layout.image(&layers(), Compression::None, with_run));

    let (run, bare) = (fixture.import("oci:run"), fixture.import("oci:bare"));
    let expected = ImageConfig {
        entrypoint: vec!["python3".into(), "-u".into()],
        cmd: vec!["app.py".into()],
        env: vec!["A=b=c".into(), "EMPTY=".into()],
        working_dir: Some("/srv".into()),
        user: Some("app:70000".into()),
        stop_signal: Some("SIGQUIT".into()),
        volumes: vec!["/a".into(), "/b".into()],
        healthcheck: Some(mvm_api::Healthcheck {
            command: vec!["bash".into(), "-c".into(), "exit 0".into()],
            interval_ms: 1500,
            timeout_ms: 30_000,
            start_period_ms: 0,
            start_interval_ms: 5000,
            retries: 3,
        }),
    };
    // An image's id covers this text, which must stay as it was before there were more settings.
    let released = r#"{"entrypoint":[],"cmd":[],"env":[],"working_dir":null,"user":null}"#;
    assert_eq!(serde_json::to_string(&bare.config).unwrap(), released);
    assert_eq!((run.config, bare.config), (Some(expected), Some(ImageConfig::default())));
    assert_eq!(run.disk.content(), bare.disk.content());
    assert_ne!(run.id, bare.id);
}

#[test]
fn an_index_yields_its_plainest_amd64_image() {
    let fixture = Fixture::new();
    let mut layout = Layout::new(fixture.path("oci"));
    let platforms = ["unknown/unknown", "linux/arm64", "windows/amd64", "linux/amd64/v3"];
    let mut listed = platforms.map(|name| for_platform(marked(&layout, "other"), name)).to_vec();
    listed.push(for_platform(marked(&layout, "plain"), "linux/amd64"));
    layout.tag("flat", layout.index(&listed));
    layout.tag("nested", layout.index(&[layout.index(&listed)]));
    for descriptor in listed {
        layout.tag("spread", descriptor);
    }
    for source in ["oci:flat", "oci:nested", "oci:spread"] {
        assert_eq!(names(&fixture.list(&fixture.import(source))), ["plain"], "{source}");
    }
}

#[test]
fn one_of_several_images_must_be_named() {
    let fixture = Fixture::new();
    let mut layout = Layout::new(fixture.path("oci"));
    layout.tag("one", marked(&layout, "1"));
    layout.tag("two", marked(&layout, "2"));
    assert_eq!(names(&fixture.list(&fixture.import("oci:two"))), ["2"]);
    let refuse = |name| fixture.refuse(Source::Path(fixture.path(name)));
    assert_fails(&refuse("oci"), ErrorCode::BadImage, "name one as PATH:TAG, from: one, two");
    assert_fails(&refuse("oci:three"), ErrorCode::BadImage, "the tags are: one, two");
}

#[test]
fn a_root_file_system_may_hold_names_that_mean_something_in_images() {
    let fixture = Fixture::new();
    let entries = [file(".wh.a", ""), file("index.json", "{}"), file("manifest.json", "{}")];
    let image = fixture.import(fixture.write("root.tar", tar(entries)));
    assert_eq!(names(&fixture.list(&image)), [".wh.a", "index.json", "manifest.json"]);
}

#[test]
fn a_layer_may_be_empty_or_lack_its_end_marker() {
    let fixture = Fixture::new();
    let unpadded = tar([file("a", "12345")])[..512 + 5].to_vec();
    let image =
        fixture.import(fixture.layout("oci", &[tar([]), unpadded, vec![]], Compression::Gzip));
    assert_eq!(fixture.list(&image)["a"].content, b"12345");
}

#[test]
fn a_raw_disk_is_stored_as_it_is_and_its_holes_cost_nothing() {
    let fixture = Fixture::new();
    let raw = File::create(fixture.path("raw")).unwrap();
    raw.write_all_at(&noise("start", 10_000), 0).unwrap();
    raw.write_all_at(&noise("end", 700), 20 << 20).unwrap();
    let imported = fixture.try_import(Source::Disk(fixture.path("raw"))).unwrap();
    let mut expected = fs::read(fixture.path("raw")).unwrap();
    expected.resize(expected.len().next_multiple_of(4096), 0);
    assert!(fs::read(fixture.export(&imported.image)).unwrap() == expected);
    assert!(imported.stored_bytes < 20_000, "{}", imported.stored_bytes);
    assert_eq!(imported.image.config, None);
}

#[test]
fn a_source_is_imported_again_only_when_it_has_changed() {
    let fixture = Fixture::new();
    let write_all = |content: &str| {
        fixture.write("folder/a", content);
        fixture.write("raw", content);
        fixture.write("root.tar", Compression::Gzip.apply(&tar([file(content, "")])));
        fixture.layout("oci", &[tar([file("a", content)])], Compression::Gzip);
    };
    let import_all = || {
        let paths = ["folder", "root.tar", "oci"].map(|name| Source::Path(fixture.path(name)));
        let sources = paths.into_iter().chain([Source::Disk(fixture.path("raw"))]);
        sources.map(|source| fixture.try_import(source).unwrap()).collect::<Vec<_>>()
    };
    write_all("first");
    let (first, objects) = (import_all(), fixture.objects());
    for (again, first) in import_all().iter().zip(&first) {
        assert_eq!((again.image.id, again.stored_bytes), (first.image.id, 0));
    }
    assert_eq!(fixture.objects(), objects);
    write_all("second and longer");
    for (changed, first) in import_all().iter().zip(&first) {
        assert_eq!(changed.image.name, first.image.name);
        assert_ne!(changed.image.id, first.image.id, "{}", first.image.source);
    }
}

#[test]
fn a_taken_name_is_refused_unless_its_image_only_needs_mending() {
    let fixture = Fixture::new();
    let import = |content: &str| {
        let path = fixture.layout("oci", &[tar([file("a", content)])], Compression::Gzip);
        fixture.import_as(Source::Path(path), "app", IfTaken::Refuse)
    };
    let id = import("1").unwrap().image.id;
    assert_fails(
        &import("2").unwrap_err(),
        ErrorCode::NameTaken,
        "an image named app already exists",
    );

    fixture.shell("rm store/packs/*");
    assert_eq!(import("1").unwrap().image.id, id);
    let report = fixture.runtime.block_on(fixture.store.verify(Depth::Deep, &Progress::default()));
    assert!(report.unwrap().problems.is_empty());
}

#[test]
fn a_path_is_told_from_a_reference() {
    let fixture = Fixture::new();
    fixture.layout("oci", &layers(), Compression::None);
    fixture.write("python/app.py", "");
    let texts = ["oci", "oci:v1", "python", "python:3", "absent"];
    assert_eq!(
        texts.map(|text| Source::is_path(&fixture.path(text))),
        [true, true, true, false, false]
    );
}

#[test]
fn default_names_are_readable_and_differ_between_sources() {
    let name = |path: &str| Source::Path(path.into()).default_name().to_string();
    assert!(name("/a/my app").starts_with("my-app-"));
    assert_eq!(name("/a/app"), name("/a/./app/"));
    assert_ne!(name("/a/app"), name("/b/app"));
    assert!(name("/").starts_with("image-") && name("/é").starts_with("image-"));
    assert_eq!(name(&"x".repeat(200)).len(), 64);
}
