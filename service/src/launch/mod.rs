//! Starts VMs, by boot or by restore. A start that fails leaves no process, file or name.

mod boot;
mod boot_files;
mod disks;
mod instance;
mod network;
mod ready;
mod restore;
mod vmm;

use std::path::PathBuf;

pub(crate) use self::boot::run;
pub(crate) use self::restore::restore;

/// Finds a program that mvm runs. An ordinary user's `PATH` may lack the `sbin` folders.
pub fn find_tool(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    folders.map(|folder| folder.join(name)).find(|path| path.is_absolute() && path.is_file())
}
