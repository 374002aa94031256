//! Tests that only `.ci/long` runs. It makes the files that they need.

mod agent;
mod bench;
mod bench_apps;
mod bench_devices;
mod copies;
mod cycles;
mod debian;
mod disks;
mod fairness;
mod freezing;
mod go_sdk;
mod golden_devices;
mod identity;
pub(crate) mod installs;
mod kernel;
mod kubernetes;
pub(crate) mod machine;
mod nomad;
mod packages;
mod parity;
mod python;
mod released;
mod released_api;
mod router;
mod schemathesis;
pub(crate) mod systemd;
mod upgrade;

use std::path::PathBuf;

pub(crate) fn fixture(name: &str) -> PathBuf {
    let folder = std::env::var_os("MVM_FIXTURES").expect("run these tests with .ci/long");
    PathBuf::from(folder).join(name)
}

/// The folder with the programs of the last release.
pub(crate) fn released_programs() -> PathBuf {
    fixture("released/bin")
}
