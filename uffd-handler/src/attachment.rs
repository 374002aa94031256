//! The description of a VM that the daemon gives to a handler, so that the handler can serve the
//! VM's page faults.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use mvm_store::{MapRoot, PageNo, SnapshotId, StoreConfig};
use mvm_wire::{ExitRecord, FailureKind, Fd, Process};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, send};
use serde::{Deserialize, Serialize};

use crate::uffd::{Span, Userfaultfd};

/// Everything that a handler needs to serve one VM. The daemon keeps it, and sends it again to a
/// new handler if the first one dies.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    /// The id of the VMM's process.
    pub pid: u32,
    pub store: StoreConfig,
    pub regions: Vec<Region>,
    /// The snapshot that the VM was restored from, or `None` for a booted VM.
    pub snapshot: Option<SnapshotId>,
    pub prefetch: Prefetch,
    /// How long one page may take before the VM is stopped. With `None`, the VM waits until the
    /// page comes or is proven damaged.
    pub fault_timeout: Option<Duration>,
    /// The userfaultfd with which the VMM has registered the regions.
    pub uffd: Fd,
    pub process: Process,
    /// The VM's exit file. If the handler has to stop the VM, it writes the reason there.
    pub exit: Fd,
}

/// A range of the VMM's address space that reads as a page map: its RAM, or one of its disks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Region {
    /// The region's name in messages.
    pub name: String,
    pub map: MapRoot,
    /// Where the region starts in the VMM's address space.
    pub address: u64,
    /// The base file that the VMM has mapped at `address`.
    pub base: Fd,
    /// The pages that a fork inherits from its parent's layers. The handler must never map the
    /// base's older pages there.
    pub covered: Vec<Range<u32>>,
    /// A socket that takes the number of each covered page that faults. The VMM answers those faults.
    #[serde(default)]
    pub covered_faults: Option<Fd>,
    /// The pages of which a woken VM has been given its own copies. Mapping them would be wasted work.
    #[serde(default)]
    pub changed_pages: Vec<Range<u32>>,
}

impl Region {
    /// Passes a fault on a covered page to the VMM. If that fails, the VMM still puts the page in
    /// place in its turn, or has done so already.
    pub(crate) fn forward(&self, page: PageNo) {
        if let Some(socket) = &self.covered_faults {
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let _ = send(socket.as_fd().as_raw_fd(), &page.0.to_ne_bytes(), flags);
        }
    }
}

/// What the handler does for a VM besides answering its faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prefetch {
    /// Maps the working set, with copies of the pages that will be written, and reads ahead.
    #[default]
    Map,
    /// Like `Map`, but gives the VM a private copy of every page of the working set.
    Copy,
    /// Only answers faults.
    None,
    /// Maps no page until it is touched, and records the order of the touches.
    Record,
}

impl Prefetch {
    /// Whether the handler maps a working set and reads ahead.
    pub fn is_on(self) -> bool {
        matches!(self, Self::Map | Self::Copy)
    }
}

impl Attachment {
    /// Whether the VM has an unanswered fault. The daemon polls this while no handler runs.
    ///
    /// A fault that a dead handler had already read is invisible. Each call wakes the VM's threads
    /// so that such a fault recurs, and the next call reports it.
    pub fn is_waiting(&self) -> bool {
        let unread =
            poll(&mut [PollFd::new(self.uffd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO);
        // If the wake-up fails, the next call tries again.
        let _ = self.open().and_then(|(_, spans)| spans.iter().try_for_each(Span::wake_all));
        unread == Ok(1)
    }

    /// Writes `reason` to the VM's exit file, and kills the VMM. A guest must never get a wrong
    /// page, so it is stopped when the right page cannot be had.
    pub fn stop(&self, kind: FailureKind, reason: &str) {
        if self.process.has_ended() {
            return;
        }
        tracing::error!("stopping a VM: {reason}");
        let record = ExitRecord { outcome: Err(kind), reason: reason.to_owned() };
        let noted = record.append_to(&self.exit);
        if let Err(error) = noted.and(self.process.kill()) {
            tracing::error!("while stopping a VM: {error}");
        }
    }

    /// Opens the VM's userfaultfd, and returns it with the address span of each region.
    pub(crate) fn open(&self) -> io::Result<(Userfaultfd, Vec<Span>)> {
        let faults = Userfaultfd::new(self.uffd.clone().into_owned()?)?;
        let span = |region: &Region| faults.span(region.address, region.map.pages());
        let spans = self.regions.iter().map(span).collect::<io::Result<_>>()?;
        Ok((faults, spans))
    }
}
