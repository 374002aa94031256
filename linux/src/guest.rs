//! The initramfs of a guest that runs an image.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::{Error, Initramfs, Kernel, cache};

/// What a guest needs is named by the agent when it turns out to be missing. The file systems ask
/// for their checksum by name, so it is not among their dependencies.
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

/// An archive with `agent` as `/init`, and in `folder` the modules for the kernel file `image`. A
/// kernel that lies in no package must have its drivers built in. The result is kept in `cache`.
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
    // Without the cache, the next boot is slower and no worse.
    let _ = cache::write(&path, &bytes);
    Ok(bytes)
}
