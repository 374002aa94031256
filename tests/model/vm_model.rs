//! What the API promises about one VM name.
//!
//! A start takes two steps: it reserves the name, and then publishes the VM or frees the name. A stop
//! and a replace are atomic. A call that overlaps a stop, a replace or a VMM's death may fail without
//! effect. Any other failure needs an injected fault during the call to explain it.

use mvm_api::ErrorCode::{
    HostFailed, NameTaken, NotFound, PortUnavailable, StartFailed, VmBooting, VmEnded,
};
use mvm_api::VmState;

use super::history::{Call, History, Name, Op, Reply, VmView};
use super::journal::{Event, Span};
use super::search::{Model, Phase};

/// The daemon shows a VM as stalled when its VMM or the page handler is slow to answer, which a
/// loaded machine can cause. It waits at least this many nanoseconds first.
const STALL_THRESHOLD: u128 = 1_000_000_000;

/// The state of a name.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Slot {
    #[default]
    Free,
    /// Starts get `name_taken`, and lookups get `not_found`.
    Reserved,
    Listed(Vm),
}

/// A listed VM. A field is `None` while the history does not determine it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Vm {
    /// The call that started this VM or put it in another's place, which also identifies the VM.
    start: Span,
    /// When the start began that took the name. Replacements inherit it.
    named_since: u128,
    pid: Option<u32>,
    is_paused: Option<bool>,
    ttl_days: u64,
    /// Whether a take started it. Such a VM may be seen paused until the take returns.
    is_taken: bool,
    /// Whether the daemon may have killed its VMM: its start failed or was lost, or a stop was lost.
    may_be_killed: bool,
}

impl Vm {
    /// The VM that `call` starts.
    fn started_by(call: &Call) -> Self {
        let pid = match call.reply {
            Reply::Started { pid, .. } => Some(pid),
            _ => None,
        };
        Self {
            start: call.span,
            named_since: call.span.began,
            pid,
            is_paused: Some(false),
            ttl_days: 0,
            is_taken: matches!(call.op, Op::Take { .. }),
            may_be_killed: pid.is_none(),
        }
    }
}

impl Slot {
    fn vm(self) -> Option<Vm> {
        match self {
            Self::Listed(vm) => Some(vm),
            _ => None,
        }
    }
}

type Steps = Vec<(Slot, Phase)>;

/// Lists the steps whose conditions hold.
fn allowed<const N: usize>(steps: [(bool, Slot, Phase); N]) -> Steps {
    steps.into_iter().filter(|step| step.0).map(|(_, slot, phase)| (slot, phase)).collect()
}

pub struct VmModel<'a> {
    pub name: Name,
    pub history: &'a History,
    /// Whether the restored VMs have an agent and a published port.
    pub has_agent: bool,
}

impl Model for VmModel<'_> {
    type State = Slot;

    fn concerns(&self, call: &Call) -> bool {
        call.op == Op::List || call.op.vm() == Some(self.name) || call.op.is_fork_of(self.name)
    }

    fn steps(&self, slot: Slot, call: &Call, phase: Phase) -> Steps {
        let mut steps = match call.op {
            op if op.is_fork_of(self.name) => self.fork_parent(slot, call),
            Op::Replace(_) => self.replace(slot, call),
            Op::Stop(_) => Self::stop(slot, call),
            Op::Pause(_) | Op::Resume(_) | Op::SetTtl(..) => self.change(slot, call, phase),
            Op::Inspect(_) | Op::List => self.inspect(slot, call),
            _ => self.start(slot, call, phase),
        };
        if call.is_lost() && phase == Phase::Pending {
            steps.push((slot, Phase::Done));
        }
        steps
    }
}

