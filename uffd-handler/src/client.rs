use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use mvm_store::Progress;
use mvm_wire::{Channel, Error};
use nix::sys::socket::{getsockopt, sockopt};

use crate::protocol::{Opening, Request, Terms, VERSION};
use crate::{Attachment, Counters, Source, VmStatus};

/// Whichever handler listens on a socket. Every call blocks.
#[derive(Clone, Debug)]
pub struct Handler {
    socket: PathBuf,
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

    /// Finds or makes the base for `source`. With `eager`, it returns once the base is full, and
    /// reports there on the way.
    pub fn open_base(
        &self,
        source: Source,
        eager: Option<&Progress>,
    ) -> Result<(File, Counters), Error> {
        let channel = self.connect()?;
        channel.send(&Request::OpenBase { source, eager: eager.is_some() }, &[])?;
        loop {
            match channel.answer()? {
                (Opening::Done(counters), mut fds) => return Ok((fds.take()?, counters)),
                (Opening::Loading { done, total }, _) => {
                    eager.iter().for_each(|bar| bar.set(done, total))
                }
            }
        }
    }

    /// The handler serves the VM from now until either ends. It counts on from `counters`.
    pub fn attach(
        &self,
        vm: &Attachment,
        counters: Counters,
        timeout: Duration,
    ) -> Result<(), Error> {
        let &Attachment { pid, address, fault_timeout, .. } = vm;
        let terms = Terms { pid, source: vm.source.clone(), address, fault_timeout, counters };
        let fds = [vm.uffd.as_fd(), vm.base.as_fd(), vm.process.as_fd(), vm.exit.as_fd()];
        self.connect()?.with_timeout(timeout)?.call(&Request::Attach(terms), &fds).map(|((), _)| ())
    }

    pub fn status(&self, timeout: Duration) -> Result<HashMap<u32, VmStatus>, Error> {
        Ok(self.connect()?.with_timeout(timeout)?.call(&Request::Status, &[])?.0)
    }

    fn connect(&self) -> Result<Channel, Error> {
        Ok(Channel::new(mvm_wire::connect(&self.socket)?, VERSION))
    }
}
