//! Restores one application again and again, and notes the time and the counts of its first reply.

use std::collections::HashMap;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use mvm_api::{Prefetch, Restored};

use super::args::App;
use crate::counters::Counters;
use crate::measure::{FirecrackerBaseline, StartSamples, keep_base_resident};
use crate::mvm::{Client, Daemon};
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;

/// The lab counts as idle once it is busy for at most one tick of 10 ms in this time.
const IDLE_WINDOW: Duration = Duration::from_millis(200);
/// After this many busy windows, a sample is taken anyway.
const MAX_IDLE_WINDOWS: usize = 25;

pub fn run(app: App, session: &Session, samples: &mut Samples) -> Result<()> {
    let snapshot = session.prepare()?;
    let baseline = FirecrackerBaseline::prepare(session)?;
    let resident = session.daemon()?;
    keep_base_resident(session, &resident, &snapshot)?;

    let name = app.name();
    session.rounds(samples, |samples| {
        let mut add =
            |case: Case, sample| samples.add(&case.in_group(name), Measure::Reply, sample);
        add(Case::mvm(name), under_mvm(session, &resident, &snapshot)?);
        add(Case::mvm(&format!("{name}-cold")), under_mvm(session, &session.daemon()?, &snapshot)?);
        if let Some(baseline) = &baseline {
            add(Case::firecracker(name), under_firecracker(session, baseline)?);
        }
        Ok(())
    })
}

fn under_mvm(session: &Session, daemon: &Daemon, snapshot: &str) -> Result<Sample> {
    let mut client = daemon.connect(&session.store)?;
    settle(session)?;
    let spares = running_vmms()?;
    let restore = |client: &mut Client| client.restore(snapshot, Prefetch::Map);
    let ask = |client: &mut Client, vm: &mut Restored| client.ask(&vm.name, &session.request);
    let (vm, StartSamples { mut reply, .. }) =
        StartSamples::time(session, &mut client, restore, ask)?;
    Counters::of(vm.pid)?
        .since(spares.get(&vm.pid).copied().unwrap_or_default())
        .add_to(&mut reply);
    reply.count("handler_faults", client.paging(&vm.name)?.map(|paging| paging.faults));
    client.stop(&vm.name)?;
    Ok(reply)
}

fn under_firecracker(session: &Session, baseline: &FirecrackerBaseline) -> Result<Sample> {
    let mut vm = baseline.firecracker.spawn()?;
    settle(session)?;
    let before = Counters::of(vm.pid())?;
    let ((), StartSamples { mut reply, .. }) = StartSamples::time(
        session,
        &mut vm,
        |vm| vm.load(&baseline.snapshot),
        |vm, ()| vm.ask(&session.request),
    )?;
    Counters::of(vm.pid())?.since(before).add_to(&mut reply);
    Ok(reply)
}

/// Returns the counters of each `mvm-vmm` process. A restore may take any spare among them, and
/// what a spare did before the call is no more part of the sample than Firecracker's start is.
fn running_vmms() -> Result<HashMap<u32, Counters>> {
    let counted = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        fs::read_to_string(entry.path().join("comm")).ok().filter(|name| name == "mvm-vmm\n")?;
        Some((pid, Counters::of(pid).ok()?))
    };
    Ok(fs::read_dir("/proc")?.flatten().filter_map(counted).collect())
}

/// Lets the last sample's background work finish. In the lab, that takes longer than the usual
/// pause, and would share the only CPU with the next sample.
fn settle(session: &Session) -> Result<()> {
    session.settle()?;
    if session.context.is_emulated {
        for _ in 0..MAX_IDLE_WINDOWS {
            let before = busy_ticks()?;
            thread::sleep(IDLE_WINDOW);
            if busy_ticks()? <= before + 1 {
                break;
            }
        }
    }
    Ok(())
}

/// Returns the time that all CPUs have spent in programs and in the kernel, in ticks.
fn busy_ticks() -> Result<u64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let user_nice_and_system = stat.split_whitespace().skip(1).take(3);
    user_nice_and_system.map(|ticks| ticks.parse::<u64>().context("cannot read /proc/stat")).sum()
}
