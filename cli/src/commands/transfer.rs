//! `snapshot copy`, `export` and `import`.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mvm_service::types::{
    CopySnapshot, SnapshotCopied, SnapshotExported, TransferFile, TransferFirecracker,
};
use mvm_store::{Name, StoreUrl};
use mvm_wire::units::{size, time};
use serde_json::{Value, to_value};

use crate::args::{FirecrackerFiles, Target};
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

/// One file of mvm's, or else Firecracker's two.
type Files = (Option<PathBuf>, FirecrackerFiles);

pub async fn export(
    client: &Client,
    out: Output,
    name: &Name,
    files: Files,
    target: Target,
) -> Result<()> {
    let (kind, request) = request(files, None, target)?;
    let path = format!("/snapshots/{name}/export{kind}");
    let done: SnapshotExported = client.post_long(&path, &request, "Exporting").await?;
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
    target: Target,
) -> Result<()> {
    let (kind, request) = request(files, parent, target)?;
    let path = format!("/snapshots/{name}/import{kind}");
    show_stored(out, "Imported", &client.post_long(&path, &request, "Importing").await?)
}

/// Gives the end of the route, and the body.
fn request(
    (file, firecracker): Files,
    parent: Option<Name>,
    Target { to_key, force }: Target,
) -> Result<(&'static str, Value)> {
    let absolute = |file: Option<PathBuf>| {
        let file = file.context("give a file")?;
        ensure!(
            file != Path::new("-"),
            "an export cannot be streamed; name a file, or ./- for that name"
        );
        path::absolute(&file).with_context(|| format!("cannot use the path {file:?}"))
    };
    if file.is_some() {
        return Ok(("", to_value(TransferFile { file: absolute(file)?, to_key, force })?));
    }
    let (state, memory) =
        (absolute(firecracker.firecracker_state)?, absolute(firecracker.firecracker_memory)?);
    Ok(("-firecracker", to_value(TransferFirecracker { state, memory, parent, force })?))
}

fn show_stored(out: Output, verb: &str, copy: &SnapshotCopied) -> Result<()> {
    copy.warnings.iter().for_each(output::warn);
    let (added, took) = (size(copy.stored_bytes), time(copy.total_ms));
    out.show(copy, |copy| {
        format!("{verb} {} ({:.12}) to {}: {added} added in {took}", copy.name, copy.id, copy.store)
    })
}
