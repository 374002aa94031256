//! The ways to install mvm on a `Machine`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::machine::Machine;
use crate::support::*;

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

pub fn target() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

pub fn programs() -> &'static Path {
    Path::new(MVM).parent().unwrap()
}

/// A folder with the packages of the programs under test.
pub fn packages() -> &'static str {
    static FOLDER: LazyLock<String> = LazyLock::new(|| {
        build("packages", |out| {
            let mut package = Command::new(checkout().join("scripts/package"));
            run(package.arg("--programs").arg(programs()).arg("--out").arg(out));
        })
    });
    &FOLDER
}

impl Machine {
    pub fn install_deb(&self) {
        // The trigger of man-db would index every page of the system.
        self.run(r#"dpkg --no-triggers -i "$1"/mvm_*_amd64.deb"#, &[&packages()]);
    }

    pub fn install_tarball(&self) {
        self.run(r#"tar -xf "$1"/mvm-*.tar.gz -C /usr/local --strip-components 1"#, &[&packages()]);
    }

    /// Builds `HEAD` of this checkout, with the dependencies as the tests' own build left them.
    pub fn install_from_git(&self) {
        let commit = run(Command::new("git").arg("-C").arg(checkout()).args(["rev-parse", "HEAD"]));
        let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
        let cargo_home = cargo_home.unwrap_or_else(|| env::home_dir().unwrap().join(".cargo"));
        self.overlay(&cargo_home);
        self.overlay(target());
        let install = |package: &str| {
            let mut cargo = self.enter("cargo");
            let url = format!("file://{}", checkout().display());
            cargo.args(["install", "--locked", "--git", &url, "--rev", commit.trim(), package]);
            cargo.args(["--root", "/usr/local", "--profile", "lab", "--target-dir"]).arg(target());
            cargo
        };
        // Offline, Cargo would not clone even from a folder. This clones, and needs no registry.
        let cloned = install("none-such").output().unwrap();
        assert_has(&String::from_utf8_lossy(&cloned.stderr), "could not find `none-such`");
        // The tests' build has that feature, and without it all that uses Tokio is built again.
        run(install("mvm").args(["--offline", "--features", "tokio/test-util"]));
        self.hide(&cargo_home.join("git"));
    }
}
