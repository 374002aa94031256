//! One import, from deciding whether it is needed to publishing the image's name.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use mvm_api::ImageConfig;
use mvm_store::{Draft, IfTaken, MapReader, MapRoot, NONCE_MAP, Name, Progress, Snapshot, Store};

use crate::context::{CancelGuard, ImportContext};
use crate::disk::Disk;
use crate::image::{self, SourceVersions};
use crate::source::{LoadedSource, OpenedSource};
use crate::{Error, Image, Result, Source};

/// How many of the newest images are tried, to find one that the caller can open and deduplicate
/// against.
const MAX_CANDIDATES: usize = 16;

/// Where an import puts its image.
pub struct Target<'a> {
    pub store: &'a Store,
    pub name: Name,
    pub if_taken: IfTaken,
    /// A folder for unnamed temporary files. It is made if it is missing.
    pub scratch: &'a Path,
    pub progress: Arc<Progress>,
}

impl Target<'_> {
    fn start_context(&self) -> (ImportContext, CancelGuard) {
        let (mut context, guard) = ImportContext::start(self.scratch, self.progress.clone());
        context.encrypts_scratch = self.store.config().key.is_some();
        (context, guard)
    }
}

/// The result of an import.
#[derive(Debug)]
pub struct Imported {
    pub image: Image,
    /// How many bytes the store grew by. It is 0 if the image was up to date.
    pub stored_bytes: u64,
}

/// Imports a source, unless the name already holds this version of it. On failure the store is as
/// it was.
pub async fn import(source: Source, mut target: Target<'_>) -> Result<Imported> {
    let (context, _cancel_on_drop) = target.start_context();
    let previous = previous(target.store, &target.name).await?;
    let held = previous.as_ref().map(|(_, versions)| versions.clone()).unwrap_or_default();
    let previous = previous.map(|(image, _)| image);
    // `mvm run` imports a local source under its default name at each start, which must not read
    // the whole image. Anyone else who imports again may be doing so to repair it.
    let is_each_run =
        !matches!(source, Source::Registry { .. }) && target.name == source.default_name();
    // What a registry gives to anyone is the only content that is known to hold no secret.
    let is_public = matches!(source, Source::Registry { credentials: None, .. });
    let whole = match &previous {
        Some(_) if !is_public && is_guessable(target.store, &held) => false,
        Some(image) => is_whole(&target, &image.disk, !is_each_run).await?,
        None => false,
    };

    let described = source.to_string();
    let current = if whole { held.clone() } else { SourceVersions::default() };
    let opened = context.run(move |context| source.open(&current, context)).await?;
    if opened.versions.matches(&held) {
        if whole && let Some(image) = previous {
            return Ok(Imported { image, stored_bytes: 0 });
        }
        // The name holds this same version, so replacing it only repairs it, and needs no
        // `--force`.
        target.if_taken = IfTaken::Replace;
    }
    let relative = previous.filter(|_| whole);
    let relative = relative.map(|image| MapReader::new(target.store.clone(), image.disk));
    store(opened, &described, is_public, Vec::from_iter(relative), &context, target).await
}

/// An import of a whole root file system from an uncompressed tar stream, in two steps. The VM that
/// sends the tar may be frozen until the tar has been read, so `begin` does everything beforehand
/// that must wait for the store.
pub struct TarImport<'a> {
    draft: Draft,
    relatives: Vec<MapReader>,
    target: Target<'a>,
}

impl<'a> TarImport<'a> {
    /// Fails if the store, the key or the name cannot be used. The image will share pages with
    /// `relatives`, and with the images that its own name and `predecessor` hold now.
    pub async fn begin(
        mut relatives: Vec<MapReader>,
        predecessor: Option<&Name>,
        target: Target<'a>,
    ) -> Result<Self> {
        for name in predecessor.into_iter().chain([&target.name]) {
            let previous = previous(target.store, name).await?;
            let previous = previous.filter(|(_, versions)| !is_guessable(target.store, versions));
            relatives.extend(previous.map(|(it, _)| MapReader::new(target.store.clone(), it.disk)));
        }
        let draft = target.store.images().draft(target.name.clone(), target.if_taken).await?;
        Ok(Self { draft, relatives, target })
    }

    /// Reads `tar` to its end, without waiting for the store, and then stores and publishes the
    /// image.
    pub async fn finish(
        self,
        tar: impl Read + Send + 'static,
        config: ImageConfig,
        source: String,
    ) -> Result<Imported> {
        let Self { draft, relatives, target } = self;
        let (context, _cancel_on_drop) = target.start_context();
        let opened = OpenedSource::stream(tar, config, source.clone());
        fill(draft, opened, &source, false, relatives, &context, target).await
    }
}

