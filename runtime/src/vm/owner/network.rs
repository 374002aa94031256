//! The owner's part in a VM's outbound network: the task that keeps it up, and changes of its rules.

use std::sync::Arc;

use mvm_api::{EventAction, Instance, Net, UpdateOutbound};
use mvm_egress::{Filter, Refusal, Rule, Rules};
use tokio::net::UnixStream;
use tokio::task::AbortHandle;

use super::Owner;
use crate::error::{Error, Result};
use crate::network::{self, filtered};
use crate::vm::VmView;
use crate::vmm::VmmProcess;

/// What carries the outbound traffic of the VM's current process.
pub(super) enum Outbound {
    /// The VMM is linked to passt, and filters by address. The task restarts passt.
    Direct(AbortHandle),
    Filtered(Filter),
}

impl Owner {
    /// Starts the task for the current process's outbound network, if it has one.
    pub(super) fn start_outbound(&mut self) {
        // The rules were checked before they were recorded.
        let rules = Rules::of(&self.vm.record.instance).ok().flatten();
        self.outbound = self.vm.state.vmm().cloned().zip(rules).map(|(vmm, rules)| {
            if rules.need_filter() {
                return self.start_filter(vmm, rules, None);
            }
            Outbound::Direct(
                self.process_tasks.spawn(network::keep_outbound_up(vmm, rules.ranges())),
            )
        });
    }

    /// Puts checked rules into force, before they are recorded. A daemon that dies in between leaves a
    /// closed link, which the next one replaces by the record's rules.
    pub(super) async fn enforce(&mut self, rules: Rules) -> Result<()> {
        let Some(vmm) = self.vm.state.vmm().cloned() else { return Ok(()) };
        match &self.outbound {
            Some(Outbound::Filtered(filter)) => filter.set_rules(rules),
            // The VMM's own rules are fixed for the life of a link.
            Some(Outbound::Direct(task)) => {
                task.abort();
                let link = filtered::attach(&vmm).await.inspect_err(|_| self.start_outbound())?;
                self.outbound = Some(self.start_filter(vmm, rules, Some(link)));
            }
            None => {}
        }
        Ok(())
    }

    fn start_filter(
        &mut self,
        vmm: VmmProcess,
        rules: Rules,
        link: Option<UnixStream>,
    ) -> Outbound {
        let (events, views) = (self.place.events().cloned(), self.views.subscribe());
        let report = move |Refusal { reason, destination }| {
            let details = [("reason", reason.to_string()), ("destination", destination)];
            events.iter().for_each(|it| it.emit_vm(EventAction::Refuse, &views.borrow(), &details));
        };
        let authority = Arc::clone(self.place.authority());
        let filter = Filter::new(network::GUEST_NETWORK, rules, authority, report);
        self.process_tasks.spawn(filtered::keep_filter_up(vmm, filter.clone(), link));
        Outbound::Filtered(filter)
    }
}

/// Returns the settings that `vm` has after `update`, and their rules.
pub(in crate::vm) fn updated(vm: &VmView, update: &UpdateOutbound) -> Result<(Instance, Rules)> {
    let (old, name) = (&vm.record.instance, &vm.name);
    let Some(old_rules) = network::rules(old)? else {
        return Err(Error::Invalid(format!(
            "the VM {name} has no outbound access to change; start it with --net restricted or --net out"
        )));
    };
    let UpdateOutbound { net, allow, deny, secrets } = update;
    // The mode is always recorded, so that removing the last domain does not open the internet.
    let is_restricting = |text: &String| text.parse().is_ok_and(|it: Rule| it.implies_restricted());
    let implied = allow.iter().flatten().any(is_restricting).then_some(Net::Restricted);
    let new = Instance {
        net: Some(net.or(implied).unwrap_or(old_rules.net())),
        allow: allow.as_ref().unwrap_or(&old.allow).clone(),
        deny: deny.as_ref().unwrap_or(&old.deny).clone(),
        secrets: secrets.as_ref().unwrap_or(&old.secrets).clone(),
        ..old.clone()
    };
    let rules = network::rules(&new)?.ok_or_else(|| {
        Error::Invalid("to close a VM's network, give --net restricted and --allow none".to_owned())
    })?;
    network::check_guest(&new, vm.has_agent())?;
    network::check_agent(name, &new, vm.record.agent_revision)?;
    Ok((new, rules))
}
