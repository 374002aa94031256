//! The state of a booted guest, which all requests share, and the life of its main command.

use std::fs::{self, File};
use std::sync::OnceLock;
use std::{io, thread};

use mvm_wire::{Channel, Fd};
use nix::libc::{SIGKILL, SIGTERM};
use nix::sys::termios::{self, OutputFlags, SetArg};
use parking_lot::{Mutex, RwLock};

use super::instance::InstanceLock;
use super::layer::{Layer, Settings};
use super::metadata::Metadata;
use super::mounts::AddedPaths;
use super::workload::Workload;
use super::{
    actions, cgroup, disks, freezer, health, hooks, modules, network, output, shutdown, vm_files,
};
use crate::Context;
use crate::protocol::{Boot, Command};
use crate::signals;

/// Set by the `Boot` or `BootAgain` request.
pub(super) static GUEST: OnceLock<Guest> = OnceLock::new();

/// The agent's state in a booted guest. Clones inherit all of it, and then replace `instance`.
pub(super) struct Guest {
    pub settings: Settings,
    pub layer: Layer,
    pub workload: Workload,
    /// An open folder of each writable volume.
    pub volumes: Vec<Fd>,
    pub metadata: Metadata,
    /// The image's block device, for [`drain_page_batches`](super::scrub::drain_page_batches).
    pub image_disk: File,
    /// Each copy into the guest holds this for reading, and an export holds it for writing. The
    /// copies run in the agent, so the freezer does not stop them.
    pub writers: RwLock<()>,
    pub instance: InstanceLock,
    stop_signal: i32,
}

impl Guest {
    /// Sets up all that stays the same in clones, and sets [`GUEST`]. Without `boot`, the settings
    /// are those that an earlier boot has left on the writable layer.
    pub fn boot(boot: Option<Boot>) -> io::Result<()> {
        static HAS_BEGUN: Mutex<bool> = Mutex::new(false);
        if std::mem::replace(&mut *HAS_BEGUN.lock(), true) {
            return Err(io::Error::other("the guest has booted already"));
        }
        let guest = Self::new(boot)?;
        let guest = GUEST.get_or_init(|| guest);
        actions::start(|action| GUEST.wait().instance.generation_if_allowed(action))?;
        // The kernel reports changes of the namespace for which this file was opened.
        let mount_table =
            File::open(format!("/proc/{}/mountinfo", guest.workload.first_process().pid()))?;
        thread::Builder::new().spawn(move || {
            let Err(error) = guest.workload.with_files(|| vm_files::keep_link(&mount_table));
            super::report(format_args!("cannot watch /run/mvm: {error}"));
        })?;
        // Even without a main command, the workload can power off.
        thread::Builder::new().spawn(|| {
            let status = guest.workload.first_process().wait();
            if guest.workload.is_idle() {
                shutdown::exit(guest, status);
            }
        })?;
        Ok(())
    }

    fn new(boot: Option<Boot>) -> io::Result<Self> {
        let is_first_boot = boot.is_some();
        let (layer, mut settings) = match boot {
            Some(boot) => {
                (Layer::mount_new()?, Settings { boot, added_paths: AddedPaths::default() })
            }
            None => Layer::mount_used()?,
        };
        let boot = &mut settings.boot;
        boot.main.folder.get_or_insert_with(|| "/".into());
        let stop_signal = boot.stop_signal.as_ref().map_or(Ok(SIGTERM), |name| {
            let unknown =
                || io::Error::other(format!("the image's StopSignal {name:?} is no signal"));
            signals::parse(name).map(i32::from).ok_or_else(unknown)
        })?;
        network::start_loopback()?;
        cgroup::create()?;
        vm_files::create()?;
        modules::load_on_demand_from(&disks::device(boot.mounts.len()))?;
        let (workload, root) = Workload::create(boot, is_first_boot)?;
        settings.added_paths.0.extend(root.added_paths.0);
        layer.save(&settings)?;

        // The kernel's errors, such as a kill for lack of memory, were hidden while it booted.
        fs::write("/proc/sys/kernel/printk", "4").context("set the kernel's log level")?;
        // Turn off output processing, so that the console's log gets no added carriage returns.
        let mut console = termios::tcgetattr(io::stdout())?;
        console.output_flags.remove(OutputFlags::OPOST);
        termios::tcsetattr(io::stdout(), SetArg::TCSANOW, &console)?;
        Ok(Self {
            settings,
            layer,
            workload,
            volumes: root.volumes,
            metadata: Metadata::create()?,
            image_disk: File::open("/dev/vda").context("open the image's disk")?,
            writers: RwLock::default(),
            instance: InstanceLock::default(),
            stop_signal,
        })
    }

    /// The main command. Its environment, folder and user are the defaults for other commands.
    pub fn main(&self) -> &Command {
        &self.settings.boot.main
    }

    /// Runs the main command with its output in the log, and ends the VM when the command ends.
    pub fn start(&'static self, host: &Channel) -> io::Result<()> {
        // After `BootAgain`, the host does not know whether there is a command.
        if self.main().arguments.is_empty() {
            return Ok(host.reply(&())?);
        }
        let [output, error] = output::open_pipes()?;
        let streams = [File::open("/dev/null")?.into(), output, error];
        let child = self.workload.start_main(self.main(), streams, false)?;
        // The command has begun, so it is waited for even if the host has gone.
        let _ = host.reply(&());
        self.start_health_checks();
        shutdown::exit(self, child.wait());
        Ok(())
    }

    /// Starts the thread that runs the image's health check, if it has one.
    pub fn start_health_checks(&'static self) {
        let Some(check) = &self.settings.boot.health_check else { return };
        // A capture and its hooks must not count against the check's time.
        let passes = move || loop {
            drop(self.instance.wait());
            let freezes = freezer::change_count();
            let result =
                hooks::check(&self.workload, check.arguments.clone(), self.main(), check.timeout);
            if result.is_ok() || freezer::change_count() == freezes {
                break result.is_ok();
            }
        };
        if let Err(error) = thread::Builder::new().spawn(move || health::monitor(check, passes)) {
            super::report(format_args!("cannot start the health check: {error}"));
        }
    }

    /// Sends signal `number`, or the stop signal for `None`, to the main command. If no main command runs,
    /// it ends the VM.
    pub fn signal(&self, number: Option<u8>, host: &Channel) -> io::Result<()> {
        if let Some(number) = number.filter(|number| !(1..=signals::RTMAX).contains(number)) {
            return Err(io::Error::other(format!("there is no signal {number}")));
        }
        if self.workload.has_main_command() {
            // The reply goes first, since the signal may end the VM.
            let replied = host.reply(&());
            self.workload.first_process().signal(number.map_or(self.stop_signal, i32::from));
            if number.map(i32::from) == Some(SIGKILL) {
                shutdown::exit_after_kill(self);
            }
            return Ok(replied?);
        }
        let _ = host.reply(&());
        shutdown::exit(self, number.map_or(0, |number| 128 + number));
        Ok(())
    }
}
