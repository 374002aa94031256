//! A small change to an image costs little.

use std::io::Cursor;

use mvm_api::ImageConfig;

use super::support::*;
use crate::Source;

/// Like a distribution with an interpreter: 4,000 small files in 200 folders, and a few libraries
/// that take as much again. Half of each file compresses away.
fn base() -> Vec<u8> {
    let mut rng = SeededRng::new("base");
    let mut entries = Vec::new();
    for n in 0..4030 {
        let (path, limit) = match n {
            ..4000 => (format!("usr/lib/p{}/m{}/f{n}.py", n % 40, n % 200), 512 << rng.below(9)),
            _ => (format!("usr/lib/lib{n}.so"), 2 * MIB),
        };
        let mut data = noise(&path, rng.below(limit));
        data.chunks_mut(256).for_each(|part| part.iter_mut().skip(128).for_each(|byte| *byte = 0));
        let time = (MTIME + i64::from(n % 40) * 86_400).to_string();
        entries.push(file(path, data).pax("mtime", time));
    }
    tar(entries)
}

/// 1 MiB of files that sort before all others, and whose sizes are no multiple of anything.
fn addition() -> Vec<u8> {
    let (mut rng, mut left, mut entries) = (SeededRng::new("addition"), MIB, Vec::new());
    while left > 0 {
        let (path, size) = (format!("0/{left}"), left.min(rng.below(30_000) | 1));
        entries.push(file(&path, noise(&path, size)));
        left -= size;
    }
    tar(entries)
}

#[test]
fn a_layer_of_1_mib_that_sorts_first_adds_under_5_percent() {
    let (fixture, elsewhere) = (Fixture::new(), Fixture::new());
    let layers = [base(), addition()];
    let import = |name: &str, layers: &[Vec<u8>]| {
        fixture.try_import(Source::Path(fixture.layout(name, layers, Compression::None))).unwrap()
    };
    let first = import("first", &layers[..1]);
    // The family finds the relative, though it is not the newest image.
    import("unrelated", &[tar([file("a", "")])]);
    let second = import("second", &layers);
    println!("the image stores {}, and the layer adds {}", first.stored_bytes, second.stored_bytes);
    assert!(second.stored_bytes > MIB as u64);
    assert!(second.stored_bytes * 20 < first.stored_bytes);
    assert_same(&fixture.list(&second.image), &fixture.umoci("second"), |_, _| ());

    // A host that has never seen the first image still cuts nearly the same chunks.
    let alone = elsewhere.import(fixture.path("second"));
    let (old, new) = (fixture.chunks(&first.image), elsewhere.chunks(&alone));
    let differing = new.difference(&old).count();
    println!("{differing} of {} chunks differ", new.len());
    assert_eq!(alone.id, second.image.id);
    assert!(differing * 20 < new.len());
}

#[test]
fn a_streamed_tar_shares_pages_with_its_relative() {
    let fixture = Fixture::new();
    let large = file("large", noise("large", 4 * MIB));
    let relative = fixture.import(fixture.write("root.tar", tar([large.clone()])));
    fixture.import(fixture.write("newer.tar", tar([file("a", "")])));
    let config = ImageConfig { cmd: vec!["sh".into()], ..ImageConfig::default() };
    let stream = Cursor::new(tar([file("added", "1"), large]));
    let imported = fixture.import_stream(stream, config.clone(), Some(&relative)).unwrap();
    assert!(imported.stored_bytes < 100_000, "{}", imported.stored_bytes);
    assert_eq!(names(&fixture.list(&imported.image)), ["added", "large"]);
    assert_eq!((imported.image.config, &*imported.image.source), (Some(config), "a stream"));
}
