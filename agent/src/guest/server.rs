//! Handles the host's requests, one for each connection, and holds the state that they share.
//!
//! A snapshot saves the agent in the middle of a `Quiesce` request, so every clone resumes in
//! [`Guest::quiesce`]. The agent learns that it is in a clone when the mailbox's generation
//! changes.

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

use super::freezer::{self, FreezeGuard};
use super::mailbox::{self, Generation};
use super::metadata::Metadata;
use super::root::{self, MountPoints};
use super::session::{self, AfterClone};
use super::{actions, forward, hooks, identity, network, scrub, shutdown};
use crate::protocol::{
    Boot, Command, Exec, GuestAction, Identity, Probe, REVISION, Request, Step, VERSION,
};
use crate::{Context, archive};
use mvm_wire::stream::{self, Frame};

/// How long a snapshot waits for frozen processes to finish their system calls, so that none is saved
/// inside `getrandom`. A call that takes longer is waiting for I/O, and is saved as it is.
const SNAPSHOT_FREEZE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long an export waits for frozen processes to finish their system calls. The export fails
/// after that, because a write in progress would leave a file half written.
const EXPORT_FREEZE_TIMEOUT: Duration = Duration::from_secs(60);

/// Set by the `Boot` request.
static GUEST: OnceLock<Guest> = OnceLock::new();

/// The agent's state in a booted guest. Clones inherit all of it, and then replace `instance`.
struct Guest {
    main: Command,
    image_config: String,
    mount_points: MountPoints,
    metadata: Metadata,
    /// The file that is mounted over the kernel's `boot_id`.
    boot_id: File,
    /// The image's block device, for [`scrub::drain_page_batches`].
    image_disk: File,
    /// Each copy into the guest holds this for reading, and an export holds it for writing. The
    /// copies run in the agent, so the freezer does not stop them.
    writers: RwLock<()>,
    /// The current identity, or `None` before the first `Identify`. The lock is held while the
    /// identity changes, during an export, and for the whole of a snapshot.
    instance: Mutex<Option<Instance>>,
    /// Notified when `instance` has been replaced.
    identified: Condvar,
}

/// What the agent keeps from the last `Identify` request.
struct Instance {
    /// The generation of the VM that the identity was given to. In a new clone it is out of date.
    generation: Generation,
    is_networked: bool,
    hook_timeout: Duration,
    allowed: Vec<GuestAction>,
    /// In a clone, the freeze during which it was saved. It is held until the clone has its
    /// identity.
    frozen: Option<FreezeGuard>,
}

/// Reads one request from a connection, and handles it. An error is sent back as a refusal.
pub(super) fn handle_connection(stream: UnixStream) {
    let host = Channel::new(stream, VERSION);
    let request = host.receive();
    if let Ok(Request::NextAction) = request {
        return actions::set_host_connection(host);
    }
    let handled =
        request.map_err(io::Error::from).and_then(|request| match (request, GUEST.get()) {
            (Request::Boot(boot), None) => {
                let guest = Guest::boot(boot)?;
                GUEST.get_or_init(|| guest);
                actions::start(check_permission)?;
                Ok(host.reply(&())?)
            }
            (request, Some(guest)) => guest.handle(request, &host),
            (_, None) => Err(io::Error::other("the guest is still starting")),
        });
    // If the host has gone, there is no one to tell.
    let _ = handled.or_else(|error| host.refuse_without_kind(&error));
    // Other threads may still hold the connection.
    let _ = host.stream().shutdown(Shutdown::Both);
}

/// Waits until the guest has its own identity, and returns its generation if `action` is allowed.
fn check_permission(action: GuestAction) -> Option<Generation> {
    let instance = GUEST.get()?.wait_for_instance();
    instance
        .as_ref()
        .filter(|current| current.allowed.contains(&action))
        .map(|current| current.generation)
}

