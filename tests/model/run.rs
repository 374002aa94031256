//! Runs the schedule of one seed against a daemon, and then checks its history and its leftovers.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use mvm_client::{BlockingClient, Error};
use parking_lot::Mutex;

use super::calls::Requests;
use super::history::{Call, History, Op, Reply};
use super::journal::{self, Event, Span};
use super::pool_model::PoolModel;
use super::schedule::{Action, POOLS, Round, Schedule, VMS, in_order};
use super::search::linearize;
use super::test_bed::{Daemon, Template, kill_vmm, leases, listeners_on, private_address};
use super::vm_model::VmModel;
use crate::support::*;

/// Runs one seed, and returns its history. On a failure, it prints the seed and the history.
pub fn run_seed(template: &Template, seed: u64) -> History {
    let (schedule, address) = (Schedule::new(seed), private_address());
    let host = template.instantiate(seed, &schedule);
    let port_address = schedule.has_agent.then_some(address);
    let run = Run {
        seed,
        host: &host,
        requests: Requests { snapshot: schedule.snapshots[0], port_address },
        daemon: Mutex::new(Daemon::start(&host, address)),
        history: Mutex::default(),
    };
    schedule.rounds.iter().for_each(|round| run.play(round));
    let removals: Vec<Op> =
        POOLS.map(Op::RemovePool).into_iter().chain(VMS.map(Op::Stop)).collect();
    run.play(&in_order(&[Op::List, Op::InspectPool(POOLS[0]), Op::InspectPool(POOLS[1])]));
    run.play(&in_order(&removals));
    let mut history = run.history.lock();
    history.journal = journal::read(&host.path("")).unwrap();
    check_history(&history, schedule.has_agent);
    check_leftovers(&host, &mut run.daemon.lock(), address, schedule.spare_vmms > 0);
    std::mem::take(&mut *history)
}

struct Run<'a> {
    seed: u64,
    host: &'a Host,
    requests: Requests,
    /// It is locked throughout a restart, so a caller waits for the next daemon by locking it.
    daemon: Mutex<Daemon<'a>>,
    history: Mutex<History>,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let (seed, history) = (self.seed, self.history.get_mut());
            history.journal = journal::read(&self.host.path("")).unwrap_or_default();
            eprintln!(
                "{history}\nSeed {seed} failed. MVM_MODEL_SEEDS={seed} runs its schedule again."
            );
        }
    }
}

impl Run<'_> {
    fn play(&self, round: &Round) {
        let (barrier, has_any_finished) = (Barrier::new(round.len()), AtomicBool::new(false));
        let loads_before = self.count_loads();
        let is_wait_over = || self.count_loads() > loads_before || has_any_finished.load(Relaxed);
        let caller = |actions: &[Action]| {
            let client = self.host.client();
            barrier.wait();
            for &action in actions {
                self.perform(&client, action, is_wait_over);
            }
            has_any_finished.store(true, Relaxed);
        };
        thread::scope(|scope| {
            for actions in round {
                scope.spawn(move || caller(actions));
            }
        });
    }

    fn count_loads(&self) -> usize {
        let entries = journal::read(&self.host.path("")).unwrap();
        entries.iter().filter(|entry| entry.event == Event::Loaded).count()
    }

    fn perform(&self, client: &BlockingClient, action: Action, is_wait_over: impl Fn() -> bool) {
        match action {
            Action::Call(op) => {
                let call = self.call(client, op);
                self.history.lock().calls.push(call);
            }
            Action::KillVmm(name) => {
                let call = self.call(client, Op::Inspect(name));
                if let Reply::Vm(view) = &call.reply {
                    kill_vmm(self.host, view.pid);
                }
                self.history.lock().calls.push(call);
            }
            Action::RestartDaemon => {
                let (mut daemon, began) = (self.daemon.lock(), journal::now());
                daemon.kill_and_restart();
                self.history.lock().restarts.push(Span { began, ended: journal::now() });
            }
            Action::Sleep(time) => thread::sleep(time),
            // `wait_until` looks too seldom to aim at a gap of under a millisecond.
            Action::AwaitLoad => {
                let deadline = journal::now() + TIMEOUT.as_nanos();
                while !is_wait_over() {
                    assert!(journal::now() < deadline, "no VMM was loaded, and no call returned");
                    thread::sleep(Duration::from_micros(lab_or(10_000, 200)));
                }
            }
        }
    }

    fn call(&self, client: &BlockingClient, op: Op) -> Call {
        let daemon_pid = self.daemon.lock().pid();
        let began = journal::now();
        let result = client.call(|mvm| tokio::time::timeout(TIMEOUT, self.requests.send(mvm, op)));
        let reply = match result.unwrap_or_else(|_| panic!("{op:?} hangs")) {
            Ok(reply) => reply,
            Err(Error::Api(error)) => Reply::Failed(error),
            Err(error @ (Error::Connect(_) | Error::ConnectionLost)) => {
                assert_ne!(self.daemon.lock().pid(), daemon_pid, "{op:?} got no reply: {error}");
                Reply::Lost
            }
            Err(error) => panic!("{op:?}: {error:?}"),
        };
        Call { op, reply, span: Span { began, ended: journal::now() } }
    }
}

