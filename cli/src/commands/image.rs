//! `mvm image`, and the lookup or import of the images that `mvm run` is given.

use std::path::{self, Path};
use std::process::ExitCode;

use anyhow::{Result, bail};
use mvm_api::{
    CommitImage, ErrorCode, ImageImported, ImageInfo, ImageList, ImageSource, ImportImage, Name,
    TagImage,
};
use mvm_client::Client;
use mvm_image::{Reference, Source};
use mvm_wire::units::{size, time};

use super::{remove_each, success};
use crate::args::Image;
use crate::output::{self, Output};
use crate::progress::with_bar;
use crate::remote;

pub async fn run(client: &Client, out: Output, command: Image) -> Result<ExitCode> {
    let imported = match command {
        Image::List => return list(client, out).await.map(success),
        Image::Rm { names, force } => {
            return remove_each(out, &names, async |name| client.remove_image(name, force).await)
                .await;
        }
        Image::Tag { image, name, force } => {
            let tagged = client.tag_image(&image, &TagImage { name, force }).await?;
            let describe = |it: &ImageInfo| format!("Tagged {} ({:.12})", it.name, it.id);
            return out.show(&tagged, describe).map(success);
        }
        Image::Pull { reference, name, force } => {
            import(client, ImageSource::Registry(reference), name, force).await?
        }
        Image::Import { path, name, raw, force } => {
            let kind = if raw { ImageSource::Disk } else { ImageSource::Path };
            import(client, kind(path::absolute(path)?), Some(name), force).await?
        }
        Image::Commit { vm, name, force } => {
            let request = CommitImage { name, force, export: None };
            with_bar(client, "Committing").commit_vm(&vm, &request).await?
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

/// Returns the name in the store of the IMAGE argument of `run`, and imports the image if needed.
///
/// An import puts files in a store that others may read. So a text that is a path here and could
/// also mean an image in the store or in a registry is refused.
pub async fn resolve(client: &Client, text: &Path) -> Result<Name> {
    let is_local_path = Source::is_path(text);
    if let Some(image) = find_stored(client, text).await? {
        if is_local_path {
            check_same_source(text, &image)?;
        }
        return Ok(image.name);
    }
    let is_only_path = text.is_absolute()
        || text.starts_with(".")
        || text.starts_with("..")
        || is_local_path && has_tar_suffix(text);
    let source = match text.to_str().filter(|_| !is_only_path).map(str::parse::<Reference>) {
        Some(Ok(reference)) if is_local_path => {
            let (text, full) = (text.display().to_string(), reference.to_string());
            let other = if full == text {
                format!("run `mvm image pull {full}` and use the name that it prints")
            } else {
                format!("{full} for the registry's")
            };
            bail!(
                "{text} is both a path here and an image in a registry; write ./{text} for the path, or {other}"
            );
        }
        Some(reference) if !is_local_path => {
            return pull_if_missing(client, reference?).await;
        }
        _ => ImageSource::Path(path::absolute(text)?),
    };
    Ok(import(client, source, None, false).await?.info.name)
}

/// Returns the name in the store of an image that a Dockerfile names, which is never a path. With
/// `pulls`, an image from a registry is brought up to date.
pub async fn resolve_base(client: &Client, text: &str, pulls: bool) -> Result<Name> {
    match find_stored(client, Path::new(text)).await? {
        Some(image) => Ok(image.name),
        None if pulls => {
            Ok(import(client, ImageSource::Registry(text.to_owned()), None, false).await?.info.name)
        }
        None => pull_if_missing(client, text.parse()?).await,
    }
}

/// As with Docker, what was pulled once is used without asking the registry.
async fn pull_if_missing(client: &Client, reference: Reference) -> Result<Name> {
    let source = ImageSource::Registry(reference.to_string());
    let pulled = Source::Registry { reference, credentials: None }.default_name();
    match find_stored(client, Path::new(pulled.as_str())).await? {
        Some(image) => Ok(image.name),
        None => Ok(import(client, source, None, false).await?.info.name),
    }
}

/// Returns the name in the store of a `--disk` source. The source is either an image in the store,
/// or a file, which is imported.
pub async fn resolve_disk(client: &Client, text: &Path) -> Result<Name> {
    match find_stored(client, text).await? {
        Some(image) if !text.exists() => return Ok(image.name),
        Some(image) => check_same_source(text, &image)?,
        None => {}
    }
    Ok(import(client, ImageSource::Disk(path::absolute(text)?), None, false).await?.info.name)
}

/// Refuses a text that names both a path and a stored image, unless the image was imported from
/// that path, as after `mvm image import rootfs rootfs`.
fn check_same_source(text: &Path, image: &ImageInfo) -> Result<()> {
    if path::absolute(text)? != Path::new(&image.source) {
        let text = text.display();
        bail!(
            "{text} is both a path here and an image in the store; write ./{text} for the path, or {:.12} for the image",
            image.id
        );
    }
    Ok(())
}

/// Whether `text` is like `app.tar` or `app.tar.gz:v1`. Those parse as references too, but they
/// are surely meant as files.
fn has_tar_suffix(text: &Path) -> bool {
    let name = text.file_name().unwrap_or_default().to_string_lossy();
    let name = name.rsplit_once(':').map_or(&*name, |(file, _tag)| file);
    [".tar", ".tar.gz", ".tgz", ".tar.zst", ".tar.zstd", ".tzst"]
        .iter()
        .any(|it| name.ends_with(it))
}

/// Returns the stored image whose name is `text`, if there is one.
async fn find_stored(client: &Client, text: &Path) -> Result<Option<ImageInfo>> {
    let Some(name) = text.to_str().and_then(|text| text.parse::<Name>().ok()) else {
        return Ok(None);
    };
    match client.get_image(&name).await {
        Err(error) if error.code() == Some(ErrorCode::NotFound) => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// Imports an image. Registry credentials are looked up here, since they belong to this user and
/// not to the daemon.
async fn import(
    client: &Client,
    source: ImageSource,
    name: Option<Name>,
    force: bool,
) -> Result<ImageImported> {
    let credentials = match &source {
        ImageSource::Registry(text) => text.parse::<Reference>()?.docker_credentials()?,
        ImageSource::Path(path) | ImageSource::Disk(path) => {
            remote::refuse_file(
                path,
                "import it on the daemon's host, or pull it from a registry",
            )?;
            None
        }
    };
    let request = ImportImage { source, name, force, credentials };
    Ok(with_bar(client, "Importing").import_image(&request).await?)
}

async fn list(client: &Client, out: Output) -> Result<()> {
    let ImageList { images, unreadable } = client.list_images().await?;
    unreadable.iter().for_each(output::print_error);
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
    out.show(&images, |images| output::table_with_header(header, images.iter().map(row)))
}
