//! A running machine on its way to an owner task.

use std::sync::Arc;

use mvm_api::Name;

use super::{Readiness, State, VmView};
use crate::pager::SharedCounters;
use crate::record::Record;
use crate::vmm::{KillOnDrop, VmmProcess};

/// A VMM that has loaded its guest, with all that belongs to it. It has no owner task: it has just been
/// started, or is moving from one VM to another. Dropping it kills the VMM and removes its folder.
pub(crate) struct Machine {
    pub vmm: VmmProcess,
    pub record: Record,
    pub counters: SharedCounters,
    pub cleanup: KillOnDrop,
}

/// A paused machine with which a VM that is asleep or has ended is to go on.
pub(crate) struct Continuation {
    pub machine: Machine,
    /// The VM as it was when the machine was made from its files.
    pub after: VmView,
    pub readiness: Readiness,
}

impl Machine {
    /// The view of a VM named `name` that has this machine. The machine lives on only if the guard is
    /// disarmed. `state` makes the VM's state from its process.
    pub fn into_view(
        self,
        name: Name,
        state: impl FnOnce(VmmProcess) -> State,
        readiness: Readiness,
    ) -> (VmView, KillOnDrop) {
        let Self { mut vmm, record, counters, cleanup } = self;
        vmm.name = name.clone();
        let (dir, record) = (vmm.dir().clone(), Arc::new(record));
        (VmView { name, state: state(vmm), readiness, record, dir, counters }, cleanup)
    }
}
