//! Starts VMs, by boot, restore or fork. A start that fails leaves no process, file or name.

mod boot;
mod boot_files;
mod clones;
mod disks;
mod fork;
mod instance;
mod network;
mod new_vmm;
mod outbound;
mod passt;
mod pooled;
mod ports;
mod ready;
mod record;
pub(crate) mod remote;
mod replace;
mod restore;
mod spares;
mod vmm;

pub(crate) use self::boot::run;
pub(crate) use self::disks::overlays;
pub(crate) use self::fork::fork;
pub(crate) use self::network::adopt as adopt_network;
pub(crate) use self::pooled::{Claim, Pinned, Recipe, stand_by};
pub(crate) use self::record::record;
pub(crate) use self::restore::restore;
pub(crate) use self::spares::Spares;
