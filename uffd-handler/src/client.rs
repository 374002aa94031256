use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use mvm_store::{Progress, SnapshotId, Trace};
use mvm_wire::{Channel, Error, FailureKind, Refusal};
use nix::sys::socket::{getsockopt, sockopt};

use crate::protocol::{Opening, REVISION, Request, VERSION};
use crate::{Attachment, CacheReport, Counters, Limits, OpenBases, Opened, VmStatus};

/// Whichever handler listens on a socket. Every call blocks.
#[derive(Clone, Debug)]
pub struct Handler {
    socket: PathBuf,
}

/// Its descriptor is readable once the handler has answered.
pub struct Attaching(Channel);

impl Attaching {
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

    /// Works even if the handler is stuck.
    pub fn pid(&self) -> Result<u32, Error> {
        let peer = getsockopt(self.connect()?.stream(), sockopt::PeerCredentials);
        Ok(peer.map_err(std::io::Error::from)?.pid().unsigned_abs())
    }

    /// Fails if the handler does not answer, or is from a build that this one must replace.
    pub fn check_revision(&self, timeout: Duration) -> Result<(), Error> {
        match self.connect()?.with_timeout(timeout)?.call(&Request::Revision) {
            Ok(REVISION..) => Ok(()),
            // The first release refuses the request, which it does not know.
            Ok(_) | Err(Error::Refused(_)) => {
                let message = "it is from an earlier version of mvm";
                Err(Error::Refused(Refusal::new(FailureKind::Incompatible, message)))
            }
            Err(other) => Err(other),
        }
    }

    /// Finds or makes the base for each map.
    pub fn open_bases(&self, request: OpenBases, progress: &Progress) -> Result<Opened, Error> {
        let channel = self.connect()?;
        channel.send(&Request::OpenBases(request))?;
        loop {
            match channel.answer()? {
                Opening::Done(opened) => return Ok(opened),
                Opening::Loading { done, total } => progress.set(done, total),
            }
        }
    }

    /// The handler serves the VM from now until either ends. It counts on from `counters`.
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

    /// What a VM that is being recorded has touched so far. No page is marked as written or zero.
    pub fn trace(&self, pid: u32) -> Result<Trace, Error> {
        self.connect()?.call(&Request::Trace(pid))
    }

    /// Call it when a snapshot has a new working set.
    pub fn forget(&self, snapshot: SnapshotId) -> Result<(), Error> {
        self.connect()?.call(&Request::Forget(snapshot))
    }

    pub fn status(&self, timeout: Duration) -> Result<HashMap<u32, VmStatus>, Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::Status)
    }

    pub fn tune(&self, limits: Limits, timeout: Duration) -> Result<(), Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::Tune(limits))
    }

    pub fn caches(&self, timeout: Duration) -> Result<CacheReport, Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::Caches)
    }

    /// Ends its leases on what no VM uses.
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
