//! Gets a vCPU's thread out of KVM_RUN from another thread.
//!
//! A signal alone is lost if it arrives just before the ioctl. So `immediate_exit` is set first,
//! which KVM checks on entry, after it has completed any port or MMIO access in progress.

#![allow(unsafe_code)]

use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::thread::JoinHandle;

use kvm_bindings::kvm_run;
use kvm_ioctls::VcpuFd;
use nix::libc::c_int;
use nix::sys::mman::{self, MapFlags, ProtFlags};
use nix::sys::pthread::pthread_kill;
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};

use crate::error::{Context, Result};

const SIGNAL: Signal = Signal::SIGUSR1;

/// A handle with which another thread interrupts one vCPU.
#[derive(Clone, Copy)]
pub(super) struct Kick {
    immediate_exit: &'static AtomicU8,
}

impl Kick {
    /// Maps the vCPU's shared page a second time, so that no `&mut VcpuFd` aliases the flag. The
    /// mapping stays until the process ends, as its one machine does.
    pub fn new(vcpu: &VcpuFd) -> Result<Self> {
        extern "C" fn ignore(_: c_int) {}
        let action =
            SigAction::new(SigHandler::Handler(ignore), SaFlags::SA_RESTART, SigSet::empty());
        // SAFETY: a handler that does nothing is safe at any point.
        unsafe { signal::sigaction(SIGNAL, &action) }.context("install a signal handler")?;

        const LEN: NonZeroUsize = NonZeroUsize::new(size_of::<kvm_run>()).unwrap();
        let prot = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: `vcpu` keeps the descriptor open during the call.
        let fd = unsafe { BorrowedFd::borrow_raw(vcpu.as_raw_fd()) };
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let page = unsafe { mman::mmap(None, LEN, prot, MapFlags::MAP_SHARED, fd, 0) };
        let page = page.context("map a vCPU's shared page")?.cast::<u8>().as_ptr();
        // SAFETY: the byte lies in a mapping that is never removed, and only this type writes it.
        let flag = unsafe { AtomicU8::from_ptr(page.add(offset_of!(kvm_run, immediate_exit))) };
        Ok(Self { immediate_exit: flag })
    }

    /// Makes the vCPU leave KVM_RUN, or not enter it.
    pub fn send(self, thread: &JoinHandle<()>) {
        self.immediate_exit.store(1, SeqCst);
        // It fails only if the thread has ended, and then it is out of KVM_RUN.
        let _ = pthread_kill(thread.as_pthread_t(), SIGNAL);
    }

    /// Lets the vCPU enter KVM_RUN again.
    pub fn clear(self) {
        self.immediate_exit.store(0, SeqCst);
    }
}
