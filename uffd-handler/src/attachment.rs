use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use mvm_store::{MapRoot, SnapshotId, StoreConfig};
use mvm_wire::{ExitRecord, FailureKind, Fd, Process};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

use crate::uffd::{Faults, Span};

/// All that a handler, or its successor, needs to serve one VM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    pub pid: u32,
    pub store: StoreConfig,
    pub regions: Vec<Region>,
    /// The snapshot that the regions come from, if it is not a booted VM.
    pub snapshot: Option<SnapshotId>,
    pub prefetch: Prefetch,
    /// How long one page may take before the VM is stopped. With `None`, the VM waits until the
    /// page comes or is proven damaged.
    pub fault_timeout: Option<Duration>,
    pub uffd: Fd,
    pub process: Process,
    /// Takes the reason, if the handler has to stop the VM.
    pub exit: Fd,
}

/// A range of the VMM's address space that reads as a page map: its RAM, or one of its disks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Region {
    /// What messages call it.
    pub name: String,
    pub map: MapRoot,
    pub address: u64,
    pub base: Fd,
    /// The pages that a fork has from its parent. The base's must never be put there.
    pub covered: Vec<Range<u32>>,
}

/// What is done for a VM besides answering its faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prefetch {
    /// Maps the working set, with copies of the pages that will be written, and reads ahead.
    #[default]
    Map,
    /// Like `Map`, with copies of all of it.
    Copy,
    None,
    /// Maps no page until it is touched, and notes the order.
    Record,
}

impl Prefetch {
    pub fn is_on(self) -> bool {
        matches!(self, Self::Map | Self::Copy)
    }
}

impl Attachment {
    /// Whether a fault is unanswered, for use while no handler runs. A fault that a dead handler
    /// had read shows from the second call on.
    pub fn is_waiting(&self) -> bool {
        let unread =
            poll(&mut [PollFd::new(self.uffd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO);
        // If that fails, the next call tries again.
        let _ = self.open().and_then(|(_, spans)| spans.iter().try_for_each(Span::wake_all));
        unread == Ok(1)
    }

    /// A guest must never get a wrong page, so one that cannot get the right page ends here.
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

    /// The userfaultfd, and the span of each region in it.
    pub(crate) fn open(&self) -> io::Result<(Faults, Vec<Span>)> {
        let faults = Faults::new(self.uffd.clone().into_owned()?)?;
        let span = |region: &Region| faults.span(region.address, region.map.pages());
        let spans = self.regions.iter().map(span).collect::<io::Result<_>>()?;
        Ok((faults, spans))
    }
}
