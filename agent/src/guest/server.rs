//! Answers one request.

use std::fs::{self, File};
use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use mvm_wire::Channel;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios::{self, OutputFlags, SetArg};
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use super::freezer::{self, Frozen};
use super::mailbox::{self, Generation};
use super::metadata::Metadata;
use super::root::{self, MountPoints};
use super::session::{self, InClones};
use super::{forward, hooks, identity, network, scrub, shutdown, wishes};
use crate::protocol::{
    Boot, Command, Exec, GuestAction, Identity, Probe, REVISION, Request, Step, VERSION,
};
use crate::{Context, archive};
use mvm_wire::stream::{self, Frame};

/// How long a snapshot waits for frozen processes to finish their system calls, so that none is saved
/// inside `getrandom`. A call that takes longer is waiting for I/O, and is saved as it is.
const SETTLE_FOR_SNAPSHOT: Duration = Duration::from_millis(100);
/// The same for an export, which fails after that, since a write in progress would tear a file.
const SETTLE_FOR_EXPORT: Duration = Duration::from_secs(60);

static GUEST: OnceLock<Guest> = OnceLock::new();

/// What the guest booted as, which its clones inherit.
struct Guest {
    main: Command,
    image_config: String,
    mount_points: MountPoints,
    metadata: Metadata,
    boot_id: File,
    /// The image's block device, for [`scrub::drain_page_batches`].
    image_disk: File,
    /// Shared by the copies into the guest. An export excludes them, as the freezer cannot.
    writers: RwLock<()>,
    /// Locked while it changes, during an export, and from before a snapshot until after it.
    instance: Mutex<Option<Instance>>,
    identified: Condvar,
}

/// The identity that the guest last assumed.
struct Instance {
    generation: Generation,
    is_networked: bool,
    hook_timeout: Duration,
    allowed: Vec<GuestAction>,
    /// In a clone, the freeze that it was saved in. It lasts until the clone has its own identity.
    frozen: Option<Frozen>,
}

pub(super) fn answer(stream: UnixStream) {
    let host = Channel::new(stream, VERSION);
    let request = host.receive();
    if let Ok(Request::NextAction) = request {
        return wishes::offer(host);
    }
    let answered =
        request.map_err(io::Error::from).and_then(|request| match (request, GUEST.get()) {
            (Request::Boot(boot), None) => {
                let guest = Guest::boot(boot)?;
                GUEST.get_or_init(|| guest);
                wishes::start(permit)?;
                Ok(host.reply(&())?)
            }
            (request, Some(guest)) => guest.answer(request, &host),
            (_, None) => Err(io::Error::other("the guest is still starting")),
        });
    // If the host has gone, there is no one to tell.
    let _ = answered.or_else(|error| host.refuse_without_kind(&error));
    // Other threads may still hold the connection.
    let _ = host.stream().shutdown(Shutdown::Both);
}

fn permit(wish: GuestAction) -> Option<Generation> {
    let instance = GUEST.get()?.instance();
    instance.as_ref().filter(|own| own.allowed.contains(&wish)).map(|own| own.generation)
}

pub(super) fn has_ended(connection: &UnixStream) -> bool {
    let hang_up = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
    poll(&mut [PollFd::new(connection.as_fd(), hang_up)], PollTimeout::ZERO) == Ok(1)
}

impl Guest {
    fn boot(Boot { mounts, main, image_config }: Boot) -> io::Result<Self> {
        let mount_points = root::enter(&mounts)?;
        network::start_loopback()?;
        let main = Command { arguments: main.arguments.clone(), ..Command::default() }.over(&main);
        main.folder.iter().try_for_each(fs::create_dir_all).context("create the working folder")?;
        // The kernel's errors, such as a kill for lack of memory, were hidden while it booted.
        fs::write("/proc/sys/kernel/printk", "4").context("set the kernel's log level")?;
        // The log is to hold what was printed, with no carriage return added.
        let mut console = termios::tcgetattr(io::stdout())?;
        console.output_flags.remove(OutputFlags::OPOST);
        termios::tcsetattr(io::stdout(), SetArg::TCSANOW, &console)?;
        Ok(Self {
            main,
            image_config,
            mount_points,
            metadata: Metadata::create()?,
            boot_id: root::cover_boot_id()?,
            image_disk: File::open("/dev/vda").context("open the image's disk")?,
            writers: RwLock::default(),
            instance: Mutex::default(),
            identified: Condvar::new(),
        })
    }

