//! The task that owns a VM. It is the only code that changes the VM's state, record or name.
//!
//! It carries out commands one at a time, in the order of their arrival. Two things do not wait their
//! turn. A stop kills the VMM at once, which also ends the command that is under way. And during a
//! capture, which can be long, only the commands that pause, resume or capture the VM wait for its end.

use std::collections::VecDeque;
use std::future::pending;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use mvm_api::UpdateVm;
use mvm_vmm::Activity;
use mvm_wire::ExitRecord;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::update;
use super::{
    CaptureLock, Machine, PauseReason, REPLACED, Readiness, Reservation, STOPPED, State, Vm, VmView,
};
use crate::error::{Error, Result};
use crate::network;
use crate::record::Record;
use crate::vmm::{KillOnDrop, VmDir, VmmProcess};

/// More senders than this wait until there is room.
const QUEUE_LENGTH: usize = 16;
/// Delay before an adopted VMM that did not answer is asked for its status again.
const STATUS_RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

/// What the owner can be asked to do. The methods of [`Vm`] describe each.
pub(super) enum Command {
    Pause(Reply<()>),
    Resume(Reply<()>),
    PauseForMemory(String),
    EndMemoryPause,
    StopUnlessReplaced(Arc<VmDir>, Reply<bool>),
    Update(UpdateVm, Reply<()>),
    BeginCapture(VmmProcess, Reply<CaptureLock>),
    EditRecord(VmmProcess, Box<dyn FnOnce(&mut Record) + Send>, Reply<()>),
    SetReadiness(Readiness, Reply<()>),
    Replace(Box<Machine>, Reply<()>),
    Release(Reply<Machine>),
}

impl Command {
    /// Whether it needs the vCPUs, which a capture may have stopped or resumed for itself.
    fn must_wait_for_capture(&self) -> bool {
        match self {
            Self::Pause(_)
            | Self::Resume(_)
            | Self::PauseForMemory(_)
            | Self::EndMemoryPause
            | Self::BeginCapture(..)
            | Self::Release(_) => true,
            Self::Update(..)
            | Self::EditRecord(..)
            | Self::SetReadiness(..)
            | Self::Replace(..)
            | Self::StopUnlessReplaced(..) => false,
        }
    }
}

/// What the owner wakes up for, apart from a stop.
enum Event {
    Command(Command),
    ProcessEnded(ExitRecord),
    CaptureEnded {
        is_paused: bool,
    },
    /// An adopted VMM has said what it is doing.
    ActivityKnown(Activity),
    /// The time to live is over.
    Expired,
}

struct Owner {
    /// The VM's state. Others see a change once it is published.
    vm: VmView,
    views: watch::Sender<VmView>,
    is_stopping: watch::Sender<bool>,
    place: Reservation,
    /// The commands that wait for a capture to end.
    deferred: VecDeque<Command>,
    /// Answered when the `CaptureLock` is dropped. It is there only in the state `Capturing`.
    capture_done: Option<oneshot::Receiver<bool>>,
    /// The tasks that serve the current process. They are aborted when it ends or is given away.
    process_tasks: JoinSet<()>,
    /// Declared last, so that it closes last: `Vm::stop` returns when it does.
    commands: mpsc::Receiver<Command>,
}

/// Starts the owner task of a new VM, and enters the VM in the registry at `place`. The VM's folder
/// must be there already. This fails only if the registry has been closed.
pub(crate) fn spawn_owner(place: Reservation, vm: VmView) -> Result<Vm> {
    let ((sender, commands), (views, receiver)) =
        (mpsc::channel(QUEUE_LENGTH), watch::channel(vm.clone()));
    let is_stopping = watch::Sender::new(false);
    let handle = Vm {
        name: vm.name.clone(),
        commands: sender,
        is_stopping: is_stopping.clone(),
        views: receiver,
    };
    place.publish(&handle)?;
    let (deferred, capture_done, process_tasks) = Default::default();
    let owner =
        Owner { vm, views, is_stopping, place, deferred, capture_done, process_tasks, commands };
    tokio::spawn(owner.run());
    Ok(handle)
}

