//! Copies a fork's pages into a new layer while its children already run.
//!
//! A holder process copies the layer block by block. A child that needs a block asks for it, and
//! the holder copies that block next. The holder needs neither the parent, the daemon nor the page
//! handler, so the children survive the end of any of those.
//!
//! The files are sealed before any child gets them. Only the holder's mappings, which are older
//! than the seals, can write to them.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Release;
use std::time::{Duration, Instant};

use mvm_wire::Fd;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::unistd;
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};

use super::layer::{BLOCK_BYTES, PackedLayer, block_count, block_pages};
use super::mapping::{self, Mapping};
use super::{HolderProcess, PAGE_SIZE, PageRange, PageSet, backing};

/// How long the holder waits for a first request before it starts to copy.
const HEAD_START_MS: u8 = 5;
/// How often a child that waits looks at its block without having been notified.
const RECHECK_MS: u8 = 50;

/// What the children of a fork share in order to follow the copy of one layer.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CopyProgress {
    /// A byte that is set once the whole layer is copied, and then such a byte for each block.
    flags: Fd,
    /// The writing end of a pipe that takes the numbers of wanted blocks. It reports an error once
    /// the holder has ended.
    pub requests: Fd,
    /// An eventfd that is signalled after each request. Children watch it edge-triggered and never
    /// read it, so that any number of them can share it. A child that does read it only delays the
    /// others, by `RECHECK_MS`.
    notifier: Fd,
}

/// How far a holder has come with its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CopyState {
    UnderWay,
    Complete,
    /// The holder was killed before it had copied every block.
    Abandoned,
}

/// The holder's side of a copy.
struct Copier<'a> {
    source: &'a Mapping,
    pages: &'a PageSet,
    layer: MmapRegion,
    flags: MmapRegion,
    requests: OwnedFd,
    notifier: Fd,
}

/// Makes a layer of `pages`, and starts the holder process that copies them as they are now.
pub(super) fn start(source: &Mapping, pages: PageSet) -> io::Result<(PackedLayer, HolderProcess)> {
    let (copier, file, progress) = Copier::new(source, &pages)?;
    let used = [copier.requests.as_fd(), copier.notifier.as_fd()];
    let holder = HolderProcess::start(source, &pages, used, || copier.copy_all(|_| {}))?;
    drop(copier);
    Ok((PackedLayer { file, stored: pages.clone(), pages, progress: Some(progress) }, holder))
}

impl<'a> Copier<'a> {
    /// Also returns the layer's file, and the children's side of the copy.
    fn new(source: &'a Mapping, pages: &'a PageSet) -> io::Result<(Self, Fd, CopyProgress)> {
        let (file, layer) = sealed_with_mapping("mvm-layer", pages.bytes())?;
        let flag_count = u64::from(block_count(pages)) + 1;
        let (flag_file, flags) = sealed_with_mapping("mvm-layer-progress", flag_count)?;
        let (requests, writer) = unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let notifier = Fd::new(EventFd::from_value_and_flags(1, EfdFlags::EFD_CLOEXEC)?);
        let progress = CopyProgress {
            flags: flag_file,
            requests: Fd::new(writer),
            notifier: notifier.clone(),
        };
        Ok((Self { source, pages, layer, flags, requests, notifier }, file, progress))
    }

    /// Copies each block once, and passes its number to `copied`. Requested blocks go first. It
    /// neither allocates nor locks, so a forked process may call it.
    fn copy_all(&self, mut copied: impl FnMut(u32)) -> io::Result<()> {
        let flags = self.flags.as_volatile_slice();
        let mut copy = |block: u32| -> io::Result<()> {
            // A number that is out of range has no flag, and is ignored.
            if flags.read_obj::<u8>(block as usize + 1).is_ok_and(|flag| flag == 0) {
                self.copy_block(block)?;
                flags.store(1u8, block as usize + 1, Release).or(Err(ErrorKind::InvalidInput))?;
                copied(block);
            }
            Ok(())
        };
        // The children's start needs the cores first, and ends with their first request.
        let _ = poll(&mut [PollFd::new(self.requests.as_fd(), PollFlags::POLLIN)], HEAD_START_MS);
        for next in 0..block_count(self.pages) {
            let mut wanted = [[0; 4]; 64];
            let len = unistd::read(&self.requests, wanted.as_flattened_mut()).unwrap_or(0);
            for &block in &wanted[..len / 4] {
                copy(u32::from_ne_bytes(block))?;
                self.notify()?;
            }
            copy(next)?;
        }
        flags.store(1u8, 0, Release).or(Err(ErrorKind::InvalidInput))?;
        // The end of a large process takes milliseconds, for which no child should wait.
        self.notify()
    }

    /// Wakes the children. It adds zero to the eventfd, because that cannot block even if a child
    /// has raised the count to its limit.
    fn notify(&self) -> io::Result<()> {
        Ok(unistd::write(&self.notifier, &0u64.to_ne_bytes()).map(drop)?)
    }

    /// Copies one block, and frees the holder's own pages of it. So the copy needs no memory beyond
    /// the layer's, and the parent can write to those pages without copying them.
    fn copy_block(&self, block: u32) -> io::Result<()> {
        let (mut offset, mut span) = (block as usize * BLOCK_BYTES, None);
        mapping::populate(&self.layer, offset, BLOCK_BYTES);
        for first in block_pages(self.pages, block) {
            let target =
                self.layer.get_slice(offset, PAGE_SIZE).or(Err(ErrorKind::InvalidInput))?;
            self.source.slice(PageRange { first, count: 1 })?.copy_to_volatile_slice(target);
            span.get_or_insert(first..first).end = first + 1;
            offset += PAGE_SIZE;
        }
        // This reports an error for a span with a gap that the holder has not inherited.
        span.into_iter().for_each(|span| drop(self.source.evict(span.into())));
        Ok(())
    }
}

