//! A stand-in for `mvm-vmm`, which the model test puts beside the daemon.
//!
//! It speaks the VMM's protocol and the start of the agent's, but opens no KVM and runs no guest. It
//! delays, refuses and dies as its `FaultPlan` says, and writes each failure to the journal first, so
//! that the test can tell an injected failure from a fault of the daemon.

mod journal;

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, process, thread};

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use mvm_agent::protocol as agent;
use mvm_vmm::protocol::{REVISION, Request, Start, VERSION};
use mvm_vmm::{Activity, Backing, Clients, Forked, LazyMemory, Links, LoadRequest, MachineShape};
use mvm_vmm::{RateLimits, Readiness, Source, Status, Usage, VmFiles};
use mvm_wire::{Channel, FailureKind, Fd, frame};
use parking_lot::Mutex;

use self::journal::{Entry, Event, FaultPlan, Span};

/// The fake maps no memory, so the page handler gets nothing to serve.
const NO_LAZY_MEMORY: Option<LazyMemory> = None;

/// Makes the random choices of one fake.
struct Injector {
    folder: PathBuf,
    rng: Rng,
    failures_per_mille: u32,
}

impl Injector {
    fn new(folder: &Path) -> Result<Self> {
        let plan: FaultPlan = serde_json::from_slice(&fs::read(folder.join(journal::PLAN_FILE))?)?;
        // The journal's length tells the fakes of one seed apart.
        let position = u64::try_from(journal::read(folder)?.len())?;
        let rng = Rng::with_seed(plan.seed.rotate_left(32) ^ position);
        Ok(Self { folder: folder.to_owned(), rng, failures_per_mille: plan.failures_per_mille })
    }

    fn record(&self, event: Event) -> io::Result<()> {
        let now = journal::now();
        let span = Span { began: now, ended: now };
        journal::append(&self.folder, Entry { span, pid: process::id(), event })
    }

    /// Mostly under a millisecond, and now and then long enough for other calls to overtake.
    fn delay(&mut self) -> Duration {
        let limit = if self.rng.u8(..20) == 0 { 10_000 } else { 1000 };
        Duration::from_micros(self.rng.u64(..limit))
    }

    fn should_fail(&mut self) -> bool {
        self.rng.u32(..1000) < self.failures_per_mille
    }

    fn die(&self) -> ! {
        self.record(Event::Died).expect("the journal can be written");
        process::exit(1)
    }

    /// If the plan fails this step, either dies, or refuses on `channel` and returns an error.
    fn maybe_fail(&mut self, channel: &Channel) -> Result<()> {
        if !self.should_fail() {
            return Ok(());
        }
        if self.rng.bool() {
            self.die();
        }
        self.record(Event::Refused)?;
        channel.refuse(FailureKind::Host, &"an injected failure")?;
        bail!("refused a request")
    }

    /// Precedes the answer to each of the three messages of a start.
    fn start_step(&mut self, setup: &Channel) -> Result<()> {
        thread::sleep(self.delay());
        self.maybe_fail(setup)
    }
}

/// All that the fake has of a running machine.
struct Machine {
    injector: Injector,
    activity: Activity,
    links: Links,
    /// The listeners of the published ports, which stay open as long as this process lives.
    listeners: Vec<Fd>,
    /// What forks start from.
    state: Vec<u8>,
    memory: Backing,
}

