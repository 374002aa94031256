use std::path::{self, Path};
use std::process::ExitCode;

use anyhow::Result;
use mvm_image::{Reference, Source};
use mvm_service::types::{
    CommitImage, ImageImported, ImageInfo, ImageList, ImageSource, ImportImage,
};
use mvm_store::Name;
use mvm_wire::units::{size, time};

use super::{remove_each, success};
use crate::args::Image;
use crate::client::{Client, Refusal};
use crate::output::{self, Output};

pub async fn run(client: &Client, out: Output, command: Image) -> Result<ExitCode> {
    let imported = match command {
        Image::List => return list(client, out).await.map(success),
        Image::Rm { names, force } => {
            return remove_each(client, out, "images", names, force).await;
        }
        Image::Pull { reference, name, force } => {
            import(client, ImageSource::Registry(reference), name, force).await?
        }
        Image::Import { path, name, raw, force } => {
            let kind = if raw { ImageSource::Disk } else { ImageSource::Path };
            import(client, kind(path::absolute(path)?), Some(name), force).await?
        }
        Image::Commit { vm, name, force } => {
            client
                .post_long(&format!("/vms/{vm}/commit"), &CommitImage { name, force }, "Committing")
                .await?
        }
    };
    let describe =
        |ImageImported { info, total_ms, stored_bytes }: &ImageImported| match stored_bytes {
            0 => format!("{} ({:.12}) is up to date", info.name, info.id),
            _ => format!(
                "Imported {} ({:.12}): {} added to the store in {}",
                info.name,
                info.id,
                size(*stored_bytes),
                time(*total_ms)
            ),
        };
    out.show(&imported, describe).map(success)
}

/// The name in the store of what `run` was given as IMAGE, which is imported if need be.
pub async fn resolve(client: &Client, text: &Path) -> Result<Name> {
    if let Some(name) = stored(client, text).await? {
        return Ok(name);
    }
    let is_path = text.is_absolute()
        || text.starts_with(".")
        || text.starts_with("..")
        || Source::is_path(text);
    let source = match text.to_str().filter(|_| !is_path) {
        Some(text) => {
            // As with Docker, what was pulled once is used without asking the registry.
            let pulled =
                Source::Registry { reference: text.parse()?, credentials: None }.default_name();
            if let Some(name) = stored(client, Path::new(pulled.as_str())).await? {
                return Ok(name);
            }
            ImageSource::Registry(text.to_owned())
        }
        None => ImageSource::Path(path::absolute(text)?),
    };
    Ok(import(client, source, None, false).await?.info.name)
}

/// Likewise for the source of a `--disk`.
pub async fn resolve_disk(client: &Client, text: &Path) -> Result<Name> {
    if !text.exists()
        && let Some(name) = stored(client, text).await?
    {
        return Ok(name);
    }
    Ok(import(client, ImageSource::Disk(path::absolute(text)?), None, false).await?.info.name)
}

async fn stored(client: &Client, text: &Path) -> Result<Option<Name>> {
    let Some(name) = text.to_str().and_then(|text| text.parse::<Name>().ok()) else {
        return Ok(None);
    };
    match client.get::<ImageInfo>(&format!("/images/{name}")).await {
        Err(error) if Refusal::is(&error, "not_found") => Ok(None),
        other => Ok(Some(other?.name)),
    }
}

async fn import(
    client: &Client,
    source: ImageSource,
    name: Option<Name>,
    force: bool,
) -> Result<ImageImported> {
    let credentials = match &source {
        ImageSource::Registry(text) => text.parse::<Reference>()?.docker_credentials()?,
        _ => None,
    };
    client
        .post_long("/images", &ImportImage { source, name, force, credentials }, "Importing")
        .await
}

async fn list(client: &Client, out: Output) -> Result<()> {
    let ImageList { images, unreadable } = client.get("/images").await?;
    unreadable.iter().for_each(output::complain);
    let row = |image: &ImageInfo| {
        let kind = match image.config {
            Some(_) => "image",
            None if image.locked => "locked",
            None => "raw disk",
        };
        [
            image.name.to_string(),
            format!("{:.12}", image.id),
            image.created.clone(),
            kind.to_owned(),
            image.source.clone(),
        ]
    };
    let header = ["NAME", "ID", "CREATED", "KIND", "SOURCE"];
    out.show(&images, |images| output::table_under(header, images.iter().map(row)))
}
