//! Cold starts, by the host's clock.

use std::collections::BTreeSet;
use std::thread;

use anyhow::{Context, Result};

use super::{Server, Stage, Warm, ping, rounds};
use crate::report::{Case, Measure, Phase, Sample, Samples};
use crate::timing::{SETTLE, at_once, timed};

/// Until the instance's first program runs.
pub fn until_running(stage: &Stage, places: &[Warm], samples: &mut Samples) -> Result<()> {
    rounds(stage, "boot", || {
        for Warm { place, .. } in places {
            let case = Case::of(place.system(), "boot");
            thread::sleep(SETTLE);
            let started = timed(|| place.start(&stage.root.worker, None));
            let (instance, ms) = started.with_context(|| case.to_string())?;
            ping(stage, &*instance)?;
            samples.add(&case, Measure::Running, Sample::new(ms));
        }
        Ok(())
    })
}

/// Until the first reply. Each instance of a burst is a sample, and none is stopped before all have replied.
pub fn until_reply(
    stage: &Stage,
    places: &[Warm],
    server: &Server,
    samples: &mut Samples,
) -> Result<()> {
    for &burst in BTreeSet::from_iter(&stage.args.bursts) {
        let name = format!("{}-x{burst}", server.name);
        let cases = places.iter().filter_map(|warm| {
            let case = Case::of(warm.place.system(), &name);
            samples.unless_missing(&case.to_string(), warm.has_room(burst))?;
            Some((case, warm.place))
        });
        let cases: Vec<_> = cases.collect();
        rounds(stage, &name, || {
            for (case, place) in &cases {
                thread::sleep(SETTLE);
                let started = at_once(&mut vec![(); burst], |()| {
                    let (instance, start) = timed(|| place.start(server, None))?;
                    let ((), request) = timed(|| ping(stage, &*instance))?;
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
