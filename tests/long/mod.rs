//! Tests that only `.ci/long` runs. It makes the files that they need.

mod agent;
mod bench;
mod bench_apps;
mod bench_devices;
mod builds;
mod copies;
mod cycles;
mod debian;
mod disks;
mod e2b;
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
mod registry;
mod released;
mod released_api;
mod router;
mod schemathesis;
pub(crate) mod systemd;
mod upgrade;

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Host, build, run};

pub(crate) fn fixture(name: &str) -> PathBuf {
    let folder = std::env::var_os("MVM_FIXTURES").expect("run these tests with .ci/long");
    PathBuf::from(folder).join(name)
}

/// The folder with the programs of the last release.
pub(crate) fn released_programs() -> PathBuf {
    fixture("released/bin")
}

/// A store that holds Debian with IPython and curl as the image `sandbox`, and the image that runs builds.
/// The imports would be slow in the lab, so call this once before entering the lab.
pub(crate) fn sandbox_store() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        build("sandbox-store", |store| {
            for (name, source) in
                [("sandbox", fixture("sandbox.tar")), ("builder", builder_image())]
            {
                let (source, store) = (source.display(), store.display());
                Host::new().ok(&format!("image import '{source}' {name} --store '{store}'"));
            }
        })
    });
    &PATH
}

fn builder_image() -> PathBuf {
    fixture("../builder")
}

/// A host with a copy of [`sandbox_store`], which can build.
pub(crate) fn sandbox_host() -> Host {
    let mut host = Host::for_images();
    run(Command::new("cp").arg("-r").arg(sandbox_store()).arg(host.path("home/store")));
    host.set("XDG_DATA_HOME", fixture("../.."));
    host
}