/// Whether an image with these versions is encrypted under the store's public salt, as all images
/// were in earlier releases. A private import replaces such an image, and shares no chunk with it.
fn is_guessable(store: &Store, versions: &SourceVersions) -> bool {
    store.config().key.is_some() && !versions.are_hidden()
}

/// The image that `name` holds now, unless it is absent or unusable.
async fn previous(store: &Store, name: &Name) -> Result<Option<(Image, SourceVersions)>> {
    use mvm_store::Error::{Ambiguous, Damaged, NotEncrypted, UnknownSnapshot};
    match store.images().find(name).await {
        // A name can also be the start of another image's id.
        Ok(found) if found.name == *name => {
            let versions = SourceVersions::of(&found.manifest);
            Ok(Image::try_from(found).ok().map(|image| (image, versions)))
        }
        Ok(_)
        | Err(UnknownSnapshot { .. } | Ambiguous { .. } | Damaged { .. } | NotEncrypted { .. }) => {
            Ok(None)
        }
        Err(error) => Err(error.into()),
    }
}

/// Whether all of a disk's packs exist, and with `reads_pages`, whether each page in them is sound.
async fn is_whole(target: &Target<'_>, disk: &MapRoot, reads_pages: bool) -> Result<bool> {
    let mut checked = MapReader::new(target.store.clone(), disk.clone()).check_packs().await;
    if checked.is_ok() && reads_pages {
        checked = target.store.verify_map(disk).await;
    }
    match checked {
        Ok(()) => Ok(true),
        Err(error) if error.is_damage() => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Begins a draft under the target's name, and imports the source into it.
pub(crate) async fn store(
    opened: OpenedSource,
    source: &str,
    is_public: bool,
    relatives: Vec<MapReader>,
    context: &ImportContext,
    target: Target<'_>,
) -> Result<Imported> {
    let images = target.store.images();
    let draft = images.draft(target.name.clone(), target.if_taken).await?;
    fill(draft, opened, source, is_public, relatives, context, target).await
}

/// Loads the source, writes it to `draft` and publishes that.
async fn fill(
    mut draft: Draft,
    OpenedSource { versions, load }: OpenedSource,
    source: &str,
    is_public: bool,
    relatives: Vec<MapReader>,
    context: &ImportContext,
    target: Target<'_>,
) -> Result<Imported> {
    let images = target.store.images();
    draft.verify_reused();
    if is_public {
        draft.declare_public();
    }
    // An id, a version and a family are hashes of the content that any reader of the store can see,
    // so a private image hides them.
    let hides_hashes = !is_public && images.config().key.is_some();
    let written = async {
        let LoadedSource { disk, config, family } = context.run(load).await?;
        let family = family.filter(|_| !hides_hashes);
        let mut learned = false;
        for relative in &relatives {
            learned |= draft.learn_map(relative).await;
        }
        if let Some(family) = family {
            learned |= draft.learn_latest(family).await;
        }
        if !learned && let Some(newest) = newest(&images, hides_hashes).await {
            draft.learn_map(&newest).await;
        }
        let disk = write(&mut draft, disk, source, &target.progress).await?;
        let nonce = if hides_hashes { Some(draft.write_nonce().await?) } else { None };
        let mut manifest = image::manifest(disk, nonce, config.as_ref(), source, &versions)?;
        draft.leave_damaged_packs(&mut manifest.maps, &target.progress).await?;
        Ok((manifest, family))
    };
    let (manifest, family) = match written.await {
        Ok(written) => written,
        Err(error) => return Err(draft.discard(error).await),
    };
    let published = draft.publish(manifest, family).await?;
    Ok(Imported { image: published.snapshot.try_into()?, stored_bytes: published.stored_bytes })
}

/// The disk of the newest image that the caller can open, to deduplicate against. That only saves
/// space, so a failure gives `None`.
async fn newest(images: &Store, only_private: bool) -> Option<MapReader> {
    let headers = images.list().await.ok()?.headers.into_iter().rev();
    let headers = headers.filter(|it| !only_private || it.map_bytes(NONCE_MAP).is_some());
    let headers = headers.take(MAX_CANDIDATES);
    let newest: Snapshot = images.open_own(headers.collect()).await.ok()??;
    Some(MapReader::new(images.clone(), Image::try_from(newest).ok()?.disk))
}

/// Writes the disk as a page map.
async fn write(
    draft: &mut Draft,
    disk: Disk,
    source: &str,
    progress: &Arc<Progress>,
) -> Result<MapRoot> {
    let (count, (runs, producer)) = (disk.pages(), disk.stream(progress.clone()));
    let written = draft.write_map(count, None, runs, progress).await;
    producer.await?;
    written.map_err(|error| match error {
        mvm_store::Error::Source(cause) => Error::reading(source)(cause),
        other => other.into(),
    })
}
