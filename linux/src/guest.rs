//! Builds the initramfs of a guest that runs an image: the agent, and the kernel modules that it
//! needs.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{Error, Initramfs, Kernel, cache};

/// The modules that every guest loads. One that the kernel lacks is left out, and the agent names it
/// if it turns out to be needed. `crc32c_generic` is listed because the file systems ask for their
/// checksum by name, so it is not among their dependencies.
pub(crate) const BOOT_MODULES: &[&str] = &[
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_rng",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
    "vmgenid",
    "crc32c_generic",
    "erofs",
    "ext4",
    "overlay",
    "squashfs",
];

/// Builds an archive with `agent` as `/init`, and with the modules for the kernel file `image` in
/// `folder`. A kernel that lies in no package must have its drivers built in. The result is kept in
/// the folder `cache`.
pub fn guest_initramfs(
    image: &Path,
    agent: &Path,
    folder: &str,
    cache: &Path,
) -> Result<Vec<u8>, Error> {
    let program = fs::read(agent).map_err(Error::reading(agent))?;
    let kernel = Kernel::at(image);
    let recipe = format!("{:?}", (blake3::hash(&program), kernel.is_some(), folder, BOOT_MODULES));
    let path = cache_path(cache, image, &recipe)?;
    if let Some(bytes) = cache::read(&path) {
        return Ok(bytes);
    }

    let (mut archive, mut bytes) = (Initramfs::default(), Vec::new());
    archive.add("init", program);
    if let Some(kernel) = kernel {
        archive.add_modules(folder, kernel.available_modules(BOOT_MODULES)?);
    }
    archive.write_to(&mut bytes).map_err(Error::reading(image))?;
    // If the cache cannot be written, the next boot is only slower.
    let _ = cache::write(&path, &bytes);
    Ok(bytes)
}

/// Where the folder `cache` keeps what `recipe` makes of the kernel file `image`.
pub(crate) fn cache_path(cache: &Path, image: &Path, recipe: &str) -> Result<PathBuf, Error> {
    let file = image.metadata().map_err(Error::reading(image))?;
    let mut key = blake3::Hasher::new();
    key.update(image.as_os_str().as_bytes());
    key.update(format!("{:?}", (file.len(), file.mtime(), recipe)).as_bytes());
    Ok(cache.join(key.finalize().to_hex().as_str()))
}
