//! The `idle` workload: the CPU and memory that an instance costs the host while its server waits.
//! Several instances run side by side, and each is a sample.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

use super::{PausedInstance, Place, Testbed, ping, rounds};
use crate::memory::Usage;
use crate::print_status;
use crate::report::{Case, Measure, Sample, Samples};
use crate::timing::make_n;

pub fn run(testbed: &Testbed, places: Vec<PausedInstance>, samples: &mut Samples) -> Result<()> {
    // Drop the warm instances here: they would share pages, and so lower the others' PSS.
    let checks =
        places.into_iter().map(|warm| (warm.place, warm.check_memory_for(testbed.args.instances)));
    for (place, memory_check) in checks.collect::<Vec<_>>() {
        let case = Case::of(place.system(), "idle");
        if samples.or_skip(&case.to_string(), memory_check).is_some() {
            measure_place(testbed, place, &case, samples).with_context(|| case.to_string())?;
        }
    }
    Ok(())
}

fn measure_place(
    testbed: &Testbed,
    place: &dyn Place,
    case: &Case,
    samples: &mut Samples,
) -> Result<()> {
    print_status(format_args!("{case}: starting {} instances", testbed.args.instances));
    let mut instances = make_n(testbed.args.instances, || {
        let instance = place.start(&testbed.root.worker, None)?;
        ping(testbed, &*instance).map(|()| instance)
    })?;
    let pids: Vec<u32> = instances.iter_mut().map(|it| it.pid()).collect::<Result<_>>()?;
    let cpu_times = || pids.iter().map(|&pid| cpu_time(pid)).collect::<Result<Vec<_>>>();
    // Let the instances finish their start-up work before the first sample.
    testbed.timeouts.wait_limit.sleep(testbed.args.duration)?;
    rounds(testbed, &case.to_string(), || {
        let (began, before) = (Instant::now(), cpu_times()?);
        testbed.timeouts.wait_limit.sleep(testbed.args.duration)?;
        let (after, elapsed) = (cpu_times()?, began.elapsed());
        for (after, before) in after.into_iter().zip(before) {
            let share = (after - before).div_duration_f64(elapsed);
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

/// Returns the CPU time of all threads of a process, including the time that they ran a guest.
fn cpu_time(pid: u32) -> Result<Duration> {
    let time = clock_getcpuclockid(Pid::from_raw(pid.try_into()?)).and_then(clock_gettime);
    Ok(time.with_context(|| format!("cannot read the CPU time of process {pid}"))?.into())
}
