//! The blocking client through which the daemon talks to the page handler.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use mvm_store::{Progress, SnapshotId, Trace};
use mvm_wire::{Channel, Error, FailureKind, Refusal};
use nix::sys::socket::{getsockopt, sockopt};

use crate::protocol::{OpenReply, REVISION, Request, VERSION};
use crate::{Attachment, CacheReport, Counters, Limits, OpenBases, Opened, VmStatus};

/// A client of whichever handler listens on a socket. Each call blocks, and uses a new connection.
#[derive(Clone, Debug)]
pub struct Handler {
    socket: PathBuf,
}

/// An attach request that has been sent. Its descriptor becomes readable once the handler has
/// answered.
pub struct Attaching(Channel);

impl Attaching {
    /// Waits for the handler's answer.
    pub fn wait(self) -> Result<(), Error> {
        self.0.answer()
    }
}

impl AsFd for Attaching {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.stream().as_fd()
    }
}

impl Handler {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// The handler's process id. It comes from the socket, so this works even if the handler is
    /// stuck.
    pub fn pid(&self) -> Result<u32, Error> {
        let peer = getsockopt(self.connect()?.stream(), sockopt::PeerCredentials);
        Ok(peer.map_err(std::io::Error::from)?.pid().unsigned_abs())
    }

    /// Fails if the handler does not answer, or is from a build that this one must replace.
    pub fn check_revision(&self, timeout: Duration) -> Result<(), Error> {
        match self.connect()?.with_timeout(timeout)?.call(&Request::Revision) {
            Ok(REVISION..) => Ok(()),
            // The handler of 0.1.0 does not know this request, and refuses it.
            Ok(_) | Err(Error::Refused(_)) => {
                let message = "it is from an earlier version of mvm";
                Err(Error::Refused(Refusal::new(FailureKind::Incompatible, message)))
            }
            Err(other) => Err(other),
        }
    }

    /// Has the handler find or create the base for each map. An eager load reports to `progress`.
    pub fn open_bases(&self, request: OpenBases, progress: &Progress) -> Result<Opened, Error> {
        let channel = self.connect()?;
        channel.send(&Request::OpenBases(request))?;
        loop {
            match channel.answer()? {
                OpenReply::Done(opened) => return Ok(opened),
                OpenReply::Loading { done, total } => progress.set(done, total),
            }
        }
    }

    /// Asks the handler to serve a VM until the VM or the handler ends, and returns without waiting
    /// for the answer. The VM's counters continue from `counters`. Only a VM that `is_new` gets its
    /// working set.
    pub fn begin_attach(
        &self,
        vm: &Attachment,
        counters: Counters,
        is_new: bool,
        timeout: Duration,
    ) -> Result<Attaching, Error> {
        let channel = self.connect()?.with_timeout(timeout)?;
        channel.send(&Request::Attach { vm: Box::new(vm.clone()), counters, is_new })?;
        Ok(Attaching(channel))
    }

    /// The pages that a VM under `Prefetch::Record` has touched so far. No page in the trace is
    /// marked as written or zero.
    pub fn trace(&self, pid: u32) -> Result<Trace, Error> {
        self.connect()?.call(&Request::Trace(pid))
    }

    /// Makes the next clone of `snapshot` read its working set again. Call this after storing a new
    /// one.
    pub fn forget(&self, snapshot: SnapshotId) -> Result<(), Error> {
        self.connect()?.call(&Request::Forget(snapshot))
    }

    /// Whether a working set of `snapshot` is loaded, so that no clone needs to be learned from.
    pub fn has_working_set(&self, snapshot: SnapshotId, timeout: Duration) -> Result<bool, Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::HasWorkingSet(snapshot))
    }

    /// The status of each VM that the handler serves, by the pid of its VMM.
    pub fn status(&self, timeout: Duration) -> Result<HashMap<u32, VmStatus>, Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::Status)
    }

    /// Applies the host's limits.
    pub fn tune(&self, limits: Limits, timeout: Duration) -> Result<(), Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::Tune(limits))
    }

    /// The handler's cache and fault statistics.
    pub fn caches(&self, timeout: Duration) -> Result<CacheReport, Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::Caches)
    }

    /// Ends the handler's leases on the maps that no VM uses.
    pub fn release(&self, timeout: Duration) -> Result<(), Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::Release)
    }

    /// Waits until the disk cache has what has been fetched.
    pub fn flush_cache(&self, timeout: Duration) -> Result<(), Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::FlushCache)
    }

    fn connect(&self) -> Result<Channel, Error> {
        Ok(Channel::new(mvm_wire::connect(&self.socket)?, VERSION))
    }
}
