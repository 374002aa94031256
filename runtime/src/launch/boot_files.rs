//! Opens a kernel, its initramfs and its modules disk.

use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use mvm_vmm::{BootProtocol, DiskChanges, DiskShape, PAGE_SIZE, check_kernel};
use mvm_wire::Fd;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::error::{Error, Result};

pub(super) enum Initrd {
    /// The user's own file.
    File(PathBuf),
    /// An initramfs that is assembled around the agent at this path.
    Agent(PathBuf),
}

pub(super) struct BootFiles {
    pub kernel: Fd,
    pub initrd: Option<Fd>,
    /// For a guest with the agent: its last disk, from which it loads kernel modules. The content is
    /// given as changes to an empty disk, so that snapshots and forks carry it like any other.
    pub modules: Option<(DiskShape, DiskChanges)>,
    /// The first bytes and the size of each file. It serves as a hint that two VMs have booted the same
    /// files, so it need not cover all of them.
    pub sample: Vec<u8>,
}

/// Opens and checks the files. A bzImage is replaced by its ELF form, which is kept in `cache`.
pub(super) fn open(
    kernel: &Path,
    protocol: BootProtocol,
    initrd: Option<Initrd>,
    cache: &Path,
) -> Result<BootFiles> {
    let mut file = open_kernel(kernel)?;
    let mut modules = None;
    let initrd = initrd.map(|initrd| match initrd {
        Initrd::File(path) => open_initrd(&path),
        Initrd::Agent(agent) => {
            let kernel = kernel.canonicalize().map_err(Error::file("find", kernel))?;
            modules = Some(modules_disk(&kernel, cache)?);
            let bytes =
                mvm_linux::guest_initramfs(&kernel, &agent, mvm_agent::protocol::MODULES, cache)?;
            in_memory(&bytes).map_err(Error::system("write the initramfs"))
        }
    });
    let initrd = initrd.transpose()?;

    let mut sample = Vec::new();
    for file in [&file].into_iter().chain(&initrd) {
        let read = file.take(4096).read_to_end(&mut sample).and_then(|_| file.metadata());
        sample.extend(read.map_err(Error::system("read the boot files"))?.len().to_le_bytes());
    }
    match mvm_linux::cached_elf(&file, cache).and_then(|elf| elf.map(File::open).transpose()) {
        Ok(Some(elf)) if check_kernel(&elf, BootProtocol::Auto).is_ok() => file = elf,
        Ok(_) => {}
        Err(error) => tracing::warn!("{} must unpack itself: {error}", kernel.display()),
    }
    // Only now, since a bzImage's PVH entry is in its ELF form.
    check_kernel(&file, protocol).map_err(|why| unbootable(kernel, why))?;
    Ok(BootFiles { kernel: Fd::new(file), initrd: initrd.map(Fd::new), modules, sample })
}

pub(super) fn open_kernel(path: &Path) -> Result<File> {
    let file = open_regular("use the kernel", path)?;
    check_kernel(&file, BootProtocol::Auto).map(|_| file).map_err(|why| unbootable(path, why))
}

pub(super) fn open_initrd(path: &Path) -> Result<File> {
    open_regular("use the initramfs", path)
}

fn unbootable(kernel: &Path, why: impl Display) -> Error {
    Error::Invalid(format!("{} is {why}", kernel.display()))
}

/// The VM gets a copy of the cached disk, since a cache may be damaged after it was checked.
fn modules_disk(kernel: &Path, cache: &Path) -> Result<(DiskShape, DiskChanges)> {
    let bytes = mvm_linux::modules_disk(kernel, cache)?;
    let file = in_memory(&bytes).map_err(Error::system("write the modules disk"))?;
    let pages = (bytes.len() / PAGE_SIZE).try_into().unwrap_or(u32::MAX);
    Ok((DiskShape { pages, read_only: false }, DiskChanges::whole_file(Fd::new(file), pages)))
}

fn in_memory(bytes: &[u8]) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create("boot-file", flags)?);
    file.write_all(bytes).and(file.rewind())?;
    // A VM's forks share the file, and none of them may change it.
    let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

fn open_regular(action: &'static str, path: &Path) -> Result<File> {
    let open = || {
        if path.is_relative() {
            return Err(io::Error::other("the path must be absolute"));
        }
        // Opening a FIFO would otherwise wait for a writer.
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is not a regular file"))
        }
    };
    // The caller chose the path, so only a failing disk or a shortage is the host's fault.
    open().map_err(|cause| match cause.raw_os_error() {
        Some(libc::EIO | libc::EMFILE | libc::ENFILE | libc::ENOMEM) => {
            Error::file(action, path)(cause)
        }
        _ => Error::Invalid(format!("cannot {action} {}: {cause}", path.display())),
    })
}
