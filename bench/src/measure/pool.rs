//! `mvm bench pool`: times takes from a full pool, whose VMs are warmed by the request or are not.

use anyhow::{Context, Result, ensure};

use super::starts::{ConcurrentClients, FirecrackerBaseline, add_starts};
use crate::firecracker::Backend;
use crate::report::{Case, Samples};
use crate::session::Session;

pub fn run(session: &Session) -> Result<Samples> {
    let snapshot = session.prepare()?;
    let baseline = FirecrackerBaseline::prepare(session)?;
    let daemon = session.daemon()?;
    let mut client = daemon.connect(&session.store)?;
    let (pools, size) =
        ([("warmed", Some(&session.request)), ("unwarmed", None)], session.concurrency);
    for (pool, warm) in pools {
        client.create_pool(pool, &snapshot, size, warm)?;
    }

    let mut samples = Samples::default();
    session.rounds(&mut samples, |samples| {
        for (pool, _) in pools {
            let starts =
                ConcurrentClients::new(session, &daemon, &session.store)?.time(|client| {
                    let taken = client.take(pool)?;
                    ensure!(taken.from_pool, "a full pool fell back to a restore");
                    Ok(taken.vm)
                })?;
            add_starts(samples, &Case::mvm(pool), starts);
            // Wait for the refill now, so that it does not slow the next sample down.
            let is_full = || Ok((client.ready_in_pool(pool)? >= size).then_some(()));
            session
                .timeouts
                .wait_limit
                .poll_until(is_full)
                .context("the pool did not fill up again")?;
        }
        baseline.iter().try_for_each(|baseline| baseline.sample(Backend::File, samples))
    })?;
    Ok(samples)
}
