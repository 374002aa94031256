//! The paths of one host's files.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use mvm_runtime::{Error, Result};
use mvm_store::StoreUrl;

/// Where one host keeps its files. Two homes on one machine behave as two hosts.
#[derive(Clone, Debug)]
pub struct Home {
    /// `MVM_HOME`, if that is what the rest came from.
    root: Option<PathBuf>,
    config: PathBuf,
    state: PathBuf,
    cache: PathBuf,
    data: PathBuf,
}

impl Home {
    /// The home that `MVM_HOME` names, or else the one in the XDG directories.
    pub fn from_env() -> Result<Self> {
        let variable =
            |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        if let Some(root) = variable("MVM_HOME") {
            return Ok(Self::at(&path::absolute(&root).map_err(Error::file("find", &root))?));
        }
        let xdg = |name, default: &str| {
            let base = variable(name).filter(|path| path.is_absolute());
            let base = base.or_else(|| Some(env::home_dir()?.join(default)));
            let base = base.ok_or_else(|| Error::Invalid("set MVM_HOME or HOME".to_owned()))?;
            Ok::<_, Error>(base.join("mvm"))
        };
        Ok(Self {
            root: None,
            config: xdg("XDG_CONFIG_HOME", ".config")?,
            state: xdg("XDG_STATE_HOME", ".local/state")?,
            cache: xdg("XDG_CACHE_HOME", ".cache")?,
            data: xdg("XDG_DATA_HOME", ".local/share")?,
        })
    }

    /// The home with everything under one absolute path.
    pub fn at(root: &Path) -> Self {
        let (config, state, data) = (root.to_owned(), root.to_owned(), root.to_owned());
        Self { root: Some(root.to_owned()), config, state, cache: root.join("cache"), data }
    }

    /// The value of `MVM_HOME` that names this home, if it has one.
    pub fn root(&self) -> Option<&Path> {
        self.root.as_deref()
    }

    /// Makes the folder for sockets and VM records, which no other user may enter: the sockets
    /// control the VMs, and the logs hold what their guests have printed.
    pub fn prepare(&self) -> Result<()> {
        for folder in [self.vms(), self.unnamed_vms(), self.pools(), self.claims(), self.pins()] {
            let make = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
            make.map_err(Error::file("create", &folder))?;
        }
        let run = self.run();
        fs::set_permissions(&run, Permissions::from_mode(0o700))
            .map_err(Error::file("protect", &run))
    }

    /// Moves the unnamed VMs of 0.1.0 to where they are kept now. Call it with the daemon's lock held.
    pub(crate) fn migrate(&self) -> Result<()> {
        let old = self.run().join("backstage");
        for entry in fs::read_dir(&old).into_iter().flatten().flatten() {
            let moved = fs::rename(entry.path(), self.unnamed_vms().join(entry.file_name()));
            moved.map_err(Error::file("move", &entry.path()))?;
        }
        let _ = fs::remove_dir(old);
        Ok(())
    }

    /// The folder for sockets and records. It is not under `XDG_RUNTIME_DIR`, which goes away at logout while VMs run on.
    pub fn run(&self) -> PathBuf {
        self.state.join("run")
    }

    pub fn socket(&self) -> PathBuf {
        self.run().join("mvm.sock")
    }

    /// The messages of the handler, and of a daemon that was started on demand.
    pub fn log(&self) -> PathBuf {
        self.run().join("service.log")
    }

    pub fn config_file(&self) -> PathBuf {
        self.config.join("config.toml")
    }

    pub(crate) fn default_store(&self) -> Result<StoreUrl, mvm_store::Error> {
        StoreUrl::parse_in("store", &self.data)
    }

    /// The key that the records in `run` are encrypted with, and so not in that folder.
    pub(crate) fn record_key(&self) -> PathBuf {
        self.data.join("records.key")
    }

    /// The key of the certificate authority that guests with a bound secret trust.
    pub(crate) fn authority_key(&self) -> PathBuf {
        self.data.join("authority.key")
    }

    /// The folder in which `mvm e2b` keeps its records.
    pub fn e2b(&self) -> PathBuf {
        self.state.join("e2b")
    }

    /// The key that those records are encrypted with.
    pub fn e2b_key(&self) -> PathBuf {
        self.data.join("e2b.key")
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.run().join("mvm.lock")
    }

    pub(crate) fn handler_socket(&self) -> PathBuf {
        self.run().join("handler.sock")
    }

    pub(crate) fn vms(&self) -> PathBuf {
        self.run().join("vms")
    }

    /// The folder for the VMs that have no name, such as those that wait in pools.
    pub(crate) fn unnamed_vms(&self) -> PathBuf {
        self.run().join("unnamed")
    }

    /// The folder for the claims on volumes, with the writes that the store lacks.
    pub(crate) fn claims(&self) -> PathBuf {
        self.run().join("volumes")
    }

    pub(crate) fn pins(&self) -> PathBuf {
        self.run().join("pins")
    }

    pub(crate) fn pools(&self) -> PathBuf {
        self.run().join("pools")
    }

    /// The folder that records which store was found at each location.
    pub fn known_stores(&self) -> PathBuf {
        self.state.join("known-stores")
    }

    pub fn learned_cache(&self) -> PathBuf {
        self.cache.join("working-sets")
    }

    pub fn chunk_cache(&self) -> PathBuf {
        self.cache.join("chunks")
    }

    /// The folder for large temporary files.
    pub(crate) fn scratch(&self) -> PathBuf {
        self.run().join("tmp")
    }

    pub(crate) fn kernel_cache(&self) -> PathBuf {
        self.cache.join("kernels")
    }
}
