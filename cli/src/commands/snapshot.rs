//! `mvm snapshot`: creates, restores and manages snapshots, and formats the results as text.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use mvm_api::{
    CreateSnapshot, DiffSnapshots, Labels, MapDiff, Name, PruneSnapshots, PullSnapshot,
    RecordSnapshot, RestoreSnapshot, SnapshotCreated, SnapshotDetails, SnapshotDiff, SnapshotInfo,
    SnapshotList, SnapshotPulled, SnapshotRecorded, SnapshotsPruned, TagSnapshot, WorkingSetInfo,
};
use mvm_client::Client;
use mvm_daemon::Home;
use mvm_store::PAGE_SIZE;
use mvm_wire::units::{size, time};

use super::instance::show_clones;
use super::{firecracker_handler, millis, remove_each, transfer};
use crate::args::{Restore, Snapshot};
use crate::daemon;
use crate::output::{self, Output};
use crate::progress::with_bar;
use crate::store_choice::StoreChoice;

pub async fn run(
    home: &Home,
    store: StoreChoice,
    out: Output,
    command: Snapshot,
) -> Result<ExitCode> {
    let client = &daemon::connect(home, &store)?;
    match command {
        Snapshot::Create { vm, name, stop, force, labels } => {
            let labels = check_labels(labels)?;
            let request = CreateSnapshot { vm, name, stop, force, labels };
            let done = with_bar(client, "Saving").create_snapshot(&request).await?;
            out.show(&done, describe_created)?;
        }
        Snapshot::Restore(args) => restore(client, out, *args).await?,
        Snapshot::Record { name, request, instance } => {
            let (timeout_ms, instance) = (request.timeout.map(millis), instance.into_request()?);
            let request = request.into_request().context("give a request")?;
            let request = RecordSnapshot { instance, request, timeout_ms };
            let done = with_bar(client, "Recording").record_snapshot(&name, &request).await?;
            out.show(&done, describe_recorded)?;
        }
        Snapshot::Pull { name, working_set: only_working_set } => {
            let request = PullSnapshot { only_working_set };
            let done = with_bar(client, "Pulling").pull_snapshot(&name, &request).await?;
            done.warnings.iter().for_each(output::warn);
            out.show(&done, describe_pulled)?;
        }
        Snapshot::List { filters } => list(client, out, &filters).await?,
        Snapshot::Inspect { name } => inspect(client, out, &name).await?,
        Snapshot::Rm { names, force } => {
            return remove_each(out, &names, async |name| {
                client.remove_snapshot(name, force).await
            })
            .await;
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
        Snapshot::Serve(args) => return firecracker_handler::serve(home, store, out, args).await,
        Snapshot::Diff { a, b: other } => {
            out.show(&client.diff_snapshots(&a, &DiffSnapshots { other }).await?, describe_diff)?;
        }
        Snapshot::Tag { name, new, labels, force } => {
            let request = TagSnapshot { name: new, labels: check_labels(labels)?, force };
            let tagged = client.tag_snapshot(&name, &request).await?;
            out.show(&tagged, |it| format!("Tagged {name} ({:.12}) as {}", it.id, it.name))?;
        }
        Snapshot::Prune { filters, keep, older_than, dry_run } => {
            let request =
                PruneSnapshots { filters, keep, older_than_ms: older_than.map(millis), dry_run };
            let done = client.prune_snapshots(&request).await?;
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
            out.show(&done, describe_pruned)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Applies the store's limits to `--label` flags, so that a mistake fails before any call is made.
fn check_labels(pairs: Vec<(String, String)>) -> Result<Labels> {
    Ok(mvm_store::Labels::try_from(BTreeMap::from_iter(pairs))?.into())
}

pub fn describe_created(snapshot: &SnapshotCreated) -> String {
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

fn describe_recorded(done: &SnapshotRecorded) -> String {
    let (set, took) = (describe_working_set(&done.working_set), time(done.total_ms));
    format!("Recorded {} ({:.12}) in {took}: {set}", done.name, done.id)
}

fn describe_working_set(set: &WorkingSetInfo) -> String {
    let [touched, written] = [set.pages, set.written_pages].map(|it| size((it * PAGE_SIZE) as u64));
    format!("{touched} touched, {written} of it written, {} in the store", size(set.stored_bytes))
}

fn describe_pulled(pull: &SnapshotPulled) -> String {
    let (fetched, took) = (size(pull.fetched_bytes), time(pull.total_ms));
    format!("Pulled {} ({:.12}): {fetched} fetched in {took}", pull.name, pull.id)
}

fn describe_diff(diff: &SnapshotDiff) -> String {
    let row = |map: &MapDiff| {
        let [from, to] = [map.from_bytes, map.to_bytes].map(|it| it.map_or("-".to_owned(), size));
        [map.name.clone(), from, to, size(map.changed_bytes), map.changed_pages.to_string()]
    };
    let table = output::table_with_header(
        ["PART", "FROM", "TO", "CHANGED", "PAGES"],
        diff.maps.iter().map(row),
    );
    let state = if diff.state_differs { "differs" } else { "is the same" };
    format!("{}\nThe state of the vCPUs and devices {state}.", table.trim_end())
}

fn describe_pruned(SnapshotsPruned { dry_run, removed, kept, .. }: &SnapshotsPruned) -> String {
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
    let vms = with_bar(client, "Loading").restore_snapshot(&snapshot, &request).await?;
    show_clones(out, &vms, count)
}

async fn list(client: &Client, out: Output, filters: &[(String, String)]) -> Result<()> {
    let SnapshotList { mut snapshots, unreadable } = client.list_snapshots().await?;
    unreadable.iter().for_each(output::print_error);
    snapshots.retain(|one| filters.iter().all(|(key, value)| one.labels.0.get(key) == Some(value)));
    let row = |snapshot: &SnapshotInfo| {
        [
            snapshot.name.to_string(),
            format!("{:.12}", snapshot.id),
            snapshot.created.clone(),
            size(snapshot.memory_bytes),
            snapshot.parent.map_or("-".to_owned(), |id| format!("{id:.12}")),
            if snapshot.encrypted { "yes" } else { "no" }.to_owned(),
            describe_labels(&snapshot.labels),
        ]
    };
    let header = ["NAME", "ID", "CREATED", "MEMORY", "PARENT", "ENCRYPTED", "LABELS"];
    out.show(&snapshots, |snapshots| output::table_with_header(header, snapshots.iter().map(row)))
}

async fn inspect(client: &Client, out: Output, name: &Name) -> Result<()> {
    let details = client.get_snapshot(name).await?;
    out.show(&details, |details| {
        let info = &details.info;
        let refusal = details.incompatibility.as_ref().map(|why| format!("no, {why}"));
        output::fields([
            ("Name", Some(info.name.to_string())),
            ("Id", Some(info.id.to_string())),
            ("Created", Some(info.created.clone())),
            ("Parent", info.parent.map(|id| id.to_string())),
            ("Labels", Some(describe_labels(&info.labels)).filter(|labels| !labels.is_empty())),
            ("Key", info.key.clone()),
            ("Memory", Some(size(info.memory_bytes))),
            ("Disks", super::vm::disks(&details.disks)),
            ("vCPUs", describe_cpus(details)),
            ("Working set", details.working_set.as_ref().map(describe_working_set)),
            ("Restores here", refusal.or(Some("yes".to_owned()))),
        ])
    })
}

fn describe_cpus(
    SnapshotDetails { cpus, cpu_vendor, tsc_khz, .. }: &SnapshotDetails,
) -> Option<String> {
    Some(format!("{} ({}, TSC at {} kHz)", (*cpus)?, cpu_vendor.as_ref()?, (*tsc_khz)?))
}

pub fn describe_labels(labels: &Labels) -> String {
    labels.0.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}
