//! The workloads that time an instance's start, by the host's clock.

use std::collections::BTreeSet;
use std::thread;

use anyhow::{Context, Result};
use mvm_api::Phase;

use super::{PausedInstance, Server, Testbed, ping, rounds};
use crate::report::{Case, Measure, Sample, Samples};
use crate::timing::{SETTLE_TIME, concurrently, timed};

/// Times each place from the start until the instance's first program runs.
pub fn until_running(
    testbed: &Testbed,
    places: &[PausedInstance],
    samples: &mut Samples,
) -> Result<()> {
    rounds(testbed, "boot", || {
        for PausedInstance { place, .. } in places {
            let case = Case::of(place.system(), "boot");
            thread::sleep(SETTLE_TIME);
            let started = timed(|| place.start(&testbed.root.worker, None));
            let (instance, ms) = started.with_context(|| case.to_string())?;
            ping(testbed, &*instance)?;
            samples.add(&case, Measure::Running, Sample::new(ms));
        }
        Ok(())
    })
}

/// Times bursts of instances from the start until their first reply. Each instance is a sample, and
/// none is stopped before all have replied.
pub fn until_reply(
    testbed: &Testbed,
    places: &[PausedInstance],
    server: &Server,
    samples: &mut Samples,
) -> Result<()> {
    for &burst in BTreeSet::from_iter(&testbed.args.bursts) {
        let name = format!("{}-x{burst}", server.name);
        let cases = places.iter().filter_map(|warm| {
            let case = Case::of(warm.place.system(), &name);
            samples.or_skip(&case.to_string(), warm.check_memory_for(burst))?;
            Some((case, warm.place))
        });
        let cases: Vec<_> = cases.collect();
        rounds(testbed, &name, || {
            for (case, place) in &cases {
                thread::sleep(SETTLE_TIME);
                let started = concurrently(&mut vec![(); burst], |()| {
                    let (instance, start) = timed(|| place.start(server, None))?;
                    let ((), request) = timed(|| ping(testbed, &*instance))?;
                    Ok((instance, start, request))
                });
                for (_instance, start, request) in started.with_context(|| case.to_string())? {
                    let phases = [("start", start), ("request", request)]
                        .map(|(name, ms)| Phase { name: name.to_owned(), ms });
                    let sample = Sample::new(start + request).with_phases(phases.into());
                    samples.add(case, Measure::Reply, sample);
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}
