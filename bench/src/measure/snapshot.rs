//! A VM's first snapshot, and its later ones after little and after much has changed.

use anyhow::Result;
use tempfile::TempDir;

use crate::firecracker::Firecracker;
use crate::guest::{Guest, Kernel, Request};
use crate::mvm::{Client, Store};
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::{at_once, several, timed};

pub fn run(session: &Session) -> Result<Samples> {
    let mut samples = Samples::default();
    session.rounds(&mut samples, |samples| {
        sample_mvm(session, samples)?;
        match session.firecracker.as_ref().zip(session.guest.kernel()) {
            Some((firecracker, kernel)) => sample_peer(session, firecracker, kernel, samples),
            None => Ok(()),
        }
    })?;
    Ok(samples)
}

fn sample_mvm(session: &Session, samples: &mut Samples) -> Result<()> {
    let stores = TempDir::with_prefix_in("stores-", session.folder())?;
    let service = session.service()?;
    let launch = |number: usize| {
        // In one store, VMs would find their pages stored by each other.
        let store = Store::local(&stores.path().join(number.to_string()))?;
        if let Guest::Snapshot(name) = &session.guest {
            service.connect(&session.store)?.copy(name, &store)?;
        }
        let mut client = service.connect(&store)?;
        Ok((session.launch(&mut client)?, client))
    };
    let mut vms: Vec<(String, Client)> =
        (0..session.concurrency).map(launch).collect::<Result<_>>()?;

    let rewrite = Request::rewrite()?;
    let mut steps = vec![("first", None), ("after-request", Some(&session.request))];
    steps.extend(session.guest.is_witness().then_some(("after-rewrite", Some(&rewrite))));
    for (step, request) in steps {
        session.chill(stores.path())?;
        session.settle()?;
        if let Some(request) = request {
            at_once(&mut vms, |(vm, client)| session.check(&client.ask(vm, request)?))?;
        }
        let (name, case) = (format!("mvm-bench-{step}"), Case::mvm(step));
        for (created, ms) in at_once(&mut vms, |(vm, client)| timed(|| client.snapshot(vm, &name)))?
        {
            samples.add(&case, Measure::Pause, Sample::new(created.pause_ms));
            samples.add(&case, Measure::Total, Sample::new(ms).with_phases(created.phases));
            samples.add(&case, Measure::Stored, Sample::new(created.stored_bytes as f64));
        }
    }
    Ok(())
}

fn sample_peer(
    session: &Session,
    firecracker: &Firecracker,
    kernel: &Kernel,
    samples: &mut Samples,
) -> Result<()> {
    let mut vms = several(session.concurrency, || {
        let mut vm = firecracker.spawn()?;
        vm.boot(kernel)?;
        Ok((vm, firecracker.empty_snapshot()?))
    })?;
    session.settle()?;
    let times = at_once(&mut vms, |(vm, snapshot)| timed(|| vm.snapshot(snapshot)))?;
    let case = Case::firecracker("full");
    for (((), ms), (_, snapshot)) in times.into_iter().zip(&vms) {
        samples.add(&case, Measure::Pause, Sample::new(ms));
        samples.add(&case, Measure::Total, Sample::new(ms));
        samples.add(&case, Measure::Stored, Sample::new(snapshot.bytes()? as f64));
    }
    Ok(())
}