/// Checks each name by itself, since a history is linearizable if each object's part of it is.
fn check_history(history: &History, has_agent: bool) {
    let vms = VMS.map(|name| linearize(&VmModel { name, history, has_agent }, &history.calls));
    let pools = POOLS.map(|name| linearize(&PoolModel(name), &history.calls));
    for (name, result) in VMS.into_iter().zip(vms).chain(POOLS.into_iter().zip(pools)) {
        result.unwrap_or_else(|call| panic!("no order of the calls on {name} explains {call:?}"));
    }

    let (mut names, mut started, mut taken) = (HashMap::new(), HashSet::new(), HashSet::new());
    for call in &history.calls {
        for (name, pid) in call.vms_shown() {
            assert!(VMS.contains(&name), "no call has started a VM named {name}");
            assert_eq!(*names.entry(pid).or_insert(name), name, "the VMM {pid} has had two names");
        }
        if let Reply::Started { pid, .. } = call.reply {
            assert!(started.insert(pid), "two starts have returned the VMM {pid}");
        }
    }
    // The journal also shows the takes whose replies were lost.
    for entry in history.entries(Event::Relinked) {
        assert!(taken.insert(entry.pid), "the VMM {} was taken from a pool twice", entry.pid);
    }
}

/// Checks that nothing is left once every VM and pool has been removed.
fn check_leftovers(host: &Host, daemon: &mut Daemon<'_>, address: Ipv4Addr, has_spares: bool) {
    let entries = |folder: &str| -> Vec<PathBuf> {
        let entries = fs::read_dir(host.path("home/run").join(folder)).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    };
    let wait_until_empty = |folder: &str| {
        // Each VMM has its log in its folder, and the link to the log outlasts the folder.
        let path = host.path("home/run").join(folder);
        wait_until(&format!("run/{folder} has no folder and no process"), || {
            entries(folder).is_empty() && processes_logging_under(&path).is_empty()
        });
    };

    // A new daemon clears some leftovers away, so look before the restart too.
    assert_eq!(entries("pools"), [""; 0].map(PathBuf::from), "a removed pool has a file");
    wait_until_empty("vms");
    if !has_spares {
        wait_until_empty("unnamed");
    }
    wait_until("only the daemon's own port is open", || listeners_on(address) == 1);

    daemon.shut_down();
    daemon.start_again();
    let client = host.client();
    let vms = client.call(|mvm| mvm.list_vms()).unwrap();
    let pools = client.call(|mvm| mvm.list_pools()).unwrap();
    assert!(vms.is_empty() && pools.is_empty(), "the restart brought back {vms:?} {pools:?}");
    wait_until_empty("unnamed");

    daemon.shut_down();
    wait_until("no process is left", || processes_logging_under(&host.path("")).is_empty());
    wait_until("no port is open", || listeners_on(address) == 0);
    let leases = &leases(host) - &daemon.orphaned_leases;
    assert!(leases.is_empty(), "these leases are left: {leases:?}");
}
