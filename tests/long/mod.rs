//! The tests of `.ci/long`, which makes the files that they need.

mod bench;
mod go_sdk;
mod kernel;
mod python;

use std::path::PathBuf;

fn fixture(name: &str) -> PathBuf {
    let folder = std::env::var_os("MVM_FIXTURES").expect("run these tests with .ci/long");
    PathBuf::from(folder).join(name)
}
