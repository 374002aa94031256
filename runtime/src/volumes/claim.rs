//! This host's side of a claim on a volume: a folder with the writes that the store lacks.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvm_api::Name;
use mvm_crypto::RecordKey;
use mvm_files::Durability;
use mvm_store::{ClaimId, MapRoot, Store, StoreConfig};
use mvm_vmm::{DiskChanges, DiskShape};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::disks::DiskFolder;
use crate::error::{Error, Result};
use crate::vmm::VmDir;

const FILE: &str = "claim";

/// The content of a claim's file, which is encrypted with the record key. A later daemon must be able
/// to read it, so new fields need defaults.
#[derive(Serialize, Deserialize)]
struct ClaimFile {
    id: ClaimId,
    vm: Name,
    store: StoreConfig,
    base: MapRoot,
}

pub(super) struct Claim {
    pub id: ClaimId,
    /// The VM that it was made for.
    pub vm: Name,
    /// The store, with the latest credentials that its VM has had.
    pub store: Mutex<StoreConfig>,
    /// The stored map under the overlays. Saves use it only after `volume unlock`. Until then they build
    /// on the map that the volume's name has.
    pub base: Mutex<MapRoot>,
    pub disk: Arc<DiskFolder>,
    /// Held during a save. The value says whether the claim has been released.
    pub saving: tokio::sync::Mutex<bool>,
    /// When the store last had all of its writes, or else when this daemon found the claim.
    pub saved_at: Mutex<Instant>,
    /// How many `ClaimGuard`s there are.
    pub guards: watch::Sender<usize>,
}

/// Keeps a claim from being saved or released while a VM is being started with it.
pub(crate) struct ClaimGuard(Arc<Claim>, Arc<Notify>);

impl ClaimGuard {
    pub fn id(&self) -> &ClaimId {
        &self.0.id
    }
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        self.0.guards.send_modify(|count| *count -= 1);
        self.1.notify_one();
    }
}

impl Claim {
    /// Makes the claim's folder in `parent`, durably.
    pub async fn create(
        parent: &Path,
        id: ClaimId,
        vm: &Name,
        store: &Store,
        base: MapRoot,
        key: &Arc<RecordKey>,
    ) -> Result<Self> {
        let (path, key) = (parent.join(id.token.as_str()), key.clone());
        let file = ClaimFile { id, vm: vm.clone(), store: store.config().clone(), base };
        let create = move || {
            let dir = VmDir::create(path.clone())?;
            let write = || {
                key.write_file(&path.join(FILE), &file, Durability::Synced)?;
                mvm_files::sync_folder(&path)
            };
            write().inspect_err(|_| dir.remove()).map_err(Error::file("write to", &path))?;
            Ok(Self::new(file, dir, key))
        };
        spawn_blocking(create).await?
    }

    /// Opens a folder that an earlier daemon has made. One that never got its file is removed.
    pub fn open(path: PathBuf, key: &Arc<RecordKey>) -> Result<Option<Self>> {
        let dir = VmDir::open(path.clone())?;
        match key.read_file(&path.join(FILE)) {
            Ok(file) => Ok(Some(Self::new(file, dir, key.clone()))),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                dir.remove();
                Ok(None)
            }
            Err(error) => Err(Error::file("read the claim in", &path)(error)),
        }
    }

    fn new(ClaimFile { id, vm, store, base }: ClaimFile, dir: VmDir, key: Arc<RecordKey>) -> Self {
        let shape = DiskShape { pages: base.pages(), read_only: false };
        let disk = Arc::new(DiskFolder::of_volume(dir, shape, key, base.is_encrypted()));
        let (saving, guards) = Default::default();
        let (store, base, saved_at) =
            (Mutex::new(store), Mutex::new(base), Mutex::new(Instant::now()));
        Self { id, vm, store, base, disk, saving, saved_at, guards }
    }

    /// `on_drop` is notified when the guard is dropped.
    pub fn guard(self: &Arc<Self>, on_drop: &Arc<Notify>) -> ClaimGuard {
        self.guards.send_modify(|count| *count += 1);
        ClaimGuard(self.clone(), on_drop.clone())
    }

    /// Makes `base` the volume's whole content, with no writes over it.
    ///
    /// If this is cut off, the old overlays lie over the new base. That is the same content, since the
    /// base was made from them.
    pub async fn start_over(&self, base: MapRoot) -> Result<()> {
        self.set_base(base).await?;
        let disk = self.disk.clone();
        let reset =
            move || disk.create_durable_index(DiskChanges::default()).map(|()| disk.prune());
        spawn_blocking(reset).await?
    }

    /// Notes, durably, that the volume's name leads to `base` now.
    pub async fn set_base(&self, base: MapRoot) -> Result<()> {
        if base.pages() != self.disk.shape.pages {
            let name = &self.id.volume;
            return Err(Error::Invalid(format!(
                "the volume {name} was replaced meanwhile; try again"
            )));
        }
        if *self.base.lock() == base {
            return Ok(());
        }
        let store = self.store.lock().clone();
        self.write_file(store, base).await
    }

    /// Notes, durably, the settings with which the claim's VM opens the store now.
    pub async fn set_store(&self, store: &StoreConfig) -> Result<()> {
        if *self.store.lock() == *store {
            return Ok(());
        }
        let base = self.base.lock().clone();
        self.write_file(store.clone(), base).await
    }

    /// `saving` must be held, or the claim be new.
    async fn write_file(&self, store: StoreConfig, base: MapRoot) -> Result<()> {
        let (file, disk) = (
            ClaimFile { id: self.id.clone(), vm: self.vm.clone(), store, base },
            self.disk.clone(),
        );
        let write = move || {
            let path = disk.dir.location().join(FILE);
            let written = disk.record_key.write_file(&path, &file, Durability::Synced);
            written.map(|()| file).map_err(Error::file("write", &path))
        };
        let ClaimFile { store, base, .. } = spawn_blocking(write).await??;
        *self.store.lock() = store;
        *self.base.lock() = base;
        Ok(())
    }

    /// Deletes the folder. The file goes first, since a folder without one is cleared away.
    pub async fn remove(&self) -> Result<()> {
        let dir = self.disk.dir.clone();
        let remove = move || {
            let path = dir.location().join(FILE);
            let removed = std::fs::remove_file(&path).and_then(|()| dir.sync());
            removed.map(|()| dir.remove()).map_err(Error::file("remove", &path))
        };
        spawn_blocking(remove).await?
    }
}
