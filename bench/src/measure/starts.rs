//! Times a clone's start until it runs and until its first reply, in the same way for mvm and for
//! Firecracker.

use std::time::Instant;

use anyhow::Result;
use mvm_api::{Phase, Prefetch, Restored, millis};

use crate::firecracker::{Backend, Firecracker, Snapshot, Vm};
use crate::memory::{self, Usage};
use crate::mvm::{Client, Daemon, Store};
use crate::print_status;
use crate::report::{Case, Measure, Sample, Samples};
use crate::session::Session;
use crate::timing::{concurrently, make_n};

/// One clone's two samples: the time until it ran, and the time until its first reply.
pub struct StartSamples {
    pub began: Instant,
    pub running: Sample,
    pub reply: Sample,
}

impl StartSamples {
    /// Runs `start` and then `ask` on `system`, on one clock.
    pub fn time<S, T>(
        session: &Session,
        system: &mut S,
        start: impl FnOnce(&mut S) -> Result<T>,
        ask: impl FnOnce(&mut S, &mut T) -> Result<String>,
    ) -> Result<(T, Self)> {
        let began = Instant::now();
        let mut started = start(system)?;
        let running = began.elapsed();
        let output = ask(system, &mut started)?;
        let reply = began.elapsed();
        session.check(&output)?;
        let phases = [("start", running), ("request", reply - running)]
            .map(|(name, time)| Phase { name: name.to_owned(), ms: millis(time) });
        let reply = Sample::new(millis(reply)).with_phases(phases.into());
        Ok((started, Self { began, running: Sample::new(millis(running)), reply }))
    }
}

/// Adds both samples of each clone to `case`.
pub fn add_starts(samples: &mut Samples, case: &Case, starts: Vec<StartSamples>) {
    for StartSamples { running, reply, .. } in starts {
        samples.add(case, Measure::Running, running);
        samples.add(case, Measure::Reply, reply);
    }
}

/// Leaves a paused clone behind, so that the base stays resident between samples.
pub fn keep_base_resident(session: &Session, daemon: &Daemon, snapshot: &str) -> Result<()> {
    let mut client = daemon.connect(&session.store)?;
    let vm = client.restore(snapshot, Prefetch::Map)?.name;
    session.check(&client.ask(&vm, &session.request)?)?;
    client.pause(&vm)
}

/// Restores one clone, and returns how much of the host's memory it takes once it has replied.
pub fn bytes_per_clone(session: &Session, snapshot: &str, prefetch: Prefetch) -> Result<u64> {
    let daemon = session.daemon()?;
    let mut client = daemon.connect(&session.store)?;
    let vm = client.restore(snapshot, prefetch)?;
    session.check(&client.ask(&vm.name, &session.request)?)?;
    let usage = Usage::of(vm.pid)?;
    let in_kvm = memory::held_by_kvm(client.memory_bytes(&vm.name)?);
    // KVM's own page tables for the guest are about as large as the process's.
    Ok(usage.anonymous + usage.page_tables * 2 + in_kvm)
}

/// Open connections to the daemon, one for each concurrent call.
pub struct ConcurrentClients<'a> {
    session: &'a Session,
    clients: Vec<Client>,
}

impl<'a> ConcurrentClients<'a> {
    /// Opens the connections, and then lets the host settle.
    pub fn new(session: &'a Session, daemon: &Daemon, store: &Store) -> Result<Self> {
        let clients = make_n(session.concurrency, || daemon.connect(store))?;
        session.settle()?;
        Ok(Self { session, clients })
    }

    /// On all connections at once, starts a clone with `start` and sends it the request. No clone
    /// is stopped before all have replied.
    pub fn time(
        mut self,
        start: impl Fn(&mut Client) -> Result<Restored> + Sync,
    ) -> Result<Vec<StartSamples>> {
        let session = self.session;
        let ask = |client: &mut Client, vm: &mut Restored| client.ask(&vm.name, &session.request);
        let clones =
            concurrently(&mut self.clients, |it| StartSamples::time(session, it, &start, ask))?;
        let finish = |((vm, start), mut client): ((Restored, StartSamples), Client)| {
            let paging = client.paging(&vm.name)?;
            client.stop(&vm.name)?;
            let mut running = start.running.with_phases(vm.phases);
            running.details.extend([("restore_ms", vm.restore_ms), ("ready_ms", vm.ready_ms)]);
            let mut reply = start.reply;
            if let Some(paging) = paging {
                reply.count("faults", paging.faults);
                reply.count("fetched_bytes", paging.fetched_bytes);
                reply.count("store_requests", paging.store_requests);
            }
            Ok(StartSamples { began: start.began, running, reply })
        };
        clones.into_iter().zip(self.clients).map(finish).collect()
    }
}

/// Firecracker with its own snapshot of the same guest, which mvm is compared with.
pub struct FirecrackerBaseline<'a> {
    session: &'a Session,
    pub firecracker: &'a Firecracker,
    pub snapshot: Snapshot,
}

impl<'a> FirecrackerBaseline<'a> {
    /// Takes Firecracker's snapshot. Returns `None` unless the user asked for the comparison.
    pub fn prepare(session: &'a Session) -> Result<Option<Self>> {
        let Some((firecracker, kernel)) = session.firecracker.as_ref().zip(session.guest.kernel())
        else {
            return Ok(None);
        };
        print_status("Preparing Firecracker's snapshot");
        let snapshot = firecracker.prepare(kernel, &session.request)?;
        Ok(Some(Self { session, firecracker, snapshot }))
    }

    /// Takes one round of samples. The Firecracker processes are started before the clock is.
    pub fn sample(&self, backend: Backend, samples: &mut Samples) -> Result<()> {
        let Self { session, firecracker, snapshot } = self;
        let mut vms = make_n(session.concurrency, || firecracker.spawn_for(snapshot, backend))?;
        session.evict_if_cold(snapshot.folder())?;
        session.settle()?;
        let case = Case::firecracker(match backend {
            Backend::File => "file",
            Backend::Userfaultfd => "uffd",
        });
        self.time(&mut vms, &case, samples)
    }

    /// Times all `vms` at once, as each loads the snapshot and answers the request.
    pub fn time(&self, vms: &mut [Vm], case: &Case, samples: &mut Samples) -> Result<()> {
        let Self { session, snapshot, .. } = self;
        let starts = concurrently(vms, |vm| {
            let timed = StartSamples::time(
                session,
                vm,
                |vm| vm.load(snapshot),
                |vm, ()| vm.ask(&session.request),
            );
            timed.map(|((), start)| start)
        })?;
        add_starts(samples, case, starts);
        Ok(())
    }
}