/// Creates a memfd that only the returned mapping can write to.
fn sealed_with_mapping(name: &str, len: u64) -> io::Result<(Fd, MmapRegion)> {
    let file: File = backing::new_file(name)?;
    file.set_len(len)?;
    let (own, len) = (FileOffset::new(file.try_clone()?, 0), usize::try_from(len));
    let mapping = MmapRegion::from_file(own, len.map_err(io::Error::other)?);
    let mapping = mapping.map_err(io::Error::other)?;
    backing::seal(&file).map(|()| (Fd::new(file), mapping))
}

impl CopyProgress {
    pub fn state(&self) -> io::Result<CopyState> {
        // The pipe is examined first, since the holder may complete the layer and end in between.
        let mut pipe = [PollFd::new(self.requests.as_fd(), PollFlags::empty())];
        let has_ended = poll(&mut pipe, PollTimeout::ZERO)? > 0;
        Ok(match (self.flag(0)?, has_ended) {
            (true, _) => CopyState::Complete,
            (false, true) => CopyState::Abandoned,
            (false, false) => CopyState::UnderWay,
        })
    }

    /// Returns the epoll that `wait_for_block` needs. A confined thread could not create it.
    pub fn watch(&self) -> io::Result<Epoll> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&self.notifier, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        epoll.add(&self.requests, EpollEvent::empty())?;
        Ok(epoll)
    }

    /// Has the holder copy `block` next, and returns once the layer has it. Meanwhile `keep_waiting`
    /// is told how long that has taken, and ends the wait if it fails.
    pub fn wait_for_block(
        &self,
        block: u32,
        epoll: &Epoll,
        mut keep_waiting: impl FnMut(Duration) -> io::Result<()>,
    ) -> io::Result<()> {
        let (began, mut is_requested) = (Instant::now(), false);
        while !self.flag(u64::from(block) + 1)? {
            if self.state()? == CopyState::Abandoned {
                return Err(abandoned());
            }
            keep_waiting(began.elapsed())?;
            // A request that does not fit in the pipe is made again after the next notification.
            is_requested =
                is_requested || unistd::write(&self.requests, &block.to_ne_bytes()).is_ok();
            match epoll.wait(&mut [EpollEvent::empty(); 2], RECHECK_MS) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    fn flag(&self, index: u64) -> io::Result<bool> {
        let mut flag = [0];
        rustix::io::pread(&self.flags, &mut flag[..], index)?;
        Ok(flag != [0])
    }
}

/// The error of a child whose layer will never be complete.
pub(super) fn abandoned() -> io::Error {
    io::Error::other("the process that held its parent's memory was killed")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use vm_memory::GuestAddress;

    use super::*;

    /// Every other page of 100 is written with its own number: seven blocks, the last one short.
    fn written() -> (Mapping, PageSet) {
        let (mapping, pages) = (Mapping::new(100).unwrap(), (0..100).step_by(2));
        for page in pages.clone() {
            mapping.guest().write_obj(page, GuestAddress(u64::from(page) * 4096)).unwrap();
        }
        (mapping, pages.map(|first| PageRange { first, count: 1 }).collect())
    }

    #[test]
    fn requested_blocks_are_copied_before_the_others_and_each_block_once() {
        let (mapping, pages) = written();
        let (copier, file, progress) = Copier::new(&mapping, &pages).unwrap();
        let request =
            |block: u32| _ = unistd::write(&progress.requests, &block.to_ne_bytes()).unwrap();
        [6, 999, 6].into_iter().for_each(request);
        let mut order = Vec::new();
        let note = |block| {
            order.push(block);
            if block == 1 {
                [0, 5].into_iter().for_each(request);
            }
        };
        copier.copy_all(note).unwrap();
        assert_eq!(order, [6, 0, 1, 5, 2, 3, 4]);
        assert_eq!(progress.state().unwrap(), CopyState::Complete);

        let file: File = file.into_owned().unwrap();
        for index in 0..50u32 {
            let mut number = [0; 4];
            file.read_exact_at(&mut number, u64::from(index) * 4096).unwrap();
            assert_eq!(u32::from_ne_bytes(number), 2 * index);
        }
    }

    #[test]
    fn a_child_can_change_neither_a_layer_nor_its_progress_and_sees_the_holder_die() {
        let (mapping, pages) = written();
        let (copier, file, progress) = Copier::new(&mapping, &pages).unwrap();
        for shared in [file, progress.flags.clone()] {
            let file: File = shared.into_owned().unwrap();
            assert!(file.write_at(&[1], 0).is_err() && file.set_len(0).is_err());
            assert!(MmapRegion::<()>::from_file(FileOffset::new(file, 0), 1).is_err());
        }
        assert_eq!(progress.state().unwrap(), CopyState::UnderWay);
        drop(copier);
        let error = progress.wait_for_block(3, &progress.watch().unwrap(), |_| Ok(())).unwrap_err();
        assert_eq!(error.to_string(), abandoned().to_string());
    }

    #[test]
    fn a_child_that_fills_the_eventfd_does_not_block_the_holder_or_hide_its_notification() {
        let (mapping, pages) = written();
        let (copier, _, progress) = Copier::new(&mapping, &pages).unwrap();
        unistd::write(&progress.notifier, &(u64::MAX - 2).to_ne_bytes()).unwrap();
        let epoll = progress.watch().unwrap();
        let events = || epoll.wait(&mut [EpollEvent::empty(); 2], 0u8).unwrap();
        assert_eq!([events(), events()], [1, 0]);
        copier.copy_all(|_| {}).unwrap();
        assert_eq!((events(), progress.state().unwrap()), (1, CopyState::Complete));
    }
}
