//! The kinds of source that can be imported, how a path's kind is detected, and how each kind is
//! opened.

use std::ffi::OsStr;
use std::fmt;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use mvm_api::Credentials;
use mvm_api::ImageConfig;
use mvm_store::{ContentHash, Name};

use crate::archive::{self, Spool, TarKind};
use crate::context::ImportContext;
use crate::data::{self, Data};
use crate::disk::Disk;
use crate::folder::{self, Fingerprint};
use crate::image::SourceVersions;
use crate::oci::{self, FileSource};
use crate::tree::Tree;
use crate::{Error, Reference, Result};

/// What an image is imported from.
#[derive(Clone, Debug)]
pub enum Source {
    Registry {
        reference: Reference,
        credentials: Option<Credentials>,
    },
    /// An OCI layout, an OCI or `docker save` archive, or a root file system as a folder or a tar.
    /// The path is absolute. `PATH:TAG` picks one of several images.
    Path(PathBuf),
    /// A raw disk image, which is stored as it is.
    Disk(PathBuf),
}

/// A source whose version is known, with the costly part of reading it still to come.
pub(crate) struct OpenedSource {
    pub versions: SourceVersions,
    pub load: Load,
}

/// Does the costly part of reading a source.
type Load = Box<dyn FnOnce(&ImportContext) -> Result<LoadedSource> + Send>;

/// A source that has been read, as a disk that is ready to be written.
pub(crate) struct LoadedSource {
    pub disk: Disk,
    pub config: Option<ImageConfig>,
    /// A hash that is equal for images that are built on the same first layer, and so are likely to
    /// share pages.
    pub family: Option<ContentHash>,
}

impl Source {
    /// Whether `text` is for `Source::Path`: it exists, or it is `PATH:TAG` for a layout or a tar.
    /// A folder that merely has a reference's name, as `python` has for `python:3`, does not count.
    pub fn is_path(text: &Path) -> bool {
        text.exists() || split_tag(text).is_some()
    }

    /// A readable image name that is always the same for this source, and differs between sources.
    pub fn default_name(&self) -> Name {
        let last_part = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
        // Collecting the components drops `.` and doubled or trailing slashes.
        let tidy = |path: &Path| PathBuf::from_iter(path.components()).into_os_string();
        let (readable, kind, whole) = match self {
            Self::Registry { reference, .. } => {
                (reference.short(), "registry", reference.to_string().into())
            }
            Self::Path(path) => (last_part(path), "path", tidy(path)),
            Self::Disk(path) => (last_part(path), "disk", tidy(path)),
        };
        let hash = ContentHash::of(&[kind.as_bytes(), b"\0", whole.as_bytes()].concat());
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_');
        let mut readable = readable.replace(|c| !allowed(c), "-");
        readable.truncate(Name::MAX_LEN - "-12345678".len());
        let readable = match readable.trim_matches(|c: char| !c.is_ascii_alphanumeric()) {
            "" => "image",
            readable => readable,
        };
        format!("{readable}-{hash:.8}").parse().expect("it was made of what a name allows")
    }

    /// Finds the source's version, and does as little as it can if that is one of `current`.
    pub(crate) fn open(
        self,
        current: &SourceVersions,
        context: &ImportContext,
    ) -> Result<OpenedSource> {
        let described = self.to_string();
        match self {
            Self::Registry { reference, credentials } => {
                oci::open_registry(reference, credentials.as_ref(), context)
            }
            Self::Path(path) | Self::Disk(path) if path.as_os_str().is_empty() => {
                Err(Error::invalid("\"\"", "the path is empty"))
            }
            Self::Path(path) | Self::Disk(path) if path.is_relative() => {
                Err(Error::invalid(described, "the path is not absolute"))
            }
            Self::Path(path) => {
                let (path, tag) = split_tag(&path).map_or((&*path, None), |(p, t)| (p, Some(t)));
                let metadata = fs::metadata(path).map_err(Error::reading(&described))?;
                if metadata.is_dir() {
                    open_folder(path, tag, described, context)
                } else {
                    open_tar(path, tag, described, current, context)
                }
            }
            Self::Disk(path) => {
                let (file, metadata) = data::open(&path).map_err(Error::reading(&described))?;
                Ok(OpenedSource::new(stat_version("disk", &metadata, None), move |_| {
                    let disk = Data::of(file, metadata.len()).and_then(Disk::raw);
                    Ok(LoadedSource {
                        disk: disk.map_err(Error::reading(described))?,
                        config: None,
                        family: None,
                    })
                }))
            }
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry { reference, .. } => reference.fmt(f),
            Self::Path(path) | Self::Disk(path) => path.display().fmt(f),
        }
    }
}