/// Whether the host has closed its end of the connection. A restore closes every saved connection.
pub(super) fn is_closed(connection: &UnixStream) -> bool {
    let hang_up = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
    poll(&mut [PollFd::new(connection.as_fd(), hang_up)], PollTimeout::ZERO) == Ok(1)
}

impl Guest {
    /// Mounts the root file system, and sets up what stays the same in all clones.
    fn boot(Boot { mounts, main, image_config }: Boot) -> io::Result<Self> {
        let mount_points = root::enter(&mounts)?;
        network::start_loopback()?;
        let main = Command { arguments: main.arguments.clone(), ..Command::default() }
            .with_defaults(&main);
        main.folder.iter().try_for_each(fs::create_dir_all).context("create the working folder")?;
        // The kernel's errors, such as a kill for lack of memory, were hidden while it booted.
        fs::write("/proc/sys/kernel/printk", "4").context("set the kernel's log level")?;
        // Turn off output processing, so that the console's log gets no added carriage returns.
        let mut console = termios::tcgetattr(io::stdout())?;
        console.output_flags.remove(OutputFlags::OPOST);
        termios::tcsetattr(io::stdout(), SetArg::TCSANOW, &console)?;
        Ok(Self {
            main,
            image_config,
            mount_points,
            metadata: Metadata::create()?,
            boot_id: root::mount_over_boot_id()?,
            image_disk: File::open("/dev/vda").context("open the image's disk")?,
            writers: RwLock::default(),
            instance: Mutex::default(),
            identified: Condvar::new(),
        })
    }

    /// Handles any request that is valid after the boot.
    fn handle(&self, request: Request, host: &Channel) -> io::Result<()> {
        let mut stream = host.stream();
        // Waits out any snapshot, and returns the connection if it is still open. That check keeps
        // a clone from carrying out a request that was waiting in its parent.
        let wait_until_usable = || {
            drop(self.wait_for_instance());
            if is_closed(host.stream()) {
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
            Request::BootAgain
            | Request::Signal(_)
            | Request::WatchHealth
            | Request::Datagrams { .. } => {
                return Err(io::Error::other("this agent does not know the request"));
            }
            Request::Identify(identity) => return self.identify(&identity, host),
            Request::Start => return self.start(host),
            Request::Quiesce => return self.quiesce(host),
            Request::Probe(Probe::Port(port)) => {
                return Ok(host.reply(&forward::connect(port).map(drop)?)?);
            }
            Request::Probe(Probe::Command(script)) => {
                return Ok(host.reply(&hooks::probe(script, &self.main)?)?);
            }
            // The other end is a TCP client that does not speak this protocol, so it gets no
            // refusal.
            Request::Connect { port } => {
                let _ = forward::forward_local(stream, port);
                return Ok(());
            }
            Request::Exec(Exec { command, terminal, timeout }) => {
                session::run(
                    wait_until_usable()?,
                    &command.with_defaults(&self.main),
                    terminal,
                    timeout,
                    AfterClone::Kill,
                );
                return Ok(());
            }
            Request::Attach { terminal } => {
                let status = session::run(
                    wait_until_usable()?,
                    &self.main,
                    terminal,
                    None,
                    AfterClone::KeepRunning,
                );
                // The VM must not end before the host has read all of the output.
                let _ = stream
                    .shutdown(Shutdown::Write)
                    .and_then(|()| io::copy(&mut stream, &mut io::sink()));
                shutdown::exit(status);
                return Ok(());
            }
            Request::CopyOut { path } => {
                wait_until_usable().and_then(|_| archive::pack(&self.resolve(&path), output()))
            }
            Request::CopyIn { path, name } => {
                let (tar, _writing) =
                    (stream::Reader::new(wait_until_usable()?), self.writers.read());
                let links = archive::Links::AreFollowed;
                archive::unpack(tar, &self.resolve(&path), name.as_deref(), links)
            }
            Request::Export => {
                let (_no_writers, _no_capture) = (self.writers.write(), self.wait_for_instance());
                let frozen = freezer::freeze()?;
                if !frozen.wait_until_frozen(EXPORT_FREEZE_TIMEOUT) {
                    return Err(io::Error::other(format!(
                        "a process in the guest did not finish a system call in {} s, so its files may still change",
                        EXPORT_FREEZE_TIMEOUT.as_secs()
                    )));
                }
                host.reply(&self.image_config)?;
                self.mount_points.with_bare_root(|root, mount_points| {
                    archive::pack_root(root, mount_points, output())
                })
            }
        };
        scrub::clear_stack();
        Frame::outcome(outcome).write_to(stream)
    }

    /// Locks the identity. It first waits until this VM has its own, and until no snapshot is
    /// running.
    fn wait_for_instance(&self) -> MutexGuard<'_, Option<Instance>> {
        let mut instance = self.instance.lock();
        self.identified.wait_while(&mut instance, |instance| {
            instance.as_ref().is_none_or(|current| current.generation != mailbox::generation())
        });
        instance
    }

