//! `mvm bench burst`: times many restores that are asked for at once, until all have replied.
//!
//! Each restore has a thread that blocks on a socket, for both systems. The start of each VMM's
//! process is on the clock.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mvm_api::{Prefetch, millis};
use nix::time::ClockId;

use super::starts::{
    FirecrackerBaseline, StartSamples, add_starts, bytes_per_clone, keep_base_resident,
};
use crate::args::Burst;
use crate::firecracker::UnstartedVm;
use crate::memory;
use crate::print_status;
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::{concurrently, make_n};

/// The size of the burst that warms up. It is small, since a full one would take as long as a round.
const WARM_UP_COUNT: usize = 10;

pub fn run(session: &Session, args: &Burst) -> Result<Samples> {
    let snapshot = session.prepare()?;
    let prefetch = if args.copy_working_set { Prefetch::Copy } else { Prefetch::Map };
    let mut samples = Samples::default();
    let needed = bytes_per_clone(session, &snapshot, prefetch)? * args.count as u64;
    let room = memory::check_room(format_args!("{} clones", args.count), needed);
    if samples.or_skip("*/*", room).is_none() {
        return Ok(samples);
    }

    let baseline = FirecrackerBaseline::prepare(session)?;
    let round = |count, samples: &mut Samples| {
        sample_mvm(session, &snapshot, prefetch, count, samples)?;
        baseline.iter().try_for_each(|it| sample_firecracker(session, it, count, samples))
    };
    print_status("Warming up");
    round(args.count.min(WARM_UP_COUNT), &mut Samples::default())?;
    session.kept_rounds(&mut samples, |samples| round(args.count, samples))?;
    Ok(samples)
}

/// Each burst has a new daemon, so that it finds no spare VMMs that an earlier burst called for.
fn sample_mvm(
    session: &Session,
    snapshot: &str,
    prefetch: Prefetch,
    count: usize,
    samples: &mut Samples,
) -> Result<()> {
    let daemon = session.daemon()?;
    daemon.allow_any_oversubscription()?;
    keep_base_resident(session, &daemon, snapshot)?;
    let mut clients = make_n(count, || daemon.connect(&session.store))?;
    session.settle()?;
    time_burst(&Case::mvm("resident"), &mut clients, samples, |client| {
        let (vm, mut start) = StartSamples::time(
            session,
            client,
            |client| client.restore(snapshot, prefetch),
            |client, vm| client.ask(&vm.name, &session.request),
        )?;
        start.running = start.running.with_phases(vm.phases);
        Ok(((), start))
    })
}

fn sample_firecracker(
    session: &Session,
    baseline: &FirecrackerBaseline,
    count: usize,
    samples: &mut Samples,
) -> Result<()> {
    let mut unstarted = make_n(count, || baseline.firecracker.unstarted().map(Some))?;
    session.evict_if_cold(baseline.snapshot.folder())?;
    session.settle()?;
    let start = |unstarted: &mut Option<UnstartedVm>| {
        let mut vm = unstarted.take().context("a VM was started twice")?.start()?;
        vm.load(&baseline.snapshot)?;
        Ok(vm)
    };
    time_burst(&Case::firecracker("file"), &mut unstarted, samples, |unstarted| {
        StartSamples::time(session, unstarted, start, |_, vm| vm.ask(&session.request))
    })
}

/// Calls `start` for all `callers` at once, and adds the burst's rate and each clone's times. What
/// `start` returns is kept until all have replied.
fn time_burst<C: Send, T: Send>(
    case: &Case,
    callers: &mut [C],
    samples: &mut Samples,
    start: impl Fn(&mut C) -> Result<(T, StartSamples)> + Sync,
) -> Result<()> {
    let cpu_time = || anyhow::Ok(Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?));
    let clones = concurrently(callers, |caller| {
        let cpu_before = cpu_time()?;
        let (vm, start) = start(caller)?;
        Ok((vm, start, cpu_time()? - cpu_before))
    })?;
    let client_cpu: Duration = clones.iter().map(|(_, _, cpu)| *cpu).sum();
    let (_vms, starts): (Vec<T>, Vec<_>) = clones.into_iter().map(|it| (it.0, it.1)).unzip();
    let mut rate = rate_of(&starts);
    rate.details.insert("client_cpu_ms", millis(client_cpu));
    samples.add(case, Measure::Starts, rate);
    add_starts(samples, case, starts);
    Ok(())
}

/// Returns the starts a second, from the earliest call until the latest reply.
fn rate_of(starts: &[StartSamples]) -> Sample {
    let first_call = starts.iter().map(|start| start.began).min().unwrap_or_else(Instant::now);
    let until_all = |sample: fn(&StartSamples) -> &Sample| {
        let ends = starts.iter().map(|it| millis(it.began - first_call) + sample(it).value());
        ends.fold(0.0, f64::max)
    };
    let (running_ms, replied_ms) = (until_all(|it| &it.running), until_all(|it| &it.reply));
    let mut rate = Sample::new(starts.len() as f64 / replied_ms * 1e3);
    rate.details.extend([("all_running_ms", running_ms), ("all_replied_ms", replied_ms)]);
    rate
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_lasts_from_its_earliest_call_until_its_latest_reply() {
        let now = Instant::now();
        let starts = [(400, 50.0, 100.0), (0, 10.0, 300.0)].map(|(late_ms, running, reply)| {
            let began = now + Duration::from_millis(late_ms);
            StartSamples { began, running: Sample::new(running), reply: Sample::new(reply) }
        });
        let rate = rate_of(&starts);
        assert_eq!(rate.value(), 4.0);
        assert_eq!(rate.details, [("all_running_ms", 450.0), ("all_replied_ms", 500.0)].into());
    }
}
