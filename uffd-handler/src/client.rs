use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use mvm_store::{MapRoot, Progress, StoreConfig};
use mvm_wire::{Channel, Error, Fd};
use nix::sys::socket::{getsockopt, sockopt};

use crate::protocol::{Opening, Request, VERSION};
use crate::{Attachment, Counters, VmStatus};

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

    /// Finds or makes the base for each map. With `eager`, it returns once they are full, and
    /// reports there on the way.
    pub fn open_bases(
        &self,
        store: StoreConfig,
        maps: Vec<MapRoot>,
        eager: Option<&Progress>,
    ) -> Result<(Vec<Fd>, Counters), Error> {
        let channel = self.connect()?;
        channel.send(&Request::OpenBases { store, maps, eager: eager.is_some() })?;
        loop {
            match channel.answer()? {
                Opening::Done(bases, counters) => return Ok((bases, counters)),
                Opening::Loading { done, total } => {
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
        self.connect()?.with_timeout(timeout)?.call(&Request::Attach { vm: vm.clone(), counters })
    }

    pub fn status(&self, timeout: Duration) -> Result<HashMap<u32, VmStatus>, Error> {
        self.connect()?.with_timeout(timeout)?.call(&Request::Status)
    }

    fn connect(&self) -> Result<Channel, Error> {
        Ok(Channel::new(mvm_wire::connect(&self.socket)?, VERSION))
    }
}