    /// Applies a new identity. In a clone, it then thaws the processes and runs `post-restore`.
    fn identify(&self, identity: &Identity, host: &Channel) -> io::Result<()> {
        // A host without a revision knows only the steps `WhatTime` and `Done`.
        let announce = |step: Step| if identity.revision > 0 { host.reply(&step) } else { Ok(()) };
        let mut instance = self.instance.lock();
        announce(Step::Revision(REVISION))?;
        let was_networked = instance.as_ref().is_some_and(|parent| parent.is_networked);
        identity::apply(identity, was_networked, &self.boot_id, host)?;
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

    /// Runs the main command on the console, and ends the VM when the command ends.
    fn start(&self, host: &Channel) -> io::Result<()> {
        let console = || io::stdout().as_fd().try_clone_to_owned();
        let child =
            self.main.spawn([File::open("/dev/null")?.into(), console()?, console()?], false)?;
        // The command has begun, so it is waited for even if the host has gone.
        let _ = host.reply(&());
        shutdown::exit(child.wait());
        Ok(())
    }

    /// Prepares the guest for a capture, and waits while the host takes it.
    ///
    /// In the original VM, it then thaws the processes and runs `post-snapshot`. In a clone, it
    /// leaves them frozen for `identify`.
    fn quiesce(&self, host: &Channel) -> io::Result<()> {
        let mut instance = self.wait_for_instance();
        let Some(current) = instance.as_mut().filter(|_| !is_closed(host.stream())) else {
            return Ok(());
        };
        let mut frozen = None;
        let quiesced =
            hooks::run("pre-snapshot", &self.main, current.hook_timeout).and_then(|()| {
                frozen.insert(freezer::freeze()?).wait_until_frozen(SNAPSHOT_FREEZE_TIMEOUT);
                self.metadata.wipe()?;
                scrub::drain_page_batches(&self.image_disk).context("release freed pages")
            });
        if quiesced.is_ok() {
            // The connection closes if the capture fails or the daemon dies, so the guest is thawed
            // even if no message comes.
            let _ = host.reply(&()).and_then(|()| host.receive::<()>());
            if mailbox::generation() != current.generation {
                // This is a clone, and `identify` is next.
                current.frozen = frozen;
                return Ok(());
            }
        }
        let filled = self.metadata.fill();
        drop(frozen);
        // `post-snapshot` runs even if `pre-snapshot` failed, which may have done half of its work.
        let resumed =
            filled.and_then(|()| hooks::run("post-snapshot", &self.main, current.hook_timeout));
        Ok(host.reply(&quiesced.and(resumed)?)?)
    }

    /// Resolves a relative path against the main command's working directory.
    fn resolve(&self, path: &Path) -> PathBuf {
        self.main.folder.clone().unwrap_or_default().join(path)
    }
}
