use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use mvm_service::types::{
    CreateSnapshot, DiffSnapshots, MapDiff, PruneSnapshots, PullSnapshot, RecordSnapshot,
};
use mvm_service::types::{
    RestoreSnapshot, Restored, SnapshotCreated, SnapshotDetails, SnapshotDiff,
};
use mvm_service::types::{
    SnapshotInfo, SnapshotList, SnapshotPulled, SnapshotRecorded, SnapshotTagged,
};
use mvm_service::types::{SnapshotsPruned, TagSnapshot, WorkingSetInfo};
use mvm_store::{Labels, Name, PAGE_SIZE};
use mvm_wire::units::{size, time};

use super::instance::show_clones;
use super::{millis, remove_each, transfer};
use crate::args::{Restore, Snapshot};
use crate::client::Client;
use crate::output::{self, Output};

pub async fn run(client: &Client, out: Output, command: Snapshot) -> Result<ExitCode> {
    match command {
        Snapshot::Create { vm, name, stop, force, labels } => {
            let labels = BTreeMap::from_iter(labels).try_into()?;
            let request = CreateSnapshot { vm, name, stop, force, labels };
            out.show(&client.post_long("/snapshots", &request, "Saving").await?, created)?;
        }
        Snapshot::Restore(args) => restore(client, out, *args).await?,
        Snapshot::Record { name, request, instance } => {
            let (timeout_ms, instance) = (request.timeout.map(millis), instance.into_request()?);
            let request = request.into_request().context("give a request")?;
            let (path, request) = (
                format!("/snapshots/{name}/record"),
                RecordSnapshot { instance, request, timeout_ms },
            );
            out.show(&client.post_long(&path, &request, "Recording").await?, recorded)?;
        }
        Snapshot::Pull { name, working_set: only_working_set } => {
            let (path, request) =
                (format!("/snapshots/{name}/pull"), PullSnapshot { only_working_set });
            let done: SnapshotPulled = client.post_long(&path, &request, "Pulling").await?;
            done.warnings.iter().for_each(output::warn);
            out.show(&done, pulled)?;
        }
        Snapshot::List { filters } => list(client, out, &filters).await?,
        Snapshot::Inspect { name } => inspect(client, out, &name).await?,
        Snapshot::Rm { names, force } => {
            return remove_each(client, out, "snapshots", names, force).await;
        }
        Snapshot::Copy { name, to, target } => {
            transfer::copy(client, out, &name, to, target).await?
        }
        Snapshot::Export { name, file, firecracker, target } => {
            transfer::export(client, out, &name, (file, firecracker), target).await?
        }
        Snapshot::Import { file, name, firecracker, parent, target } => {
            transfer::import(client, out, &name, (file, firecracker), parent, target).await?
        }
        Snapshot::Serve(args) => return super::pager::serve(client, out, args).await,
        Snapshot::Diff { a, b: other } => {
            out.show(
                &client.post(&format!("/snapshots/{a}/diff"), &DiffSnapshots { other }).await?,
                diff,
            )?;
        }
        Snapshot::Tag { name, new, labels, force } => {
            let request =
                TagSnapshot { name: new, labels: BTreeMap::from_iter(labels).try_into()?, force };
            let tagged: SnapshotTagged =
                client.post(&format!("/snapshots/{name}/tag"), &request).await?;
            out.show(&tagged, |it| format!("Tagged {name} ({:.12}) as {}", it.id, it.name))?;
        }
        Snapshot::Prune { filters, keep, older_than, dry_run } => {
            let request =
                PruneSnapshots { filters, keep, older_than_ms: older_than.map(millis), dry_run };
            let done: SnapshotsPruned = client.post("/store/prune", &request).await?;
            if done.removed.len() + done.kept == 0 {
                output::warn(
                    "no snapshot in this store has those labels, but for tags that inherited them",
                );
            }
            if !done.spared.is_empty() {
                let names: Vec<&str> = done.spared.iter().map(Name::as_str).collect();
                output::warn(format!(
                    "spared {}: each has another's id and time, so it may be a tag; \
                     use `mvm snapshot rm` on those that should go",
                    names.join(", ")
                ));
            }
            out.show(&done, pruned)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub fn created(snapshot: &SnapshotCreated) -> String {
    format!(
        "Created {} ({:.12}): {} of memory, {} added to the store, in {} with a pause of {}",
        snapshot.name,
        snapshot.id,
        size(snapshot.memory_bytes),
        size(snapshot.stored_bytes),
        time(snapshot.total_ms),
        time(snapshot.pause_ms),
    )
}

fn recorded(done: &SnapshotRecorded) -> String {
    let (set, took) = (working_set(&done.working_set), time(done.total_ms));
    format!("Recorded {} ({:.12}) in {took}: {set}", done.name, done.id)
}

fn working_set(set: &WorkingSetInfo) -> String {
    let [touched, written] = [set.pages, set.written_pages].map(|it| size((it * PAGE_SIZE) as u64));
    format!("{touched} touched, {written} of it written, {} in the store", size(set.stored_bytes))
}

fn pulled(pull: &SnapshotPulled) -> String {
    let (fetched, took) = (size(pull.fetched_bytes), time(pull.total_ms));
    format!("Pulled {} ({:.12}): {fetched} fetched in {took}", pull.name, pull.id)
}

fn diff(diff: &SnapshotDiff) -> String {
    let row = |map: &MapDiff| {
        let [from, to] = [map.from_bytes, map.to_bytes].map(|it| it.map_or("-".to_owned(), size));
        [map.name.clone(), from, to, size(map.changed_bytes), map.changed_pages.to_string()]
    };
    let table =
        output::table_under(["PART", "FROM", "TO", "CHANGED", "PAGES"], diff.maps.iter().map(row));
    let state = if diff.state_differs { "differs" } else { "is the same" };
    format!("{}\nThe state of the vCPUs and devices {state}.", table.trim_end())
}

fn pruned(SnapshotsPruned { dry_run, removed, kept, .. }: &SnapshotsPruned) -> String {
    let verb = if *dry_run { "Would remove" } else { "Removed" };
    let lines = removed
        .iter()
        .map(|it| format!("{verb} {} ({:.12}), from {}\n", it.name, it.id, it.created));
    format!("{}{verb}: {}, kept: {kept}", lines.collect::<String>(), removed.len())
}

async fn restore(client: &Client, out: Output, args: Restore) -> Result<()> {
    let Restore { snapshot, count, eager, replace, prefetch, instance } = args;
    let (instance, prefetch) = (instance.into_request()?, prefetch.into());
    let request = RestoreSnapshot { instance, count, eager, prefetch, replace };
    let path = format!("/snapshots/{snapshot}/restore");
    let vms: Vec<Restored> = client.post_long(&path, &request, "Loading").await?;
    show_clones(out, &vms, count)
}

async fn list(client: &Client, out: Output, filters: &[(String, String)]) -> Result<()> {
    let SnapshotList { mut snapshots, unreadable } = client.get("/snapshots").await?;
    unreadable.iter().for_each(output::complain);
    snapshots.retain(|one| one.labels.has_all(filters));
    let row = |snapshot: &SnapshotInfo| {
        [
            snapshot.name.to_string(),
            format!("{:.12}", snapshot.id),
            snapshot.created.clone(),
            size(snapshot.memory_bytes),
            snapshot.parent.map_or("-".to_owned(), |id| format!("{id:.12}")),
            if snapshot.encrypted { "yes" } else { "no" }.to_owned(),
            labels(&snapshot.labels),
        ]
    };
    let header = ["NAME", "ID", "CREATED", "MEMORY", "PARENT", "ENCRYPTED", "LABELS"];
    out.show(&snapshots, |snapshots| output::table_under(header, snapshots.iter().map(row)))
}

async fn inspect(client: &Client, out: Output, name: &Name) -> Result<()> {
    let details: SnapshotDetails = client.get(&format!("/snapshots/{name}")).await?;
    out.show(&details, |details| {
        let info = &details.info;
        let verdict = details.incompatibility.as_ref().map(|why| format!("no, {why}"));
        output::fields([
            ("Name", Some(info.name.to_string())),
            ("Id", Some(info.id.to_string())),
            ("Created", Some(info.created.clone())),
            ("Parent", info.parent.map(|id| id.to_string())),
            ("Labels", Some(labels(&info.labels)).filter(|labels| !labels.is_empty())),
            ("Key", info.key.clone()),
            ("Memory", Some(size(info.memory_bytes))),
            ("Disks", super::vm::disks(&details.disks)),
            ("vCPUs", cpus(details)),
            ("Working set", details.working_set.as_ref().map(working_set)),
            ("Restores here", verdict.or(Some("yes".to_owned()))),
        ])
    })
}

fn cpus(SnapshotDetails { cpus, cpu_vendor, tsc_khz, .. }: &SnapshotDetails) -> Option<String> {
    Some(format!("{} ({}, TSC at {} kHz)", (*cpus)?, cpu_vendor.as_ref()?, (*tsc_khz)?))
}

fn labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}