impl OpenedSource {
    pub fn new(
        versions: SourceVersions,
        load: impl FnOnce(&ImportContext) -> Result<LoadedSource> + Send + 'static,
    ) -> Self {
        Self { versions, load: Box::new(load) }
    }

    /// A root file system as a tar that can be read only once, and so has no version.
    pub fn stream(tar: impl Read + Send + 'static, config: ImageConfig, described: String) -> Self {
        Self::new(SourceVersions::default(), move |context| {
            let mut tree = Tree::new();
            archive::unpack(
                context.meter(tar),
                TarKind::RootFs,
                &mut tree,
                &mut Spool::new(context)?,
            )
            .map_err(Error::reading(&described))?;
            LoadedSource::files(tree, config, None, &described)
        })
    }

    fn root(versions: SourceVersions, tree: Tree, described: String) -> Self {
        Self::new(versions, move |_| {
            LoadedSource::files(tree, ImageConfig::default(), None, &described)
        })
    }
}

impl LoadedSource {
    /// Lays a tree out as an EROFS disk.
    pub fn files(
        tree: Tree,
        config: ImageConfig,
        family: Option<ContentHash>,
        described: &str,
    ) -> Result<Self> {
        if tree.folder(Tree::ROOT).is_none_or(|root| root.entries.is_empty()) {
            let flaw = "it holds no files; if it is a raw disk, use --disk or --raw";
            return Err(Error::invalid(described, flaw));
        }
        let disk = Disk::erofs(tree).map_err(Error::reading(described))?;
        Ok(Self { disk, config: Some(config), family })
    }
}

fn open_folder(
    path: &Path,
    tag: Option<&str>,
    described: String,
    context: &ImportContext,
) -> Result<OpenedSource> {
    let folder = path.to_owned();
    if folder.holds_images() {
        return oci::open_local(folder, tag, described, SourceVersions::default());
    }
    let (tree, fingerprint) = folder::read(path, context)?;
    Ok(OpenedSource::root(SourceVersions::default().with("folder", fingerprint), tree, described))
}

/// Opens a tar of images or of a root file system. Only all of its entries tell which it is, so any
/// tar is first read as a root file system. If the file is unchanged, even that is put off.
fn open_tar(
    path: &Path,
    tag: Option<&str>,
    described: String,
    current: &SourceVersions,
    context: &ImportContext,
) -> Result<OpenedSource> {
    let (file, metadata) = data::open(path).map_err(Error::reading(&described))?;
    let versions = stat_version("tar", &metadata, tag);
    if versions.matches(current) {
        let (path, tag) = (path.to_owned(), tag.map(str::to_owned));
        return Ok(OpenedSource::new(versions, move |context| {
            (open_tar(&path, tag.as_deref(), described, &SourceVersions::default(), context)?.load)(
                context,
            )
        }));
    }
    let tree = archive::read_file(file, context).map_err(Error::reading(&described))?;
    if tree.holds_images() {
        oci::open_local(tree, tag, described, versions)
    } else if tag.is_some() {
        Err(Error::invalid(described, "it is a root file system, and has no tags"))
    } else {
        Ok(OpenedSource::root(versions, tree, described))
    }
}

/// A file's version, from its metadata and the tag that picks an image in it.
fn stat_version(kind: &str, metadata: &Metadata, tag: Option<&str>) -> SourceVersions {
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(tag.unwrap_or_default().as_bytes(), metadata);
    SourceVersions::default().with(kind, fingerprint)
}

/// Splits `PATH:TAG`, unless it exists as it stands. Both parts may hold colons.
fn split_tag(text: &Path) -> Option<(&Path, &str)> {
    if text.exists() {
        return None;
    }
    let bytes = text.as_os_str().as_bytes();
    (1..bytes.len()).rev().filter(|&at| bytes[at] == b':').find_map(|at| {
        let path = Path::new(OsStr::from_bytes(&bytes[..at]));
        let tag = str::from_utf8(&bytes[at + 1..]).ok().filter(|tag| !tag.is_empty())?;
        let is_tar = |(file, _): (File, _)| archive::looks_like_tar(&file);
        (path.to_owned().holds_images() || data::open(path).is_ok_and(is_tar))
            .then_some((path, tag))
    })
}
