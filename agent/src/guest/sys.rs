//! Safe wrappers for the ioctls that the nix crate does not wrap.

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
