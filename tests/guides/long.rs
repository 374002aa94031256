//! One test for each guide, with the stand-ins for its images and its bucket.
//!
//! The guides that use images run in the lab even where KVM can boot Linux. The lab has no network,
//! so no registry can be reached, and the guides' fixed ports are free there.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::LazyLock;

use super::shell::Shell;
use super::{Substitution, check_guide};
use crate::lasting::debian_store;
use crate::long::fixture;
use crate::long::installs::packages;
use crate::long::systemd::machine_with_systemd;
use crate::support::*;

const BUCKET: &str = "s3://bucket/prefix";

/// Returns `stand_ins`, followed by the flags that raise mvm's time limits for the slow lab.
fn with_lab_timeouts(stand_ins: impl IntoIterator<Item = Substitution>) -> Vec<Substitution> {
    let seconds = TIMEOUT.as_secs();
    let start = format!("--ready-timeout {seconds} --hook-timeout {seconds}");
    let flags = [
        ("mvm run ", start.clone()),
        ("mvm fork ", start.clone()),
        ("mvm pool take ", start.clone()),
        ("mvm snapshot restore ", start.clone()),
        ("mvm snapshot record ", format!("{start} --timeout {seconds}")),
        ("mvm service create ", format!("{start} --queue-timeout {seconds}")),
        ("mvm e2b ", format!("--ready-timeout {seconds}")),
        ("mvm console ", format!("--timeout {seconds}")),
    ];
    let timeouts = flags.map(|(command, flags)| (command, format!("{command}{flags} ")));
    stand_ins.into_iter().chain(timeouts).collect()
}

/// Copies the witness that the tests have built with the same script, instead of compiling it again.
fn prebuilt_witness() -> Substitution {
    ("fixtures/kernels/witness/build", format!("cp '{}'", witness()))
}

/// Replaces a small image from a registry with the tests' own BusyBox image.
fn busybox_for(reference: &'static str) -> Substitution {
    (reference, format!("'{}'", busybox_image()))
}

/// A store that holds Debian with Python as the image `python`. The import would be slow in the lab,
/// so call this once before entering the lab.
fn python_store() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        build("guides-python", |store| {
            let root = fixture("python.tar");
            let (root, store) = (root.display(), store.display());
            Host::new().ok(&format!("image import '{root}' python --store '{store}'"));
        })
    });
    &PATH
}

/// A host with the image `python`, and the substitution that makes a guide use that image.
fn host_with_python() -> (Host, Substitution) {
    let host = Host::for_images();
    run(Command::new("cp").arg("-r").arg(python_store()).arg(host.path("home/store")));
    (host, ("python:3.12-slim", "python".to_owned()))
}

#[test]
fn the_quick_start_works_as_shown() {
    python_store();
    in_lab(|| {
        let (host, python) = host_with_python();
        let substitutions = with_lab_timeouts([python, prebuilt_witness()]);
        check_guide("quick-start.md", &mut [("$", Shell::on(&host))], &substitutions);
    });
}

#[test]
fn the_python_function_guide_works_as_shown() {
    python_store();
    in_lab(|| {
        let (host, python) = host_with_python();
        let substitutions = with_lab_timeouts([python]);
        check_guide("python-function.md", &mut [("$", Shell::on(&host))], &substitutions);
    });
}

#[test]
fn the_sleeping_database_guide_works_as_shown() {
    debian_store();
    in_lab(|| {
        let host = Host::for_images();
        run(Command::new("cp").arg("-r").arg(debian_store()).arg(host.path("home/store")));
        let substitutions = with_lab_timeouts([("redis:7", "debian".to_owned())]);
        check_guide("sleeping-database.md", &mut [("$", Shell::on(&host))], &substitutions);
    });
}

#[test]
fn the_two_hosts_guide_works_as_shown() {
    in_lab(|| {
        let bucket = Bucket::new();
        let [a, b] = [(); 2].map(|()| {
            let mut host = Host::for_images();
            bucket.environment().into_iter().for_each(|(name, value)| host.set(name, value));
            // The guide sets this variable itself.
            host.unset("MVM_STORE");
            host
        });
        let substitutions =
            with_lab_timeouts([busybox_for("busybox:1.36"), (BUCKET, bucket.url.clone())]);
        let mut shells = [("a$", Shell::on(&a)), ("b$", Shell::on(&b))];
        check_guide("two-hosts.md", &mut shells, &substitutions);
    });
}

#[test]
fn the_ci_pools_guide_works_as_shown() {
    in_lab(|| {
        let host = Host::for_images();
        let substitutions = with_lab_timeouts([busybox_for("alpine:3.20")]);
        check_guide("ci-pools.md", &mut [("$", Shell::on(&host))], &substitutions);
    });
}

#[test]
fn the_sandboxes_guide_works_as_shown() {
    python_store();
    in_lab(|| {
        let (host, python) = host_with_python();
        let installed = format!("ln -s '{}' venv", fixture("e2b/venv").display());
        let sdk = ("python3 -m venv venv && venv/bin/pip install --quiet e2b", installed);
        check_guide(
            "sandboxes.md",
            &mut [("$", Shell::on(&host))],
            &with_lab_timeouts([python, sdk]),
        );
    });
}

#[test]
fn the_production_guide_works_as_shown() {
    packages();
    in_lab(|| {
        let machine = machine_with_systemd();
        symlink(witness(), machine.path("witness.elf")).unwrap();
        // The machine has its own network namespace, from which MinIO cannot be reached.
        let substitutions = with_lab_timeouts([(BUCKET, "/var/lib/mvm/store".to_owned())]);
        let shell = Shell::start(machine.shell("unset MVM_HOME; exec bash", &[]));
        check_guide("production.md", &mut [("#", shell)], &substitutions);
    });
}

#[test]
fn the_troubleshooting_guide_works_as_shown() {
    needs_kvm!();
    let host = Host::new();
    let home = ("/tmp/mvm-practice", host.path("home").display().to_string());
    check_guide("troubleshooting.md", &mut [("$", Shell::on(&host))], &[home, prebuilt_witness()]);
}
