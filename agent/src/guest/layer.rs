//! The writable layer: an ext4 that holds all that the guest writes to its root file system, the
//! image's anonymous volumes, and the settings that a later boot on the same layer needs.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use mvm_wire::frame;
use nix::mount::MsFlags;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::deleted_data::DeletedData;
use super::mounts::{AddedPaths, mount_new, remount};
use super::sys;
use crate::Context;
use crate::protocol::{Boot, VERSION};

/// Where the agent has the image under the writable layer, with no other mount inside.
pub(super) const ROOT: &str = "/root";
/// The folder with one subfolder for each anonymous volume.
pub(super) const ANONYMOUS_VOLUMES: &str = "/layer/volumes";
/// Deleted files give their blocks back to the host. Initialising the inode tables would write to
/// all of a sparse disk.
pub(super) const EXT4_OPTIONS: &str = "discard,noinit_itable";

const LAYER: &str = "/layer";
const SETTINGS: &str = "/layer/settings";

/// What the first boot leaves on the layer for later ones. A later agent must be able to read it,
/// so a new field needs a default.
#[derive(Serialize, Deserialize)]
pub(super) struct Settings {
    pub boot: Boot,
    pub added_paths: AddedPaths,
}

/// The mounted writable layer.
pub(super) struct Layer {
    folder: File,
    deleted: Mutex<DeletedData>,
}

impl Layer {
    /// Mounts an empty layer over the image, at [`ROOT`].
    pub fn mount_new() -> io::Result<Self> {
        mount_disks(MsFlags::empty())?;
        ["/layer/upper", "/layer/work"].into_iter().try_for_each(fs::create_dir)?;
        let image_root = fs::metadata("/image")?;
        chown("/layer/upper", Some(image_root.uid()), Some(image_root.gid()))?;
        fs::set_permissions("/layer/upper", image_root.permissions())?;
        Self::mount_root(DeletedData::default())
    }

    /// Mounts the layer that an earlier boot has left over the image, at [`ROOT`].
    pub fn mount_used() -> io::Result<(Self, Settings)> {
        let deleted = DeletedData::of_used_disk().context("read the writable layer")?;
        mount_disks(MsFlags::MS_RDONLY)?;
        let file = File::open(SETTINGS).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => io::Error::other(
                "the guest was booted by an older mvm, so it cannot start again on its files",
            ),
            _ => cause,
        })?;
        let settings = frame::read(VERSION, file).context("read the first boot's settings")?;
        remount(Path::new(LAYER), MsFlags::MS_NOATIME)?;
        Ok((Self::mount_root(deleted)?, settings))
    }

    fn mount_root(deleted: DeletedData) -> io::Result<Self> {
        // The last three options preserve hard links, allow renaming folders, and keep inode numbers
        // stable.
        let options = "lowerdir=/image,upperdir=/layer/upper,workdir=/layer/work,index=on,redirect_dir=on,xino=on";
        mount_new("overlay", ROOT, "overlay", MsFlags::MS_NOATIME, options)?;
        Ok(Self { folder: File::open(LAYER)?, deleted: Mutex::new(deleted) })
    }

    /// Saves `settings` durably, unless they are saved already. A layer that the guest has filled
    /// must still boot.
    pub fn save(&self, settings: &Settings) -> io::Result<()> {
        let bytes = frame::encode(VERSION, settings)?;
        if fs::read(SETTINGS).is_ok_and(|saved| saved == bytes) {
            return Ok(());
        }
        let save = || {
            let mut file = tempfile::NamedTempFile::new_in(LAYER)?;
            file.write_all(&bytes).and_then(|()| file.as_file().sync_all())?;
            file.persist(SETTINGS)?;
            self.folder.sync_all()
        };
        save().context("save the VM's settings on its disk")
    }

    /// Removes what the guest has deleted from the disk, for a capture.
    pub fn discard_deleted_data(&self) -> io::Result<()> {
        self.deleted.lock().discard(&self.folder)
    }

    /// Writes everything out, marks the file system as clean, and blocks all later writes.
    pub fn close(&self) -> io::Result<()> {
        // The next boot would not know of a discard or a trim that is still due. A failure here must not
        // prevent the freeze, which saves the files.
        let _ = self.discard_deleted_data();
        sys::freeze_file_system(&self.folder).context("close the writable layer")
    }
}

fn mount_disks(layer_flags: MsFlags) -> io::Result<()> {
    ["/image", LAYER, ROOT].into_iter().try_for_each(fs::create_dir_all)?;
    mount_new("/dev/vda", "/image", "erofs", MsFlags::MS_RDONLY, "")?;
    mount_new("/dev/vdb", LAYER, "ext4", MsFlags::MS_NOATIME | layer_flags, EXT4_OPTIONS)
}
