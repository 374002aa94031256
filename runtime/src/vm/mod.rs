//! A VM: its states, the task that owns it, the handle that others use, and the registry of names.

mod capture_lock;
mod command;
mod handle;
mod info;
mod machine;
mod owner;
mod registry;
mod state;
mod update;

use self::capture_lock::CaptureLock;
pub use self::handle::Vm;
pub use self::info::disk_infos;
pub(crate) use self::machine::Machine;
pub(crate) use self::owner::spawn_owner;
pub(crate) use self::registry::{Place, Reservation};
pub use self::registry::{Registry, VmFolders};
pub use self::state::VmView;
pub(crate) use self::state::{PauseReason, Readiness, State};
pub(crate) use self::update::apply_limits;

/// The exit reasons of a VM that was stopped, and of one that was rolled back.
const STOPPED: &str = "it was stopped";
const REPLACED: &str = "it was replaced";
