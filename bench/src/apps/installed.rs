//! Finds this machine's copy of each application.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use regex::Regex;
use serde::Deserialize;

use super::args::App;
use crate::child::output_of;
use crate::programs::Program;
use crate::wait::WaitLimit;

const PYTHON_FILES: &str = include_str!("../../../fixtures/apps/python_files.py");
/// The first Redis that has `--enable-debug-command`.
const OLDEST_REDIS: u32 = 7;

/// An application as it is installed on this machine.
pub struct Installed {
    pub program: Program,
    /// More files to copy, each with its path here and its path in the guest.
    pub modules: Vec<(PathBuf, PathBuf)>,
    /// The settings that `init.sh` reads for this application alone.
    pub settings: Vec<(&'static str, String)>,
}

/// What `python_files.py` prints.
#[derive(Deserialize)]
struct PythonFiles {
    version: String,
    program: PathBuf,
    home: String,
    path: String,
    modules: Vec<(PathBuf, PathBuf)>,
}

impl Installed {
    /// Finds `app`. The error says what to install.
    pub fn find(app: App, wait_limit: &WaitLimit) -> Result<Self> {
        let plain = |program| Self { program, modules: Vec::new(), settings: Vec::new() };
        match app {
            App::Python => python(wait_limit).context("install python3-numpy"),
            App::Node => Program::node(wait_limit).map(plain).context("install nodejs"),
            App::Redis => {
                redis(wait_limit).map(plain).context("install redis-server or valkey-server")
            }
        }
    }
}

/// Describes the first `python3` on the `PATH` that has NumPy. A version manager's Python often
/// comes before the one for which the distribution installs NumPy.
fn python(wait_limit: &WaitLimit) -> Result<Installed> {
    let describe = |python: PathBuf| {
        let mut command = Command::new(python);
        // `-c` would import modules from the caller's folder.
        output_of(command.args(["-X", "utf8", "-c", PYTHON_FILES]).current_dir("/"), wait_limit)
    };
    let mut attempts = on_path("python3").map(describe);
    let first = attempts.next().context("there is no `python3` on the PATH")?;
    let json = first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))?;
    let PythonFiles { version, program, home, path, modules } =
        serde_json::from_str(&json).context("cannot make out what `python3` says of itself")?;
    let extensions = modules.iter().map(|(path, _)| path.as_path());
    let extensions: Vec<&Path> =
        extensions.filter(|path| path.extension().is_some_and(|it| it == "so")).collect();
    let program = Program::new(&version, program, &extensions, wait_limit)?;
    Ok(Installed { program, modules, settings: vec![("home", home), ("path", path)] })
}

fn redis(wait_limit: &WaitLimit) -> Result<Program> {
    let found = on_path("redis-server").chain(on_path("valkey-server")).next();
    let found = found.context("neither is on the PATH")?;
    let banner = output_of(Command::new(&found).arg("--version"), wait_limit)?;
    // The link is not resolved, since Debian's leads to a name that makes the program check a file.
    Program::new(&redis_version(&banner)?, found, &[], wait_limit)
}

/// Returns the version and the product in a server's `--version`, unless it is too old.
fn redis_version(banner: &str) -> Result<String> {
    let parts = Regex::new(r"^(\w+) .*?\bv=((\d+)\S*)")?.captures(banner);
    let (_, [product, version, major]) =
        parts.with_context(|| format!("cannot find a version in {banner:?}"))?.extract();
    ensure!(
        major.parse::<u32>()? >= OLDEST_REDIS,
        "{product} {version} is older than {OLDEST_REDIS}"
    );
    Ok(if product == "Redis" { version.to_owned() } else { format!("{version} ({product})") })
}

/// Returns each file called `name` in the absolute folders of the `PATH`.
fn on_path(name: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let folders = env::var_os("PATH").unwrap_or_default();
    let paths: Vec<_> = env::split_paths(&folders).map(|folder| folder.join(name)).collect();
    paths.into_iter().filter(|path| path.is_absolute() && path.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_named_and_an_old_one_is_refused() {
        let version = |banner| redis_version(banner).map_err(|error| error.to_string());
        assert_eq!(version("Redis server v=7.0.15 sha=0:0 bits=64").unwrap(), "7.0.15");
        assert_eq!(version("Valkey server v=10.1.0 sha=0:0").unwrap(), "10.1.0 (Valkey)");
        assert_eq!(version("Redis server v=6.0.16").unwrap_err(), "Redis 6.0.16 is older than 7");
        assert!(version("usage").unwrap_err().contains("\"usage\""));
    }
}
