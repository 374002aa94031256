use std::future;
use std::sync::Arc;
use std::time::Instant;

use futures::{StreamExt, stream};
use mvm_snapshotter::RestorePlan;
use mvm_store::{Name, Progress, Store};
use mvm_vmm::Source;

use super::instance::Settings;
use super::ready::{self, Startup};
use super::vmm::{self, Blueprint};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::types::{self, MAX_COUNT, Origin, RestoreSnapshot, Restored};
use crate::vm::Vm;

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
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_COUNT).contains(&count) {
        return Err(Error::Invalid(format!("the count must lie between 1 and {MAX_COUNT}")));
    }
    let (snapshot, cpu) = tokio::join!(store.find(reference), host.cpu());
    let snapshot = snapshot?;
    let RestorePlan { layout, state, holes } = RestorePlan::new(&snapshot, cpu?)?;
    let settings = &Settings::new(request.instance, count, layout.has_agent, &host.home)?;
    let reserve = |number: u32| match (&settings.instance.name, request.count) {
        (Some(name), None) => host.vms.reserve(name.clone()),
        (Some(name), Some(_)) => host.vms.reserve(format!("{name}-{number}").parse()?),
        (None, _) => host.vms.reserve_like(snapshot.name.as_str()),
    };
    let reservations: Vec<_> = (1..=count).map(reserve).collect::<Result<_>>()?;

    let (bases, mut spent) =
        vmm::open_bases(host, &store, &layout, request.eager.then_some(progress)).await?;
    let mut bases = bases.into_iter();
    let base =
        bases.next().ok_or_else(|| Error::Handler("the page handler gave no base".to_owned()))?;
    let blueprint = &Blueprint {
        source: Source::Restore { state: state.to_vec(), base, holes },
        layout,
        store: Some(store.config().clone()),
        disk_bases: bases.collect(),
        image: None,
        family: None,
        origin: Some(Origin { snapshot_id: snapshot.manifest.id(), snapshot: snapshot.name }),
    };
    let clones = stream::iter(reservations).map(|reservation| {
        // What the request has read so far is put down to its first VM.
        let spent = std::mem::take(&mut spent);
        async move {
            let (vm, pending) = vmm::start(host, reservation, blueprint, settings, spent).await?;
            let restore_ms = types::millis(arrival.elapsed());
            ready::finish(host, &vm, settings, (pending, Startup::default()), future::pending())
                .await?;
            let (ready_ms, record) = (types::millis(arrival.elapsed()), vm.record());
            let (name, pid, ports) = (vm.name.clone(), record.pid, record.ports);
            Ok((vm, Restored { name, pid, ports, restore_ms, ready_ms }))
        }
    });
    let results: Vec<Result<(Arc<Vm>, Restored)>> =
        clones.buffered(PARALLEL_RESTORES).collect().await;

    let started: Vec<Arc<Vm>> = results.iter().flatten().map(|(vm, _)| vm.clone()).collect();
    let restored: Result<Vec<Restored>> = results.into_iter().map(|result| Ok(result?.1)).collect();
    if restored.is_err() {
        host.vms.stop_all(&started).await;
    }
    restored
}