impl Owner {
    async fn run(mut self) {
        self.start_process_tasks();
        let mut is_stopping = self.is_stopping.subscribe();
        loop {
            let vmm = self.vm.state.vmm().cloned();
            let mut stop = pin!(is_stopping.wait_for(|&is_stopping| is_stopping).map(drop));
            let event = tokio::select! {
                biased;
                () = &mut stop => break,
                event = self.next_event() => event,
            };
            let mut work = pin!(self.handle(event));
            let flow = tokio::select! {
                biased;
                flow = &mut work => flow,
                () = stop => {
                    vmm.iter().for_each(|vmm| vmm.start_kill(STOPPED));
                    work.await
                }
            };
            if flow.is_break() {
                return;
            }
        }
        self.remove().await;
    }

    async fn next_event(&mut self) -> Event {
        let (state, is_capturing) = (&self.vm.state, self.capture_done.is_some());
        let next_command = async {
            if !is_capturing && let Some(command) = self.deferred.pop_front() {
                return command;
            }
            // The registry holds a sender for as long as this task runs.
            while let Some(command) = self.commands.recv().await {
                if !(is_capturing && command.must_wait_for_capture()) {
                    return command;
                }
                self.deferred.push_back(command);
            }
            pending().await
        };
        let activity = async {
            let State::Adopted(vmm) = state else { return pending().await };
            loop {
                match vmm.activity().await {
                    Ok(activity) => break activity,
                    Err(_) => sleep(STATUS_RETRY_DELAY).await,
                }
            }
        };
        // The time to live comes last, so that an update which has arrived in time still extends it.
        tokio::select! {
            biased;
            exit = when(state.vmm().map(VmmProcess::ended)) => Event::ProcessEnded(exit),
            done = when(self.capture_done.as_mut()) => Event::CaptureEnded { is_paused: done == Ok(true) },
            activity = activity => Event::ActivityKnown(activity),
            command = next_command => Event::Command(command),
            () = when(self.vm.record.remaining_ttl().map(sleep)) => Event::Expired,
        }
    }

    /// Breaks if the VM has given its machine away, and so is gone.
    async fn handle(&mut self, event: Event) -> ControlFlow<()> {
        match event {
            Event::Command(command) => return self.carry_out(command).await,
            Event::ProcessEnded(exit) => {
                self.process_tasks.abort_all();
                self.enter(State::Ended(exit));
            }
            Event::CaptureEnded { is_paused } => self.note_activity(is_paused),
            Event::ActivityKnown(activity) => self.note_activity(activity == Activity::Paused),
            Event::Expired => {
                tracing::info!(vm = %self.vm.name, "stopping a VM whose time to live is over");
                self.is_stopping.send_replace(true);
            }
        }
        ControlFlow::Continue(())
    }

    async fn carry_out(&mut self, command: Command) -> ControlFlow<()> {
        // A caller that has gone away needs no reply.
        match command {
            // These can wait long behind a capture, and their caller may have given up meanwhile.
            Command::Pause(reply) | Command::Resume(reply) if reply.is_closed() => {}
            Command::Pause(reply) => drop(reply.send(self.pause().await)),
            Command::Resume(reply) => drop(reply.send(self.resume().await)),
            Command::PauseForMemory(shortage) => self.pause_for_memory(&shortage).await,
            Command::EndMemoryPause => self.end_memory_pause().await,
            Command::StopUnlessReplaced(dir, reply) => {
                let is_same = Arc::ptr_eq(&dir, &self.vm.dir);
                self.is_stopping.send_modify(|is_stopping| *is_stopping |= is_same);
                drop(reply.send(Ok(is_same)));
            }
            Command::Update(request, reply) => drop(reply.send(self.update(request).await)),
            Command::BeginCapture(vmm, reply) => drop(reply.send(self.begin_capture(vmm).await)),
            Command::EditRecord(vmm, edit, reply) => {
                drop(reply.send(self.check_process(&vmm).and_then(|()| self.edit_record(edit))));
            }
            Command::SetReadiness(stage, reply) => drop(reply.send(self.set_readiness(stage))),
            Command::Replace(machine, reply) => drop(reply.send(self.replace(*machine).await)),
            Command::Release(reply) => {
                let machine = self.release();
                let is_gone = machine.is_ok();
                drop(reply.send(machine));
                if is_gone {
                    return ControlFlow::Break(());
                }
            }
        }
        ControlFlow::Continue(())
    }

