//! Puts a parent's pages into a fork's RAM while the fork already runs.
//!
//! Two kinds of page are not in place when a fork starts: those of a layer that a holder process is
//! still copying, and those in runs too short to map, of which the fork gets its own copies. A
//! thread answers the faults on them, and once a layer is complete, copies its short runs between
//! the faults. It then closes its userfaultfd, and the kernel handles all later faults by itself.
//!
//! Short runs over a stored base lie under the page handler's userfaultfd. The handler forwards
//! their faults through a socket.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollEvent};
use userfaultfd::Uffd;

use super::layer::{BLOCK_BYTES, PackedLayer, block_pages};
use super::layer_copy::{CopyState, abandoned};
use super::mapping::Mapping;
use super::uffd::{self, Content};
use super::{PAGE_SIZE, PageRange, PageSet};

/// How many pages of a frozen base are mapped for one fault. It is what the kernel would map.
const FAULT_AROUND_PAGES: u32 = 16;
/// A fork that has waited this long for a holder shows as stalled.
const STALL_AFTER: Duration = Duration::from_secs(1);

/// One layer of a fork, and what is left to do for it.
pub(super) struct PendingLayer {
    layer: PackedLayer,
    /// Present until the holder has completed the layer.
    notifications: Option<Epoll>,
    /// The layer's pages that are mapped from its file. The fork gets copies of the others.
    mapped: PageSet,
    /// The pages whose copies have yet to be made.
    uncopied: PageSet,
}

/// What lies under the layers.
pub(super) struct Underlay {
    /// The anonymous memory, which reads as zeroes.
    pub holes: PageSet,
    /// The pages at which a frozen base has data.
    pub frozen_data: PageSet,
    /// For a stored base: the page handler's userfaultfd, and the socket on which the handler
    /// forwards faults.
    pub stored: Option<(Uffd, UnixStream)>,
}

/// The work of filling one fork's RAM.
pub(crate) struct Filler {
    mapping: Arc<Mapping>,
    layers: Vec<PendingLayer>,
    underlay: Underlay,
    /// It is `None` for a user who has no access to userfaultfd.
    uffd: Option<Uffd>,
    /// The pages that are registered with `uffd`.
    registered: PageSet,
    buffer: Box<[u8; BLOCK_BYTES]>,
    /// How long one wait for a holder may take.
    pub(super) fault_timeout: Option<Duration>,
    /// Set while a wait for a holder has taken over `STALL_AFTER`.
    pub(super) is_stalled: Arc<AtomicBool>,
}

impl PendingLayer {
    pub fn new(layer: PackedLayer, mapped: PageSet) -> io::Result<Self> {
        let notifications = layer.progress.as_ref().map(|it| it.watch()).transpose()?;
        Ok(Self { uncopied: &layer.pages - &mapped, layer, notifications, mapped })
    }

    fn is_done(&self) -> bool {
        self.notifications.is_none() && self.uncopied.is_empty()
    }
}

impl Filler {
    /// Registers the pages that are not in place, so that a touch of one waits for `fill`. Returns
    /// `None` if there is nothing left to do. Without a userfaultfd, all the work is done here.
    pub(super) fn new(
        mapping: Arc<Mapping>,
        layers: Vec<PendingLayer>,
        mut underlay: Underlay,
        uffd: Option<Uffd>,
    ) -> io::Result<Option<Self>> {
        let own = match underlay.stored {
            Some(_) => underlay.holes.clone(),
            None => (0..mapping.pages()).into(),
        };
        let mut registered = PageSet::default();
        for pending in &layers {
            if pending.notifications.is_some() {
                registered |= &pending.mapped;
            }
            // Registering just the short runs would split the kernel's mapping at each of them.
            if !(&pending.uncopied & &own).is_empty() {
                registered |= &own;
            }
            underlay.holes -= &pending.mapped;
            underlay.frozen_data -= &pending.layer.pages;
        }
        let buffer = Box::new([0; BLOCK_BYTES]);
        let (fault_timeout, is_stalled) = Default::default();
        let mut filler =
            Self { mapping, layers, underlay, uffd, registered, buffer, fault_timeout, is_stalled };
        let Some(uffd) = &filler.uffd else { return filler.fill().map(|()| None) };
        let (mapping, holes) = (&filler.mapping, &filler.underlay.holes);
        for run in (&filler.registered & holes).runs(u32::MAX) {
            uffd::register_anonymous(uffd, mapping, run)?;
        }
        for run in (&filler.registered - holes).runs(u32::MAX) {
            uffd::register_file(uffd, mapping, run)?;
        }
        Ok(Some(filler).filter(|it| !it.layers.iter().all(PendingLayer::is_done)))
    }

    /// Works until every page is in place. After an error the process must end while this value
    /// lives, since dropping it would let the guest read the pages that are missing.
    pub fn fill(&mut self) -> io::Result<()> {
        while !self.layers.iter().all(PendingLayer::is_done) {
            let is_copyable = |it: &PendingLayer| it.notifications.is_none() && !it.is_done();
            let copyable = self.layers.iter().position(is_copyable);
            self.serve(if copyable.is_some() { PollTimeout::ZERO } else { PollTimeout::NONE })?;
            if let Some(index) = copyable
                && let Some(page) = self.layers[index].uncopied.first()
            {
                self.place_block(index, page)?;
            }
        }
        Ok(())
    }

