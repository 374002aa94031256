//! A VM: its states, the task that owns it, the handle that others use, and the registry of names.

mod capture_lock;
mod command;
mod handle;
mod info;
mod machine;
mod notice;
mod owner;
mod registry;
mod state;
mod transition_lock;
mod update;

pub(crate) use self::capture_lock::CaptureLock;
pub(crate) use self::command::FallAsleep;
pub use self::handle::Vm;
pub use self::info::disk_infos;
pub(crate) use self::machine::{Continuation, Machine};
pub(crate) use self::notice::Notice;
pub use self::notice::Notices;
pub(crate) use self::owner::spawn_owner;
pub(crate) use self::registry::{Place, Reservation};
pub use self::registry::{Registry, VmFolders};
pub use self::state::VmView;
pub(crate) use self::state::{PauseReason, Readiness, State};
pub(crate) use self::update::apply_limits;

/// The exit reasons of a VM that was stopped, and of one that was rolled back.
const STOPPED: &str = "it was stopped";
const REPLACED: &str = "it was replaced";
/// The exit reason of a process whose VM has gone to sleep, and so has not ended.
pub(crate) const ASLEEP: &str = "it was put to sleep";
