//! Finds the files that one of this machine's programs needs, so that a guest can run a copy of it
//! at the same paths.

use std::path::{Component, Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use regex::Regex;

use crate::child::output_of;
use crate::wait::WaitLimit;

/// Prints Node's version, path and build settings. The settings matter because a distribution's
/// build reads some of Node's own modules from files that the settings name.
const NODE_INFO_SCRIPT: &str =
    "[process.version, process.execPath, JSON.stringify(process.config)].join('\\n')";

/// An installed program.
pub struct Program {
    pub version: String,
    pub executable: PathBuf,
    /// The executable, and the other files that it loads.
    pub files: Vec<PathBuf>,
}

impl Program {
    /// Describes `executable`, with the shared libraries that it and its `plugins` are linked to.
    pub fn new(
        version: &str,
        executable: PathBuf,
        plugins: &[&Path],
        wait_limit: &WaitLimit,
    ) -> Result<Self> {
        // `ldd` fails for a static program, which needs no libraries.
        let listing = output_of(Command::new("ldd").arg(&executable).args(plugins), wait_limit);
        wait_limit.start().check()?;
        let libraries = r"(?m)^\s*(?:\S+ => )?(/.*) \(0x";
        let mut files = existing_paths(libraries, &listing.unwrap_or_default())?;
        files.extend(Some(PathBuf::from("/etc/ld.so.cache")).filter(|path| path.exists()));
        files.push(executable.clone());
        files.sort();
        files.dedup();
        Ok(Self { version: version.to_owned(), executable, files })
    }

    /// Describes the `node` on the `PATH`.
    pub fn node(wait_limit: &WaitLimit) -> Result<Self> {
        let info = output_of(Command::new("node").args(["-p", NODE_INFO_SCRIPT]), wait_limit)?;
        let [version, executable, settings] = info.lines().collect::<Vec<_>>()[..] else {
            bail!("cannot make out what `node` says of itself");
        };
        let mut node =
            Self::new(version.trim_start_matches('v'), executable.into(), &[], wait_limit)?;
        node.files.extend(existing_paths(r#"NODE_SHARED_BUILTIN_\w+_PATH=([^"]+)"#, settings)?);
        Ok(node)
    }
}

/// Returns `path` relative to a guest's root. A `..` cannot lead out of the root.
pub fn within_root(path: &Path) -> PathBuf {
    let mut within = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => within.push(name),
            Component::ParentDir => drop(within.pop()),
            _ => {}
        }
    }
    within
}

/// Returns the paths that the one group of `pattern` finds in `text`, as far as they exist.
fn existing_paths(pattern: &str, text: &str) -> Result<Vec<PathBuf>> {
    let pattern = Regex::new(pattern)?;
    let found = pattern.captures_iter(text).map(|parts| PathBuf::from(parts.extract::<1>().1[0]));
    Ok(found.filter(|path| path.exists()).collect())
}
