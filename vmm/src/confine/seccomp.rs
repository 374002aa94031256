//! Compiles the lists of allowed system calls into seccomp filters, and reports a call that a
//! filter stops.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, Cursor, Write};
use std::sync::OnceLock;

use nix::libc::{self, c_int, c_void, siginfo_t};
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{BackendError, BpfProgram, SeccompAction};
use seccompiler::{SeccompCondition, SeccompFilter, SeccompRule, TargetArch};

use super::ThreadRole;
use super::syscalls::{self, Args, SyscallRule};
use crate::error::{Context, Result};

/// The exit status after a forbidden call. A shell reports the same for a process that `SIGSYS` has
/// killed.
pub(super) const STATUS: c_int = 128 + libc::SIGSYS;

/// The compiled filters of the roles other than `Setup`. They are set once the process is confined.
static ROLE_FILTERS: OnceLock<[(ThreadRole, BpfProgram); 3]> = OnceLock::new();

/// Installs the filter of `ThreadRole::Setup` on this thread, and so on every thread that it
/// starts.
pub(super) fn install() -> Result<()> {
    let action = SigAction::new(SigHandler::SigAction(report), SaFlags::empty(), SigSet::all());
    // SAFETY: the handler neither allocates nor locks.
    unsafe { signal::sigaction(Signal::SIGSYS, &action) }.context("install a signal handler")?;

    let allowing =
        |role| compile(&syscalls::allowed_for(role), SeccompAction::Allow, SeccompAction::Trap);
    let narrower = |role| allowing(role).map(|program| (role, program));
    let programs = [
        narrower(ThreadRole::Vcpu)?,
        narrower(ThreadRole::Device)?,
        narrower(ThreadRole::Control)?,
    ];
    let failing = syscalls::FAILING.map(|call| (call, Args::Any));
    let no_such_call = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    apply(&compile(&failing, no_such_call, SeccompAction::Allow)?)?;
    apply(&allowing(ThreadRole::Setup)?)?;
    ROLE_FILTERS.get_or_init(|| programs);
    Ok(())
}

/// Adds a role's filter to this thread's. In a process that is not confined, it does nothing.
pub(super) fn add_role_filter(role: ThreadRole) -> Result<()> {
    let mut own = ROLE_FILTERS.get().into_iter().flatten().filter(|(of, _)| *of == role);
    own.try_for_each(|(_, program)| apply(program))
}

fn apply(program: &BpfProgram) -> Result<()> {
    seccompiler::apply_filter(program).map_err(io::Error::other).context("filter system calls")
}

/// Builds a filter that takes the action `listed` for `calls`, and `other` for all else.
fn compile(
    calls: &[SyscallRule],
    listed: SeccompAction,
    other: SeccompAction,
) -> Result<BpfProgram> {
    let compile = || -> Result<BpfProgram, BackendError> {
        let mut rules: BTreeMap<i64, Vec<SeccompRule>> = BTreeMap::new();
        for &(call, only) in calls {
            let own = rules.entry(call).or_default();
            // The kernel uses only the lower 32 bits of each argument that is tested here.
            let test = |position, how, value| SeccompCondition::new(position, Dword, how, value);
            own.push(SeccompRule::new(match only {
                Args::Any => continue,
                // seccompiler allows any arguments only if a call has no rules, so add none to such
                // a call.
                _ if calls.contains(&(call, Args::Any)) => continue,
                Args::Is(position, value) => vec![test(position, Eq, value)?],
                Args::FirstTwoAre(first, second) => vec![test(0, Eq, first)?, test(1, Eq, second)?],
                Args::LacksBits(position, bits) => vec![test(position, MaskedEq(bits), 0)?],
            })?);
        }
        SeccompFilter::new(rules, other, listed, TargetArch::x86_64)?.try_into()
    };
    compile().map_err(io::Error::other).context("compile a filter")
}

extern "C" fn report(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    const CALL_OFFSET: usize = 24;
    // SAFETY: the kernel passes a whole `siginfo_t`, which for this signal has the call there.
    let call = unsafe { info.byte_add(CALL_OFFSET).cast::<c_int>().read() };
    let mut line = [0; 80];
    let mut cursor = Cursor::new(&mut line[..]);
    let _ = writeln!(cursor, "mvm-vmm: system call {call} is outside its seccomp list");
    let len = cursor.position().try_into().unwrap_or(0);
    let _ = rustix::io::write(io::stderr(), &line[..len]);
    // SAFETY: it takes no pointer.
    unsafe { libc::_exit(STATUS) }
}
