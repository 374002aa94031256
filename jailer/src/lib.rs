//! `mvm jailer`: starts `mvm firecracker`, or a static Firecracker, in a jail. It has the flags and the
//! folders of Firecracker's jailer, and knows nothing of VMs.

mod cgroup;
mod options;
mod process;
mod root;

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::geteuid;

pub use self::options::Options;
use self::root::Program;

const DEFAULT_OPEN_FILES: u64 = 2048;

/// Builds the jail, and runs the program in it. The program takes this process's place, unless it is to
/// be a daemon or have a PID namespace. Then this returns once it has started. The calling process must
/// have only one thread.
pub fn run(options: &Options) -> Result<()> {
    ensure!(geteuid().is_root(), "the jailer must run as root");
    let program = Program::find(&options.exec_file)?;
    let base = &options.chroot_base_dir;
    ensure!(base.is_dir(), "{} is no folder; create it, or give --chroot-base-dir", base.display());
    if let Some(path) = &options.netns {
        let join = || Ok::<_, anyhow::Error>(setns(File::open(path)?, CloneFlags::CLONE_NEWNET)?);
        join().with_context(|| format!("cannot join the network namespace {}", path.display()))?;
    }
    let folder = base.canonicalize()?.join(&program.name).join(&options.id).join("root");
    // This comes first, since joining the cgroups would change the limits of that VM.
    ensure!(!root::is_in_use(&folder)?, "a VM with this id is running in {}", folder.display());
    cgroup::join(options, &program.name)?;
    let mut pid_file = root::enter(&folder, &program, (options.uid, options.gid))
        .with_context(|| format!("cannot build the jail {}", folder.display()))?;

    let default = (Resource::RLIMIT_NOFILE, DEFAULT_OPEN_FILES);
    let has_own = options.resource_limits.iter().any(|&(resource, _)| resource == default.0);
    for &(resource, limit) in options.resource_limits.iter().chain((!has_own).then_some(&default)) {
        setrlimit(resource, limit, limit).with_context(|| format!("cannot set {resource:?}"))?;
    }
    let mut command = Command::new(format!("/{}", program.name));
    // By that name, mvm knows which of its commands to run.
    command.arg0("firecracker").args(["--id", &options.id]).args(&options.arguments);
    command.env_clear().env("TMPDIR", root::RUN);
    process::prepare(&mut command, options, program.is_mvm());
    let mut write_pid = |pid: u32| write!(pid_file, "{pid}").context("cannot write the pid file");
    let failed = || format!("cannot run {} in the jail", options.exec_file.display());
    if !(options.daemonize || options.new_pid_ns) {
        write_pid(std::process::id())?;
        return Err(command.exec()).with_context(failed);
    }
    if options.daemonize {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    }
    if options.new_pid_ns {
        unshare(CloneFlags::CLONE_NEWPID).context("cannot make a PID namespace")?;
    }
    let mut child = command.spawn().with_context(failed)?;
    write_pid(child.id()).inspect_err(|_| drop(child.kill()))
}
