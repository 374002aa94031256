//! Starts and owns the VMM's process, which ends with this process and leaves no file behind.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use mvm_vmm::MachineOptions;
use mvm_vmm::{
    CpuModel, DriveFile, LazyMemory, Links, LoadRequest, MachineShape, Readiness, Setup, Source,
    VmFiles, Vmm,
};
use mvm_wire::{ExitRecord, Fd, Process};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use tokio::sync::mpsc::UnboundedSender;

use crate::resources::{Drive, Resources};
use crate::uffd::PageHandler;
use crate::vsock::VsockMuxer;
use crate::{Event, console};

const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// How `mvm-vmm` is started.
pub struct VmmProgram {
    pub path: PathBuf,
    pub has_seccomp: bool,
}

/// What a VMM is to run.
pub struct Guest {
    pub cpu: CpuModel,
    pub source: Source,
    /// For `Source::RestoreExternally`.
    pub page_handler: Option<PageHandler>,
}

/// A running VMM. Dropping this kills it.
pub struct Machine {
    pub vmm: Vmm,
    /// The files that the VMM has open, whatever has become of their paths.
    drives: Vec<DriveFile>,
    process: Process,
    /// The VMM's standard input. The VMM ends when this closes.
    setup: Setup,
    /// Keeps the unlinked control socket reachable, through `/proc/self/fd`.
    _socket: File,
    vsock_muxer: Option<VsockMuxer>,
    page_handler: Option<PageHandler>,
}

impl Machine {
    /// Starts a VMM for a guest, and the threads that serve its console and its vsock.
    pub(crate) fn start(
        program: &VmmProgram,
        (resources, metadata): (&Resources, Vec<u8>),
        Guest { cpu, source, page_handler }: Guest,
        paused: bool,
        events: UnboundedSender<Event>,
    ) -> Result<Self> {
        let drives = resources.drives.iter().map(Drive::open).collect::<Result<Vec<_>>>()?;
        let (settings, links) = (&resources.machine_config, resources.links()?);
        let (config, (file_size_limit, _)) =
            (settings.config()?, getrlimit(Resource::RLIMIT_FSIZE)?);
        let avoids_memfd =
            matches!(source, Source::Boot { .. }) && file_size_limit < config.memory_bytes();
        let shape = MachineShape {
            config,
            cpu,
            is_confined: true,
            options: MachineOptions { avoids_memfd, ..settings.options() },
        };
        let (vsock_muxer, hybrid_vsock) =
            resources.vsock.as_ref().map(VsockMuxer::bind).transpose()?.unzip();
        let links = Links { hybrid_vsock, metadata, ..links };
        let ((control, socket), log, exit) = (unlinked_socket()?, memory_file()?, memory_file()?);
        let files = VmFiles {
            control,
            console: Fd::new(log.try_clone()?),
            console_index: None,
            exit: Fd::new(exit.try_clone()?),
        };

        let spawn = if program.has_seccomp { Setup::spawn } else { Setup::spawn_without_seccomp };
        let (setup, _, process) = spawn(&program.path, io::stderr())?;
        let vmm = Vmm::new(format!("/proc/self/fd/{}", socket.as_raw_fd()).into());
        let machine = Self {
            vmm,
            drives: drives.clone(),
            process,
            setup,
            _socket: socket,
            vsock_muxer,
            page_handler,
        };
        let Self { vmm, process, setup, vsock_muxer, page_handler, .. } = &machine;
        setup.prepare(&shape, &files)?;
        drop(files);
        setup.answer::<Readiness>()?;
        setup.load(&LoadRequest {
            source,
            disks: Vec::new(),
            drives,
            fault_timeout: None,
            log: None,
        })?;
        // The guest runs only once all that could fail is done.
        setup.start(links, true)?;
        let memory: Option<LazyMemory> = setup.answer()?;
        if let Some(handler) = page_handler {
            handler.hand_over(memory, &shape)?;
        }
        setup.answer::<()>()?;
        let notifier = vmm.console_notifier()?;
        vsock_muxer.iter().try_for_each(|it| it.serve(vmm))?;
        if !paused {
            vmm.resume()?;
        }

        let _ = events.send(Event::Started);
        let (vmm, process) = (vmm.clone(), process.clone());
        thread::spawn(move || console::forward_input(&vmm));
        thread::spawn(move || {
            console::forward_output(&log, &notifier, &process);
            events.send(Event::Ended(exit_record(exit, &process)))
        });
        Ok(machine)
    }

    pub fn swap_drive(&mut self, index: usize, drive: DriveFile) -> Result<()> {
        self.vmm.swap_drive(index, drive.clone())?;
        self.drives[index] = drive;
        Ok(())
    }

    /// Makes the guest's writes to its drives durable, even where it cannot flush them itself.
    pub fn sync_drives(&self) -> io::Result<()> {
        let mut writable = self.drives.iter().filter(|drive| !drive.read_only);
        writable.try_for_each(|drive| match nix::unistd::fsync(&drive.file) {
            // A character device has nothing to sync.
            Err(nix::errno::Errno::EINVAL) => Ok(()),
            other => Ok(other?),
        })
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if self.process.kill().is_ok() && self.process.wait(EXIT_TIMEOUT) {
            self.process.reap();
        }
    }
}

/// Creates a listening socket whose path is removed at once. Also returns an `O_PATH` descriptor,
/// which is the only way left to connect to it.
fn unlinked_socket() -> io::Result<(Fd, File)> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("control.sock");
    let listener = mvm_wire::bind(&path)?;
    Ok((Fd::new(listener), File::options().read(true).custom_flags(nix::libc::O_PATH).open(path)?))
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("mvm-firecracker", MFdFlags::MFD_CLOEXEC)?.into())
}

/// Why the VM ended: what the VMM recorded, or else how its process ended.
fn exit_record(mut file: File, process: &Process) -> ExitRecord {
    let text = file.rewind().and_then(|()| io::read_to_string(io::Read::take(file, 4096)));
    let how = process.reap().unwrap_or("has ended".to_owned());
    ExitRecord::first_in(&text.unwrap_or_default())
        .unwrap_or(ExitRecord::failure(format!("its VMM {how}")))
}
