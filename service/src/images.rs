//! The operations on images that are more than one call of the store.

use std::sync::Arc;
use std::time::Instant;

use mvm_agent::protocol::Request;
use mvm_agent::stream;
use mvm_image::{Image, Imported, Source, Target};
use mvm_store::{IfTaken, MapReader, Name, Progress, Store};
use mvm_wire::Channel;

use crate::error::{Error, Result};
use crate::host::Host;
use crate::snapshots::{check_key, if_taken};
use crate::types::{
    self, CommitImage, ImageImported, ImageInfo, ImageList, ImageSource, ImportImage,
};
use crate::vm::Vm;

pub(crate) async fn find(store: &Store, name: &Name) -> Result<Image> {
    Ok(store.images().find(name).await?.try_into()?)
}

pub(crate) async fn list(store: &Store) -> Result<ImageList> {
    let listing = store.images().list().await?;
    let unreadable = listing.unreadable.iter().map(|(_, error)| error.to_string()).collect();
    let mut list = ImageList { images: Vec::new(), unreadable };
    for header in listing.headers {
        let image = match store.open(&header).await {
            Err(error) if error.is_locked() => {
                let source = header.labels.get(mvm_image::SOURCE).unwrap_or_default().to_owned();
                let (created, encrypted) =
                    (types::timestamp(header.created), header.key_name().is_some());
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

pub(crate) async fn import(
    host: &Host,
    store: &Store,
    request: ImportImage,
    progress: Arc<Progress>,
) -> Result<ImageImported> {
    let (started, _writing) = (Instant::now(), host.writes.read().await);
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
    let target = Target { store, name, if_taken, scratch: &host.home.scratch(), progress };
    Ok(imported(mvm_image::import(source, target).await?, started))
}

/// Makes an image of a VM's files, with the settings of the image that it booted.
pub(crate) async fn commit(
    host: &Host,
    store: &Store,
    vm: &Vm,
    request: CommitImage,
    progress: Arc<Progress>,
) -> Result<ImageImported> {
    let (started, _writing) = (Instant::now(), host.writes.read().await);
    vm.check_agent().await?;
    check_key(vm, store)?;

    let descent = vm.record().descent;
    let is_local = match &descent.store {
        Some(own) => host.stores.open(own).await.is_ok_and(|own| own.is_same_as(store)),
        None => false,
    };
    let root =
        descent.layout.disks.into_iter().next().and_then(|(_, map)| map).filter(|_| is_local);
    let relative = root.map(|map| MapReader::new(store.clone(), map));
    let (name, if_taken) = (request.name, if_taken(request.force));
    let scratch = host.home.scratch();
    let target = Target { store, name, if_taken, scratch: &scratch, progress };
    let import = mvm_image::TarImport::begin(relative, target).await?;

    // The guest is frozen from here until its tar has been read, which never waits for the store.
    let link = vm.link(&Request::Export).await?;
    let config: String = vm.heard(link.talk(Channel::answer).await).await?;
    let config = serde_json::from_str(&config)
        .map_err(|_| Error::Guest("the agent has lost the image's settings".to_owned()))?;
    let (tar, source) = (stream::Reader::new(link.stream()?), format!("the VM {}", vm.name));
    match import.finish(tar, config, source).await {
        Ok(image) => Ok(imported(image, started)),
        // The stream is cut off if the VM ends under it.
        Err(error) => Err(vm.check_agent().await.err().unwrap_or(error.into())),
    }
}

pub(crate) fn info(Image { name, id, created, source, config, disk }: Image) -> ImageInfo {
    ImageInfo {
        name,
        id,
        created: types::timestamp(created),
        source,
        config,
        encrypted: disk.is_encrypted(),
        locked: false,
    }
}

fn imported(Imported { image, stored_bytes }: Imported, started: Instant) -> ImageImported {
    ImageImported { info: info(image), total_ms: types::millis(started.elapsed()), stored_bytes }
}