fn main() -> Result<()> {
    let program = env::current_exe()?;
    let folder = program.parent().context("the program has no folder")?;
    let mut injector = Injector::new(folder)?;
    injector.record(Event::Spawned)?;

    let setup = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into(), VERSION);
    let (_, files): (MachineShape, VmFiles) = setup.receive()?;
    injector.start_step(&setup)?;
    setup.reply(&Readiness { protections: Vec::new(), has_userfaultfd: true })?;

    let LoadRequest { source, .. } = setup.receive()?;
    injector.record(Event::Loaded)?;
    let (state, memory) = match source {
        Source::Restore { state, memory } => (state, memory),
        // Only other fakes get this memory, and they never read it, so any descriptor will do.
        Source::Boot { kernel, .. } => {
            (fs::read(folder.join(journal::STATE_FILE))?, Backing::stored(kernel, Vec::new()))
        }
        Source::RestoreExternally { .. } => anyhow::bail!("only Firecracker's API asks for that"),
    };
    injector.start_step(&setup)?;
    setup.reply(&NO_LAZY_MEMORY)?;

    let Start { links, paused } = setup.receive()?;
    injector.start_step(&setup)?;
    // Like the real VMM, it goes on even if its daemon has died since it recorded the VM.
    let _ = setup.reply(&());
    setup.stream().read_exact(&mut [0])?;

    let lifetime = injector.should_fail().then(|| Duration::from_millis(injector.rng.u64(..50)));
    let activity = if paused { Activity::Paused } else { Activity::Running };
    let machine = Machine { injector, activity, links, listeners: Vec::new(), state, memory };
    let machine = Arc::new(Mutex::new(machine));
    if let Some(lifetime) = lifetime {
        let machine = machine.clone();
        thread::spawn(move || {
            thread::sleep(lifetime);
            // It dies with the lock held, so no request is answered after the journal's entry.
            machine.lock().injector.die();
        });
    }
    let failure = mvm_wire::accept_all(files.control.into_owned()?, move |stream| {
        // An error means that the request was refused, or that its caller has gone.
        let _ = answer(&machine, &Channel::new(stream, VERSION));
    });
    Err(failure.into())
}

/// Answers one request on the control socket.
///
/// A change is made after its reply has been sent, under the same lock. So the request of a daemon
/// that has been killed cannot take effect later, behind the back of the next daemon.
fn answer(machine: &Mutex<Machine>, channel: &Channel) -> Result<()> {
    let request: Request = channel.receive()?;
    let delay = machine.lock().injector.delay();
    thread::sleep(delay / 2);
    let mut machine = machine.lock();
    match request {
        Request::WaitUntilFilled | Request::FlushDisks | Request::RecordOutput(_) => {
            channel.reply(&())?
        }
        Request::Status => channel.reply(&Status {
            is_stalled_on_parent: false,
            activity: machine.activity,
            limits: RateLimits::default(),
            balloon: None,
            revision: REVISION,
            clients: Clients::default(),
        })?,
        Request::Usage => channel.reply(&Usage::default())?,
        Request::LazyMemory => channel.reply(&NO_LAZY_MEMORY)?,
        Request::Links => channel.reply(&(&machine.links, &machine.listeners))?,
        Request::Pause | Request::Resume => {
            machine.injector.maybe_fail(channel)?;
            channel.reply(&())?;
            let is_pause = matches!(request, Request::Pause);
            machine.activity = if is_pause { Activity::Paused } else { Activity::Running };
        }
        Request::Relink(links) => {
            machine.injector.maybe_fail(channel)?;
            machine.injector.record(Event::Relinked)?;
            channel.reply(&())?;
            (machine.links, machine.activity) = (links, Activity::Running);
        }
        Request::Forward { listener, .. } | Request::ForwardDatagrams { socket: listener, .. } => {
            machine.injector.maybe_fail(channel)?;
            channel.reply(&())?;
            machine.listeners.push(listener);
        }
        Request::Fork(_) => {
            machine.injector.maybe_fail(channel)?;
            let (state, memory) = (machine.state.clone(), machine.memory.clone());
            channel.reply(&Forked { state, memory, disks: Vec::new() })?;
        }
        Request::Connect { socket, greeting, .. } => {
            channel.reply(&())?;
            drop(machine);
            answer_as_agent(socket.into_owned()?, &greeting)?;
        }
        _ => channel.refuse(FailureKind::Input, &"the fake VMM does not know this request")?,
    }
    Ok(())
}

/// Plays the agent's part in a clone's start and in a fork.
fn answer_as_agent(socket: UnixStream, greeting: &[u8]) -> Result<()> {
    let host = Channel::new(socket, agent::VERSION);
    match frame::read(agent::VERSION, greeting)? {
        agent::Request::Identify(_) => {
            host.reply(&agent::Step::Revision(agent::REVISION))?;
            host.reply(&agent::Step::Done)?;
        }
        agent::Request::Quiesce => {
            host.reply(&())?;
            host.receive::<()>()?;
            host.reply(&())?;
        }
        _ => host.refuse_without_kind(&"the fake agent does not know this request")?,
    }
    Ok(())
}
