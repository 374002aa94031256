//! Safe wrappers for the system calls that the nix crate does not wrap in full.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::libc;
use nix::pty::Winsize;

use mvm_wire::stream::WindowSize;

/// Sets the window size of a pseudo-terminal.
pub(super) fn resize(terminal: impl AsFd, size: WindowSize) -> io::Result<()> {
    nix::ioctl_write_ptr_bad!(set_size, libc::TIOCSWINSZ, Winsize);
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the argument has the type that the request takes.
    Ok(unsafe { set_size(terminal.as_fd().as_raw_fd(), &size) }.map(drop)?)
}

/// Mixes `entropy` into the kernel's pool, and makes the kernel's generators reseed from the pool.
/// `random` is an open `/dev/urandom`.
pub(super) fn reseed(random: impl AsFd, entropy: &[u8]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        bits: libc::c_int,
        len: libc::c_int,
        bytes: [u8; 32],
    }
    nix::ioctl_write_ptr_bad!(add_entropy, nix::request_code_write!(b'R', 3, 8), PoolInfo);
    nix::ioctl_none!(reseed_generators, b'R', 7);

    let bytes = *entropy.first_chunk().ok_or_else(|| io::Error::other("too little entropy"))?;
    let fd = random.as_fd().as_raw_fd();
    // SAFETY: `PoolInfo` is `struct rand_pool_info`, followed by as many bytes as it says.
    unsafe { add_entropy(fd, &PoolInfo { bits: 256, len: 32, bytes }) }?;
    // SAFETY: the request takes no argument.
    Ok(unsafe { reseed_generators(fd) }.map(drop)?)
}

/// Sends any signal, a real-time one too. A negative `pid` means a process group. A target that has
/// ended is not an error.
pub(super) fn kill(pid: i32, signal: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::kill(pid, signal) };
}

/// Ignores a signal, or gives it its default action. The C library refuses that for the signals that
/// it uses between threads, so the process must have only one.
pub(super) fn set_ignored(signal: i32, is_ignored: bool) -> io::Result<()> {
    let action = [if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL }, 0, 0, 0];
    let (no_old_action, mask_len) = (std::ptr::null::<u8>(), size_of::<u64>());
    // SAFETY: `action` is the kernel's `struct sigaction`, with no handler of ours, flags or mask.
    let result =
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &action, no_old_action, mask_len) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

/// Writes out the file system that holds `file`, marks it as clean, and blocks all later writes.
pub(super) fn freeze_file_system(file: impl AsFd) -> nix::Result<()> {
    nix::ioctl_readwrite!(fifreeze, b'X', 119, libc::c_int);
    // SAFETY: the request ignores its argument.
    unsafe { fifreeze(file.as_fd().as_raw_fd(), &mut 0) }.map(drop)
}

/// Commits and empties the journal of the ext4 that holds `file`. With `erases`, it also discards
/// the journal's blocks.
pub(super) fn checkpoint_journal(file: impl AsFd, erases: bool) -> nix::Result<()> {
    const DISCARD: u32 = 1;
    nix::ioctl_write_ptr!(ext4_ioc_checkpoint, b'f', 43, u32);
    // SAFETY: the request reads its flags from a `u32`.
    unsafe { ext4_ioc_checkpoint(file.as_fd().as_raw_fd(), &if erases { DISCARD } else { 0 }) }
        .map(drop)
}

/// Discards all free blocks of the ext4 that holds `file`.
pub(super) fn trim_free_blocks(file: impl AsFd) -> nix::Result<()> {
    nix::ioctl_readwrite!(fitrim, b'X', 121, [u64; 3]);
    // Ext4 skips the groups that it has trimmed before, unless the last call had a larger minimum. So
    // the first call has one, and covers next to nothing.
    for (len, minimum) in [(4096, 1 << 20), (u64::MAX, 0)] {
        // SAFETY: `struct fstrim_range` is a start, a length and a minimum, of 64 bits each.
        unsafe { fitrim(file.as_fd().as_raw_fd(), &mut [0, len, minimum]) }?;
    }
    Ok(())
}