    async fn pause(&mut self) -> Result<()> {
        let vmm = self.vm.vmm()?.clone();
        vmm.call("pause", |vmm| vmm.pause()).await?;
        self.vm.dir.set_memory_pause_marker(false);
        self.enter(State::Paused(vmm, PauseReason::Requested));
        Ok(())
    }

    /// Ends any pause, even one for lack of memory.
    async fn resume(&mut self) -> Result<()> {
        let vmm = self.vm.vmm()?.clone();
        vmm.call("resume", |vmm| vmm.resume()).await?;
        self.vm.dir.set_memory_pause_marker(false);
        self.enter(State::Running(vmm));
        Ok(())
    }

    /// If the pause fails, the memory guard asks again.
    async fn pause_for_memory(&mut self, shortage: &str) {
        let State::Running(vmm) = self.vm.state.clone() else { return };
        // The marker comes first, so that a crash of the daemon leaves no VM paused without it.
        self.vm.dir.set_memory_pause_marker(true);
        if vmm.call("pause", |vmm| vmm.pause()).await.is_ok() {
            tracing::warn!(vm = %self.vm.name, "paused a VM that was growing, since {shortage}");
            self.enter(State::Paused(vmm, PauseReason::LowMemory));
        } else {
            self.vm.dir.set_memory_pause_marker(false);
        }
    }

    async fn end_memory_pause(&mut self) {
        if self.vm.state.pause_reason() == Some(PauseReason::LowMemory)
            && self.resume().await.is_ok()
        {
            tracing::info!(vm = %self.vm.name, "resumed a VM, since memory is available again");
        }
    }

    /// Enters `Running` or `Paused` after an adoption or a capture, in which the owner did not decide that.
    fn note_activity(&mut self, is_paused: bool) {
        let Some(vmm) = self.vm.state.vmm().cloned() else { return };
        if !is_paused {
            self.vm.dir.set_memory_pause_marker(false);
            self.enter(State::Running(vmm));
        } else if let Some(reason) = self.vm.state.pause_reason() {
            self.enter(State::Paused(vmm, reason));
        } else if self.vm.dir.has_memory_pause_marker() {
            self.enter(State::Paused(vmm, PauseReason::LowMemory));
        } else {
            self.enter(State::Paused(vmm, PauseReason::Requested));
        }
    }

    async fn update(&mut self, request: UpdateVm) -> Result<()> {
        let ttl = update::apply(&self.vm, request).await?;
        let Some(ttl) = ttl else { return Ok(()) };
        self.edit_record(|record| record.expires = ttl.map(|ttl| SystemTime::now() + ttl))
    }

    async fn begin_capture(&mut self, vmm: VmmProcess) -> Result<CaptureLock> {
        self.check_process(&vmm)?;
        if self.vm.readiness == Readiness::Booting {
            return Err(Error::Booting(self.vm.name.clone()));
        }
        if matches!(self.vm.state, State::Adopted(_)) {
            self.note_activity(vmm.activity().await? == Activity::Paused);
        }
        let pause_reason = self.vm.state.pause_reason();
        let (lock, done) = CaptureLock::new(vmm.clone(), pause_reason.is_some());
        self.enter(State::Capturing(vmm, pause_reason));
        self.capture_done = Some(done);
        Ok(lock)
    }

