//! Firecracker, with mvm as the store and the page handler of its snapshot.

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::starts::Peer;
use crate::firecracker::{HANDLER_SOCKET, Vm};
use crate::mvm::{self, Service, Store};
use crate::report::{Case, Samples};
use crate::say;
use crate::session::Session;
use crate::timing::several;

/// Its snapshot's name goes from the store when it is dropped.
pub struct Served<'a> {
    session: &'a Session,
    peer: &'a Peer<'a>,
    service: &'a Service,
    store: &'a Store,
    name: String,
}

impl<'a> Served<'a> {
    /// Imports the peer's snapshot, and records its working set.
    pub fn prepare(
        session: &'a Session,
        peer: &'a Peer<'a>,
        service: &'a Service,
        store: &'a Store,
    ) -> Result<Self> {
        say("Importing Firecracker's snapshot");
        let name = format!("bench-firecracker-{}", std::process::id());
        service.connect(store)?.import_firecracker(
            &name,
            &peer.snapshot.state(),
            &peer.snapshot.memory(),
        )?;
        let served = Self { session, peer, service, store, name };
        if session.records {
            let (mut vm, _home) = served.spawn(&["--record"])?;
            vm.load(&peer.snapshot)?;
            session.check(&vm.ask(&session.request)?)?;
            ensure!(vm.end()?, "`mvm snapshot serve --record` failed");
        }
        Ok(served)
    }

    /// Each VM has a new handler with an empty cache. Like the example handler, that is started
    /// before the clock is.
    pub fn sample(&self, samples: &mut Samples) -> Result<()> {
        let spawned = several(self.session.concurrency, || self.spawn(&[]))?;
        let (mut vms, _homes): (Vec<Vm>, Vec<TempDir>) = spawned.into_iter().unzip();
        // With no time to settle, in which the handler would fetch the working set for free.
        self.peer.time(&mut vms, &Case::mvm("under-firecracker"), samples)?;
        vms.iter_mut().try_for_each(|vm| vm.end().map(drop))
    }

    fn spawn(&self, flags: &[&str]) -> Result<(Vm, TempDir)> {
        let (mut vm, home) = (
            self.peer.firecracker.spawn()?,
            TempDir::with_prefix_in("home-", self.session.folder())?,
        );
        self.session.settle()?;
        let mut command = mvm::command(&self.session.context.program, home.path());
        command.args([
            "snapshot",
            "serve",
            &self.name,
            "--socket",
            HANDLER_SOCKET,
            "--state-out",
            "state",
        ]);
        vm.start_handler(command.args(flags).envs(self.store.environment()))?;
        Ok((vm, home))
    }
}

impl Drop for Served<'_> {
    fn drop(&mut self) {
        let removed = self
            .service
            .connect_for_cleanup(self.store)
            .and_then(|mut it| it.remove_snapshot(&self.name));
        if let Err(error) = removed {
            say(format_args!("The snapshot {} may be left in the store: {error:#}", self.name));
        }
    }
}
