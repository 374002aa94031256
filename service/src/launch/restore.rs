use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use mvm_snapshotter::RestorePlan;
use mvm_store::{Name, Progress, Store};
use mvm_uffd_handler::{Counters, Source};
use parking_lot::Mutex;

use super::vmm::NewVmm;
use crate::Config;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::types::{self, MAX_COUNT, RestoreSnapshot, Restored};
use crate::vm::{Origin, Record, Reservation, Vm};

const PARALLEL_RESTORES: usize = 8;

/// Restores all the VMs that were asked for, or none.
pub(crate) async fn restore(
    host: &Host,
    store: Store,
    reference: &Name,
    request: RestoreSnapshot,
    arrival: Instant,
    progress: Arc<Progress>,
) -> Result<Vec<Restored>> {
    if !(1..=MAX_COUNT).contains(&request.count.unwrap_or(1)) {
        return Err(Error::Invalid(format!("the count must lie between 1 and {MAX_COUNT}")));
    }
    let fault_timeout = match request.fault_timeout_ms {
        Some(millis) => Duration::from_millis(millis),
        None => Config::load(&host.home)?.fault_timeout,
    };
    let (snapshot, cpu) = tokio::join!(store.find(reference), host.cpu());
    let snapshot = snapshot?;
    let plan = RestorePlan::new(&snapshot, cpu?)?;
    let reserve = |number: u32| match (&request.name, request.count) {
        (Some(name), None) => host.vms.reserve(name.clone()),
        (Some(name), Some(_)) => host.vms.reserve(format!("{name}-{number}").parse()?),
        (None, _) => host.vms.reserve_like(snapshot.name.as_str()),
    };
    let reservations: Vec<_> =
        (1..=request.count.unwrap_or(1)).map(reserve).collect::<Result<_>>()?;

    let source = Source { store: store.config().clone(), map: plan.memory.clone() };
    let (base, opening) = host.pager.open_base(&source, request.eager.then_some(progress)).await?;
    let origin = Origin { id: snapshot.manifest.id(), name: snapshot.name, source, fault_timeout };
    // What the request has read so far is put down to its first VM.
    let mut spent = opening + store.traffic().into();
    let (plan, origin, base) = (&plan, &origin, &Arc::new(base));
    let clones = stream::iter(reservations).map(|reservation| {
        let counters = std::mem::take(&mut spent);
        async move {
            let vm = start_clone(host, reservation, plan, origin, base.clone(), counters).await?;
            Ok((vm, arrival.elapsed()))
        }
    });
    let results: Vec<Result<(Arc<Vm>, Duration)>> =
        clones.buffered(PARALLEL_RESTORES).collect().await;

    let started: Vec<Arc<Vm>> = results.iter().flatten().map(|(vm, _)| vm.clone()).collect();
    let describe = |(vm, took): (Arc<Vm>, Duration)| Restored {
        name: vm.name.clone(),
        pid: vm.record().pid,
        ports: Vec::new(),
        restore_ms: types::millis(took),
    };
    let restored: Result<Vec<Restored>> = results.into_iter().map(|r| r.map(describe)).collect();
    if restored.is_err() {
        host.vms.stop_all(&started).await;
    }
    restored
}

async fn start_clone(
    host: &Host,
    reservation: Reservation,
    plan: &RestorePlan,
    origin: &Origin,
    base: Arc<File>,
    counters: Counters,
) -> Result<Arc<Vm>> {
    let vmm = NewVmm::spawn(host, reservation).await?;
    let (state, holes) = (plan.state.to_vec(), plan.holes.clone());
    let memory = vmm.step(move |setup, files| setup.restore(files, state, &base, holes)).await?;
    let attachment = vmm.attachment(origin, memory)?;
    let counters = Arc::new(Mutex::new(counters));
    let paged = host.pager.attach(attachment, counters.clone()).await?;
    let (origin, parent) = (Some(origin.clone()), Some(origin.id));
    let record = Record { origin, parent, ..vmm.record(plan.config) };
    vmm.start(record, counters, Some(paged)).await
}
