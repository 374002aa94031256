//! Vectored I/O between a descriptor and guest memory, with no copy in between.
//!
//! The guest may change its memory at any time, so no Rust slice may refer to it, and the standard
//! library's vectored calls cannot be used.

#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::libc::{self, c_int, iovec, off_t};
use vm_memory::VolatileSlice;

/// The most slices in one system call.
pub(crate) const MAX_SLICES: usize = libc::UIO_MAXIOV as usize;
/// The offset that stands for the descriptor's own position.
const CURRENT_POSITION: off_t = -1;

/// Whether a read may wait for the device on which a file lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadMode {
    Blocking,
    /// The read fails with `WouldBlock` unless the page cache has the data, and with `Unsupported`
    /// on a file system that cannot tell.
    CachedOnly,
}

#[derive(Clone, Copy)]
enum Call {
    Read(ReadMode),
    Write,
}

/// The number of bytes in `slices`.
pub(crate) fn total_len(slices: &[VolatileSlice]) -> usize {
    slices.iter().map(VolatileSlice::len).sum()
}

/// Fills `slices` from a file.
pub(crate) fn read_exact_at(
    file: impl AsFd,
    slices: &[VolatileSlice],
    offset: u64,
    mode: ReadMode,
) -> io::Result<()> {
    transfer_all(Call::Read(mode), file.as_fd(), slices, offset)
}

/// Writes all of `slices` to a file.
pub(crate) fn write_all_at(
    file: impl AsFd,
    slices: &[VolatileSlice],
    offset: u64,
) -> io::Result<()> {
    transfer_all(Call::Write, file.as_fd(), slices, offset)
}

/// Writes `slices` with one call, which a tap takes as one frame.
pub(crate) fn write_frame(tap: impl AsFd, slices: &[VolatileSlice]) -> io::Result<()> {
    transfer(Call::Write, tap.as_fd(), slices, CURRENT_POSITION).map(drop)
}

/// Reads a tap's next frame, and returns its length.
pub(crate) fn read_frame(tap: impl AsFd, slices: &[VolatileSlice]) -> io::Result<usize> {
    transfer(Call::Read(ReadMode::Blocking), tap.as_fd(), slices, CURRENT_POSITION)
}

fn transfer_all(
    call: Call,
    file: BorrowedFd,
    slices: &[VolatileSlice],
    offset: u64,
) -> io::Result<()> {
    let mut offset = off_t::try_from(offset).map_err(|_| ErrorKind::InvalidInput)?;
    let mut slices: Vec<_> = slices.iter().copied().filter(|slice| !slice.is_empty()).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let mut moved = match transfer(call, file, &rest[..rest.len().min(MAX_SLICES)], offset) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            other => other?,
        };
        offset = offset.saturating_add_unsigned(moved as u64);
        while let Some(first) = rest.first_mut() {
            if moved < first.len() {
                *first = first.offset(moved).map_err(io::Error::other)?;
                break;
            }
            moved -= first.len();
            rest = &mut rest[1..];
        }
    }
    Ok(())
}

fn transfer(
    call: Call,
    fd: BorrowedFd,
    slices: &[VolatileSlice],
    offset: off_t,
) -> io::Result<usize> {
    let describe = |slice: &VolatileSlice| iovec {
        iov_base: slice.ptr_guard_mut().as_ptr().cast(),
        iov_len: slice.len(),
    };
    let (fd, list) = (fd.as_raw_fd(), Vec::from_iter(slices.iter().map(describe)));
    let count = c_int::try_from(list.len()).map_err(|_| ErrorKind::InvalidInput)?;
    // SAFETY: `list` has `count` entries. Each describes a `VolatileSlice`, whose memory stays
    // mapped while it is borrowed, and may be read and written by others meanwhile.
    let moved = unsafe {
        match call {
            Call::Read(ReadMode::Blocking) => libc::preadv2(fd, list.as_ptr(), count, offset, 0),
            Call::Read(ReadMode::CachedOnly) => {
                libc::preadv2(fd, list.as_ptr(), count, offset, libc::RWF_NOWAIT)
            }
            Call::Write => libc::pwritev2(fd, list.as_ptr(), count, offset, 0),
        }
    };
    Ok(Errno::result(moved)?.cast_unsigned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_slices_than_one_call_takes_are_moved_in_order_and_a_short_file_is_an_error() {
        let file = tempfile::tempfile().unwrap();
        let mut written: Vec<u8> = (0..251).cycle().take(3 * (MAX_SLICES + 9)).collect();
        let slices: Vec<_> = written.chunks_mut(3).map(VolatileSlice::from).collect();
        write_all_at(&file, &slices, 5).unwrap();

        let mut read = vec![0; written.len()];
        let slices: Vec<_> = read.chunks_mut(2).map(VolatileSlice::from).collect();
        let past_the_end = read_exact_at(&file, &slices, 6, ReadMode::Blocking);
        assert_eq!(past_the_end.unwrap_err().kind(), ErrorKind::UnexpectedEof);
        read_exact_at(&file, &slices, 5, ReadMode::Blocking).unwrap();
        assert!(read == written);
    }
}
