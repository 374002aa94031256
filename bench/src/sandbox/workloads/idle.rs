//! What an instance costs the host while its server waits. Each of those side by side is a sample.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

use super::{Place, Stage, Warm, ping, rounds};
use crate::memory::Usage;
use crate::report::{Case, Measure, Sample, Samples};
use crate::say;
use crate::timing::several;

pub fn run(stage: &Stage, places: Vec<Warm>, samples: &mut Samples) -> Result<()> {
    // The warm instances end here, since they would take their part of the pages that are shared.
    let rooms = places.into_iter().map(|warm| (warm.place, warm.has_room(stage.args.instances)));
    for (place, room) in rooms.collect::<Vec<_>>() {
        let case = Case::of(place.system(), "idle");
        if samples.unless_missing(&case.to_string(), room).is_some() {
            side_by_side(stage, place, &case, samples).with_context(|| case.to_string())?;
        }
    }
    Ok(())
}

fn side_by_side(
    stage: &Stage,
    place: &dyn Place,
    case: &Case,
    samples: &mut Samples,
) -> Result<()> {
    say(format_args!("{case}: starting {} instances", stage.args.instances));
    let mut instances = several(stage.args.instances, || {
        let instance = place.start(&stage.root.worker, None)?;
        ping(stage, &*instance).map(|()| instance)
    })?;
    let pids: Vec<u32> = instances.iter_mut().map(|it| it.pid()).collect::<Result<_>>()?;
    let cpu_times = || pids.iter().map(|&pid| cpu_time(pid)).collect::<Result<Vec<_>>>();
    // A first spell lets what they began at their start come to its end.
    stage.limits.patience.rest(stage.args.duration)?;
    rounds(stage, &case.to_string(), || {
        let (began, before) = (Instant::now(), cpu_times()?);
        stage.limits.patience.rest(stage.args.duration)?;
        let (after, spell) = (cpu_times()?, began.elapsed());
        for (after, before) in after.into_iter().zip(before) {
            let share = (after - before).div_duration_f64(spell);
            samples.add(case, Measure::Cpu, Sample::new(share * 100.0));
        }
        Ok(())
    })?;
    for pid in pids {
        let usage = Usage::of(pid)?;
        let mut sample = Sample::new((usage.anonymous + usage.files + usage.shared_memory) as f64);
        sample.count("page_tables_bytes", usage.page_tables);
        samples.add(case, Measure::Pss, sample);
    }
    Ok(())
}

/// Of all its threads, with the time that they ran a guest.
fn cpu_time(pid: u32) -> Result<Duration> {
    let time = clock_getcpuclockid(Pid::from_raw(pid.try_into()?)).and_then(clock_gettime);
    Ok(time.with_context(|| format!("cannot read the CPU time of process {pid}"))?.into())
}
