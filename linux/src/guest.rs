//! Builds the initramfs of a guest that runs an image: the agent, and the kernel modules that it
//! needs.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{Error, Initramfs, Kernel, cache};

/// The modules that a guest may need. One that the kernel lacks is left out, and the agent names it
/// if it turns out to be needed. `crc32c_generic` is listed because the file systems ask for their
/// checksum by name, so it is not among their dependencies.
const MODULES: &[&str] = &[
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
    let file = image.metadata().map_err(Error::reading(image))?;
    let mut key = blake3::Hasher::new();
    key.update(&program).update(image.as_os_str().as_bytes());
    let kernel = Kernel::at(image);
    key.update(
        format!("{:?}", (file.len(), file.mtime(), kernel.is_some(), folder, MODULES)).as_bytes(),
    );
    let path = cache.join(key.finalize().to_hex().as_str());
    if let Some(len) = cache::check(&path).and_then(|len| len.try_into().ok())
        && let Ok(mut bytes) = fs::read(&path)
    {
        bytes.truncate(len);
        return Ok(bytes);
    }

    let (mut archive, mut bytes) = (Initramfs::default(), Vec::new());
    archive.add("init", program);
    if let Some(kernel) = kernel {
        archive.add_modules(folder, kernel.available_modules(MODULES)?);
    }
    archive.write_to(&mut bytes).map_err(Error::reading(image))?;
    // If the cache cannot be written, the next boot is only slower.
    let _ = cache::write(&path, &bytes);
    Ok(bytes)
}
