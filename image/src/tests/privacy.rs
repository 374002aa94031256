//! A private image in an encrypted store has nothing in common with what a guesser can make.

use std::fs;
use std::io::{self, Cursor, Read};
use std::path::PathBuf;
use std::sync::mpsc::{Sender, channel};

use mvm_api::ImageConfig;
use mvm_store::{AwsEnv, KeySource, StoreConfig, Stores, generate_key};

use super::support::*;

fn give_new_key(fixture: &mut Fixture, tenant: &str) {
    generate_key(&fixture.path(tenant)).unwrap();
    let (url, key) = (fixture.store.config().url.clone(), KeySource::File(fixture.path(tenant)));
    let config = StoreConfig::new(url, AwsEnv::default(), key);
    fixture.store =
        fixture.runtime.block_on(Stores::new(fixture.path("cache")).open(&config)).unwrap();
}

#[test]
fn two_tenants_who_commit_the_same_files_share_no_chunk_and_no_id() {
    let mut fixture = Fixture::new();
    let [(own_id, own), (guessed_id, guessed)] = ["owner", "guesser"].map(|tenant| {
        give_new_key(&mut fixture, tenant);
        let files = Cursor::new(tar([file("pin", "1234")]));
        let image = fixture.import_stream(files, ImageConfig::default(), None).unwrap().image;
        let chunks = fixture.chunks(&image);
        fixture.runtime.block_on(fixture.store.images().remove(&image.name, false)).unwrap();
        (image.id, chunks)
    });
    assert!(own_id != guessed_id && own.is_disjoint(&guessed));
}

/// The end of a stream. When it is reached, it sends what the open files in a folder hold.
struct ReportOpenFiles(PathBuf, Sender<Vec<u8>>);

impl Read for ReportOpenFiles {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        for link in fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.path()) {
            if link.read_link().is_ok_and(|path| path.starts_with(&self.0)) {
                self.1.send(fs::read(link)?).unwrap();
            }
        }
        Ok(0)
    }
}

#[test]
fn an_encrypted_images_files_do_not_wait_on_the_hosts_disk_in_the_clear() {
    let (mut fixture, secret) = (Fixture::new(), noise("secret", 300_001));
    let files = tar([file("a", "shifts the next"), file("secret", secret.clone())]);
    let disks = [false, true].map(|has_key| {
        if has_key {
            give_new_key(&mut fixture, "key");
        }
        let (sender, seen) = channel();
        let stream =
            Cursor::new(files.clone()).chain(ReportOpenFiles(fixture.path("scratch"), sender));
        let image = fixture.import_stream(stream, ImageConfig::default(), None).unwrap().image;
        let scratch = seen.recv().unwrap();
        assert!(scratch.len() > secret.len());
        assert_eq!(scratch.windows(16).any(|part| part == &secret[..16]), !has_key);
        fs::read(fixture.export(&image)).unwrap()
    });
    assert!(disks[0] == disks[1]);
}
