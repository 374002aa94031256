//! The system calls that each kind of thread may make.

use kvm_bindings::*;
use nix::libc::{self, *};
use nix::{request_code_none, request_code_read, request_code_readwrite, request_code_write};

use super::ThreadRole;

/// The number of an allowed system call, and what its arguments must be.
pub(super) type SyscallRule = (c_long, Args);

/// A condition on a system call's arguments.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Args {
    Any,
    /// The argument at this position has this value.
    Is(u8, u64),
    /// The first two arguments have these values.
    FirstTwoAre(u64, u64),
    /// The argument at this position has none of these bits.
    LacksBits(u8, u64),
}

/// Calls that fail with `ENOSYS` instead of ending the process. libc tries to read its own settings
/// from files. It also falls back from `clone3`, whose flags a filter cannot see, to `clone`.
pub(super) const FAILING: [c_long; 2] = [SYS_openat, SYS_clone3];

/// All calls that a thread in `role` may make.
pub(super) fn allowed_for(role: ThreadRole) -> Vec<SyscallRule> {
    match role {
        ThreadRole::Device => [runtime(), devices()].concat(),
        ThreadRole::Vcpu => [allowed_for(ThreadRole::Device), vcpu()].concat(),
        ThreadRole::Control => [allowed_for(ThreadRole::Device), control()].concat(),
        ThreadRole::Setup => [allowed_for(ThreadRole::Control), vcpu(), setup()].concat(),
    }
}

/// The calls for memory, threads, locks and clocks. No page can become executable, and no thread
/// can get a namespace.
fn runtime() -> Vec<SyscallRule> {
    const THREAD: c_int = CLONE_VM
        | CLONE_FS
        | CLONE_FILES
        | CLONE_SIGHAND
        | CLONE_THREAD
        | CLONE_SYSVSEM
        | CLONE_SETTLS
        | CLONE_PARENT_SETTID
        | CLONE_CHILD_CLEARTID;
    #[rustfmt::skip]
    let plain = any(&[
        SYS_brk, SYS_munmap, SYS_mremap, SYS_futex, SYS_sched_yield, SYS_sched_getaffinity, SYS_rseq,
        SYS_set_robust_list, SYS_sigaltstack, SYS_rt_sigprocmask, SYS_rt_sigreturn,
        SYS_restart_syscall, SYS_clock_gettime, SYS_clock_nanosleep, SYS_getrandom, SYS_getpid,
        SYS_gettid, SYS_close, SYS_exit, SYS_exit_group,
    ]);
    let narrow = vec![
        (SYS_mmap, Args::LacksBits(2, number(PROT_EXEC))),
        (SYS_mprotect, Args::LacksBits(2, number(PROT_EXEC))),
        (SYS_clone, Args::Is(0, number(THREAD))),
        (SYS_tgkill, Args::Is(0, std::process::id().into())),
        (SYS_seccomp, Args::Is(0, SECCOMP_SET_MODE_FILTER.into())),
    ];
    // `MADV_GUARD_INSTALL`, with which glibc ends a stack from 2.42 on.
    let advice = with(SYS_madvise, 2, &[MADV_DONTNEED, 102]);
    let settings = with(SYS_prctl, 0, &[PR_SET_NAME, PR_SET_NO_NEW_PRIVS]);
    // Rust and libc put these back to their defaults on the way to a crash.
    let crashes = with(SYS_rt_sigaction, 0, &[SIGSEGV, SIGBUS, SIGABRT]);
    [plain, narrow, crashes, advice, settings, with(SYS_fcntl, 1, &[F_GETFD]), any(&FAILING)]
        .concat()
}

/// The calls for I/O on the descriptors that the VMM was given, and for raising interrupts.
fn devices() -> Vec<SyscallRule> {
    #[rustfmt::skip]
    let plain = any(&[
        SYS_read, SYS_write, SYS_pread64, SYS_pwrite64, SYS_fdatasync, SYS_fallocate, SYS_recvfrom,
        SYS_accept4, SYS_shutdown, SYS_epoll_ctl, SYS_epoll_wait, SYS_timerfd_settime, SYS_preadv2,
        SYS_pwritev2,
    ]);
    let to_peer_only = vec![(SYS_sendto, Args::Is(5, 0))];
    let options = with(SYS_setsockopt, 2, &[SO_LINGER, TCP_NODELAY]);
    [plain, to_peer_only, options, ioctls(&[write::<kvm_irq_level>(0x61), TUNSETOFFLOAD])].concat()
}

/// The calls for running a vCPU.
fn vcpu() -> Vec<SyscallRule> {
    let (run, kvmclock_ctrl) = (none(0x80), none(0xad));
    ioctls(&[run, kvmclock_ctrl, read::<kvm_regs>(0x81)])
}

