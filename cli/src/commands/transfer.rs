//! `snapshot copy`, `export` and `import`.

use std::path::{self, Path};

use anyhow::{Context, Result, ensure};
use mvm_service::types::{CopySnapshot, SnapshotCopied, SnapshotExported, TransferFile};
use mvm_store::{Name, StoreUrl};
use mvm_wire::units::{size, time};

use crate::args::Target;
use crate::client::Client;
use crate::output::{self, Output};

pub async fn copy(
    client: &Client,
    out: Output,
    name: &Name,
    to: StoreUrl,
    target: Target,
) -> Result<()> {
    let request = CopySnapshot { to, to_key: target.to_key, force: target.force };
    let copy = client.post_long(&format!("/snapshots/{name}/copy"), &request, "Copying").await?;
    show_stored(out, "Copied", &copy)
}

pub async fn export(
    client: &Client,
    out: Output,
    name: &Name,
    file: &Path,
    target: Target,
) -> Result<()> {
    let (path, request) = (format!("/snapshots/{name}/export"), request(file, target)?);
    let done: SnapshotExported = client.post_long(&path, &request, "Exporting").await?;
    done.warnings.iter().for_each(output::warn);
    out.show(&done, |done| {
        let (bytes, took) = (size(done.size_bytes), time(done.total_ms));
        format!("Exported {} ({:.12}) to {}: {bytes} in {took}", done.name, done.id, file.display())
    })
}

pub async fn import(
    client: &Client,
    out: Output,
    name: &Name,
    file: &Path,
    target: Target,
) -> Result<()> {
    let (path, request) = (format!("/snapshots/{name}/import"), request(file, target)?);
    show_stored(out, "Imported", &client.post_long(&path, &request, "Importing").await?)
}

fn request(file: &Path, Target { to_key, force }: Target) -> Result<TransferFile> {
    ensure!(
        file != Path::new("-"),
        "an export cannot be streamed; name a file, or ./- for that name"
    );
    let file = path::absolute(file).with_context(|| format!("cannot use the path {file:?}"))?;
    Ok(TransferFile { file, to_key, force })
}

fn show_stored(out: Output, verb: &str, copy: &SnapshotCopied) -> Result<()> {
    copy.warnings.iter().for_each(output::warn);
    let (added, took) = (size(copy.stored_bytes), time(copy.total_ms));
    out.show(copy, |copy| {
        format!("{verb} {} ({:.12}) to {}: {added} added in {took}", copy.name, copy.id, copy.store)
    })
}
