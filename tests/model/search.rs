//! Checks that concurrent calls are linearizable: that some serial order of their steps, each within
//! its call's time, gives the replies that were recorded.

use std::collections::HashSet;
use std::hash::Hash;

use super::history::Call;

/// How far a call has got. Most calls go from `Pending` to `Done` in one step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Phase {
    Pending,
    /// A start holds its name, and lookups do not find the VM.
    Reserved,
    /// Lookups find the VM of a start that may yet fail.
    Published,
    /// A change has been made to the VM with this pid, and the reply is still to be read from the VM.
    Applied(Option<u32>),
    Done,
}

/// The sequential specification of one VM name or one pool name.
pub trait Model {
    type State: Copy + Default + Eq + Hash;

    /// Whether the call reads or changes this name.
    fn concerns(&self, call: &Call) -> bool;

    /// Lists the steps that `call` can take next in `state`, given the reply that it got.
    fn steps(&self, state: Self::State, call: &Call, phase: Phase) -> Vec<(Self::State, Phase)>;
}

/// Searches depth first, and visits each combination of a state and the calls' phases once. If there
/// is no serial order, it returns the call at which the best attempt was stuck.
pub fn linearize<'a, M: Model>(model: &M, calls: &'a [Call]) -> Result<(), &'a Call> {
    let calls: Vec<&Call> = calls.iter().filter(|call| model.concerns(call)).collect();
    let mut stack = vec![(M::State::default(), vec![Phase::Pending; calls.len()])];
    let mut visited = HashSet::new();
    let mut stuck_at: Option<&Call> = None;
    while let Some((state, phases)) = stack.pop() {
        let open = || (0..calls.len()).filter(|&index| phases[index] != Phase::Done);
        let Some(due) = open().map(|index| calls[index]).min_by_key(|call| call.span.ended) else {
            return Ok(());
        };
        if stuck_at.is_none_or(|call| call.span.ended < due.span.ended) {
            stuck_at = Some(due);
        }
        // A call that began after `due` had returned must wait until `due` is done.
        for index in open().filter(|&index| calls[index].span.began <= due.span.ended) {
            for (state, phase) in model.steps(state, calls[index], phases[index]) {
                let mut phases = phases.clone();
                phases[index] = phase;
                if visited.insert((state, phases.clone())) {
                    stack.push((state, phases));
                }
            }
        }
    }
    Err(stuck_at.unwrap())
}
