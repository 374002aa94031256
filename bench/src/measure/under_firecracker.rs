//! The `under-firecracker` case: Firecracker restores a snapshot whose pages come from mvm's store,
//! through `mvm snapshot serve`.

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::starts::FirecrackerBaseline;
use crate::firecracker::{HANDLER_SOCKET, Vm};
use crate::mvm::{self, Daemon, Store};
use crate::print_status;
use crate::report::{Case, Samples};
use crate::session::Session;
use crate::timing::make_n;

/// Firecracker's snapshot, imported into a store. Dropping this removes the name from the store.
pub struct FirecrackerWithMvmHandler<'a> {
    session: &'a Session,
    baseline: &'a FirecrackerBaseline<'a>,
    daemon: &'a Daemon,
    store: &'a Store,
    name: String,
}

impl<'a> FirecrackerWithMvmHandler<'a> {
    /// Imports the baseline's snapshot, and records its working set unless the user turned that
    /// off.
    pub fn prepare(
        session: &'a Session,
        baseline: &'a FirecrackerBaseline<'a>,
        daemon: &'a Daemon,
        store: &'a Store,
    ) -> Result<Self> {
        print_status("Importing Firecracker's snapshot");
        let name = format!("bench-firecracker-{}", std::process::id());
        daemon.connect(store)?.import_firecracker(
            &name,
            &baseline.snapshot.state(),
            &baseline.snapshot.memory(),
        )?;
        let case = Self { session, baseline, daemon, store, name };
        if session.records_working_set {
            let (mut vm, _home) = case.spawn(&["--record"])?;
            vm.load(&baseline.snapshot)?;
            session.check(&vm.ask(&session.request)?)?;
            ensure!(vm.end()?, "`mvm snapshot serve --record` failed");
        }
        Ok(case)
    }

    /// Takes one round of samples. Each VM gets a new handler with an empty cache. As with
    /// Firecracker's example handler, the handler is started before the clock is.
    pub fn sample(&self, samples: &mut Samples) -> Result<()> {
        let spawned = make_n(self.session.concurrency, || self.spawn(&[]))?;
        let (mut vms, _homes): (Vec<Vm>, Vec<TempDir>) = spawned.into_iter().unzip();
        // Do not let the host settle here: the handler would fetch the working set off the clock.
        self.baseline.time(&mut vms, &Case::mvm("under-firecracker"), samples)?;
        vms.iter_mut().try_for_each(|vm| vm.end().map(drop))
    }

    /// Starts Firecracker and a handler for it. Returns them with the handler's temporary home.
    fn spawn(&self, flags: &[&str]) -> Result<(Vm, TempDir)> {
        let (mut vm, home) = (
            self.baseline.firecracker.spawn()?,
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

impl Drop for FirecrackerWithMvmHandler<'_> {
    fn drop(&mut self) {
        let removed = self
            .daemon
            .connect_for_cleanup(self.store)
            .and_then(|mut it| it.remove_snapshot(&self.name));
        if let Err(error) = removed {
            print_status(format_args!(
                "The snapshot {} may be left in the store: {error:#}",
                self.name
            ));
        }
    }
}
