//! Builds an image from a Dockerfile, with Buildah in a VM of its own.
//!
//! The host finds the [base images](Dockerfile::bases), which the VM gets as disks. So no registry's
//! credentials enter it. The steps' cache is a volume, and the daemon reads the new image straight from
//! the VM, so an encrypted build leaves no plain file on the host. This crate knows mvm only through
//! `mvm-client`, and the daemon must be on this machine.

#![forbid(unsafe_code)]

mod base;
mod context;
mod dockerfile;
mod log;
mod session;
mod vm;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use mvm_client::Client;
use mvm_client::api::{ImageImported, Instance, KeySource, Name};

pub use self::context::{Context, ContextFile};
pub use self::dockerfile::Dockerfile;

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
    /// The client's key, as its user has named it. Each key needs its own copies of what builds keep in
    /// the store.
    pub key: Option<KeySource>,
    /// The image with Buildah, which `mvm setup` makes.
    pub image: PathBuf,
}

/// One build.
// It holds secrets, so it has no `Debug`.
pub struct Build {
    /// The name of the new image. It replaces any image of that name.
    pub name: Name,
    /// An earlier version under another name, with which it shares pages if that exists.
    pub previous: Option<Name>,
    pub dockerfile: Dockerfile,
    /// The stored image for each of `Dockerfile::bases`.
    pub bases: Vec<Name>,
    pub context: Context,
    /// The content of each `--mount=type=secret`, by its id.
    pub secrets: BTreeMap<String, Vec<u8>>,
    /// The volume with the results of earlier steps. It is made if it is missing, and builds that share it
    /// take turns.
    pub cache: Name,
    pub reuses_steps: bool,
    pub memory_bytes: u64,
    pub cpus: u32,
    /// The name, the network and the timeouts of the VM.
    pub instance: Instance,
}

impl Builder {
    /// Runs the build and stores its image, and passes each line of its output to `log`. Dropping the
    /// future ends its VM.
    pub async fn build(
        &self,
        build: Build,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<ImageImported> {
        let mut bases = Vec::new();
        for name in &build.bases {
            bases.push(base::Base::new(self.client.get_image(name).await?)?);
        }
        let sink: log::Sink = Arc::new(log);
        let vm = vm::BuilderVm::start(self, &build, &bases, &sink).await?;
        let built = session::run(&vm, build, bases, sink.clone()).await;
        if let Err(error) = vm.stop().await {
            sink(&format!("The build's cache may not have been saved: {error}"));
        }
        built
    }

    /// The name of this host's cache. Each host has its own, since a volume has one writer.
    pub fn host_cache(&self) -> Name {
        let host = nix::unistd::gethostname().unwrap_or_default();
        let host = host.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        self.name_for_key(&format!("build-cache-{host:.43}"))
    }

    /// Adds a suffix for the key to `stem`, if there is a key.
    fn name_for_key(&self, stem: &str) -> Name {
        let suffix = self.key.as_ref().map(|key| format!("-{:.8}", base::sha256(key.0.as_bytes())));
        let name = format!("{stem}{}", suffix.unwrap_or_default());
        name.parse().expect("it was made of what a name allows")
    }
}
