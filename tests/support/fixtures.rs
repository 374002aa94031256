//! The test guests, built from source once for each run. Tests in the lab use the same files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use mvm_linux::{Initramfs, Kernel};

use super::lab::is_inside;
use super::run;

/// The distribution's kernel, in both its forms, and an initramfs to boot it with.
pub struct Linux {
    /// What `MVM_LINUX` points to.
    pub root: PathBuf,
    pub bzimage: String,
    pub elf: String,
    /// An initramfs whose `/init` is the program in `fixtures/keeper/`.
    pub initrd: String,
}

/// The path of the witness: a small kernel that fills its memory, and checks it on request.
pub fn witness() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        build("witness.elf", |target| {
            run(Command::new(source("kernels/witness/build")).arg(target));
        })
    });
    &PATH
}

/// The path of a kernel that serves HTTP on port 8080, as a unikernel does.
pub fn server_guest() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        build("server.elf", |target| {
            run(Command::new(source("kernels/server/build")).arg(target));
        })
    });
    &PATH
}

/// Builds a guest that has only a PVH entry, and prints what it was handed.
pub fn pvh_guest(target: &Path) {
    run(Command::new(source("kernels/pvh/build")).arg(target));
}

/// A stand-in for Firecracker's side of its page-fault protocol.
pub fn peer() -> &'static str {
    static PATH: LazyLock<String> =
        LazyLock::new(|| build("peer", |it| compile("peer/peer.c", it)));
    &PATH
}

/// The path of `fixtures/probe/probe.c`, built as a static program for Linux guests.
pub fn probe() -> &'static str {
    static PATH: LazyLock<String> =
        LazyLock::new(|| build("probe", |it| compile("probe/probe.c", it)));
    &PATH
}

/// The path of a static HTTP server for Linux guests.
pub fn web() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| build("web", |it| compile("probe/web.c", it)));
    &PATH
}

/// The path of a program that injects interrupts into a guest, and prints how many that took.
pub fn interrupts() -> String {
    build("interrupts", |it| compile("probe/interrupts.c", it))
}

/// The path of a program that prints what it sees of its container.
pub fn describe() -> String {
    build("describe", |it| compile("parity/describe.c", it))
}

pub fn linux() -> &'static Linux {
    static LINUX: LazyLock<Linux> = LazyLock::new(|| {
        let bzimage = Kernel::find().unwrap().image;
        let elf = build("vmlinux", |target| {
            let unpacked =
                mvm_linux::cached_elf(&File::open(&bzimage).unwrap(), target.parent().unwrap());
            fs::rename(unpacked.unwrap().unwrap(), target).unwrap();
        });
        let initrd = build("keeper.cpio", |target| {
            compile("keeper/keeper.c", target);
            let mut archive = Initramfs::default();
            archive.add("init", fs::read(target).unwrap());
            archive.write_to(File::create(target).unwrap()).unwrap();
        });
        let root = bzimage.ancestors().nth(2).unwrap().to_owned();
        Linux { root, bzimage: bzimage.display().to_string(), elf, initrd }
    });
    &LINUX
}

fn compile(path: &str, target: &Path) {
    let flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-static", "-pthread", "-o"];
    run(Command::new("gcc").args(flags).arg(target).arg(source(path)));
}

/// Has `make` write a file or a folder, moves that into Cargo's temporary folder, and returns its path.
/// In the lab nothing is built: the test outside has done that already.
pub fn build(name: &str, make: impl FnOnce(&Path)) -> String {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    if !is_inside() {
        let scratch = tempfile::tempdir_in(folder).unwrap();
        make(&scratch.path().join(name));
        let _ = fs::remove_dir_all(folder.join(name));
        fs::rename(scratch.path().join(name), folder.join(name)).unwrap();
    }
    folder.join(name).display().to_string()
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(path)
}
