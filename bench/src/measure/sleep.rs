//! `mvm bench sleep`: times wakes beside restores, and measures the daemon with many VMs asleep.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Result, ensure};
use mvm_api::{Name, Prefetch};
use mvm_wire::Process;

use super::starts::{ConcurrentClients, add_starts, keep_base_resident};
use crate::memory::Usage;
use crate::mvm::{Client, Daemon};
use crate::print_status;
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::{concurrently, make_n, timed};

/// How many VMs are restored and put to sleep at once. Each mostly waits for the disk.
const PARALLEL_SLEEPS: usize = 4;

pub fn run(session: &Session, count: usize) -> Result<Samples> {
    let (snapshot, mut samples) = (session.prepare()?, Samples::default());
    let daemon = session.daemon()?;
    keep_base_resident(session, &daemon, &snapshot)?;
    session.rounds(&mut samples, |samples| {
        let restore = |client: &mut Client| client.restore(&snapshot, Prefetch::Map);
        let restores = ConcurrentClients::new(session, &daemon, &session.store)?.time(restore)?;
        add_starts(samples, &Case::mvm("restore"), restores);
        let clone = |client: &mut Client| Ok(restore(client)?.name);
        sample_wakes(session, &daemon, ("wake", "restore"), clone, samples)?;
        if session.guest.kernel().is_some() {
            let boot = |client: &mut Client| session.launch(client);
            sample_wakes(session, &daemon, ("wake-booted", "restore-booted"), boot, samples)?;
            sample_first_restores(session, &daemon, samples)?;
        }
        Ok(())
    })?;
    drop(daemon);
    sample_sleepers(session, &snapshot, count, &mut samples)?;
    Ok(samples)
}

/// Times the sleep and the wake of VMs that `start` has made, and that have answered one request.
fn sample_wakes(
    session: &Session,
    daemon: &Daemon,
    (name, compared): (&str, &str),
    start: impl Fn(&mut Client) -> Result<Name>,
    samples: &mut Samples,
) -> Result<()> {
    let (mut client, case) = (daemon.connect(&session.store)?, Case::mvm(name).against(compared));
    let mut asleep = Vec::new();
    for _ in 0..session.concurrency {
        let vm = start(&mut client)?;
        session.check(&client.ask(&vm, &session.request)?)?;
        samples.add(&Case::mvm(name), Measure::Total, Sample::new(timed(|| client.sleep(&vm))?.1));
        asleep.push(vm);
    }
    let next = AtomicUsize::new(0);
    let wake = |client: &mut Client| client.wake(&asleep[next.fetch_add(1, Relaxed)]);
    add_starts(
        samples,
        &case,
        ConcurrentClients::new(session, daemon, &session.store)?.time(wake)?,
    );
    Ok(())
}

/// Times the first restore of a snapshot of a booted VM that has answered one request. Like that VM's
/// first wake, it has neither a resident base nor a working set.
fn sample_first_restores(session: &Session, daemon: &Daemon, samples: &mut Samples) -> Result<()> {
    const SNAPSHOT: &str = "booted";
    let mut client = daemon.connect(&session.store)?;
    let vm = session.launch(&mut client)?;
    session.check(&client.ask(&vm, &session.request)?)?;
    client.snapshot(&vm, SNAPSHOT)?;
    client.stop(&vm)?;
    let restore = |client: &mut Client| client.restore(SNAPSHOT, Prefetch::Map);
    let restores = ConcurrentClients::new(session, daemon, &session.store)?.time(restore)?;
    add_starts(samples, &Case::mvm("restore-booted"), restores);
    client.remove_snapshot(SNAPSHOT)
}

/// Puts `count` clones to sleep under a new daemon, and measures that daemon. It fails if any of them
/// still has a process, or if the first does not wake whole.
fn sample_sleepers(
    session: &Session,
    snapshot: &str,
    count: usize,
    samples: &mut Samples,
) -> Result<()> {
    print_status(format_args!("Putting {count} clones to sleep"));
    let daemon = session.daemon()?;
    let share = |index: usize| (count + index) / PARALLEL_SLEEPS;
    let clients = make_n(PARALLEL_SLEEPS, || daemon.connect(&session.store))?;
    let mut shares: Vec<(Client, usize)> = clients.into_iter().zip((0..).map(share)).collect();
    let vms = concurrently(&mut shares, |(client, share)| {
        let sleep_one = |_| {
            // Without its working set, a clone has written next to nothing, which keeps the store small.
            let vm = client.restore(snapshot, Prefetch::None)?;
            let process = Process::open(vm.pid)?;
            client.sleep(&vm.name)?;
            ensure!(process.has_ended(), "{} is asleep, and still has its process", vm.name);
            Ok(vm.name)
        };
        (0..*share).map(sleep_one).collect::<Result<Vec<Name>>>()
    })?;
    session.settle()?;
    let usage = Usage::of(daemon.pid())?;
    let mut sample = Sample::new((usage.anonymous + usage.files + usage.shared_memory) as f64);
    sample.count("sleeping_vms", count as u64);
    samples.add(&Case::mvm("asleep"), Measure::DaemonMemory, sample);
    let (client, _) = &mut shares[0];
    vms.iter()
        .flatten()
        .take(1)
        .try_for_each(|vm| session.check(&client.ask(vm, &session.request)?))
}