    fn answer(&self, request: Request, host: &Channel) -> io::Result<()> {
        let mut stream = host.stream();
        // A clone must not carry out a request that was waiting in its parent.
        let begin = || {
            drop(self.instance());
            if has_ended(host.stream()) {
                Err(io::ErrorKind::BrokenPipe.into())
            } else {
                host.stream().try_clone()
            }
        };
        let output = || stream::Writer(host.stream(), Frame::Output);
        let outcome = match request {
            Request::Boot(_) | Request::NextAction => {
                return Err(io::Error::other("the guest has booted already"));
            }
            Request::Identify(identity) => return self.identify(&identity, host),
            Request::Start => return self.start(host),
            Request::Quiesce => return self.seal(host),
            Request::Probe(Probe::Port(port)) => {
                return Ok(host.reply(&forward::connect(port).map(drop)?)?);
            }
            Request::Probe(Probe::Command(script)) => {
                return Ok(host.reply(&hooks::probe(script, &self.main)?)?);
            }
            // The other end is a stranger, who would make nothing of a refusal.
            Request::Connect { port } => {
                let _ = forward::splice(stream, port);
                return Ok(());
            }
            Request::Exec(Exec { command, terminal, timeout }) => {
                session::run(
                    begin()?,
                    &command.over(&self.main),
                    terminal,
                    timeout,
                    InClones::IsKilled,
                );
                return Ok(());
            }
            Request::Attach { terminal } => {
                let status = session::run(begin()?, &self.main, terminal, None, InClones::GoesOn);
                // The VM must not end before the host has read all of the output.
                let _ = stream
                    .shutdown(Shutdown::Write)
                    .and_then(|()| io::copy(&mut stream, &mut io::sink()));
                shutdown::exit(status);
                return Ok(());
            }
            Request::CopyOut { path } => {
                begin().and_then(|_| archive::pack(&self.resolve(&path), output()))
            }
            Request::CopyIn { path, name } => {
                let (tar, _writing) = (stream::Reader::new(begin()?), self.writers.read());
                let links = archive::Links::AreFollowed;
                archive::unpack(tar, &self.resolve(&path), name.as_deref(), links)
            }
            Request::Export => {
                let (_no_writers, _no_capture) = (self.writers.write(), self.instance());
                let frozen = freezer::freeze()?;
                if !frozen.settles_within(SETTLE_FOR_EXPORT) {
                    return Err(io::Error::other(format!(
                        "a process in the guest did not finish a system call in {} s, so its files may still change",
                        SETTLE_FOR_EXPORT.as_secs()
                    )));
                }
                host.reply(&self.image_config)?;
                self.mount_points
                    .with_bare_root(|root, made| archive::pack_root(root, made, output()))
            }
        };
        scrub::clear_stack();
        Frame::outcome(outcome).write_to(stream)
    }

    /// Waits while the guest has no identity of its own, and while it is being saved.
    fn instance(&self) -> MutexGuard<'_, Option<Instance>> {
        let mut instance = self.instance.lock();
        self.identified.wait_while(&mut instance, |instance| {
            instance.as_ref().is_none_or(|own| own.generation != mailbox::generation())
        });
        instance
    }

    fn identify(&self, identity: &Identity, host: &Channel) -> io::Result<()> {
        // A host without a revision knows only the steps `WhatTime` and `Done`.
        let announce = |step: Step| if identity.revision > 0 { host.reply(&step) } else { Ok(()) };
        let mut instance = self.instance.lock();
        announce(Step::Revision(REVISION))?;
        let was_networked = instance.as_ref().is_some_and(|parent| parent.is_networked);
        identity::assume(identity, was_networked, &self.boot_id, host)?;
        self.metadata.fill()?;
        if let Some(parent) = instance.as_mut() {
            // The thaw comes before the hook, which may need the application to answer.
            parent.frozen = None;
            if hooks::exists("post-restore") {
                announce(Step::HookBegins)?;
                hooks::run("post-restore", &self.main, identity.hook_timeout)?;
            }
        }
        let (is_networked, hook_timeout) = (identity.network.is_some(), identity.hook_timeout);
        let (generation, allowed) = (mailbox::generation(), identity.allowed.clone());
        *instance =
            Some(Instance { generation, is_networked, hook_timeout, allowed, frozen: None });
        self.identified.notify_all();
        Ok(host.reply(&Step::Done)?)
    }

    fn start(&self, host: &Channel) -> io::Result<()> {
        let console = || io::stdout().as_fd().try_clone_to_owned();
        let child =
            self.main.spawn([File::open("/dev/null")?.into(), console()?, console()?], false)?;
        // The command has begun, so it is waited for even if the host has gone.
        let _ = host.reply(&());
        shutdown::exit(child.wait());
        Ok(())
    }

    fn seal(&self, host: &Channel) -> io::Result<()> {
        let mut instance = self.instance();
        let Some(own) = instance.as_mut().filter(|_| !has_ended(host.stream())) else {
            return Ok(());
        };
        let mut frozen = None;
        let sealed = hooks::run("pre-snapshot", &self.main, own.hook_timeout).and_then(|()| {
            frozen.insert(freezer::freeze()?).settles_within(SETTLE_FOR_SNAPSHOT);
            self.metadata.wipe()?;
            scrub::drain_page_batches(&self.image_disk).context("release freed pages")
        });
        if sealed.is_ok() {
            // The connection ends if the capture fails or the service dies, so the thaw needs no message.
            let _ = host.reply(&()).and_then(|()| host.receive::<()>());
            if mailbox::generation() != own.generation {
                // This is a clone, and `identify` is next.
                own.frozen = frozen;
                return Ok(());
            }
        }
        let filled = self.metadata.fill();
        drop(frozen);
        // A hook that failed may have stopped half of what it was to.
        let undone =
            filled.and_then(|()| hooks::run("post-snapshot", &self.main, own.hook_timeout));
        Ok(host.reply(&sealed.and(undone)?)?)
    }

    /// A relative path starts at the main command's folder.
    fn resolve(&self, path: &Path) -> PathBuf {
        self.main.folder.clone().unwrap_or_default().join(path)
    }
}
