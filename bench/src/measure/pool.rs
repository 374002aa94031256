//! Takes from a full pool, whose VMs have answered the request before or have not.

use anyhow::{Context, Result, ensure};

use super::starts::{Callers, Peer, keep};
use crate::firecracker::Backend;
use crate::report::{Case, Samples};
use crate::session::Session;

pub fn run(session: &Session) -> Result<Samples> {
    let snapshot = session.prepare()?;
    let peer = Peer::prepare(session)?;
    let service = session.service()?;
    let mut client = service.connect(&session.store)?;
    let (pools, size) =
        ([("warmed", Some(&session.request)), ("unwarmed", None)], session.concurrency);
    for (pool, warm) in pools {
        client.create_pool(pool, &snapshot, size, warm)?;
    }

    let mut samples = Samples::default();
    session.rounds(&mut samples, |samples| {
        for (pool, _) in pools {
            let starts = Callers::new(session, &service, &session.store)?.time(|client| {
                let vm = client.take(pool)?;
                ensure!(vm.from_pool == Some(true), "a full pool fell back to a restore");
                Ok(vm)
            })?;
            keep(samples, &Case::mvm(pool), starts);
            // Now, so that the refill slows no other sample down.
            let is_full = || Ok((client.ready_in_pool(pool)? >= size).then_some(()));
            session.limits.patience.until(is_full).context("the pool did not fill up again")?;
        }
        peer.iter().try_for_each(|peer| peer.sample(Backend::File, samples))
    })?;
    Ok(samples)
}
