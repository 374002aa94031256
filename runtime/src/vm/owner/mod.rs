//! The task that owns a VM. It is the only code that changes the VM's state, record or name.
//!
//! It carries out commands one at a time, in the order of their arrival. Two things do not wait their
//! turn. A stop kills the VMM at once, which also ends the command that is under way. And during a
//! capture, which can be long, only the commands that pause, resume or capture the VM wait for its end.

pub(super) mod network;
mod sleep;
mod transitions;

use std::collections::VecDeque;
use std::future::pending;
use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use mvm_vmm::Activity;
use mvm_wire::ExitRecord;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use self::network::Outbound;
use super::command::{Command, close_queue};
use super::transition_lock::Transitions;
use super::{Notice, Reservation, STOPPED, State, Vm, VmView};
use crate::error::Result;
use crate::vmm::VmmProcess;

/// How many commands can be queued. Further senders wait until there is room.
const QUEUE_LENGTH: usize = 16;
/// Delay before a VMM that did not answer is asked for its status again.
const STATUS_RETRY_DELAY: Duration = Duration::from_millis(500);

/// What the owner wakes up for, apart from a stop.
enum Event {
    Command(Box<Command>),
    ProcessEnded(ExitRecord),
    CaptureEnded {
        is_paused: bool,
    },
    /// The VMM has said what it is doing, in the state `Unknown`.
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
    deferred: VecDeque<Box<Command>>,
    /// Answered when the `CaptureLock` is dropped. It is there only in the state `Capturing`.
    capture_done: Option<oneshot::Receiver<bool>>,
    /// The tasks that serve the current process. They are aborted when it ends or is given away.
    process_tasks: JoinSet<()>,
    outbound: Option<Outbound>,
    /// Set once the supervisor has been asked to remove the VM.
    has_expired: bool,
    /// It is closed after the other fields have been dropped: `Vm::stop` returns when it is.
    commands: mpsc::Receiver<Box<Command>>,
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
        transitions: Transitions::new(place.notices()),
        authority: place.authority().clone(),
    };
    place.publish(&handle)?;
    let (deferred, capture_done, process_tasks, has_expired) = Default::default();
    let owner = Owner {
        vm,
        views,
        is_stopping,
        place,
        deferred,
        capture_done,
        process_tasks,
        outbound: None,
        has_expired,
        commands,
    };
    tokio::spawn(Box::new(owner).run());
    Ok(handle)
}

impl Owner {
    async fn run(mut self: Box<Self>) {
        self.serve().await;
        close_queue(self.into_commands()).await;
    }

    fn into_commands(self) -> mpsc::Receiver<Box<Command>> {
        self.commands
    }

    /// Returns once the VM is gone. A host may have this task for each of thousands of sleeping VMs, so
    /// whatever those do not wait for is boxed.
    async fn serve(&mut self) {
        self.start_process_tasks();
        self.announce();
        let mut is_stopping = self.is_stopping.subscribe();
        loop {
            let vmm = self.vm.state.vmm().cloned();
            let mut stop = pin!(is_stopping.wait_for(|&is_stopping| is_stopping).map(drop));
            let event = tokio::select! {
                biased;
                () = &mut stop => break,
                event = self.next_event() => event,
            };
            let mut work = Box::pin(self.handle(event));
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
        Box::pin(self.remove()).await;
    }

    /// Tells the supervisor of the state that the VM has entered.
    fn announce(&self) {
        self.place.notify(|vm| Notice::Changed(vm, Box::new(self.vm.clone())));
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
            let State::Unknown(vmm) = state else { return pending().await };
            loop {
                match Box::pin(vmm.activity()).await {
                    Ok(activity) => break activity,
                    Err(_) => Box::pin(sleep(STATUS_RETRY_DELAY)).await,
                }
            }
        };
        // The time to live comes last, so that an update which has arrived in time still extends it.
        tokio::select! {
            biased;
            exit = when(state.vmm().map(VmmProcess::ended).map(Box::pin)) => Event::ProcessEnded(exit),
            done = when(self.capture_done.as_mut()) => Event::CaptureEnded { is_paused: done == Ok(true) },
            activity = activity => Event::ActivityKnown(activity),
            command = next_command => Event::Command(command),
            () = when(self.vm.record.remaining_ttl().filter(|_| !self.has_expired).map(sleep).map(Box::pin)) => Event::Expired,
        }
    }

    /// Breaks if the VM has given its machine away, and so is gone.
    async fn handle(&mut self, event: Event) -> ControlFlow<()> {
        match event {
            Event::Command(command) => return self.carry_out(*command).await,
            Event::ProcessEnded(exit) => {
                self.process_tasks.abort_all();
                self.enter(State::Ended(exit));
                self.announce();
            }
            Event::CaptureEnded { is_paused } => self.note_activity(is_paused),
            Event::ActivityKnown(activity) => self.note_activity(activity == Activity::Paused),
            Event::Expired => {
                tracing::info!(vm = %self.vm.name, "stopping a VM whose time to live is over");
                if self.vm.record.source.claims().next().is_some() && self.place.is_named() {
                    self.has_expired = true;
                    self.place.notify(Notice::Expired);
                } else {
                    self.is_stopping.send_replace(true);
                }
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
            Command::StopUnlessReplaced(created, reply) => {
                let is_same = created == self.vm.record.created;
                self.is_stopping.send_modify(|is_stopping| *is_stopping |= is_same);
                drop(reply.send(Ok(is_same)));
            }
            Command::Update(request, reply) => drop(reply.send(self.update(*request).await)),
            Command::BeginCapture(vmm, reply) => drop(reply.send(self.begin_capture(vmm).await)),
            Command::EditRecord(vmm, edit, reply) => {
                let edited = async {
                    self.check_process(&vmm)?;
                    self.edit_record(edit).await
                };
                drop(reply.send(edited.await));
            }
            Command::SetReadiness(stage, reply) => {
                drop(reply.send(self.set_readiness(stage).await))
            }
            Command::Replace(machine, reply) => drop(reply.send(self.replace(*machine).await)),
            Command::FallAsleep(sleep, reply) => drop(reply.send(self.fall_asleep(*sleep).await)),
            Command::Continue(next, reply) => drop(reply.send(self.continue_with(*next).await)),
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
}

/// Awaits `future` if there is one, and otherwise waits for ever.
async fn when<F: Future>(future: Option<F>) -> F::Output {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
