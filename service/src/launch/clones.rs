//! What restores, forks and takes have in common: names, and the way from a blueprint to a reply.

use std::future;
use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, stream};
use mvm_store::Name;

use super::instance::{Pending, Settings};
use super::ready::{self, Startup};
use super::vmm::{self, Blueprint};
use crate::error::Result;
use crate::host::Host;
use crate::stopwatch::Stopwatch;
use crate::types::Restored;
use crate::vm::{Reservation, Vm};

const PARALLEL_STARTS: usize = 8;

/// With a `count`, the name that was asked for gets a number. Without a name, `stem` gets a suffix.
pub(super) fn reserve(
    host: &Host,
    settings: &Settings,
    count: Option<u32>,
    stem: &Name,
) -> Result<Vec<Reservation>> {
    let reserve = |number: u32| match (&settings.instance.name, count) {
        (Some(name), None) => host.vms.reserve(name.clone()),
        (Some(name), Some(_)) => host.vms.reserve(format!("{name}-{number}").parse()?),
        (None, _) => host.vms.reserve_like(stem.as_str()),
    };
    (1..=count.unwrap_or(1)).map(reserve).collect()
}

/// Starts all the VMs that were asked for, or none.
pub(super) async fn start_all(
    host: &Arc<Host>,
    reservations: Vec<Reservation>,
    blueprint: &Blueprint,
    settings: &Settings,
    watch: Stopwatch,
) -> Result<Vec<Restored>> {
    let clones = stream::iter(reservations)
        .map(|place| start(host, place, blueprint, settings, watch.clone(), None));
    let results: Vec<Result<(Arc<Vm>, Restored)>> =
        clones.buffered(PARALLEL_STARTS).collect().await;
    let started = results.iter().flatten().map(|(vm, _)| vm);
    if results.iter().any(Result::is_err) {
        join_all(started.map(Vm::stop)).await;
    } else {
        started.for_each(|vm| crate::wishes::listen(host, vm));
        let kind = if blueprint.descent.forked_from.is_some() { "fork" } else { "restore" };
        results.iter().flatten().for_each(|(_, restored)| host.metrics.note_start(kind, restored));
    }
    results.into_iter().map(|result| Ok(result?.1)).collect()
}

pub(super) async fn start(
    host: &Host,
    place: Reservation,
    blueprint: &Blueprint,
    settings: &Settings,
    mut watch: Stopwatch,
    host_name: Option<Name>,
) -> Result<(Arc<Vm>, Restored)> {
    let (vm, pending) = vmm::start(host, place, blueprint, settings, &mut watch).await?;
    let restored = finish(&vm, settings, pending, watch, host_name).await?;
    Ok((vm, restored))
}

/// Takes a clone whose vCPUs have just begun to run until it can take a request.
pub(super) async fn finish(
    vm: &Arc<Vm>,
    settings: &Settings,
    pending: Pending,
    mut watch: Stopwatch,
    host_name: Option<Name>,
) -> Result<Restored> {
    let (restore_ms, name) = (watch.total_ms(), host_name.clone().unwrap_or(vm.name.clone()));
    let startup = Startup { host_name, ..Startup::default() };
    ready::finish(vm, settings, (pending, startup), future::pending()).await?;
    watch.lap("identify");
    let (record, ready_ms) = (vm.record(), watch.total_ms());
    let (pid, ports, phases) = (record.pid, record.instance.ports, watch.phases);
    Ok(Restored { name, pid, ports, restore_ms, ready_ms, phases })
}
