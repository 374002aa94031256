//! `mvm snapshot copy`, `export` and `import`: moves a snapshot to another store, or to or from
//! files.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mvm_api::{CopySnapshot, Name, SnapshotCopied, TransferFile, TransferFirecracker};
use mvm_client::Client;
use mvm_store::StoreUrl;
use mvm_wire::units::{size, time};

use crate::args::{FirecrackerFiles, TargetOptions};
use crate::output::{self, Output};
use crate::progress::with_bar;
use crate::remote;
use crate::store_choice::to_api_key;

pub async fn copy(
    client: &Client,
    out: Output,
    name: &Name,
    to: StoreUrl,
    target: TargetOptions,
) -> Result<()> {
    let to_key = target.to_key.as_ref().map(to_api_key);
    let request = CopySnapshot { to: (&to).into(), to_key, force: target.force };
    let copy = with_bar(client, "Copying").copy_snapshot(name, &request).await?;
    show_stored(out, "Copied", &copy)
}

/// The files that the user named: one file in mvm's format, or else Firecracker's two files.
type Files = (Option<PathBuf>, FirecrackerFiles);

pub async fn export(
    client: &Client,
    out: Output,
    name: &Name,
    files: Files,
    target: TargetOptions,
) -> Result<()> {
    let client = with_bar(client, "Exporting");
    let done = match request(files, None, target)? {
        Request::File(request) => client.export_snapshot(name, &request).await?,
        Request::Firecracker(request) => client.export_firecracker(name, &request).await?,
    };
    drop(client);
    done.warnings.iter().for_each(output::warn);
    out.show(&done, |done| {
        let (bytes, took) = (size(done.size_bytes), time(done.total_ms));
        format!(
            "Exported {} ({:.12}) to {}: {bytes} in {took}",
            done.name,
            done.id,
            done.file.display()
        )
    })
}

pub async fn import(
    client: &Client,
    out: Output,
    name: &Name,
    files: Files,
    parent: Option<Name>,
    target: TargetOptions,
) -> Result<()> {
    let client = with_bar(client, "Importing");
    let done = match request(files, parent, target)? {
        Request::File(request) => client.import_snapshot(name, &request).await?,
        Request::Firecracker(request) => client.import_firecracker(name, &request).await?,
    };
    drop(client);
    show_stored(out, "Imported", &done)
}

/// The body of an export or an import. Each of the two formats has its own routes.
enum Request {
    File(TransferFile),
    Firecracker(TransferFirecracker),
}

/// Builds the request, with absolute paths, since the daemon has another working directory.
fn request(
    (file, firecracker): Files,
    parent: Option<Name>,
    TargetOptions { to_key, force }: TargetOptions,
) -> Result<Request> {
    let absolute = |file: Option<PathBuf>| {
        let file = file.context("give a file")?;
        ensure!(
            file != Path::new("-"),
            "an export cannot be streamed; name a file, or ./- for that name"
        );
        remote::refuse_file(&file, "run this command on the daemon's host")?;
        path::absolute(&file).with_context(|| format!("cannot use the path {file:?}"))
    };
    if file.is_some() {
        let to_key = to_key.as_ref().map(to_api_key);
        return Ok(Request::File(TransferFile { file: absolute(file)?, to_key, force }));
    }
    let (state, memory) =
        (absolute(firecracker.firecracker_state)?, absolute(firecracker.firecracker_memory)?);
    Ok(Request::Firecracker(TransferFirecracker { state, memory, parent, force }))
}

fn show_stored(out: Output, verb: &str, copy: &SnapshotCopied) -> Result<()> {
    copy.warnings.iter().for_each(output::warn);
    let (added, took) = (size(copy.stored_bytes), time(copy.total_ms));
    out.show(copy, |copy| {
        format!("{verb} {} ({:.12}) to {}: {added} added in {took}", copy.name, copy.id, copy.store)
    })
}
