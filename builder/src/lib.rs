//! Builds an image from a Dockerfile, with Buildah in a VM of its own.
//!
//! The host finds the [base images](Dockerfile::bases), which the VM gets as disks. So no registry's
//! credentials enter it. The steps' cache is a volume. This crate knows mvm only through `mvm-client`, and
//! the daemon must be on this machine.

#![forbid(unsafe_code)]

mod base;
mod context;
mod dockerfile;
mod folder;
mod log;
mod session;
mod vm;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use mvm_client::Client;
use mvm_client::api::{ImageImported, ImageSource, ImportImage, Instance, Name};

pub use self::dockerfile::Dockerfile;
use self::folder::BuildFolder;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    /// A step has failed. Its output is in the log.
    #[error("line {line} has failed: {instruction}\n{cause}")]
    Step { line: usize, instruction: String, cause: String },
    #[error("the build has failed: {0}")]
    Builder(String),
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: io::Error },
    #[error(transparent)]
    Daemon(#[from] mvm_client::Error),
}

impl Error {
    fn system(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::System { action: action.into(), cause }
    }
}

/// What all builds of a host share.
#[derive(Clone)]
pub struct Builder {
    pub client: Client,
    /// The image with Buildah, which `mvm setup` makes.
    pub image: PathBuf,
    /// A folder for temporary files, with room for a built image.
    pub scratch: PathBuf,
}

/// One build.
// It holds secrets, so it has no `Debug`.
pub struct Build {
    pub dockerfile: Dockerfile,
    /// The stored image for each of `Dockerfile::bases`.
    pub bases: Vec<Name>,
    pub context: PathBuf,
    /// The file with the patterns of the files that are left out of the context, if it exists.
    pub ignore_file: PathBuf,
    /// The content of each `--mount=type=secret`, by its id.
    pub secrets: BTreeMap<String, Vec<u8>>,
    /// The volume with the results of earlier steps. It is made if it is missing, and builds that share it
    /// take turns.
    pub cache: Name,
    pub reuses_steps: bool,
    pub memory_bytes: u64,
    pub cpus: u32,
    /// The network and the timeouts of the VM.
    pub instance: Instance,
}

/// An image that has been built, and is not in the store yet.
pub struct BuiltImage {
    client: Client,
    folder: BuildFolder,
}

impl Builder {
    /// Runs the build, and passes each line of its output to `log`. Dropping the future ends its VM.
    pub async fn build(
        &self,
        build: Build,
        log: impl Fn(&str) + Send + 'static,
    ) -> Result<BuiltImage> {
        let ignored = context::IgnoreRules::read(&build.ignore_file)?;
        let folder = BuildFolder::create(&self.scratch)
            .map_err(Error::system(format!("use {}", self.scratch.display())))?;
        let mut bases = Vec::new();
        for name in &build.bases {
            bases.push(base::Base::new(self.client.get_image(name).await?)?);
        }
        let log = log::Log::new(Box::new(log), &build.dockerfile, &bases);
        let (vm, log) = vm::BuilderVm::start(self, &build, &bases, log).await?;
        let built = session::run(&vm, build, (bases, ignored), folder.path(), log).await;
        let stopped = vm.stop().await;
        built.and(stopped).map(|()| BuiltImage { client: self.client.clone(), folder })
    }
}

/// The name of this host's cache. Each host has its own, since a volume has one writer.
pub fn host_cache() -> Name {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let host = host.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    format!("build-cache-{host:.52}").parse().expect("it was made of what a name allows")
}

impl BuiltImage {
    /// Stores the image as `name`, in place of any image that has that name.
    pub async fn import(&self, name: &Name) -> Result<ImageImported> {
        let (source, name) = (ImageSource::Path(self.folder.path().to_owned()), Some(name.clone()));
        Ok(self
            .client
            .import_image(&ImportImage { source, name, force: true, credentials: None })
            .await?)
    }
}
