//! The files of one writable disk: its overlays, and the index that says which of them has each page.
//!
//! An overlay is called `overlay-DISK-ID`, and the index `index-DISK`. An encrypted overlay has its
//! key after the disk's bytes, encrypted with the home's record key. A fork's inherited layers are
//! hard links to its parent's overlays.
//!
//! Locks show what is in use, also to a later daemon. They belong to the descriptors that a VMM is
//! given, and so end with the VMM. The index has an exclusive lock, and each overlay a shared one.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use mvm_crypto::RecordKey;
use mvm_vmm::{DiskChanges, DiskIndex, DiskLayer, DiskShape, Overlay, OverlayKey};
use mvm_wire::Fd;
use nix::fcntl::{AT_FDCWD, AtFlags};
use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::vmm::VmDir;

/// How long the last VMM of a disk, or a process that it has forked, may take to end.
const UNLOCK_TIMEOUT: Duration = Duration::from_secs(30);
/// The most bytes of an encrypted key.
const MAX_SEALED_KEY: usize = 4096;

/// The id of this boot of the host.
static BOOT_ID: LazyLock<[u8; 36]> = LazyLock::new(|| {
    let text = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    // Without one, an index that was never synced is trusted by this daemon alone.
    text.first_chunk().copied().unwrap_or_else(|| {
        let mut random = [0; 36];
        let _ = getrandom::fill(&mut random);
        random
    })
});

/// One disk's files in a VM's or a volume's folder. All its methods block.
pub(crate) struct DiskFolder {
    pub dir: Arc<VmDir>,
    /// The disk's number among those in the folder.
    pub number: usize,
    pub shape: DiskShape,
    pub record_key: Arc<RecordKey>,
    /// Whether new overlays are encrypted.
    pub is_encrypted: bool,
    /// For a volume, the folder is synced for each new overlay. Otherwise the overlay's name becomes
    /// durable with its first sync, as it does on ext4, XFS and Btrfs.
    pub is_volume: bool,
}

/// Whether a file in a VM's folder belongs to a disk.
pub(crate) fn is_disk_file(name: &str) -> bool {
    name.starts_with("overlay-") || name.starts_with("index-")
}

impl DiskFolder {
    /// The disk in a claim's folder.
    pub fn of_volume(
        dir: VmDir,
        shape: DiskShape,
        record_key: Arc<RecordKey>,
        is_encrypted: bool,
    ) -> Self {
        Self { dir: Arc::new(dir), number: 0, shape, record_key, is_encrypted, is_volume: true }
    }

