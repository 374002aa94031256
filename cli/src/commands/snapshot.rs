use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use mvm_service::types::{CopySnapshot, CreateSnapshot, RestoreSnapshot, Restored};
use mvm_service::types::{
    PullSnapshot, RecordSnapshot, SnapshotPulled, SnapshotRecorded, WorkingSetInfo,
};
use mvm_service::types::{
    SnapshotCopied, SnapshotCreated, SnapshotDetails, SnapshotInfo, SnapshotList,
};
use mvm_store::{Labels, Name, PAGE_SIZE};
use mvm_wire::units::{size, time};

use super::instance::show_clones;
use super::{millis, remove_each};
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
            out.show(&client.post_long(&path, &request, "Pulling").await?, pulled)?;
        }
        Snapshot::List { filters } => list(client, out, &filters).await?,
        Snapshot::Inspect { name } => inspect(client, out, &name).await?,
        Snapshot::Rm { names } => return remove_each(client, out, "snapshots", names).await,
        Snapshot::Copy { name, to, force } => {
            let (path, request) = (format!("/snapshots/{name}/copy"), CopySnapshot { to, force });
            out.show(&client.post_long(&path, &request, "Copying").await?, copied)?;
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

fn copied(copy: &SnapshotCopied) -> String {
    let (added, took) = (size(copy.stored_bytes), time(copy.total_ms));
    format!("Copied {} ({:.12}) to {}: {added} added in {took}", copy.name, copy.id, copy.store)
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
    snapshots.retain(|one| filters.iter().all(|(key, value)| one.labels.get(key) == Some(value)));
    let row = |snapshot: &SnapshotInfo| {
        [
            snapshot.name.to_string(),
            format!("{:.12}", snapshot.id),
            snapshot.created.clone(),
            size(snapshot.memory_bytes),
            snapshot.parent.map_or("-".to_owned(), |id| format!("{id:.12}")),
            labels(&snapshot.labels),
        ]
    };
    let header = ["NAME", "ID", "CREATED", "MEMORY", "PARENT", "LABELS"];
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
            ("Memory", Some(size(info.memory_bytes))),
            ("Disks", super::vm::disks(&details.disks)),
            (
                "vCPUs",
                Some(format!(
                    "{} ({}, TSC at {} kHz)",
                    details.cpus, details.cpu_vendor, details.tsc_khz
                )),
            ),
            ("Working set", details.working_set.as_ref().map(working_set)),
            ("Restores here", verdict.or(Some("yes".to_owned()))),
        ])
    })
}

fn labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}
