//! Finds the programs from other projects that the daemon runs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use regex::Regex;

use crate::error::{Error, Result};

/// The oldest release of passt that works, by its date. Older ones repeat data to a guest that has shut down its side of a TCP connection.
const OLDEST_PASST: u32 = 20250503;

/// The files of that name on the `PATH`, in the `sbin` folders that an ordinary user's `PATH` may lack,
/// and in the folder that `mvm setup` fills.
fn candidates(name: &str) -> impl Iterator<Item = PathBuf> {
    let mut folders: Vec<PathBuf> =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    folders.extend(["/usr/sbin", "/sbin"].map(PathBuf::from));
    folders.extend(mvm_linux::data_folder().map(|data| data.join("tools")));
    folders
        .into_iter()
        .map(move |folder| folder.join(name))
        .filter(|path| path.is_absolute() && path.is_file())
}

pub fn find_mke2fs() -> Result<PathBuf> {
    candidates("mke2fs").next().ok_or(Error::NoTool("mke2fs, from e2fsprogs,"))
}

/// Finds a passt that is recent enough. This blocks while it asks each candidate for its version.
pub fn find_passt() -> Result<PathBuf> {
    let is_recent = |path: &PathBuf| {
        let output = Command::new(path).arg("--version").output();
        output.is_ok_and(|output| {
            release_date(&String::from_utf8_lossy(&output.stdout)) >= Some(OLDEST_PASST)
        })
    };
    candidates("passt").find(is_recent).ok_or(Error::NoTool("a passt from May 2025 or later"))
}

fn release_date(version: &str) -> Option<u32> {
    let date = Regex::new(r"20\d\d_?\d\d_?\d\d").ok()?.find(version.lines().next()?)?;
    date.as_str().replace('_', "").parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_read_as_each_packager_writes_it() {
        assert_eq!(release_date("passt 2025_06_11.0293c6f\n"), Some(20250611));
        assert_eq!(release_date("passt 0.0~git20230309.7c7625d-1\n"), Some(20230309));
        assert_eq!(release_date("passt unknown version\nCopyright 20250611"), None);
    }
}
