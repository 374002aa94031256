//! Loads kernel modules: at the boot those in the initramfs, and later those on the
//! [modules disk](mvm_wire::modules_disk), when the kernel asks for one.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;

use mvm_wire::modules_disk::Index;
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module, init_module};

use crate::Context;
use crate::protocol::MODULES;

/// The program that the kernel runs for a missing module. It looks for it in the agent's root,
/// where it is a link to the agent.
pub(super) const HELPER: &str = "/sbin/modprobe";
/// A link to the device of the modules disk.
const DISK: &str = "/modules-disk";

/// Loads the kernel modules from the initramfs. Each file is deleted once it is loaded, because the
/// initramfs occupies the guest's RAM.
pub(super) fn load_from_initramfs() -> io::Result<()> {
    let entries = fs::read_dir(MODULES).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        finit_module(File::open(&path)?, c"", ModuleInitFlags::empty())
            .context(format_args!("load {}", path.display()))?;
        fs::remove_file(path)?;
    }
    Ok(())
}

/// Has the kernel ask the agent's program for missing modules, which then come from `device`.
pub(super) fn load_on_demand_from(device: &str) -> io::Result<()> {
    fs::create_dir_all("/sbin")?;
    symlink(device, DISK).and_then(|()| symlink(super::PROGRAM, HELPER))?;
    // A kernel without modules has no such setting.
    let _ = fs::write("/proc/sys/kernel/modprobe", HELPER);
    Ok(())
}

/// Loads the modules that have `wanted` as a name or an alias. This is the body of [`HELPER`].
pub(super) fn load(wanted: &str) -> io::Result<()> {
    let disk = File::open(DISK)?;
    let (index, data_start) = Index::read(&disk)?;
    let modules = index.load_order(wanted);
    if modules.is_empty() {
        return Err(io::ErrorKind::NotFound.into());
    }
    for module in modules {
        // If another helper is still loading the module, `init_module` waits for it.
        let state = fs::read(Path::new("/sys/module").join(&module.name).join("initstate"));
        if state.is_ok_and(|state| state == b"live\n") {
            continue;
        }
        let mut packed = vec![0; module.packed_len];
        disk.read_exact_at(&mut packed, data_start + module.offset)?;
        match init_module(&zstd::bulk::decompress(&packed, module.len)?, c"") {
            // A driver for a feature that this CPU lacks leaves the work to another of that alias.
            Ok(()) | Err(Errno::EEXIST | Errno::ENODEV) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