/// The calls for answering the daemon: messages with descriptors, saving the state, forking a
/// holder process, and filling a fork's memory.
fn control() -> Vec<SyscallRule> {
    const FORK: c_int = CLONE_CHILD_CLEARTID | CLONE_CHILD_SETTID | SIGCHLD;
    #[rustfmt::skip]
    let plain = any(&[
        SYS_sendmsg, SYS_recvmsg, SYS_memfd_create, SYS_writev, SYS_lseek, SYS_fstat, SYS_wait4,
        SYS_close_range, SYS_ftruncate, SYS_pipe2, SYS_eventfd2, SYS_poll,
    ]);
    let narrow = vec![
        (SYS_clone, Args::Is(0, number(FORK))),
        (SYS_madvise, Args::Is(2, number(MADV_DONTFORK))),
        (SYS_madvise, Args::Is(2, number(MADV_DOFORK))),
        (SYS_madvise, Args::Is(2, number(MADV_POPULATE_WRITE))),
        (SYS_madvise, Args::Is(2, number(MADV_HUGEPAGE))),
        (SYS_madvise, Args::Is(2, number(MADV_NOHUGEPAGE))),
        // A datagram socket could send to any path.
        (SYS_socketpair, Args::FirstTwoAre(number(AF_UNIX), number(SOCK_STREAM | SOCK_CLOEXEC))),
    ];
    let (check_extension, pagemap_scan) = (none(0x03), request_code_readwrite!(b'f', 16, 96));
    let userfaultfd = ioctls(&[
        request_code_readwrite!(0xaa, 0, 32), // UFFDIO_REGISTER
        request_code_read!(0xaa, 1, 16),      // UFFDIO_UNREGISTER
        request_code_read!(0xaa, 2, 16),      // UFFDIO_WAKE
        request_code_readwrite!(0xaa, 3, 40), // UFFDIO_COPY
        request_code_readwrite!(0xaa, 4, 32), // UFFDIO_ZEROPAGE
        request_code_readwrite!(0xaa, 7, 32), // UFFDIO_CONTINUE
    ]);
    let requests = ioctls(&[
        libc::FIONBIO,
        pagemap_scan,
        check_extension,
        both::<kvm_irqchip>(0x62),
        read::<kvm_clock_data>(0x7c),
        read::<kvm_regs>(0x81),
        read::<kvm_sregs>(0x83),
        both::<kvm_msrs>(0x88),
        read::<kvm_lapic_state>(0x8e),
        read::<kvm_mp_state>(0x98),
        read::<kvm_vcpu_events>(0x9f),
        read::<kvm_debugregs>(0xa1),
        read::<kvm_xsave>(0xa4),
        read::<kvm_xcrs>(0xa6),
        read::<kvm_xsave>(0xcf),
    ]);
    [
        plain,
        narrow,
        userfaultfd,
        requests,
        with(SYS_fcntl, 1, &[F_DUPFD_CLOEXEC, F_SETFL, F_ADD_SEALS]),
    ]
    .concat()
}

/// The calls for loading a kernel or a saved state.
fn setup() -> Vec<SyscallRule> {
    #[rustfmt::skip]
    let plain = any(&[
        SYS_statx, SYS_newfstatat, SYS_epoll_create1, SYS_timerfd_create, SYS_rt_sigaction,
    ]);
    let requests = ioctls(&[
        // The kernel's header has the direction of `KVM_SET_IRQCHIP` wrong.
        read::<kvm_irqchip>(0x63),
        write::<kvm_clock_data>(0x7b),
        write::<kvm_regs>(0x82),
        write::<kvm_sregs>(0x84),
        write::<kvm_msrs>(0x89),
        write::<kvm_lapic_state>(0x8f),
        write::<kvm_mp_state>(0x99),
        write::<kvm_vcpu_events>(0xa0),
        write::<kvm_debugregs>(0xa2),
        write::<kvm_xsave>(0xa5),
        write::<kvm_xcrs>(0xa7),
        both::<kvm_pre_fault_memory>(0xd5),
    ]);
    [plain, requests].concat()
}

fn any(calls: &[c_long]) -> Vec<SyscallRule> {
    calls.iter().map(|&call| (call, Args::Any)).collect()
}

/// Allows `call` if its argument at `position` is one of `values`.
fn with(call: c_long, position: u8, values: &[c_int]) -> Vec<SyscallRule> {
    values.iter().map(|&value| (call, Args::Is(position, number(value)))).collect()
}

fn ioctls(requests: &[u64]) -> Vec<SyscallRule> {
    requests.iter().map(|&request| (SYS_ioctl, Args::Is(1, request))).collect()
}

fn number(value: c_int) -> u64 {
    value.cast_unsigned().into()
}

// These functions compute the numbers of KVM's ioctls from their direction and their argument's
// type. kvm-ioctls does not export the numbers.

fn none(number: u8) -> u64 {
    request_code_none!(KVMIO, number)
}

fn read<T>(number: u8) -> u64 {
    request_code_read!(KVMIO, number, size_of::<T>())
}

fn write<T>(number: u8) -> u64 {
    request_code_write!(KVMIO, number, size_of::<T>())
}

fn both<T>(number: u8) -> u64 {
    request_code_readwrite!(KVMIO, number, size_of::<T>())
}
