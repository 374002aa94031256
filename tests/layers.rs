//! The crates depend on each other in one direction, as `docs/design.md` draws them.

use std::collections::BTreeSet;
use std::process::Command;

use crate::support::run;

/// The packages that `package` is built from, down to `depth`. Those of its tests are left out.
fn dependencies(package: &str, depth: u32) -> BTreeSet<String> {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    command.args(["tree", "--offline", "--locked", "--edges", "no-dev", "--prefix", "none"]);
    let tree = run(command.args(["--package", package, "--depth", &depth.to_string()]));
    let mut names = tree.lines().filter_map(|line| line.split(' ').next());
    assert_eq!(names.next(), Some(package), "{tree}");
    names.map(str::to_owned).collect()
}

/// Fails if any name in `found` is `forbidden`. A pattern that ends in `*` is a prefix.
#[track_caller]
fn assert_lacks(found: &BTreeSet<String>, forbidden: &[&str]) {
    assert!(!found.is_empty(), "cargo listed no dependencies");
    let is_forbidden = |name: &str| {
        forbidden.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == *pattern,
        })
    };
    let offenders: Vec<_> = found.iter().filter(|name| is_forbidden(name)).collect();
    assert!(offenders.is_empty(), "the crate must not depend on {offenders:?}");
}

#[test]
fn each_layer_lacks_what_it_must_not_know() {
    let all = |package| dependencies(package, u32::MAX);
    let direct = |package| dependencies(package, 1);
    assert_lacks(&all("mvm-api"), &["mvm", "mvm-*"]);
    assert_lacks(&all("mvm-client"), &["aws-*", "kvm-*", "mvm-daemon", "mvm-store", "indicatif"]);
    assert_lacks(&all("mvm-runtime"), &["mvm-pools", "mvm-daemon", "axum", "prometheus-client"]);
    assert_lacks(&direct("mvm-pools"), &["mvm-vmm", "mvm-daemon"]);
    assert_lacks(&direct("mvm-daemon"), &["mvm-uffd-handler"]);
    assert_lacks(&all("mvm-router"), &["mvm-runtime", "mvm-pools", "mvm-store", "mvm-client"]);
    for client in ["mvm-e2b", "mvm-builder"] {
        assert_lacks(
            &all(client),
            &["mvm-daemon", "mvm-runtime", "mvm-pools", "mvm-store", "mvm-image"],
        );
    }
    assert_lacks(&all("mvm-crypto"), &["mvm-api", "mvm-store", "tokio"]);
    assert_lacks(&all("mvm-envd"), &["mvm-*"]);
    assert_lacks(&all("mvm-egress"), &["mvm-runtime", "mvm-vmm", "mvm-store"]);
    assert_lacks(&all("mvm-cache-server"), &["mvm-*"]);
    assert_lacks(&all("mvm-jailer"), &["mvm-*"]);
}