impl VmModel<'_> {
    /// A boot, a restore, a take, or the child's side of a fork.
    fn start(&self, slot: Slot, call: &Call, phase: Phase) -> Steps {
        let (is_fork, is_take) =
            (matches!(call.op, Op::Fork { .. }), matches!(call.op, Op::Take { .. }));
        let is_success = matches!(call.reply, Reply::Started { .. });
        let has_fault = self.history.has_fault_during(call);
        // The models of the parent and of the pool judge the failures that come from those.
        let may_give_up = match call.code() {
            Some(NotFound) => is_fork || is_take,
            Some(VmBooting) => is_fork,
            Some(VmEnded) => is_fork || has_fault,
            Some(StartFailed | HostFailed) => has_fault,
            _ => call.is_lost(),
        };
        // A take that meets a pooled VM that has died goes on to the next.
        let mut deaths = self.history.entries(Event::Died);
        let may_retry = is_take && deaths.any(|death| death.span.began <= call.span.ended);
        let vm = Vm::started_by(call);
        let failing = Vm { pid: None, may_be_killed: true, ..vm };
        match phase {
            Phase::Pending => allowed([
                (slot == Slot::Free, Slot::Reserved, Phase::Reserved),
                (slot != Slot::Free && call.code() == Some(NameTaken), slot, Phase::Done),
                (may_give_up, slot, Phase::Done),
            ]),
            Phase::Reserved => allowed([
                (is_success, Slot::Listed(vm), Phase::Done),
                (!is_success || may_retry, Slot::Listed(failing), Phase::Published),
                (may_give_up, Slot::Free, Phase::Done),
                (may_retry, Slot::Free, Phase::Pending),
            ]),
            _ if slot.vm().is_some_and(|listed| listed.start == call.span) => allowed([
                (may_give_up || may_retry, Slot::Reserved, Phase::Reserved),
                (call.is_lost(), slot, Phase::Done),
            ]),
            // Another call has stopped or replaced the VM before its start returned.
            _ => allowed([
                (matches!(call.code(), Some(StartFailed | VmEnded)), slot, Phase::Done),
                (may_give_up, slot, Phase::Done),
                (may_retry, slot, Phase::Pending),
            ]),
        }
    }

    fn stop(slot: Slot, call: &Call) -> Steps {
        let Some(vm) = slot.vm() else {
            return allowed([(call.code() == Some(NotFound), slot, Phase::Done)]);
        };
        allowed([
            (call.code().is_none(), Slot::Free, Phase::Done),
            // The daemon may have died after it killed the VMM, and before it removed the folder.
            (call.is_lost(), Slot::Listed(Vm { may_be_killed: true, ..vm }), Phase::Done),
        ])
    }

    fn replace(&self, slot: Slot, call: &Call) -> Steps {
        let Some(old) = slot.vm() else {
            return allowed([(call.code() == Some(NotFound), slot, Phase::Done)]);
        };
        let (is_stopped, has_fault) =
            (self.is_beside_stop_of(self.name, call), self.history.has_fault_during(call));
        let is_starting = old.start.overlaps(call.span);
        let may_fail = match call.code() {
            Some(NotFound) => is_stopped,
            Some(VmEnded) => is_stopped || has_fault || is_starting && old.may_be_killed,
            Some(VmBooting) => is_starting,
            Some(StartFailed | HostFailed) => has_fault,
            // A VMM that has ended cannot pass its listener on, and another may have the port by now.
            Some(PortUnavailable) => self.has_agent && self.may_have_ended(old, call),
            _ => false,
        };
        let new =
            Vm { named_since: old.named_since, ttl_days: old.ttl_days, ..Vm::started_by(call) };
        // The daemon chooses the VM to replace before it loads the new VMM. A VM whose start began
        // after that load only has the same name.
        let loaded = new.pid.and_then(|pid| self.history.time_of(Event::Loaded, pid));
        let is_same_vm = loaded.is_none_or(|loaded| old.named_since <= loaded.ended);
        allowed([
            (may_fail, slot, Phase::Done),
            (call.code().is_none() && is_same_vm, Slot::Listed(new), Phase::Done),
        ])
    }

    /// A pause, a resume or a new time to live. The reply describes the VM a moment after the change.
    fn change(&self, slot: Slot, call: &Call, phase: Phase) -> Steps {
        if let (Phase::Applied(pid), Reply::Vm(view)) = (phase, &call.reply) {
            let has_gone = pid.is_none_or(|pid| pid == view.pid)
                && slot.vm().is_none_or(|vm| vm.pid != Some(view.pid));
            let mut steps = self.observe(slot, view, call);
            steps.extend(has_gone.then_some((slot, Phase::Done)));
            return steps;
        }
        let Some(vm) = slot.vm().filter(|_| call.code().is_none()) else {
            return self.failure(slot, call);
        };
        let changed = match call.op {
            Op::SetTtl(_, days) => Vm { ttl_days: days, ..vm },
            _ if self.is_dead_before(vm, call) => return Vec::new(),
            op => Vm { is_paused: Some(matches!(op, Op::Pause(_))), ..vm },
        };
        let next = if call.is_lost() { Phase::Done } else { Phase::Applied(vm.pid) };
        vec![(Slot::Listed(changed), next)]
    }

    fn inspect(&self, slot: Slot, call: &Call) -> Steps {
        match &call.reply {
            Reply::Vm(view) => self.observe(slot, view, call),
            Reply::Vms(views) => match views.iter().find(|view| view.name == self.name) {
                Some(view) => self.observe(slot, view, call),
                None => allowed([(slot.vm().is_none(), slot, Phase::Done)]),
            },
            _ if call.op == Op::List => Vec::new(),
            _ => self.failure(slot, call),
        }
    }

    /// The parent's side of a fork.
    fn fork_parent(&self, slot: Slot, call: &Call) -> Steps {
        let has_fault = self.history.has_fault_during(call);
        let is_child_stopped = call.op.vm().is_some_and(|it| self.is_beside_stop_of(it, call));
        let is_possible = match call.code() {
            None => slot.vm().is_some_and(|vm| !self.is_dead_before(vm, call)),
            // The model of the child's name judges these.
            Some(NameTaken | StartFailed) => true,
            Some(VmEnded) if has_fault || is_child_stopped => true,
            Some(VmBooting) => slot.vm().is_some_and(|vm| vm.start.overlaps(call.span)),
            Some(_) => !self.failure(slot, call).is_empty(),
        };
        // A paused guest with an agent is resumed for a fork, and a crash can leave it running.
        let may_stay_awake = self.has_agent && (has_fault || call.is_lost());
        let after = match slot.vm() {
            Some(vm) if may_stay_awake && vm.is_paused == Some(true) => {
                Slot::Listed(Vm { is_paused: None, ..vm })
            }
            _ => slot,
        };
        allowed([(is_possible, after, Phase::Done)])
    }

    /// A call on an existing VM that has failed, and so has no effect.
    fn failure(&self, slot: Slot, call: &Call) -> Steps {
        let is_explained = match (call.code(), slot.vm()) {
            (Some(NotFound), None) => true,
            (Some(NotFound), Some(vm)) => {
                let death = self.death(vm);
                self.is_beside_removal(call) || death.is_some_and(|it| it.overlaps(call.span))
            }
            (Some(VmEnded), Some(vm)) => self.may_have_ended(vm, call),
            (Some(HostFailed), Some(_)) => self.history.has_fault_during(call),
            _ => false,
        };
        allowed([(is_explained, slot, Phase::Done)])
    }

    /// A step that reads `view` from the listed VM. It also learns a pid that was not known.
    fn observe(&self, slot: Slot, view: &VmView, call: &Call) -> Steps {
        let Some(vm) = slot.vm().filter(|vm| vm.pid.is_none_or(|pid| pid == view.pid)) else {
            return Vec::new();
        };
        let vm = Vm { pid: Some(view.pid), ..vm };
        let is_forked = self.history.any_beside(call, |other| other.op.is_fork_of(self.name));
        let is_state_possible = match view.state {
            VmState::Failed => self.may_have_ended(vm, call),
            VmState::Stalled => is_forked || call.span.ended - call.span.began >= STALL_THRESHOLD,
            VmState::Exited | VmState::Asleep => false,
            _ if self.is_dead_before(vm, call) => false,
            VmState::Running => vm.is_paused != Some(true) || self.has_agent && is_forked,
            VmState::Paused => {
                vm.is_paused != Some(false) || vm.is_taken && vm.start.overlaps(call.span)
            }
        };
        let is_ttl_right = vm.ttl_days == view.ttl_days;
        allowed([(is_state_possible && is_ttl_right, Slot::Listed(vm), Phase::Done)])
    }

    /// When an injected fault or the test ended the VM's VMM.
    fn death(&self, vm: Vm) -> Option<Span> {
        self.history.time_of(Event::Died, vm.pid?)
    }

    fn is_dead_before(&self, vm: Vm, call: &Call) -> bool {
        self.death(vm).is_some_and(|death| death.ended < call.span.began)
    }

    /// Whether `call` may find that the VM's VMM has ended.
    fn may_have_ended(&self, vm: Vm, call: &Call) -> bool {
        vm.may_be_killed
            || self.death(vm).is_some_and(|death| death.began <= call.span.ended)
            || self.is_beside_removal(call)
    }

    fn is_beside_stop_of(&self, name: Name, call: &Call) -> bool {
        self.history.any_beside(call, |other| other.op == Op::Stop(name) && other.code().is_none())
    }

    /// Whether `call` overlaps a stop or a replace of this name that did not fail.
    fn is_beside_removal(&self, call: &Call) -> bool {
        let removals = [Op::Stop(self.name), Op::Replace(self.name)];
        self.history
            .any_beside(call, |other| removals.contains(&other.op) && other.code().is_none())
    }
}
