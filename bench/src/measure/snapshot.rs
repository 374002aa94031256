//! `mvm bench snapshot`: times a VM's first snapshot, and later ones after few and after many
//! writes.

use anyhow::Result;
use mvm_api::Name;
use tempfile::TempDir;

use crate::firecracker::Firecracker;
use crate::guest::{Guest, Kernel, Request};
use crate::mvm::{Client, Store};
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::{concurrently, make_n, timed};

pub fn run(session: &Session) -> Result<Samples> {
    let mut samples = Samples::default();
    session.rounds(&mut samples, |samples| {
        sample_mvm(session, samples)?;
        match session.firecracker.as_ref().zip(session.guest.kernel()) {
            Some((firecracker, kernel)) => {
                sample_firecracker(session, firecracker, kernel, samples)
            }
            None => Ok(()),
        }
    })?;
    Ok(samples)
}

fn sample_mvm(session: &Session, samples: &mut Samples) -> Result<()> {
    let stores = TempDir::with_prefix_in("stores-", session.folder())?;
    let daemon = session.daemon()?;
    let launch = |number: usize| {
        // Each VM has its own store, or it would find its pages already stored by another VM.
        let store = Store::local(&stores.path().join(number.to_string()))?;
        if let Guest::Snapshot(name) = &session.guest {
            daemon.connect(&session.store)?.copy(name, &store)?;
        }
        let mut client = daemon.connect(&store)?;
        Ok((session.launch(&mut client)?, client))
    };
    let mut vms: Vec<(Name, Client)> =
        (0..session.concurrency).map(launch).collect::<Result<_>>()?;

    let rewrite = Request::rewrite()?;
    let mut steps = vec![("first", None), ("after-request", Some(&session.request))];
    steps.extend(session.guest.is_witness().then_some(("after-rewrite", Some(&rewrite))));
    for (step, request) in steps {
        session.evict_if_cold(stores.path())?;
        session.settle()?;
        if let Some(request) = request {
            concurrently(&mut vms, |(vm, client)| session.check(&client.ask(vm, request)?))?;
        }
        let (name, case) = (format!("mvm-bench-{step}"), Case::mvm(step));
        for (created, ms) in
            concurrently(&mut vms, |(vm, client)| timed(|| client.snapshot(vm, &name)))?
        {
            samples.add(&case, Measure::Pause, Sample::new(created.pause_ms));
            samples.add(&case, Measure::Total, Sample::new(ms).with_phases(created.phases));
            samples.add(&case, Measure::Stored, Sample::new(created.stored_bytes as f64));
        }
    }
    Ok(())
}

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
