//! `mvm bench snapshot`: times a VM's first snapshot, later ones after few and after many writes,
//! and the first snapshot of the same guest with more memory.

use anyhow::Result;
use mvm_api::Name;
use tempfile::TempDir;

use super::refault;
use crate::args::SnapshotArgs;
use crate::firecracker::Firecracker;
use crate::guest::{Guest, Kernel, Request};
use crate::memory;
use crate::mvm::{Client, Daemon, Store};
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::{concurrently, make_n, timed};

/// How many VMMs of a VM's shape the daemon starts beside that VM, by default.
const SPARE_VMMS: u64 = 2;

pub fn run(session: &Session, args: &SnapshotArgs) -> Result<Samples> {
    let mut samples = Samples::default();
    let larger = larger_witnesses(session, args, &mut samples);
    session.rounds(&mut samples, |samples| {
        sample_writes(session, samples)?;
        refault::sample(session, &mut Guests::launch(session, None)?.vms, samples)?;
        for kernel in &larger {
            let case = Case::sized(kernel.memory_bytes).against("first");
            Guests::launch(session, Some(kernel))?.snapshot(&case, "first", None, samples)?;
        }
        match session.firecracker.as_ref().zip(session.guest.kernel()) {
            Some((firecracker, kernel)) => {
                sample_firecracker(session, firecracker, kernel, samples)
            }
            None => Ok(()),
        }
    })?;
    Ok(samples)
}

/// Returns the witness at each of `--sizes` that the host has room for, from the smallest up.
fn larger_witnesses(session: &Session, args: &SnapshotArgs, samples: &mut Samples) -> Vec<Kernel> {
    let mut sizes = if session.guest.is_witness() { args.sizes.clone() } else { Vec::new() };
    sizes.sort_unstable();
    sizes.dedup();
    let (guest, vms) = (&args.common.guest, session.concurrency as u64);
    let witness = |size: u64| {
        let kernel = Kernel::witness(session.folder(), size, guest.heap, guest.hot)?;
        // Memory that the guest never touches costs only KVM's bookkeeping. The heap may be held
        // twice while it is captured.
        let needed = guest.heap * 2 * vms + memory::held_by_kvm(size) * (vms + SPARE_VMMS);
        memory::check_room(format_args!("VMs of {} MiB", size >> 20), needed).map(|()| kernel)
    };
    let fitting = |size| samples.or_skip(&Case::sized(size).to_string(), witness(size));
    sizes.into_iter().filter_map(fitting).collect()
}

fn sample_writes(session: &Session, samples: &mut Samples) -> Result<()> {
    let mut guests = Guests::launch(session, None)?;
    let rewrite = Request::rewrite()?;
    let mut steps = vec![("first", None), ("after-request", Some(&session.request))];
    steps.extend(session.guest.is_witness().then_some(("after-rewrite", Some(&rewrite))));
    steps
        .into_iter()
        .try_for_each(|(step, request)| guests.snapshot(&Case::mvm(step), step, request, samples))
}

/// A new daemon with one running guest for each concurrent call.
struct Guests<'a> {
    session: &'a Session,
    // Dropped in this order, so that no VM outlives its store.
    vms: Vec<(Name, Client)>,
    _daemon: Daemon,
    stores: TempDir,
}

impl<'a> Guests<'a> {
    /// Boots `kernel`, or else launches the session's guest.
    fn launch(session: &'a Session, kernel: Option<&Kernel>) -> Result<Self> {
        let stores = TempDir::with_prefix_in("stores-", session.folder())?;
        let daemon = session.daemon()?;
        if kernel.is_some() {
            daemon.allow_any_oversubscription()?;
        }
        let launch = |number: usize| {
            // Each VM has its own store, or it would find its pages already stored by another VM.
            let store = Store::local(&stores.path().join(number.to_string()))?;
            if let Guest::Snapshot(name) = &session.guest {
                daemon.connect(&session.store)?.copy(name, &store)?;
            }
            let mut client = daemon.connect(&store)?;
            let vm = match kernel {
                Some(kernel) => client.boot(kernel)?,
                None => session.launch(&mut client)?,
            };
            Ok((vm, client))
        };
        let vms = (0..session.concurrency).map(launch).collect::<Result<_>>()?;
        Ok(Self { session, vms, _daemon: daemon, stores })
    }

    /// Sends each guest `request`, if there is one, and then times a snapshot of each.
    fn snapshot(
        &mut self,
        case: &Case,
        step: &str,
        request: Option<&Request>,
        samples: &mut Samples,
    ) -> Result<()> {
        let Self { session, vms, stores, .. } = self;
        session.evict_if_cold(stores.path())?;
        session.settle()?;
        if let Some(request) = request {
            concurrently(vms, |(vm, client)| session.check(&client.ask(vm, request)?))?;
        }
        let name = format!("mvm-bench-{step}");
        for (created, ms) in concurrently(vms, |(vm, client)| timed(|| client.snapshot(vm, &name)))?
        {
            samples.add(case, Measure::Pause, Sample::new(created.pause_ms));
            samples.add(case, Measure::Total, Sample::new(ms).with_phases(created.phases));
            samples.add(case, Measure::Stored, Sample::new(created.stored_bytes as f64));
        }
        Ok(())
    }
}

/// Times Firecracker's full snapshot. Firecracker syncs both files before it replies, so the time
/// is both its pause and its time until the snapshot is durable.
fn sample_firecracker(
    session: &Session,
    firecracker: &Firecracker,
    kernel: &Kernel,
    samples: &mut Samples,
) -> Result<()> {
    let mut vms = make_n(session.concurrency, || {
        let mut vm = firecracker.spawn()?;
        vm.boot(kernel)?;
        Ok((vm, firecracker.empty_snapshot()?))
    })?;
    session.settle()?;
    let times = concurrently(&mut vms, |(vm, snapshot)| timed(|| vm.snapshot(snapshot)))?;
    let case = Case::firecracker("full");
    for (((), ms), (_, snapshot)) in times.into_iter().zip(&vms) {
        samples.add(&case, Measure::Pause, Sample::new(ms));
        samples.add(&case, Measure::Total, Sample::new(ms));
        samples.add(&case, Measure::Stored, Sample::new(snapshot.bytes()? as f64));
    }
    Ok(())
}
