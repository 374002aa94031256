use std::io::{self, Write};
use std::{env, fs, thread};

use mvm_api::ImageConfig;

use crate::tests::support::*;

/// Makes the test below import this many MiB and print its peak memory.
const SIZE: &str = "MVM_TEST_IMPORT_MIB";

/// Each import gets a process of its own, since the peak is counted for a whole process.
#[test]
fn memory_does_not_grow_with_an_images_data() {
    if let Ok(size) = env::var(SIZE) {
        return import(size.parse().unwrap());
    }
    let peak_kib = |size: &str| -> u64 {
        let output = run(this_test().env(SIZE, size));
        let (_, rest) = output.split_once("VmHWM:").unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    };
    let (small, large) = (peak_kib("1024"), peak_kib("4096"));
    println!("the peak is {small} KiB for 1 GiB, and {large} KiB for 4 GiB");
    assert!(large < small + (32 << 10));
}

/// No two pages are alike, so each is stored. They compress well, so that the store stays small.
fn import(mib: u64) {
    let (reader, mut writer) = io::pipe().unwrap();
    thread::spawn(move || {
        let (mut header, mut page) = (tar::Header::new_gnu(), [0; 4096]);
        header.set_path("large").unwrap();
        header.set_size(mib << 20);
        header.set_cksum();
        writer.write_all(header.as_bytes()).unwrap();
        let mut random = blake3::Hasher::new().finalize_xof();
        for _ in 0..mib * 256 {
            random.fill(&mut page[..256]);
            writer.write_all(&page).unwrap();
        }
        writer.write_all(&[0; 1024]).unwrap();
    });
    let imported = Fixture::new().import_stream(reader, ImageConfig::default(), None).unwrap();
    assert!(imported.stored_bytes > (mib << 20) / 16);
    let status = fs::read_to_string("/proc/self/status").unwrap();
    println!("{}", status.lines().find(|line| line.starts_with("VmHWM:")).unwrap());
}
