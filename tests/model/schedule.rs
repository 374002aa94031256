//! Turns a seed into the daemon's settings and the calls to make.

use std::time::Duration;

use fastrand::Rng;

use super::history::{Name, Op};

pub const VMS: [Name; 3] = ["a", "b", "c"];
/// The first `SHARED_POOLS` are for random calls. Each of the others is used for one race and never
/// created again, so a file that the race leaves behind is still there at the end.
pub const POOLS: [Name; 5] = ["p", "q", "raced-1", "raced-2", "raced-3"];
const SHARED_POOLS: usize = 2;
pub const SNAPSHOTS: [Name; 2] = ["first", "second"];
/// The same memory as `SNAPSHOTS`, with a machine that has an agent.
pub const AGENT_SNAPSHOTS: [Name; 2] = ["first-with-agent", "second-with-agent"];

const CALLERS: usize = 4;
const STEPS_PER_CALLER: usize = 3;

#[derive(Clone, Copy)]
pub enum Action {
    Call(Op),
    /// Sends SIGKILL to the VMM of the VM with this name.
    KillVmm(Name),
    /// Sends SIGKILL to the daemon, and starts another.
    RestartDaemon,
    Sleep(Duration),
    /// Waits until a VMM has been loaded in this round, or another caller has finished.
    AwaitLoad,
}

/// The actions of each of several callers. The callers run at once, and the round ends with the last.
pub type Round = Vec<Vec<Action>>;

pub struct Schedule {
    /// Whether the restored VMs have an agent, and so publish a port.
    pub has_agent: bool,
    pub snapshots: [Name; 2],
    pub spare_vmms: u32,
    pub failures_per_mille: u32,
    pub rounds: Vec<Round>,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        let has_agent = seed % 2 == 1;
        let snapshots = if has_agent { AGENT_SNAPSHOTS } else { SNAPSHOTS };
        let mut generator = Generator { rng: Rng::with_seed(seed), snapshots };
        let create = Op::CreatePool { pool: POOLS[0], snapshot: snapshots[0], size: 2 };
        let mut rounds = vec![in_order(&[create, Op::Restore(VMS[0])])];
        for &pool in &POOLS[SHARED_POOLS..] {
            // A killed daemon cannot remove its leases, so some seeds kill none and check all leases.
            rounds.push(generator.random_round(!seed.is_multiple_of(3)));
            rounds.extend(generator.stop_beside_replace());
            rounds.extend(generator.remove_beside_update(pool));
        }
        let (spare_vmms, failures_per_mille) =
            (generator.pick(&[0, 0, 1]), generator.pick(&[0, 15, 40]));
        Self { has_agent, snapshots, spare_vmms, failures_per_mille, rounds }
    }
}

/// A round with a single caller.
pub fn in_order(ops: &[Op]) -> Round {
    vec![ops.iter().copied().map(Action::Call).collect()]
}

struct Generator {
    rng: Rng,
    snapshots: [Name; 2],
}

impl Generator {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    fn sleep(&mut self, max_micros: u64) -> Action {
        Action::Sleep(Duration::from_micros(self.rng.u64(..max_micros)))
    }

    /// A caller that makes one call after a random delay.
    fn delayed(&mut self, max_micros: u64, op: Op) -> Vec<Action> {
        vec![self.sleep(max_micros), Action::Call(op)]
    }

    fn random_round(&mut self, may_restart: bool) -> Round {
        // Most calls of a round go to one name, so that they meet.
        let favourite = self.pick(&VMS);
        let mut round: Round = vec![Vec::new(); CALLERS];
        for caller in &mut round {
            for _ in 0..STEPS_PER_CALLER {
                caller.extend([self.sleep(2000), self.random_action(favourite)]);
            }
        }
        if may_restart && self.rng.u8(..3) > 0 {
            round.push(vec![self.sleep(10_000), Action::RestartDaemon]);
        }
        round.push(self.delayed(15_000, Op::List));
        round
    }

    fn random_action(&mut self, favourite: Name) -> Action {
        let vm = if self.rng.bool() { favourite } else { self.pick(&VMS) };
        let others: Vec<Name> = VMS.into_iter().filter(|&other| other != vm).collect();
        let pool = self.pick(&[POOLS[0], POOLS[0], POOLS[1]]);
        let (snapshot, size) = (self.snapshots[self.rng.usize(..2)], self.rng.u32(..3));
        Action::Call(match self.rng.u8(..26) {
            0 => Op::Boot(vm),
            1..=2 => Op::Restore(vm),
            3..=5 => Op::Replace(vm),
            6..=7 => Op::Fork { parent: vm, child: self.pick(&others) },
            8..=10 => Op::Take { pool, vm },
            11..=14 => Op::Stop(vm),
            15..=16 => Op::Pause(vm),
            17 => Op::Resume(vm),
            18 => Op::SetTtl(vm, self.rng.u64(..4)),
            19 => Op::Inspect(vm),
            20 => Op::CreatePool { pool, snapshot, size },
            21 => Op::UpdatePool { pool, snapshot: Some(snapshot), size: None },
            22 => Op::UpdatePool { pool, snapshot: None, size: Some(size) },
            23 => Op::RemovePool(pool),
            24 => Op::InspectPool(pool),
            _ => return Action::KillVmm(vm),
        })
    }

    /// Aims a stop at the moment when a replace swaps its new VM in, which follows the new VMM's load
    /// by a few milliseconds. Sometimes a second stop, or a new VM with that name, joins in.
    fn stop_beside_replace(&mut self) -> [Round; 3] {
        let vm = self.pick(&VMS);
        let mut stopper = vec![Action::AwaitLoad, self.sleep(3000), Action::Call(Op::Stop(vm))];
        let mut race = in_order(&[Op::Replace(vm)]);
        match self.rng.u8(..4) {
            0 => stopper.push(Action::Call(Op::Restore(vm))),
            1 => race.push(stopper.clone()),
            _ => {}
        }
        race.push(stopper);
        [in_order(&[Op::Restore(vm)]), race, in_order(&[Op::Inspect(vm)])]
    }

    /// Races two updates of different fields, and then an update with a removal. An update of the
    /// snapshot reads the store between finding the pool and writing its file, which leaves a gap.
    fn remove_beside_update(&mut self, pool: Name) -> [Round; 5] {
        let [first, second] = self.snapshots;
        let move_to = |snapshot| Op::UpdatePool { pool, snapshot: Some(snapshot), size: None };
        let resize = Op::UpdatePool { pool, snapshot: None, size: Some(1) };
        [
            in_order(&[Op::CreatePool { pool, snapshot: first, size: 0 }]),
            vec![self.delayed(300, move_to(second)), self.delayed(1000, resize)],
            in_order(&[Op::InspectPool(pool)]),
            vec![self.delayed(300, move_to(first)), self.delayed(1000, Op::RemovePool(pool))],
            in_order(&[Op::InspectPool(pool)]),
        ]
    }
}