    /// Makes an overlay. `fill` may write its first content, at the path that it is given.
    pub fn new_overlay(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<Overlay> {
        let file = self.temporary(self.shape.bytes()).map_err(self.failed("create a disk in"))?;
        // The stable path would mean nothing to another process.
        fill(&self.dir.location().join(file.path().file_name().unwrap_or_default()))?;
        let finish = || {
            let key = self.is_encrypted.then(OverlayKey::random).transpose()?;
            write_key(file.as_file(), self.shape, key, &self.record_key)?;
            let (read_only, id) = (File::open(&file)?, random_id()?);
            read_only.lock_shared()?;
            let writable = file.persist_noclobber(self.overlay_path(id))?;
            if self.is_volume {
                self.dir.sync()?;
            }
            Ok(Overlay { writable: Fd::new(writable), read_only: Fd::new(read_only), key, id })
        };
        finish().map_err(self.failed("create a disk in"))
    }

    /// Starts the disk's files afresh, with `changes` over its base. The layers get new ids. Nothing
    /// is synced.
    pub fn create_index(&self, changes: &mut DiskChanges) -> Result<DiskIndex> {
        let (file, index) = self.temporary_index(changes)?;
        self.install_index(file).map(|()| index)
    }

    /// Like `create_index`, and returns once all of it would survive a power cut. Until then, the old
    /// index would.
    pub fn create_durable_index(&self, mut changes: DiskChanges) -> Result<()> {
        let (file, index) = self.temporary_index(&mut changes)?;
        self.make_durable(&changes, &index)?;
        self.install_index(file)?;
        self.dir.sync().map_err(self.failed("sync a disk in"))
    }

    fn temporary_index(&self, changes: &mut DiskChanges) -> Result<(NamedTempFile, DiskIndex)> {
        let mut create = || {
            let file = self.temporary(0)?;
            let index = DiskIndex::create(file.as_file().try_clone()?, &BOOT_ID)?;
            index.0.lock()?;
            for layer in &mut changes.layers {
                layer.id = random_id()?;
                self.link_or_copy(layer)?;
                index.write(&layer.pages, layer.id)?;
            }
            index.write(&changes.discarded, DiskIndex::DISCARDED).map(|()| (file, index))
        };
        create().map_err(self.failed("create a disk in"))
    }

    fn install_index(&self, file: NamedTempFile) -> Result<()> {
        let installed = file.persist(self.index_path()).map_err(io::Error::from);
        installed.map(drop).map_err(self.failed("create a disk in"))
    }

    /// Makes what the disk's last VMM has left survive a power cut.
    pub fn sync(&self) -> Result<()> {
        let (changes, index) = self.open()?;
        self.make_durable(&changes, &index)
    }

    fn make_durable(&self, changes: &DiskChanges, index: &DiskIndex) -> Result<()> {
        let sync = || {
            let paths = changes.layers.iter().map(|layer| self.overlay_path(layer.id));
            paths.into_iter().try_for_each(|path| File::open(path)?.sync_data())?;
            index.make_durable().and_then(|()| self.dir.sync())
        };
        sync().map_err(self.failed("sync a disk in"))
    }

    pub fn has_index(&self) -> Result<bool> {
        self.index_path().try_exists().map_err(self.failed("open the disk in"))
    }

    /// Opens what the disk's last VMM has left, once that VMM is gone.
    pub fn open(&self) -> Result<(DiskChanges, DiskIndex)> {
        let open = || {
            let index = DiskIndex(File::options().read(true).write(true).open(self.index_path())?);
            wait_for_lock(&index.0)?;
            if !index.is_whole(&BOOT_ID)? {
                return Err(io::Error::other("the host went down before it had first been synced"));
            }
            let mut entries = index.read(self.shape.pages)?;
            let discarded = entries.remove(&DiskIndex::DISCARDED).unwrap_or_default();
            let layer = |(id, pages)| {
                let file = File::open(self.overlay_path(id))?;
                file.lock_shared()?;
                Ok(DiskLayer { key: self.read_key(&file)?, file: Fd::new(file), pages, id })
            };
            let layers = entries.into_iter().map(layer).collect::<io::Result<_>>()?;
            Ok((DiskChanges { layers, discarded }, index))
        };
        open().map_err(self.failed("open the disk in"))
    }

    /// Deletes the overlays that neither the index nor any process needs. A failure costs only space.
    pub fn prune(&self) {
        let prune = || {
            // The locks are tested first. Only a VMM that has an overlay can add it to the index.
            let mut unused = self.overlay_ids()?;
            unused.retain(|&id| {
                File::open(self.overlay_path(id)).is_ok_and(|file| file.try_lock().is_ok())
            });
            if !unused.is_empty() && self.index_path().try_exists()? {
                let index = DiskIndex(File::open(self.index_path())?);
                let entries = index.read(self.shape.pages)?;
                unused.retain(|id| !entries.contains_key(id));
                // After a power cut, an older entry must not lead to a file that is gone.
                if !unused.is_empty() {
                    index.0.sync_data()?;
                }
            }
            unused.into_iter().try_for_each(|id| fs::remove_file(self.overlay_path(id)))
        };
        if let Err(error) = prune() {
            tracing::debug!("cannot prune a disk in {}: {error}", self.dir.location().display());
        }
    }

    /// Links a layer's file into the folder. A file that has lost its last name, or lies on another
    /// file system, is copied, and the layer gets the copy.
    fn link_or_copy(&self, layer: &mut DiskLayer) -> io::Result<()> {
        let source = PathBuf::from(format!("/proc/self/fd/{}", layer.file.as_fd().as_raw_fd()));
        let (target, follow) = (self.overlay_path(layer.id), AtFlags::AT_SYMLINK_FOLLOW);
        if nix::unistd::linkat(AT_FDCWD, &source, AT_FDCWD, &target, follow).is_ok() {
            return Ok(());
        }
        let (source, copy): (File, _) =
            (layer.file.clone().into_owned()?, self.temporary(self.shape.bytes())?);
        for run in layer.pages.runs(256) {
            let mut bytes = vec![0; run.bytes()];
            source.read_exact_at(&mut bytes, run.offset() as u64)?;
            copy.as_file().write_all_at(&bytes, run.offset() as u64)?;
        }
        write_key(copy.as_file(), self.shape, layer.key, &self.record_key)?;
        let read_only = File::open(&copy)?;
        read_only.lock_shared()?;
        layer.file = Fd::new(read_only);
        Ok(copy.persist_noclobber(target).map(drop)?)
    }

    fn read_key(&self, overlay: &File) -> io::Result<Option<OverlayKey>> {
        let mut sealed = [0; MAX_SEALED_KEY];
        let len @ 1.. = overlay.read_at(&mut sealed, self.shape.bytes())? else { return Ok(None) };
        let key = self.record_key.decrypt(&String::from_utf8_lossy(&sealed[..len]))?;
        Ok(Some(serde_json::from_slice(&key)?))
    }

    fn overlay_ids(&self) -> io::Result<Vec<u32>> {
        let prefix = format!("overlay-{}-", self.number);
        let id =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok();
        Ok(fs::read_dir(self.dir.stable_path())?.flatten().filter_map(id).collect())
    }

    fn temporary(&self, len: u64) -> io::Result<NamedTempFile> {
        let file = NamedTempFile::new_in(self.dir.stable_path())?;
        file.as_file().set_len(len).map(|()| file)
    }

    fn overlay_path(&self, id: u32) -> PathBuf {
        self.dir.stable_path().join(format!("overlay-{}-{id}", self.number))
    }

    fn index_path(&self) -> PathBuf {
        self.dir.stable_path().join(format!("index-{}", self.number))
    }

    fn failed(&self, action: &'static str) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::File { action, path: self.dir.location(), cause }
    }
}

/// Writes an overlay's key, if it has one, after the disk's bytes.
pub(super) fn write_key(
    overlay: &File,
    shape: DiskShape,
    key: Option<OverlayKey>,
    record_key: &RecordKey,
) -> io::Result<()> {
    let Some(key) = key else { return Ok(()) };
    let sealed = record_key.encrypt(serde_json::to_vec(&key)?)?;
    overlay.write_all_at(sealed.as_bytes(), shape.bytes())
}

fn random_id() -> io::Result<u32> {
    Ok(getrandom::u32()?.max(DiskIndex::DISCARDED + 1))
}

fn wait_for_lock(index: &File) -> io::Result<()> {
    let began = Instant::now();
    loop {
        match index.try_lock() {
            Err(TryLockError::WouldBlock) if began.elapsed() < UNLOCK_TIMEOUT => {
                sleep((began.elapsed() / 4).max(Duration::from_millis(1)));
            }
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::new(ErrorKind::ResourceBusy, "a VMM still has it open"));
            }
            other => return Ok(other?),
        }
    }
}
