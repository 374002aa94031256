//! The operations on stored images that take more than one call of the store.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use mvm_api::{ImageImported, ImageInfo, ImageList, ImageSource, ImportImage, Name, TagImage};
use mvm_image::{Image, Imported, Source, Target};
use mvm_runtime::if_taken;
use mvm_store::{IfTaken, Labels, Progress, Store};

use crate::error::Result;

pub(crate) async fn find(store: &Store, name: &Name) -> Result<Image> {
    Ok(store.images().find(name).await?.try_into()?)
}

pub(crate) async fn tag(store: &Store, image: &Name, request: TagImage) -> Result<ImageInfo> {
    let (images, TagImage { name, force }) = (store.images(), request);
    let tagged = images.tag(images.find(image).await?, name, Labels::default(), if_taken(force));
    Ok(info(tagged.await?.try_into()?))
}

/// Lists the images. Those that the caller's key does not open are shown as locked.
pub(crate) async fn list(store: &Store) -> Result<ImageList> {
    let listing = store.images().list().await?;
    let unreadable = listing.unreadable.iter().map(|(_, error)| error.to_string()).collect();
    let mut list = ImageList { images: Vec::new(), unreadable };
    for header in listing.headers {
        let image = match store.open(&header).await {
            Err(error) if error.is_locked() => {
                let source = header.labels.get(mvm_image::SOURCE).unwrap_or_default().to_owned();
                let (created, encrypted) =
                    (mvm_api::timestamp(header.created), header.key_name().is_some());
                Ok(ImageInfo {
                    name: header.name,
                    id: header.id,
                    created,
                    source,
                    config: None,
                    encrypted,
                    locked: true,
                })
            }
            Err(error) if !error.is_damage() => return Err(error.into()),
            opened => opened.map_err(Into::into).and_then(Image::try_from).map(info),
        };
        match image {
            Ok(image) => list.images.push(image),
            Err(error) => list.unreadable.push(error.to_string()),
        }
    }
    Ok(list)
}

/// Imports an image. `scratch` is the folder for its temporary files.
pub(crate) async fn import(
    scratch: &Path,
    store: &Store,
    request: ImportImage,
    progress: Arc<Progress>,
) -> Result<ImageImported> {
    let started = Instant::now();
    let source = match request.source {
        ImageSource::Registry(text) => {
            Source::Registry { reference: text.parse()?, credentials: request.credentials }
        }
        ImageSource::Path(path) => Source::Path(path),
        ImageSource::Disk(path) => Source::Disk(path),
    };
    let (name, if_taken) = match request.name {
        Some(name) => (name, if_taken(request.force)),
        None => (source.default_name(), IfTaken::Replace),
    };
    let target = Target { store, name, if_taken, scratch, progress };
    Ok(imported(mvm_image::import(source, target).await?, started))
}

pub(crate) fn info(Image { name, id, created, source, config, disk }: Image) -> ImageInfo {
    ImageInfo {
        name,
        id,
        created: mvm_api::timestamp(created),
        source,
        config,
        encrypted: disk.is_encrypted(),
        locked: false,
    }
}

pub(crate) fn imported(
    Imported { image, stored_bytes }: Imported,
    started: Instant,
) -> ImageImported {
    ImageImported { info: info(image), total_ms: mvm_api::millis(started.elapsed()), stored_bytes }
}
