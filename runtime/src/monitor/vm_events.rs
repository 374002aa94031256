//! Derives the events of a named VM from the views that its owner publishes.

use std::collections::BTreeMap;

use mvm_api::{EventAction, EventSubject};

use super::Events;
use crate::vm::{State, VmView};

impl Events {
    /// Adds an event about a VM, with the VM's labels, what it came from, and `details`.
    pub fn emit_vm(&self, action: EventAction, vm: &VmView, details: &[(&str, String)]) {
        let source = &vm.record.source;
        let origins = [
            ("image", source.image.as_ref()),
            ("snapshot", source.origin.as_ref().map(|origin| &origin.snapshot)),
            ("forked_from", source.forked_from.as_ref()),
            ("service", vm.record.managed_by.as_ref()),
        ];
        let origins = origins.into_iter().filter_map(|(key, name)| Some((key, name?.to_string())));
        let attributes = origins.chain(details.iter().cloned());
        let attributes: BTreeMap<_, _> =
            attributes.map(|(key, value)| (key.to_owned(), value)).collect();
        self.emit(
            EventSubject::Vm,
            action,
            &vm.name,
            vm.record.instance.labels.clone(),
            attributes,
        );
    }

    /// Call it when a VM is listed. An adopted VM is in another state, and is not new.
    pub(crate) fn note_listed(&self, vm: &VmView) {
        if matches!(vm.state, State::Running(_)) {
            self.emit_vm(EventAction::Create, vm, &[]);
            self.emit_vm(EventAction::Start, vm, &[]);
        }
    }

    /// Call it for each view that a VM's owner publishes, with the view before it.
    pub(crate) fn note_change(&self, old: &VmView, new: &VmView) {
        let is_known = |vm: &VmView| !matches!(vm.state, State::Unknown(_));
        let is_paused = |vm: &VmView| vm.state.pause_reason().is_some();
        match (old.state.vmm(), new.state.vmm()) {
            (Some(_), None) if new.is_asleep() => self.emit_vm(EventAction::Sleep, new, &[]),
            (was, None) if was.is_some() || old.is_asleep() => {
                if let Some(exit) = new.exit() {
                    let details = [("exit_code", exit.code().to_string()), ("reason", exit.reason)];
                    self.emit_vm(EventAction::Die, new, &details);
                }
            }
            // A rollback's machine has another time of creation.
            (None, Some(_)) if old.record.created == new.record.created => {
                let action = if old.is_asleep() { EventAction::Wake } else { EventAction::Start };
                self.emit_vm(action, new, &[]);
            }
            (Some(was), Some(is))
                if was == is
                    && is_known(old)
                    && is_known(new)
                    && is_paused(old) != is_paused(new) =>
            {
                let action = if is_paused(new) { EventAction::Pause } else { EventAction::Unpause };
                self.emit_vm(action, new, &[]);
            }
            _ => {}
        }
    }
}
