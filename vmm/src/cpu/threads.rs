//! The vCPUs' threads, and the gate that pauses them.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;
use std::time::Duration;

use mvm_wire::ExitRecord;
use parking_lot::{Condvar, Mutex};

use super::kick::Kick;
use super::{TscReference, Vcpu, VcpuState};
use crate::Activity;
use crate::confine::ParkedThread;
use crate::devices::Devices;
use crate::error::{Error, Result};

/// How long to wait for the vCPUs to stop. A vCPU that waits for a page inside the kernel cannot
/// always be interrupted.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(20);

/// The threads that run a machine's vCPUs.
pub(crate) struct VcpuThreads {
    gate: Arc<PauseGate>,
    threads: Vec<VcpuThread>,
}

struct VcpuThread {
    /// The thread keeps this locked while it runs the vCPU, so another thread can lock it only
    /// during a pause.
    vcpu: Arc<Mutex<Vcpu>>,
    kick: Kick,
    handle: JoinHandle<()>,
}

/// The point at which each vCPU's thread waits while the machine is paused or frozen.
struct PauseGate {
    state: Mutex<GateState>,
    changed: Condvar,
}

/// The user's pause and the captures' holds are kept apart, so that ending one does not end
/// another.
struct GateState {
    paused: bool,
    /// How many `FrozenVcpus` guards exist.
    holds: usize,
    /// How many vCPUs are past the gate.
    running: usize,
}

/// A guard that keeps the vCPUs stopped until it is dropped, so no error can leave a machine
/// frozen.
pub(crate) struct FrozenVcpus<'a>(&'a VcpuThreads);

impl VcpuThreads {
    /// Gives each vCPU to its thread. The vCPUs start out paused. The first that sees the machine
    /// end reports that on `exits`.
    pub fn spawn(
        vcpus: impl Iterator<Item = (Vcpu, ParkedThread)>,
        devices: &Arc<Devices>,
        exits: &Sender<ExitRecord>,
    ) -> Result<Self> {
        let state = Mutex::new(GateState { paused: true, holds: 0, running: 0 });
        let gate = Arc::new(PauseGate { state, changed: Condvar::new() });
        let spawn = |(vcpu, thread): (Vcpu, ParkedThread)| {
            let kick = Kick::new(&vcpu.fd)?;
            let vcpu = Arc::new(Mutex::new(vcpu));
            let (gate, own, devices, exits) =
                (gate.clone(), vcpu.clone(), devices.clone(), exits.clone());
            let handle = thread.run(move || drop(exits.send(gate.run(&own, kick, &devices))));
            Ok(VcpuThread { vcpu, kick, handle })
        };
        let threads = vcpus.map(spawn).collect::<Result<_>>()?;
        Ok(Self { gate, threads })
    }

    pub fn activity(&self) -> Activity {
        match *self.gate.state.lock() {
            GateState { paused: true, .. } => Activity::Paused,
            GateState { holds: 1.., .. } => Activity::Frozen,
            _ => Activity::Running,
        }
    }

    /// Stops the vCPUs until `resume`, and returns once none runs. On failure they all run on as
    /// before.
    pub fn pause(&self) -> Result<()> {
        let _frozen = self.freeze()?;
        self.gate.update(|state| state.paused = true);
        Ok(())
    }

    pub fn resume(&self) {
        self.gate.update(|state| state.paused = false);
    }

    /// Stops the vCPUs until the result is dropped.
    pub fn freeze(&self) -> Result<FrozenVcpus<'_>> {
        let frozen = FrozenVcpus(self);
        let mut state = self.gate.state.lock();
        state.holds += 1;
        for thread in &self.threads {
            thread.kick.send(&thread.handle);
        }
        self.gate.changed.wait_while_for(&mut state, |state| state.running > 0, PAUSE_TIMEOUT);
        let stopped = state.running == 0;
        drop(state);
        if stopped { Ok(frozen) } else { Err(Error::DidNotStop("a vCPU")) }
    }
}

impl PauseGate {
    /// The body of a vCPU's thread.
    fn run(&self, vcpu: &Mutex<Vcpu>, kick: Kick, devices: &Devices) -> ExitRecord {
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.paused || state.holds > 0);
            state.running += 1;
            // Kicks are sent under this lock too, so this cannot erase one that is meant for the
            // run that follows.
            kick.clear();
            drop(state);

            if let Some(exit) = vcpu.lock().run(devices) {
                // It stays counted as running: a machine that has ended must not be captured.
                return exit;
            }
            self.update(|state| state.running -= 1);
        }
    }

    fn update(&self, change: impl FnOnce(&mut GateState)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }
}

impl FrozenVcpus<'_> {
    /// Saves every vCPU. Also returns what kvmclock read when the first vCPU's TSC was saved.
    pub fn save(&self, tsc_khz: u32) -> Result<(Vec<VcpuState>, u64)> {
        let threads = &self.0.threads;
        let saved = threads.iter().map(|it| it.vcpu.lock().save()).collect::<Result<Vec<_>>>()?;
        let clock_ns = TscReference::new(&threads[0].vcpu.lock(), &saved[0], tsc_khz).clock_ns()?;
        Ok((saved, clock_ns))
    }
}

impl Drop for FrozenVcpus<'_> {
    fn drop(&mut self) {
        self.0.gate.update(|state| state.holds -= 1);
    }
}
