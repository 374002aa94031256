mod erofs;
mod fixture;
mod layout;
mod listing;
mod tar;

use std::process::Command;
use std::{env, thread};

pub use self::fixture::{Fixture, assert_fails};
pub use self::layout::{Compression, Layout, config, for_platform};
pub use self::listing::{Listing, Node, assert_same, list_folder, names};
pub use self::tar::{Entry, MTIME, file, folder, hard_link, special, symlink, tar};

pub const MIB: usize = 1 << 20;

/// Bytes that do not compress.
pub fn noise(seed: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Numbers that are the same in each run.
pub struct SeededRng(blake3::OutputReader);

impl SeededRng {
    pub fn new(seed: &str) -> Self {
        Self(blake3::Hasher::new().update(seed.as_bytes()).finalize_xof())
    }

    pub fn below(&mut self, limit: usize) -> usize {
        let mut bytes = [0; 8];
        self.0.fill(&mut bytes);
        usize::from_le_bytes(bytes) % limit
    }
}

/// Runs the calling test again, in a process of its own.
pub fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command
}

/// Runs a program that must succeed, and returns its output.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{command:?} failed: {out}{errors}");
    out.into_owned()
}
