//! The record of one run: each call with its reply and its time, and what happened to the fake VMMs.

use std::fmt;

use mvm_api::{ErrorBody, ErrorCode, VmState};

use super::journal::{Entry, Event, Span};

/// The name of a VM, a pool or a snapshot. A schedule draws them from short fixed lists.
pub type Name = &'static str;

/// A call to the daemon's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Boot(Name),
    Restore(Name),
    /// A restore that takes the place of the VM with this name.
    Replace(Name),
    Fork {
        parent: Name,
        child: Name,
    },
    Take {
        pool: Name,
        vm: Name,
    },
    Stop(Name),
    Pause(Name),
    Resume(Name),
    /// Sets the time to live, in days so that it never runs out. 0 lifts the limit.
    SetTtl(Name, u64),
    Inspect(Name),
    List,
    CreatePool {
        pool: Name,
        snapshot: Name,
        size: u32,
    },
    UpdatePool {
        pool: Name,
        snapshot: Option<Name>,
        size: Option<u32>,
    },
    RemovePool(Name),
    InspectPool(Name),
}

impl Op {
    /// The VM that the call starts or acts on. For a fork, that is the child.
    pub fn vm(self) -> Option<Name> {
        match self {
            Self::Boot(vm)
            | Self::Restore(vm)
            | Self::Replace(vm)
            | Self::Fork { child: vm, .. }
            | Self::Take { vm, .. }
            | Self::Stop(vm)
            | Self::Pause(vm)
            | Self::Resume(vm)
            | Self::SetTtl(vm, _)
            | Self::Inspect(vm) => Some(vm),
            _ => None,
        }
    }

    /// The pool that the call acts on.
    pub fn pool(self) -> Option<Name> {
        match self {
            Self::Take { pool, .. }
            | Self::CreatePool { pool, .. }
            | Self::UpdatePool { pool, .. }
            | Self::RemovePool(pool)
            | Self::InspectPool(pool) => Some(pool),
            _ => None,
        }
    }

    pub fn is_fork_of(self, name: Name) -> bool {
        matches!(self, Self::Fork { parent, .. } if parent == name)
    }
}

/// The part of a `VmInfo` that the model predicts.
#[derive(Debug)]
pub struct VmView {
    pub name: String,
    pub pid: u32,
    pub state: VmState,
    /// 0 for a VM without a time to live.
    pub ttl_days: u64,
}

/// The part of a reply that the model checks.
#[derive(Debug)]
pub enum Reply {
    Started {
        pid: u32,
        from_pool: bool,
    },
    Vm(VmView),
    Vms(Vec<VmView>),
    Pool {
        snapshot: String,
        size: u32,
    },
    /// A success whose body is not checked.
    Done,
    Failed(ErrorBody),
    /// The daemon was killed before it answered, so the call may or may not have taken effect.
    Lost,
}

#[derive(Debug)]
pub struct Call {
    pub op: Op,
    pub reply: Reply,
    /// From the request to the reply. A lost call lasts until the next daemon answers.
    pub span: Span,
}

impl Call {
    pub fn code(&self) -> Option<ErrorCode> {
        match &self.reply {
            Reply::Failed(error) => Some(error.code),
            _ => None,
        }
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.reply, Reply::Lost)
    }

    /// Each VM that the reply shows, by name and pid.
    pub fn vms_shown(&self) -> Vec<(&str, u32)> {
        match &self.reply {
            Reply::Started { pid, .. } => Vec::from_iter(self.op.vm().map(|name| (name, *pid))),
            Reply::Vm(view) => vec![(view.name.as_str(), view.pid)],
            Reply::Vms(views) => views.iter().map(|view| (view.name.as_str(), view.pid)).collect(),
            _ => Vec::new(),
        }
    }
}

impl Span {
    pub fn overlaps(self, other: Self) -> bool {
        self.began <= other.ended && other.began <= self.ended
    }
}

#[derive(Default)]
pub struct History {
    pub calls: Vec<Call>,
    /// Each lasts from a SIGKILL of the daemon until the next daemon answers.
    pub restarts: Vec<Span>,
    pub journal: Vec<Entry>,
}

impl History {
    /// Whether any other call that overlaps `call` passes `filter`.
    pub fn any_beside(&self, call: &Call, filter: impl Fn(&Call) -> bool) -> bool {
        let mut others = self.calls.iter().filter(|other| !std::ptr::eq(*other, call));
        others.any(|other| other.span.overlaps(call.span) && filter(other))
    }

    pub fn entries(&self, event: Event) -> impl Iterator<Item = &Entry> {
        self.journal.iter().filter(move |entry| entry.event == event)
    }

    /// When `event` first happened to the VMM with this pid.
    pub fn time_of(&self, event: Event, pid: u32) -> Option<Span> {
        self.entries(event).find(|entry| entry.pid == pid).map(|entry| entry.span)
    }

    /// Whether any VMM refused a request or died during `call`.
    pub fn has_fault_during(&self, call: &Call) -> bool {
        let mut faults = self.entries(Event::Refused).chain(self.entries(Event::Died));
        faults.any(|entry| entry.span.overlaps(call.span))
    }
}

/// Prints one line for each call, restart and event, with its times in microseconds.
impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calls = self.calls.iter().map(|it| (it.span, format!("{:?} -> {:?}", it.op, it.reply)));
        let restarts = self.restarts.iter().map(|&span| (span, "the daemon restarts".to_owned()));
        let events =
            self.journal.iter().map(|it| (it.span, format!("  VMM {}: {:?}", it.pid, it.event)));
        let mut lines: Vec<_> = calls.chain(restarts).chain(events).collect();
        lines.sort_by_key(|(span, _)| span.began);
        let origin = lines.first().map_or(0, |(span, _)| span.began);
        for (span, text) in lines {
            let [began, ended] = [span.began, span.ended].map(|time| (time - origin) / 1000);
            writeln!(f, "{began:>8} {ended:>8}  {text}")?;
        }
        Ok(())
    }
}