    fn set_readiness(&mut self, readiness: Readiness) -> Result<()> {
        self.vm.readiness = readiness;
        if readiness == Readiness::Ready && self.vm.record.is_starting {
            return self.edit_record(|record| record.is_starting = false);
        }
        self.publish();
        Ok(())
    }

    /// One rename swaps the two machines' folders, so this daemon and the next always find exactly one
    /// of them under the VM's name. A new machine without a time to live keeps the VM's.
    async fn replace(&mut self, mut machine: Machine) -> Result<()> {
        // Whoever is starting this VM stops it if that fails, and would stop the new machine with it.
        if self.vm.readiness != Readiness::Ready {
            return Err(Error::Booting(self.vm.name.clone()));
        }
        if machine.record.expires.is_none() && self.vm.record.expires.is_some() {
            machine.record.expires = self.vm.record.expires;
            machine.vmm.dir().write_record(&machine.record, self.place.record_key())?;
        }
        self.vm.dir.exchange(machine.vmm.dir())?;
        let (new, cleanup) =
            machine.into_view(self.vm.name.clone(), State::Running, Readiness::Ready);
        cleanup.disarm();
        let old = std::mem::replace(&mut self.vm, new);
        self.capture_done = None;
        self.publish();
        self.start_process_tasks();
        if let Some(vmm) = old.state.vmm() {
            vmm.kill(REPLACED).await;
        }
        old.dir.remove();
        Ok(())
    }

    fn release(&mut self) -> Result<Machine> {
        let vmm = self.vm.vmm()?.clone();
        // The flag makes a later `stop` say that it has stopped nothing.
        if vmm.exit().is_some() || self.is_stopping.send_replace(true) {
            return Err(self.vm.ended_error());
        }
        let (record, counters) = (Record::clone(&self.vm.record), self.vm.counters.clone());
        Ok(Machine { cleanup: KillOnDrop::new(&vmm), vmm, record, counters })
    }

    /// Ends the VM. Its folder first leaves its name, so a daemon that starts after a crash here finds an
    /// unnamed VM, and finishes the removal. This daemon frees the name last, when the owner is dropped,
    /// so whoever finds the name free also finds the VM's ports and memory free.
    async fn remove(mut self) {
        self.process_tasks.abort_all();
        self.place.move_to_unnamed(&self.vm.dir);
        if let Some(vmm) = self.vm.state.vmm().cloned() {
            self.enter(State::Ended(vmm.kill(STOPPED).await));
        }
        self.vm.dir.remove();
    }

    /// Fails unless `vmm` is the VM's process, since a caller's work may be older than a rollback.
    fn check_process(&self, vmm: &VmmProcess) -> Result<()> {
        if self.vm.state.vmm() == Some(vmm) {
            return Ok(());
        }
        Err(vmm.ended_error(vmm.exit().unwrap_or_else(|| ExitRecord::failure(REPLACED))))
    }

    fn edit_record(&mut self, edit: impl FnOnce(&mut Record)) -> Result<()> {
        edit(Arc::make_mut(&mut self.vm.record));
        let written = self.vm.dir.write_record(&self.vm.record, self.place.record_key());
        self.publish();
        written
    }

    fn enter(&mut self, state: State) {
        self.vm.state = state;
        self.capture_done = None;
        self.publish();
    }

    fn publish(&self) {
        self.views.send_replace(self.vm.clone());
    }

    fn start_process_tasks(&mut self) {
        self.process_tasks = JoinSet::new();
        let instance = &self.vm.record.instance;
        if let Some(vmm) = self.vm.state.vmm().filter(|_| network::is_outbound(instance)) {
            self.process_tasks
                .spawn(network::keep_outbound_up(vmm.clone(), instance.allow.clone()));
        }
    }
}

/// Awaits `future` if there is one, and otherwise waits for ever.
async fn when<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
