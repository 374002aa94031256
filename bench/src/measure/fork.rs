//! `mvm bench fork`: times forks by how much the parent has written since its last fork, and by the
//! size of its memory.

use anyhow::Result;
use mvm_api::Name;

use super::starts::{ConcurrentClients, FirecrackerBaseline, StartSamples, add_starts};
use crate::args::Fork;
use crate::firecracker::Backend;
use crate::guest::{Kernel, Request};
use crate::mvm::{Client, Daemon};
use crate::print_status;
use crate::report::{Case, Samples};
use crate::session::Session;

pub fn run(session: &Session, args: &Fork) -> Result<Samples> {
    let hot = args.common.guest.hot;
    let sizes = if session.guest.is_witness() { &args.sizes[..] } else { &[] };
    let witness =
        |&size: &u64| Kernel::witness(session.folder(), size, size / 2, hot.min(size / 2));
    let witnesses: Vec<Kernel> = sizes.iter().map(witness).collect::<Result<_>>()?;

    let mut samples = Samples::default();
    by_writes(session, &mut samples)?;
    for kernel in &witnesses {
        by_size(session, kernel, &mut samples)?;
    }
    Ok(samples)
}

fn by_writes(session: &Session, samples: &mut Samples) -> Result<()> {
    let baseline = FirecrackerBaseline::prepare(session)?;
    let daemon = session.daemon()?;
    let launch = || Parent::new(session, &daemon, |client| session.launch(client));
    // Each case has a parent of its own, so that none inherits what another left behind.
    let rewrite = Request::rewrite()?;
    let mut cases = vec![("after-request", &session.request, launch()?.after_first_fork()?)];
    if session.guest.is_witness() {
        cases.push(("after-rewrite", &rewrite, launch()?.after_first_fork()?));
    }
    session.rounds(samples, |samples| {
        for (case, request, parent) in &mut cases {
            add_starts(samples, &Case::mvm(case), parent.fork(Some(request))?);
        }
        let mut fresh = launch()?;
        add_starts(samples, &Case::mvm("first"), fresh.fork(None)?);
        fresh.client.stop(&fresh.name)?;
        baseline.iter().try_for_each(|baseline| baseline.sample(Backend::File, samples))
    })
}

fn by_size(session: &Session, kernel: &Kernel, samples: &mut Samples) -> Result<()> {
    print_status(format_args!("Forking a witness of {} MiB", kernel.memory_bytes >> 20));
    let daemon = session.daemon()?;
    let mut parent =
        Parent::new(session, &daemon, |client| client.boot(kernel))?.after_first_fork()?;
    session.rounds(samples, |samples| {
        add_starts(
            samples,
            &Case::sized(kernel.memory_bytes),
            parent.fork(Some(&session.request))?,
        );
        Ok(())
    })
}

/// A running VM that is forked repeatedly.
struct Parent<'a> {
    session: &'a Session,
    daemon: &'a Daemon,
    client: Client,
    name: Name,
}

impl<'a> Parent<'a> {
    fn new(
        session: &'a Session,
        daemon: &'a Daemon,
        launch: impl FnOnce(&mut Client) -> Result<Name>,
    ) -> Result<Self> {
        let mut client = daemon.connect(&session.store)?;
        Ok(Self { session, daemon, name: launch(&mut client)?, client })
    }

    /// Forks once without keeping the sample. A VM's first fork finds all its memory new, so that
    /// fork is a case of its own.
    fn after_first_fork(mut self) -> Result<Self> {
        self.fork(None)?;
        Ok(self)
    }

    /// Sends the parent `request`, if there is one, so that it writes memory. Then times its forks.
    fn fork(&mut self, request: Option<&Request>) -> Result<Vec<StartSamples>> {
        let clients = ConcurrentClients::new(self.session, self.daemon, &self.session.store)?;
        // The request comes after the host has settled, so the fork follows its writes at once.
        if let Some(request) = request {
            self.session.check(&self.client.ask(&self.name, request)?)?;
        }
        clients.time(|client| client.fork(&self.name))
    }
}
