//! Reads images from an OCI layout or from the output of `docker save`, either as a folder or
//! inside a tar.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use super::digest::Digest;
use super::json::{self, Descriptor, Document, SavedImage};
use super::layers::{Blob, ImageBlobs};
use super::{BlobSource, Reference};
use crate::data::{self, Data};
use crate::error::{flaw, quoted};
use crate::image::SourceVersions;
use crate::source::OpenedSource;
use crate::tree::Tree;
use crate::{Error, Result};

const INDEX: &str = "index.json";
const SAVED: &str = "manifest.json";

/// A set of files that may hold images.
pub(crate) trait FileSource: Send + 'static {
    /// The content of the file at `path`, if there is one.
    fn find(&self, path: &str) -> io::Result<Option<Data>>;

    /// Whether the files are container images, and not a root file system. A root file system may
    /// have a `manifest.json` too.
    fn holds_images(&self) -> bool {
        let has = |path| matches!(self.find(path), Ok(Some(_)));
        let lists_images = || read_saved(self, SAVED).is_ok_and(|saved| !saved.is_empty());
        has("oci-layout") || has(SAVED) && (has("repositories") || lists_images())
    }
}

/// A folder of the host.
impl FileSource for PathBuf {
    fn find(&self, path: &str) -> io::Result<Option<Data>> {
        let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !Path::new(path).components().all(stays) {
            return Err(flaw("the path leaves the root"));
        }
        match data::open(&self.join(path)) {
            Ok((file, metadata)) => Data::of(file, metadata.len()).map(Some),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(cause),
        }
    }
}

/// The entries of a tar.
impl FileSource for Tree {
    fn find(&self, path: &str) -> io::Result<Option<Data>> {
        Ok(self.file(path)?.map(|content| content.open()).transpose()?)
    }
}

/// An OCI layout as a source of blobs.
struct Layout<F>(F);

impl<F: FileSource> BlobSource for Layout<F> {
    fn manifest(&self, digest: &Digest, object: &str) -> Result<Vec<u8>> {
        json::read(self.blob(digest, object)?, object)
    }

    fn blob(&self, digest: &Digest, object: &str) -> Result<Box<dyn Read>> {
        let (algorithm, hash) = digest.parts();
        Ok(Box::new(get(&self.0, &format!("blobs/{algorithm}/{hash}"), object)?.into_reader()))
    }
}

/// Picks the image with `tag`, or else the only image, and finds its version.
pub(crate) fn open(
    files: impl FileSource,
    tag: Option<&str>,
    source: String,
    versions: SourceVersions,
) -> Result<OpenedSource> {
    // Docker's newer archives have both lists, and then the OCI index is used.
    if matches!(files.find(INDEX), Ok(None)) && matches!(files.find(SAVED), Ok(Some(_))) {
        return open_saved(files, tag, source, versions);
    }
    let object = format!("the index of {source}");
    let index = read_document(&files, INDEX, &object)?;
    let mut listed = json::parse::<Document>(&index, &object)?.manifests.unwrap_or_default();
    listed.retain(|entry| !entry.is_attestation());
    let listed = choose(listed, Descriptor::tags, tag, &source)?;
    // Several entries are one image if they are one manifest, or one name for several platforms.
    let is_variant = |a: &Descriptor, b: &Descriptor| {
        let platforms = a.platform.as_ref().zip(b.platform.as_ref());
        a.tags() == b.tags() && platforms.is_some_and(|(a, b)| a.to_string() != b.to_string())
    };
    if let [first, others @ ..] = &listed[..]
        && !others.iter().all(|other| other.digest == first.digest || is_variant(first, other))
    {
        return Err(several(&listed, Descriptor::tags, &source));
    }
    let layout = Layout(files);
    let top = super::fetch(&layout, &listed, &source)?;
    super::open(layout, top, source, versions)
}

/// Like `open`, for the older form of `docker save`, which has no OCI index.
fn open_saved(
    files: impl FileSource,
    tag: Option<&str>,
    source: String,
    versions: SourceVersions,
) -> Result<OpenedSource> {
    let tags = |image: &SavedImage| image.repo_tags.clone();
    let mut images = choose(read_saved(&files, &super::manifest_of(&source))?, tags, tag, &source)?;
    if images.len() > 1 {
        return Err(several(&images, tags, &source));
    }
    let image = images.pop().ok_or_else(|| Error::invalid(&source, "it lists no image"))?;
    // This form has no manifest digest. The configuration covers the layers just as well.
    let object = format!("the configuration of {source}");
    let config = read_document(&files, &image.config, &object)?;
    Ok(OpenedSource::new(versions.with("saved", Digest::of(&config)), move |context| {
        let blob = |path: &str, digest| {
            let data = get(&files, path, &source)?;
            let size = data.size;
            Ok(Blob { digest, size, open: Box::new(|_| Ok(Box::new(data.into_reader()))) })
        };
        let config = blob(&image.config, digest_in_name(&image.config))?;
        let layers = image.layers.iter().map(|path| blob(path, None)).collect::<Result<_>>()?;
        ImageBlobs { config, layers }.load(&source, context)
    }))
}

/// The digest in a configuration's file name, which is `HASH.json`, `sha256:HASH` or
/// `blobs/sha256/HASH`.
fn digest_in_name(path: &str) -> Option<Digest> {
    let hash = path.trim_end_matches(".json").rsplit(['/', ':']).next()?;
    format!("sha256:{hash}").try_into().ok()
}

fn read_saved(files: &(impl FileSource + ?Sized), object: &str) -> Result<Vec<SavedImage>> {
    json::parse(&read_document(files, SAVED, object)?, object)
}

fn read_document(files: &(impl FileSource + ?Sized), path: &str, object: &str) -> Result<Vec<u8>> {
    json::read(get(files, path, object)?.into_reader(), object)
}

fn get(files: &(impl FileSource + ?Sized), path: &str, object: &str) -> Result<Data> {
    let found = files.find(path).map_err(Error::reading(object))?;
    found.ok_or_else(|| Error::invalid(object, format!("{} is missing", quoted(path.as_bytes()))))
}

/// The images that have `wanted` as their tag, or as the whole reference that they were saved by.
fn choose<T>(
    images: Vec<T>,
    tags: impl Fn(&T) -> Vec<String>,
    wanted: Option<&str>,
    source: &str,
) -> Result<Vec<T>> {
    let Some(wanted) = wanted else { return Ok(images) };
    let reference = wanted.parse::<Reference>().ok();
    let matches = |tag: &String| {
        tag == wanted
            || tag.rsplit_once(':').is_some_and(|(_, tag)| tag == wanted)
            || reference.is_some() && tag.parse().ok() == reference
    };
    let (found, others): (Vec<T>, Vec<T>) =
        images.into_iter().partition(|image| tags(image).iter().any(matches));
    if found.is_empty() {
        let flaw = format!("no image has that tag; the tags are: {}", list(&others, tags));
        return Err(Error::invalid(source, flaw));
    }
    Ok(found)
}

/// The error for a source with several images, of which none was picked.
fn several<T>(images: &[T], tags: impl Fn(&T) -> Vec<String>, source: &str) -> Error {
    let tags = list(images, tags);
    Error::invalid(source, format!("it holds several images; name one as PATH:TAG, from: {tags}"))
}

fn list<T>(images: &[T], tags: impl Fn(&T) -> Vec<String>) -> String {
    let tags: BTreeSet<_> = images.iter().filter_map(|i| tags(i).into_iter().next()).collect();
    if tags.is_empty() { "(none)".to_owned() } else { Vec::from_iter(tags).join(", ") }
}