    /// Waits for faults and for news from the holders, and handles all that it finds.
    fn serve(&mut self, timeout: PollTimeout) -> io::Result<()> {
        let forwarded = self.underlay.stored.as_ref().map(|(_, socket)| socket.as_fd());
        let faults = self.uffd.as_ref().map(AsFd::as_fd).into_iter().chain(forwarded);
        let holders =
            self.layers.iter().filter_map(|it| Some(it.notifications.as_ref()?.0.as_fd()));
        let mut watched: Vec<PollFd> =
            faults.chain(holders).map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut watched, timeout) {
            Ok(0) | Err(Errno::EINTR) => return Ok(()),
            other => other?,
        };
        while let Some(page) = self.next_fault()? {
            self.answer(page)?;
        }
        for pending in &mut self.layers {
            if let Some(epoll) = &pending.notifications {
                // This takes the notification, so that the next poll waits for another.
                epoll.wait(&mut [EpollEvent::empty(); 2], 0u8)?;
            }
            match pending.layer.progress.as_ref().map(|it| it.state()).transpose()? {
                Some(CopyState::Abandoned) => return Err(abandoned()),
                Some(CopyState::UnderWay) => {}
                _ => (pending.layer.progress, pending.notifications) = (None, None),
            }
        }
        Ok(())
    }

    fn next_fault(&self) -> io::Result<Option<u32>> {
        let mut forwarded = [0; 4];
        if let Some((_, socket)) = &self.underlay.stored
            && (&*socket).read(&mut forwarded).is_ok_and(|len| len == forwarded.len())
        {
            return Ok(Some(u32::from_ne_bytes(forwarded)));
        }
        self.uffd.as_ref().map_or(Ok(None), |uffd| uffd::next_fault(uffd, &self.mapping))
    }

    /// Puts a page in place, along with its neighbours, and wakes the threads that wait for it.
    fn answer(&mut self, page: u32) -> io::Result<()> {
        let single = PageRange { first: page, count: 1 };
        if let Some(index) = self.layers.iter().position(|it| it.layer.pages.contains(page)) {
            self.place_block(index, page)?;
        } else if self.underlay.frozen_data.contains(page) {
            let first = page - page % FAULT_AROUND_PAGES;
            let near = &self.underlay.frozen_data & &(first..first + FAULT_AROUND_PAGES).into();
            near.runs(u32::MAX).try_for_each(|run| self.place(run, Content::File))?;
        } else {
            self.place(single, Content::Zero)?;
        }
        self.uffd_of(page).map_or(Ok(()), |uffd| uffd::wake(uffd, &self.mapping, single))
    }

    /// Puts in place all pages of the block that holds `page`.
    fn place_block(&mut self, index: usize, page: u32) -> io::Result<()> {
        let pending = &self.layers[index];
        let (layer, block) = (&pending.layer, pending.layer.block_of(page));
        self.wait_for_block(pending, block)?;
        let stored = block_pages(&layer.stored, block).map(|first| PageRange { first, count: 1 });
        let pages = &stored.collect::<PageSet>() & &layer.pages;

        let mapped = &(&pages & &pending.mapped) & &self.registered;
        mapped.runs(u32::MAX).try_for_each(|run| self.place(run, Content::File))?;
        let copied = &pages - &pending.mapped;
        if !copied.is_empty() {
            layer.read_block(block, &mut self.buffer)?;
        }
        // One call cannot span two of the kernel's mappings, and a hole is a mapping of its own.
        for part in [&copied & &self.underlay.holes, &copied - &self.underlay.holes] {
            for run in part.runs(u32::MAX) {
                let start = usize::try_from(layer.offset(run)).map_err(io::Error::other)?;
                let bytes = &self.buffer[start % BLOCK_BYTES..][..run.count as usize * PAGE_SIZE];
                self.place(run, Content::Copy(bytes))?;
            }
        }
        self.layers[index].uncopied -= &pages;
        Ok(())
    }

    fn wait_for_block(&self, pending: &PendingLayer, block: u32) -> io::Result<()> {
        let (Some(progress), Some(epoll)) = (&pending.layer.progress, &pending.notifications)
        else {
            return Ok(());
        };
        let waited = progress.wait_for_block(block, epoll, |waited| {
            self.is_stalled.store(waited > STALL_AFTER, Relaxed);
            match self.fault_timeout {
                Some(limit) if waited > limit => Err(io::Error::other(format!(
                    "the process that holds its parent's memory gave no page for {limit:?}"
                ))),
                _ => Ok(()),
            }
        });
        self.is_stalled.store(false, Relaxed);
        waited
    }

    fn place(&self, run: PageRange, content: Content) -> io::Result<()> {
        match (self.uffd_of(run.first), content) {
            (Some(uffd), _) => uffd::place(uffd, &self.mapping, run, content),
            (None, Content::Copy(bytes)) => self.mapping.slice(run).map(|it| it.copy_from(bytes)),
            (None, _) => Ok(()),
        }
    }

    /// The userfaultfd with which a page is registered.
    fn uffd_of(&self, page: u32) -> Option<&Uffd> {
        match &self.underlay.stored {
            Some((handlers, _)) if !self.registered.contains(page) => Some(handlers),
            _ => self.uffd.as_ref(),
        }
    }
}
