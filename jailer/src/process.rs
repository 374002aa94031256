//! The last steps before the jailed program runs, and the other calls that have no safe form.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid};

use crate::Options;

/// Has `command` give up root's privileges and this process's descriptors before it runs. With
/// `needs_proc`, it gets a `/proc` that shows only its own user's processes. That is mounted this late
/// because it must belong to the program's PID namespace.
pub(crate) fn prepare(command: &mut Command, options: &Options, needs_proc: bool) {
    let (uid, gid, is_daemon) = (Uid::from(options.uid), Gid::from(options.gid), options.daemonize);
    let last_steps = move || {
        if needs_proc {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            mount(
                Some(c"proc"),
                c"/proc",
                Some(c"proc"),
                flags,
                Some(c"hidepid=ptraceable,subset=pid"),
            )?;
        }
        if is_daemon {
            unistd::setsid()?;
        }
        // SAFETY: the call takes no pointer, and closes nothing before the exec.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
        })?;
        prctl::set_no_new_privs()?;
        unistd::setgroups(&[])?;
        unistd::setresgid(gid, gid, gid)?;
        Ok(unistd::setresuid(uid, uid, uid)?)
    };
    // SAFETY: the closure only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(last_steps) };
}

/// The dynamic loader and the shared libraries of this process, by the paths at which they were found.
pub(crate) fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn add(
        object: *mut libc::dl_phdr_info,
        _: usize,
        paths: *mut c_void,
    ) -> c_int {
        // SAFETY: libc passes a valid object with a name, and the pointer that it was given below.
        let (name, paths) =
            unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *paths.cast::<Vec<PathBuf>>()) };
        // The program itself and the vDSO have no path.
        paths.extend(
            Some(PathBuf::from(OsStr::from_bytes(name.to_bytes()))).filter(|it| it.is_absolute()),
        );
        0
    }
    let mut paths: Vec<PathBuf> = Vec::new();
    // SAFETY: `paths` outlives the call, and has the type that `add` expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths
}
