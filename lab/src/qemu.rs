//! Starts the QEMU process that emulates the lab, with an initramfs that is built in memory.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, PipeWriter};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Child, Command};

use mvm_linux::{Initramfs, Kernel};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::Signal;

use crate::{Error, Lab};

const PROGRAM: &str = "qemu-system-x86_64";
/// The kernel modules that the lab loads at boot.
const MODULES: &[&str] =
    &["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "kvm_amd", "tun", "veth"];

/// The emulated CPU. Emulated string instructions are slow, and so is a fifth level of page tables.
const CPU: &str = "max,-erms,-fsrm,-la57";

#[rustfmt::skip]
const MACHINE_ARGUMENTS: &[&str] = &[
    "-machine", "q35", "-accel", "tcg", "-nodefaults", "-no-user-config", "-no-reboot",
    "-display", "none",
    // With two CPUs, QEMU's SVM now and then hangs a guest or panics the lab.
    "-smp", "1",
    // `norandmaps` lets QEMU reuse its translation of a program each time the program starts.
    "-append", "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0 norandmaps",
    "-chardev", "file,id=console,path=/dev/stderr", "-serial", "chardev:console",
    "-device", "virtio-serial-pci",
    "-chardev", "socket,id=port,fd=0", "-device", "virtserialport,chardev=port,nr=1",
    "-chardev", "socket,id=tunnel,fd=1", "-device", "virtserialport,chardev=tunnel,nr=2",
    "-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
];

/// A running QEMU. It is killed when this is dropped, or when the thread that started it ends.
pub(crate) struct Qemu {
    child: Child,
    /// Kept open, because QEMU reads it through this process's `/proc/PID/fd`.
    _initramfs: File,
}

impl Qemu {
    /// Starts QEMU. `ports` are connected to the lab's two virtio serial ports. The lab's console
    /// and QEMU's own errors go to `log`.
    pub fn start(lab: &Lab, ports: [UnixStream; 2], log: PipeWriter) -> Result<Self, Error> {
        let kernel = Kernel::find()?;
        let initramfs = initramfs(lab, &kernel)?;
        let mut command = Command::new(PROGRAM);
        command.args(MACHINE_ARGUMENTS).arg("-m").arg(format!("{}M", lab.memory_bytes >> 20));
        // QEMU 7.2 does not let KVM intercept XSETBV, so a guest that uses XSAVE finds it broken.
        command.arg("-cpu").arg(if lab.has_xsave { CPU.into() } else { format!("{CPU},-xsave") });
        command.arg("-kernel").arg(&kernel.image);
        command.arg("-initrd").arg(format!("/proc/{}/fd/{}", process::id(), initramfs.as_raw_fd()));
        for (index, folder) in lab.shares.iter().enumerate() {
            command.arg("-virtfs").arg(share_option(index, folder));
        }
        let [port, tunnel] = ports.map(OwnedFd::from);
        command.stdin(port).stdout(tunnel).stderr(log).process_group(0);
        // SAFETY: `prctl` is async-signal-safe, and nothing else is called.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        Ok(Self { child: command.spawn().map_err(spawn_error)?, _initramfs: initramfs })
    }
}

/// Checks that everything the lab needs is installed, and returns the versions of QEMU and Linux.
pub fn check() -> Result<String, Error> {
    let version = Command::new(PROGRAM).arg("--version").output().map_err(spawn_error)?.stdout;
    let version = String::from_utf8_lossy(&version);
    let kernel = Kernel::find()?;
    kernel.modules(MODULES)?;
    Initramfs::with_busybox("")?;
    Ok(format!(
        "QEMU {}, Linux {}",
        version.split_whitespace().nth(3).unwrap_or("?"),
        kernel.release
    ))
}

fn spawn_error(cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::NotFound => Error::NoQemu,
        _ => Error::system("start QEMU")(cause),
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Builds the initramfs in a memfd: BusyBox, `init.sh`, the modules, and the paths that `init.sh`
/// reads.
fn initramfs(lab: &Lab, kernel: &Kernel) -> Result<File, Error> {
    let mut archive = Initramfs::with_busybox(include_str!("init.sh"))?;
    archive.add_modules("modules", kernel.modules(MODULES)?);
    archive.add("program", lab.program.as_os_str().as_bytes().to_vec());
    for (index, folder) in lab.shares.iter().enumerate() {
        archive.add(&format!("shares/share{index}"), folder.as_os_str().as_bytes().to_vec());
    }
    let write = || -> io::Result<File> {
        let file = File::from(memfd_create("initramfs", MFdFlags::MFD_CLOEXEC)?);
        archive.write_to(BufWriter::new(&file))?;
        Ok(file)
    };
    write().map_err(Error::system("write the lab's initramfs"))
}

/// The value of `-virtfs` that shares a folder for writing.
fn share_option(index: usize, folder: &Path) -> OsString {
    let mut option = format!("local,mount_tag=share{index},security_model=none,path=").into_bytes();
    // In QEMU's options, a comma inside a value is escaped by doubling it.
    let parts: Vec<&[u8]> = folder.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
    option.extend(parts.join(&b",,"[..]));
    OsString::from_vec(option)
}
