//! Starts VMs, by boot or by restore. A start that fails leaves no process, file or name.

mod boot;
mod boot_files;
mod disks;
mod instance;
mod network;
mod ready;
mod restore;
mod vmm;

pub(crate) use self::boot::run;
pub(crate) use self::restore::restore;
