//! Forks, by how much the parent has written since its last, and by its size.

use anyhow::Result;

use super::starts::{Callers, Peer, Start, keep};
use crate::args::Fork;
use crate::firecracker::Backend;
use crate::guest::{Kernel, Request};
use crate::mvm::{Client, Service};
use crate::report::{Case, Samples};
use crate::say;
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
    let peer = Peer::prepare(session)?;
    let service = session.service()?;
    let launch = || Parent::new(session, &service, |client| session.launch(client));
    // Each case has a parent of its own, so that none inherits what another left behind.
    let rewrite = Request::rewrite()?;
    let mut cases = vec![("after-request", &session.request, launch()?.captured()?)];
    if session.guest.is_witness() {
        cases.push(("after-rewrite", &rewrite, launch()?.captured()?));
    }
    session.rounds(samples, |samples| {
        for (case, request, parent) in &mut cases {
            keep(samples, &Case::mvm(case), parent.fork(Some(request))?);
        }
        let mut fresh = launch()?;
        keep(samples, &Case::mvm("first"), fresh.fork(None)?);
        fresh.client.stop(&fresh.name)?;
        peer.iter().try_for_each(|peer| peer.sample(Backend::File, samples))
    })
}

fn by_size(session: &Session, kernel: &Kernel, samples: &mut Samples) -> Result<()> {
    say(format_args!("Forking a witness of {} MiB", kernel.memory_bytes >> 20));
    let service = session.service()?;
    let mut parent = Parent::new(session, &service, |client| client.boot(kernel))?.captured()?;
    session.rounds(samples, |samples| {
        keep(samples, &Case::sized(kernel.memory_bytes), parent.fork(Some(&session.request))?);
        Ok(())
    })
}

struct Parent<'a> {
    session: &'a Session,
    service: &'a Service,
    client: Client,
    name: String,
}

impl<'a> Parent<'a> {
    fn new(
        session: &'a Session,
        service: &'a Service,
        launch: impl FnOnce(&mut Client) -> Result<String>,
    ) -> Result<Self> {
        let mut client = service.connect(&session.store)?;
        Ok(Self { session, service, name: launch(&mut client)?, client })
    }

    /// Gets its first fork over with, which is the one that finds all of its memory new.
    fn captured(mut self) -> Result<Self> {
        self.fork(None)?;
        Ok(self)
    }

    fn fork(&mut self, request: Option<&Request>) -> Result<Vec<Start>> {
        let callers = Callers::new(self.session, self.service, &self.session.store)?;
        // After the host has settled, so that there is no idle time in which to get ahead.
        if let Some(request) = request {
            self.session.check(&self.client.ask(&self.name, request)?)?;
        }
        callers.time(|client| client.fork(&self.name))
    }
}
