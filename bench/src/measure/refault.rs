//! Measures what a snapshot costs the guest's next request.
//!
//! A snapshot write-protects or unmaps the guest's pages, so the next request takes faults that
//! the same request did not take just before.

use anyhow::Result;
use mvm_api::Name;

use crate::mvm::Client;
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::{concurrently, timed};

/// How many requests come before the one that counts as warm.
const WARM_UP_REQUESTS: usize = 2;

/// Snapshots each of `vms` twice, and adds what the request after each snapshot lost. The VMs must
/// not have been snapshotted before.
pub fn sample(session: &Session, vms: &mut [(Name, Client)], samples: &mut Samples) -> Result<()> {
    for step in ["first", "after-request"] {
        session.settle()?;
        let name = format!("mvm-bench-{step}");
        for sample in concurrently(vms, |(vm, client)| around_snapshot(session, client, vm, &name))?
        {
            samples.add(&Case::mvm(step), Measure::Refault, sample);
        }
    }
    Ok(())
}

fn around_snapshot(
    session: &Session,
    client: &mut Client,
    vm: &Name,
    snapshot: &str,
) -> Result<Sample> {
    let request_ms = |client: &mut Client| {
        let (output, ms) = timed(|| client.ask(vm, &session.request))?;
        session.check(&output).map(|()| ms)
    };
    (0..WARM_UP_REQUESTS).try_for_each(|_| request_ms(client).map(drop))?;
    let warm_ms = request_ms(client)?;
    client.snapshot(vm, snapshot)?;
    let after_ms = request_ms(client)?;
    let mut sample = Sample::new(after_ms - warm_ms);
    sample.details.extend([("warm_request_ms", warm_ms), ("next_request_ms", after_ms)]);
    Ok(sample)
}
