//! One VMM process and its folder: how it is spawned, reached and ended.

mod demand;
mod dir;
mod new_vmm;
mod process;
mod spares;
#[cfg(test)]
mod tests;

pub(crate) use self::demand::{BURST_MEMORY, Demand, wait_for_idle_core};
pub(crate) use self::dir::{Marker, VmDir, random_name};
pub(crate) use self::new_vmm::NewVmm;
pub(crate) use self::process::{KillOnDrop, VmmProcess};
pub use self::spares::Spares;
